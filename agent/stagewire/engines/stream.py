"""The Stream engine: `sendall` from the sender's pool, `recv_into` the receiver's.

A fetch is cut into pieces, each with its own request and checksum, and any free connection carries
the next. Their bytes move in blocking calls on threads, which hold no GIL.
`sendfile` is no faster, and is unsafe: the kernel may read the pages after it has returned, by
which time the pool may have reused them.

Those threads also make and check the checksum, a block at a time, while that is in the cache.
"""

import asyncio
import contextlib
import math
import socket
import ssl
import struct
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Literal

from stagewire.codec.checksum import new_hasher
from stagewire.engines.tuning import defer_to_other_threads, fit_send_buffer
from stagewire.errors import ProtocolError
from stagewire.ledger.interfaces import Fetch, Outcome
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.ledger.sending.outbox import Outbox, Read
from stagewire.pool.layout import PAGE
from stagewire.protocol.peer import CHECKED, CHECKSUM, FETCH, NOT_FOUND, UNCHECKED, crc_of
from stagewire.units import KiB, MiB, round_up

_NO_LINGER = struct.pack("ii", 1, 0)
_REQUEST_SIZE = FETCH.size + len(crc_of(b""))
_HASHED_AT_ONCE = 512 * KiB
STRIPE_FROM = 1 * MiB
WIDTH = 2  # connections that carry one fetch at once
LARGEST_PIECE = 128 * MiB
FETCHES_AT_ONCE = 4  # from one sender, so that a 100 KiB payload need not wait for a 100 MiB one
# On a link on which no fetch is quicker than this, small ones mostly wait, and so more run at once.
_DELAYED_SECONDS, _FETCHES_WHEN_DELAYED = 0.003, 16


def _receive_into(connection: socket.socket, target: memoryview) -> None:
    flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
    while target:
        count = connection.recv_into(target, min(len(target), 1 << 30), flags)
        if not count:
            raise ConnectionError("the peer closed the connection")
        target = target[count:]


def _receive(connection: socket.socket, size: int) -> bytes:
    _receive_into(connection, data := memoryview(bytearray(size)))
    return data.tobytes()


def _blocks(*parts: memoryview) -> Iterator[memoryview]:
    for part in parts:
        for start in range(0, len(part), _HASHED_AT_ONCE):
            yield part[start : start + _HASHED_AT_ONCE]


def _shut(connection: socket.socket) -> None:
    """Wake any thread that is blocked on the connection."""
    with contextlib.suppress(OSError):
        # Not SSLSocket's own, after which that thread would go on in plain text.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class StreamServer:
    """The sender's end of one bulk connection.

    The event loop reads each request, and a thread sends the answer. They take turns, so they never
    use the connection at once, which TLS would not survive.
    """

    def __init__(
        self,
        connection: socket.socket,
        outbox: Outbox,
        uid: str,
        servers: set["StreamServer"],
        *,
        checksum: bool,
    ) -> None:
        """It is among the `servers` until it has ended."""
        self._checksum = checksum
        self._connection = connection
        self._outbox, self._uid, self._servers = outbox, uid, servers
        servers.add(self)
        self._request = b""
        self._answers: SimpleQueue[Read | Literal[False] | None] = SimpleQueue()  # False: stop
        fit_send_buffer(connection)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.fileno(), self._readable)
        Thread(target=self._send_answers, name="stream-send", daemon=True).start()

    def close(self) -> None:
        _shut(self._connection)

    def _readable(self) -> None:
        try:
            more = self._connection.recv(_REQUEST_SIZE - len(self._request))
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except OSError:
            more = b""
        self._request += more
        if more and len(self._request) < _REQUEST_SIZE:
            return
        self._loop.remove_reader(self._connection.fileno())
        request, crc, self._request = self._request[: FETCH.size], self._request[FETCH.size :], b""
        if crc == crc_of(request):
            self._answers.put(self._outbox.begin_read(self._uid, *FETCH.unpack(request)))
        else:  # it is closed, or the request was damaged and the receiver will dial again
            self._finish()

    def _send_answers(self) -> None:
        defer_to_other_threads()
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            while (read := self._answers.get()) is not False:
                try:
                    self._send(read)
                except OSError:
                    _shut(self._connection)
                self._loop.call_soon_threadsafe(self._sent, read)

    def _send(self, read: Read | None) -> None:
        connection = self._connection
        connection.setblocking(True)
        try:
            more = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_MORE
            if read is None:
                connection.sendall(NOT_FOUND)
            elif self._checksum:
                connection.sendall(CHECKED, more)
                hasher = new_hasher()
                for block in _blocks(*read.parts):
                    hasher.update(block)
                    connection.sendall(block, more)
                connection.sendall(CHECKSUM.pack(hasher.intdigest()))
            else:
                connection.sendall(UNCHECKED, more if read.parts else 0)
                for part in read.parts:
                    connection.sendall(part)
        finally:
            connection.setblocking(False)

    def _sent(self, read: Read | None) -> None:
        self._loop.add_reader(self._connection.fileno(), self._readable)
        if read:
            self._outbox.end_read(read)

    def _finish(self) -> None:
        self._answers.put(False)
        self._connection.close()
        self._servers.remove(self)


