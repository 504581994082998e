"""The Stream engine: `sendall` from the sender's pool, `recv_into` the receiver's.

Bulk bytes move in blocking calls on threads, which hold no GIL, over two connections at once.
`sendfile` is no faster, and is unsafe: the kernel may read the pages after it has returned, by
which time the pool may have reused them.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Thread

from stagewire.errors import ProtocolError
from stagewire.ledger.ports import Abort, Outcome, Read
from stagewire.pool.layout import PAGE
from stagewire.protocol.peer import FETCH, FOUND, NOT_FOUND
from stagewire.units import MiB, round_up

Reads = Callable[[int, int, int], Read | None]  # payload id, start, length

STRIPE_FROM = 1 * MiB
FETCHES_AT_ONCE = 4  # from one sender, so that a 100 KiB payload need not wait for a 100 MiB one


def _receive_into(connection: socket.socket, target: memoryview) -> None:
    while target:
        count = connection.recv_into(target, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionError("the peer closed the connection")
        target = target[count:]


def _shut(connection: socket.socket) -> None:
    """Wake any thread that is blocked on the connection."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class StreamServer:
    """The sender's end of one bulk connection. `reads` and `ended` run on the event loop."""

    def __init__(self, connection: socket.socket, reads: Reads, ended: Callable[[], None]) -> None:
        self._connection = connection
        self._reads = reads
        self._ended = ended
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
        opened: Future[Read | None] = Future()
        self._loop.call_soon_threadsafe(lambda: opened.set_result(self._reads(id_, start, length)))
        if (read := opened.result()) is None:
            self._connection.sendall(NOT_FOUND)
            return
        try:
            self._connection.sendall(FOUND, socket.MSG_MORE if read.parts else 0)
            for part in read.parts:
                self._connection.sendall(part)
        finally:
            self._loop.call_soon_threadsafe(read.release)

    def _finish(self) -> None:
        self._connection.close()
        self._ended()


class _Stripe:
    """The receiver's end of one bulk connection, with the thread that blocks on it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self.connection = connection
        self._thread = ThreadPoolExecutor(1, "stream-receive")

    def read(self, id_: int, start: int, into: memoryview) -> Awaitable[bool]:
        return asyncio.wrap_future(self._thread.submit(self._read, id_, start, into))

    def close(self) -> None:
        self.connection.close()
        self._thread.shutdown(wait=False)

    def _read(self, id_: int, start: int, into: memoryview) -> bool:
        try:
            self.connection.sendall(FETCH.pack(id_, start, len(into)))
            answer = self.connection.recv(1)
            if answer not in (FOUND, NOT_FOUND):
                raise ConnectionError("the sender did not answer a fetch")
            if answer == FOUND:
                _receive_into(self.connection, into)
        except OSError:
            _shut(self.connection)
            raise
        return answer == FOUND


class _Fetch:
    def __init__(self) -> None:
        self.stripes: list[_Stripe] = []
        self.aborted = False

    def abort(self) -> None:
        self.aborted = True
        for stripe in self.stripes:
            _shut(stripe.connection)


class StreamClient:
    """A receiver's bulk connections to one sender, dialled when first needed."""

    def __init__(
        self, dial: Callable[[], Awaitable[socket.socket]], failed: Callable[[Exception], None]
    ) -> None:
        self._dial = dial
        self._failed = failed
        self._idle: list[_Stripe] = []
        self._fetches: dict[_Fetch, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(FETCHES_AT_ONCE)

    def fetch(
        self, id_: int, start: int, into: memoryview, done: Callable[[Outcome], None]
    ) -> Abort:
        fetch = _Fetch()

        # Never cancelled: only a thread's own return shows that it has stopped writing.
        async def run() -> None:
            async with self._turns:
                outcome = await self._transfer(fetch, id_, start, into)
            del self._fetches[fetch]
            done(outcome)

        self._fetches[fetch] = asyncio.create_task(run())
        return fetch.abort

    def close(self) -> None:
        for fetch in self._fetches:
            fetch.abort()
        while self._idle:
            self._idle.pop().close()

    async def _transfer(self, fetch: _Fetch, id_: int, start: int, into: memoryview) -> Outcome:
        step = round_up(len(into) // 2 + 1, PAGE) if len(into) >= STRIPE_FROM else len(into)
        offsets = range(0, len(into), step)
        try:
            while len(fetch.stripes) < len(offsets) and not fetch.aborted:
                fetch.stripes.append(
                    self._idle.pop() if self._idle else _Stripe(await self._dial())
                )
            if not fetch.aborted:
                reads = [
                    stripe.read(id_, start + offset, into[offset : offset + step])
                    for stripe, offset in zip(fetch.stripes, offsets, strict=True)
                ]
                found = await _all_ended(reads)
        except (OSError, ProtocolError) as error:
            if not fetch.aborted:
                fetch.abort()
                self._failed(error)
        stripes, fetch.stripes = fetch.stripes, []
        if fetch.aborted:
            for stripe in stripes:
                stripe.close()
            return Outcome.BROKEN
        self._idle += stripes
        return Outcome.DONE if found else Outcome.GONE


async def _all_ended(reads: list[Awaitable[bool]]) -> bool:
    """Whether every read found its bytes. Raises only when all of them have stopped."""
    results = await asyncio.gather(*reads, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return all(results)
