"""The Stream engine: `sendall` from the sender's pool, `recv_into` the receiver's.

Bulk bytes move in blocking calls on threads, which hold no GIL, over two connections at once.
`sendfile` is no faster, and is unsafe: the kernel may read the pages after it has returned, by
which time the pool may have reused them.
"""

import asyncio
import contextlib
import socket
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread

from stagewire.errors import ProtocolError
from stagewire.ledger.ports import Abort, Outcome, Read
from stagewire.pool.layout import PAGE
from stagewire.protocol.peer import CHUNK, FETCH
from stagewire.units import MiB, round_up

Reads = Callable[[int, int, int, Callable[[Read | None], None]], None]  # id, start, length, answer

STRIPE_FROM = 1 * MiB
FETCHES_AT_ONCE = 4  # from one sender, so that a 100 KiB payload need not wait for a 100 MiB one


def _receive_into(connection: socket.socket, target: memoryview) -> None:
    flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
    while target:
        count = connection.recv_into(target, min(len(target), 1 << 30), flags)
        if not count:
            raise ConnectionError("the peer closed the connection")
        target = target[count:]


def _shut(connection: socket.socket) -> None:
    """Wake any thread that is blocked on the connection."""
    with contextlib.suppress(OSError):
        # Not SSLSocket's own, after which that thread would go on in plain text.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class StreamServer:
    """The sender's end of one bulk connection. `reads` and `ended` run on the event loop."""

    def __init__(self, connection: socket.socket, reads: Reads, ended: Callable[[], None]) -> None:
        self._connection = connection
        self._reads = reads
        self._ended = ended
        self._opened: SimpleQueue[Read | None] = SimpleQueue()
        self._loop = asyncio.get_running_loop()
        connection.setblocking(True)
        Thread(target=self._serve, name="stream-send", daemon=True).start()

    def close(self) -> None:
        _shut(self._connection)

    def _serve(self) -> None:
        request = memoryview(bytearray(FETCH.size))
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            with contextlib.suppress(OSError):
                while True:
                    _receive_into(self._connection, request)
                    self._answer(*FETCH.unpack(request))
            self._loop.call_soon_threadsafe(self._finish)

    def _answer(self, id_: int, start: int, length: int) -> None:
        """In one chunk, unless the payload is still being written."""
        more = 0 if isinstance(self._connection, ssl.SSLSocket) else socket.MSG_MORE
        while length:
            self._loop.call_soon_threadsafe(self._reads, id_, start, length, self._opened.put)
            if (read := self._opened.get()) is None:
                self._connection.sendall(CHUNK.pack(0))
                return
            try:
                size = sum(map(len, read.parts))
                self._connection.sendall(CHUNK.pack(size), more)
                for part in read.parts:
                    self._connection.sendall(part)
            finally:
                self._loop.call_soon_threadsafe(read.release)
            start, length = start + size, length - size

    def _finish(self) -> None:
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
        self, connection: socket.socket, ended: Callable[[_Fetch, bool | OSError], None]
    ) -> None:
        connection.setblocking(True)
        self.connection = connection
        self._ended = ended
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[_Fetch, int, memoryview] | None] = SimpleQueue()
        self._length = memoryview(bytearray(CHUNK.size))
        Thread(target=self._work, name="stream-receive", daemon=True).start()

    def read(self, fetch: _Fetch, offset: int, size: int) -> None:
        self._jobs.put((fetch, fetch.start + offset, fetch.into[offset : offset + size]))

    def close(self) -> None:
        self.connection.close()
        self._jobs.put(None)

    def _work(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            for fetch, start, into in iter(self._jobs.get, None):
                try:
                    result: bool | OSError = self._read(fetch.id, start, into)
                except OSError as error:
                    result = error
                self._loop.call_soon_threadsafe(self._ended, fetch, result)

    def _read(self, id_: int, start: int, into: memoryview) -> bool:
        """Whether the sender has the payload."""
        self.connection.sendall(FETCH.pack(id_, start, len(into)))
        while into:
            _receive_into(self.connection, self._length)
            (size,) = CHUNK.unpack(self._length)
            if size > len(into):
                raise ConnectionError("the sender sent more than was asked for")
            if not size:
                return False
            _receive_into(self.connection, into[:size])
            into = into[size:]
        return True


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

    def _stripe_ended(self, fetch: _Fetch, result: bool | OSError) -> None:
        """Only a thread's own word shows that it has stopped writing."""
        if isinstance(result, OSError):
            self._fail(fetch, result)
        elif not result and fetch.outcome is Outcome.DONE:
            fetch.outcome = Outcome.GONE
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