@dataclass(eq=False)
class _Progress:
    """Of one fetch."""

    fetch: Fetch
    began: float = 0.0  # when its latest piece was asked for
    assigned: int = 0  # bytes
    stripes: set["_Stripe"] = field(default_factory=set)  # that carry its pieces now
    outcome: Outcome = Outcome.DONE

    @property
    def piece_size(self) -> int:
        size = len(self.fetch.into)
        return size if size < STRIPE_FROM else min(round_up(-(-size // WIDTH), PAGE), LARGEST_PIECE)

    @property
    def wanted(self) -> int:
        """How many more connections it could use now."""
        left = len(self.fetch.into) - self.assigned if self.outcome is Outcome.DONE else 0
        return min(-(-left // self.piece_size), WIDTH - len(self.stripes))


class _Stripe:
    """The receiver's end of one bulk connection, with the thread that blocks on it."""

    def __init__(self, connection: socket.socket, client: "StreamClient") -> None:
        connection.setblocking(True)
        self.connection = connection
        self._client = client
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[_Progress, memoryview] | None] = SimpleQueue()
        Thread(target=self._work, name="stream-receive", daemon=True).start()

    def read_next_piece(self, progress: _Progress) -> None:
        """Asks at once, so that the sender's threads wake while ours does."""
        fetch, offset = progress.fetch, progress.assigned
        into = fetch.into[offset : offset + progress.piece_size]
        progress.assigned += len(into)
        progress.stripes.add(self)
        request = FETCH.pack(fetch.id, fetch.start + offset, len(into))
        with contextlib.suppress(OSError):  # the thread will meet it too
            self.connection.sendall(request + crc_of(request))
        self._jobs.put((progress, into))

    def close(self) -> None:
        # With a reset. A sender that has filled our window would not notice a plain close.
        with contextlib.suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.connection.close()
        self._jobs.put(None)

    def _work(self) -> None:
        defer_to_other_threads()
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            for progress, into in iter(self._jobs.get, None):
                try:
                    result: Outcome | OSError = self._read(into)
                except OSError as error:
                    result = error
                self._loop.call_soon_threadsafe(self._client.piece_ended, self, progress, result)

    def _read(self, into: memoryview) -> Outcome:
        answer = _receive(self.connection, len(NOT_FOUND))
        if answer == NOT_FOUND:
            return Outcome.GONE
        if answer == UNCHECKED:
            _receive_into(self.connection, into)
            return Outcome.DONE
        if answer != CHECKED:
            raise ConnectionError("the answer to a fetch was damaged on the network")
        hasher = new_hasher()
        for block in _blocks(into):
            _receive_into(self.connection, block)
            hasher.update(block)
        (checksum,) = CHECKSUM.unpack(_receive(self.connection, CHECKSUM.size))
        return Outcome.DONE if checksum == hasher.intdigest() else Outcome.DAMAGED


class StreamClient:
    """A receiver's bulk connections to one sender, dialled when first needed."""

    def __init__(
        self,
        inbox: Inbox,
        dial: Callable[[], Awaitable[socket.socket]],
        failed: Callable[[Exception], None],
    ) -> None:
        self._inbox = inbox
        self._dial = dial
        self._failed = failed
        self._idle: list[_Stripe] = []
        self._dialling: set[asyncio.Task[None]] = set()
        self._fetches: OrderedDict[Fetch, _Progress] = OrderedDict()  # the first few are running
        self._quickest = math.inf  # of the small fetches so far

    def fetch(self, fetch: Fetch) -> None:
        self._fetches[fetch] = _Progress(fetch)
        self._assign_pieces()

    def abort(self, fetch: Fetch) -> None:
        progress = self._fetches.get(fetch)
        if progress is None or progress.outcome is Outcome.BROKEN:
            return
        progress.outcome = Outcome.BROKEN
        for stripe in progress.stripes:
            _shut(stripe.connection)
        if not progress.stripes:
            asyncio.get_running_loop().call_soon(self._finish, progress)

    def close(self) -> None:
        for fetch in self._fetches:
            self.abort(fetch)
        for task in self._dialling:
            task.cancel()
        while self._idle:
            self._idle.pop().close()

    def piece_ended(self, stripe: _Stripe, progress: _Progress, result: Outcome | OSError) -> None:
        """Only a thread's own word shows that it has stopped writing."""
        if isinstance(result, OSError):
            if progress.outcome is not Outcome.BROKEN:
                self.abort(progress.fetch)
                self._failed(result)
        elif progress.outcome is Outcome.DONE:
            progress.outcome = result
        progress.stripes.remove(stripe)
        if progress.outcome is Outcome.BROKEN:
            stripe.close()
        else:
            self._idle.append(stripe)
        if progress.stripes or progress.wanted:
            self._assign_pieces()
        else:
            self._finish(progress)

    def _finish(self, progress: _Progress) -> None:
        del self._fetches[progress.fetch]
        if progress.outcome is Outcome.DONE and len(progress.fetch.into) < STRIPE_FROM:
            self._quickest = min(self._quickest, time.monotonic() - progress.began)
        self._inbox.fetch_ended(progress.fetch, progress.outcome)
        self._assign_pieces()

    def _assign_pieces(self) -> None:
        lacking = 0
        most = (
            _FETCHES_WHEN_DELAYED
            if _DELAYED_SECONDS < self._quickest < math.inf
            else FETCHES_AT_ONCE
        )
        for index, progress in enumerate(islice(self._fetches.values(), most)):
            if index >= FETCHES_AT_ONCE and len(progress.fetch.into) >= STRIPE_FROM:
                break
            while self._idle and progress.wanted:
                progress.began = time.monotonic()
                self._idle.pop().read_next_piece(progress)
            lacking += progress.wanted
        for _ in range(lacking - len(self._dialling)):
            task = asyncio.create_task(self._add_stripe())
            self._dialling.add(task)

    async def _add_stripe(self) -> None:
        try:
            self._idle.append(_Stripe(await self._dial(), self))
        except (OSError, ProtocolError) as error:
            self._failed(error)
        finally:
            self._dialling.discard(asyncio.current_task())
        self._assign_pieces()
