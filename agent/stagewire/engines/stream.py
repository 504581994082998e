"""The Stream engine: `sendall` from the sender's pool, `recv_into` the receiver's.

Bulk bytes move in blocking calls on threads, which hold no GIL, over two connections at once.
`sendfile` is no faster, and is unsafe: the kernel may read the pages after it has returned, by
which time the pool may have reused them.

Those threads also make and check the checksum, a piece at a time, while it is in the cache.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread
from typing import Literal

from stagewire.codec.checksum import new_hasher
from stagewire.engines.tuning import defer_to_other_threads, fit_send_buffer
from stagewire.errors import ProtocolError
from stagewire.ledger.interfaces import Abort, Outcome, Read
from stagewire.pool.layout import PAGE
from stagewire.protocol.peer import CHECKED, CHECKSUM, FETCH, NOT_FOUND, UNCHECKED, crc_of
from stagewire.units import KiB, MiB, round_up

Reads = Callable[[int, int, int, Callable[[Read | None], None]], None]  # id, start, length, answer

_NO_LINGER = struct.pack("ii", 1, 0)
_REQUEST_SIZE = FETCH.size + len(crc_of(b""))
_HASHED_AT_ONCE = 512 * KiB
STRIPE_FROM = 1 * MiB
FETCHES_AT_ONCE = 4  # from one sender, so that a 100 KiB payload need not wait for a 100 MiB one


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


def _pieces(*parts: memoryview) -> Iterator[memoryview]:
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
        self, connection: socket.socket, reads: Reads, ended: Callable[[], None], *, checksum: bool
    ) -> None:
        self._checksum = checksum
        self._connection = connection
        self._reads = reads
        self._ended = ended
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
            id_, start, length = FETCH.unpack(request)
            self._reads(id_, start, length, self._answers.put)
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
                for piece in _pieces(*read.parts):
                    hasher.update(piece)
                    connection.sendall(piece, more)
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
            read.release()

    def _finish(self) -> None:
        self._answers.put(False)
        self._connection.close()
        self._ended()


@dataclass(eq=False)
class _Fetch:
    id: int
    start: int
    into: memoryview
    done: Callable[[Outcome], None]
    stripes: list["_Stripe"] = field(default_factory=list)
    running: int = 0
    outcome: Outcome = Outcome.DONE

    @property
    def width(self) -> int:
        return 2 if len(self.into) >= STRIPE_FROM else 1

    def abort(self) -> None:
        self.outcome = Outcome.BROKEN
        for stripe in self.stripes:
            _shut(stripe.connection)


class _Stripe:
    """The receiver's end of one bulk connection, with the thread that blocks on it."""

    def __init__(
        self, connection: socket.socket, ended: Callable[[_Fetch, Outcome | OSError], None]
    ) -> None:
        connection.setblocking(True)
        self.connection = connection
        self._ended = ended
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[_Fetch, memoryview] | None] = SimpleQueue()
        Thread(target=self._work, name="stream-receive", daemon=True).start()

    def read(self, fetch: _Fetch, offset: int, size: int) -> None:
        """Asks at once, so that the sender's threads wake while ours does."""
        into = fetch.into[offset : offset + size]
        request = FETCH.pack(fetch.id, fetch.start + offset, len(into))
        with contextlib.suppress(OSError):  # the thread will meet it too
            self.connection.sendall(request + crc_of(request))
        self._jobs.put((fetch, into))

    def close(self) -> None:
        # With a reset. A sender that has filled our window would not notice a plain close.
        with contextlib.suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self.connection.close()
        self._jobs.put(None)

    def _work(self) -> None:
        defer_to_other_threads()
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            for fetch, into in iter(self._jobs.get, None):
                try:
                    result: Outcome | OSError = self._read(into)
                except OSError as error:
                    result = error
                self._loop.call_soon_threadsafe(self._ended, fetch, result)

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
        for piece in _pieces(into):
            _receive_into(self.connection, piece)
            hasher.update(piece)
        (checksum,) = CHECKSUM.unpack(_receive(self.connection, CHECKSUM.size))
        return Outcome.DONE if checksum == hasher.intdigest() else Outcome.DAMAGED


class StreamClient:
    """A receiver's bulk connections to one sender, dialled when first needed."""

    def __init__(
        self, dial: Callable[[], Awaitable[socket.socket]], failed: Callable[[Exception], None]
    ) -> None:
        self._dial = dial
        self._failed = failed
        self._idle: list[_Stripe] = []
        self._queue: deque[_Fetch] = deque()
        self._active: dict[_Fetch, asyncio.Task[None] | None] = {}  # with the task that dials

    def fetch(
        self, id_: int, start: int, into: memoryview, done: Callable[[Outcome], None]
    ) -> Abort:
        self._queue.append(fetch := _Fetch(id_, start, into, done))
        self._start_queued()
        return fetch.abort

    def close(self) -> None:
        for fetch in (*self._queue, *self._active):
            fetch.abort()
        while self._idle:
            self._idle.pop().close()

    def _start_queued(self) -> None:
        while self._queue and len(self._active) < FETCHES_AT_ONCE:
            fetch = self._queue.popleft()
            if len(self._idle) >= fetch.width and fetch.outcome is Outcome.DONE:
                self._active[fetch] = None
                fetch.stripes = [self._idle.pop() for _ in range(fetch.width)]
                self._run(fetch)
            else:
                self._active[fetch] = asyncio.create_task(self._dial_and_run(fetch))

    async def _dial_and_run(self, fetch: _Fetch) -> None:
        try:
            while len(fetch.stripes) < fetch.width and fetch.outcome is Outcome.DONE:
                idle = self._idle.pop() if self._idle else None
                fetch.stripes.append(idle or _Stripe(await self._dial(), self._stripe_ended))
        except (OSError, ProtocolError) as error:
            self._fail(fetch, error)
        if fetch.outcome is Outcome.DONE:
            self._run(fetch)
        else:
            self._finish(fetch)

    def _run(self, fetch: _Fetch) -> None:
        fetch.running = fetch.width
        step = round_up(len(fetch.into), fetch.width * PAGE) // fetch.width
        for index, stripe in enumerate(fetch.stripes):
            stripe.read(fetch, index * step, step)

    def _stripe_ended(self, fetch: _Fetch, result: Outcome | OSError) -> None:
        """Only a thread's own word shows that it has stopped writing."""
        if isinstance(result, OSError):
            self._fail(fetch, result)
        elif fetch.outcome is Outcome.DONE:
            fetch.outcome = result
        fetch.running -= 1
        if not fetch.running:
            self._finish(fetch)

    def _fail(self, fetch: _Fetch, error: Exception) -> None:
        if fetch.outcome is not Outcome.BROKEN:
            fetch.abort()
            self._failed(error)

    def _finish(self, fetch: _Fetch) -> None:
        del self._active[fetch]
        stripes, fetch.stripes = fetch.stripes, []
        if fetch.outcome is Outcome.BROKEN:
            for stripe in stripes:
                stripe.close()
        else:
            self._idle += stripes
        fetch.done(fetch.outcome)
        self._start_queued()
