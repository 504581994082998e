"""The driver for asyncio. All of a wire's calls on one loop share a connection."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import socket
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent import futures
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from stagewire.core.connection import Connection
from stagewire.core.driver import ANSWER_GRACE, LONGEST_RETRY, Driver, StaleConnection
from stagewire.core.latch import Latch
from stagewire.core.mapping import Mapping
from stagewire.core.session import Session
from stagewire.core.threads import threads
from stagewire.devices.streams import Streams, current_streams, run_on
from stagewire.errors import ProtocolError, StagewireError
from stagewire.protocol.framing import frame
from stagewire.protocol.local import Cancel, Credits, Lease, Piece, Receive, Reply, Request, Welcome

T = TypeVar("T")

_FOR_EVER = 1e9
_MOST_COPIES = 64  # that are under way or queued, with their leases locked
_tasks: set[asyncio.Future[Any]] = set()  # a loop keeps only weak references to them
_starters_streams: ContextVar[Streams] = ContextVar("streams")  # in a task on the progress thread


def driver_for(session: Session, loop: asyncio.AbstractEventLoop) -> LoopDriver:
    if (driver := session.loop_drivers.get(loop)) is None:
        for earlier in [
            each for each in list(session.loop_drivers.values()) if each.loop.is_closed()
        ]:
            session.loop_drivers.pop(earlier.loop, None)
            if earlier.connection:
                earlier.connection.interrupt()
        driver = session.loop_drivers.setdefault(loop, LoopDriver(session, loop))
    return driver


def in_background(session: Session, work: Callable[[Driver], Awaitable[T]]) -> futures.Future[T]:
    """Run an operation on the progress thread. Cancelling the result cancels it."""
    loop, streams = threads().progress, _callers_streams()

    async def run() -> T:
        keep(asyncio.current_task())
        _starters_streams.set(streams)
        return await work(driver_for(session, loop))

    return asyncio.run_coroutine_threadsafe(run(), loop)


def keep(task: asyncio.Future[Any] | None) -> None:
    if task:
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)


async def wait_for(future: futures.Future[Any], timeout: float) -> None:
    """Until it is done, or the time is up. It is not cancelled either way."""
    if future.done() or timeout <= 0:
        return
    loop = asyncio.get_running_loop()
    woken: asyncio.Future[None] = loop.create_future()
    futures.Future.add_done_callback(future, lambda _: _call_soon(loop, _wake, woken))
    await _until(woken, timeout)


async def wait_or_cancel(future: futures.Future[Any]) -> None:
    """Until it is done. If this is cancelled, it cancels the future, or else still waits for it."""
    try:
        await wait_for(future, math.inf)
    except asyncio.CancelledError:
        while not future.cancel() and not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await wait_for(future, math.inf)
        raise


class LoopDriver(Driver):
    blocks = False

    def __init__(self, session: Session, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(session)
        self.loop = loop
        self.copy_turn = asyncio.Semaphore(_MOST_COPIES)
        self.connection: SharedConnection | None = None
        self._awaiting_agent: dict[asyncio.Future[None], None] = {}
        self._is_redialling = False
        self._lifetime: AsyncGenerator[None, None] | None = None

    async def exchange(self, request: Request, deadline: float) -> Reply:
        if self._lifetime is None:
            self._lifetime = self._until_loop_ends()
            await anext(self._lifetime)
        return await self._connected().exchange(request, deadline)

    def tell(self, request: Request) -> bool:
        connection = self.connection
        return connection is not None and connection.tell(request)

    async def wait_for_agent(self, delay: float, timeout: float) -> None:
        """One timer dials for all the calls that wait, however many they are."""
        if not self._is_redialling:
            self._is_redialling = True
            self.loop.call_later(delay, self._redial, delay)
        woken: asyncio.Future[None] = self.loop.create_future()
        self._awaiting_agent[woken] = None
        try:
            await _until(woken, timeout)
        finally:
            del self._awaiting_agent[woken]

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait(self, future: futures.Future[Any], timeout: float) -> None:
        await wait_for(future, timeout)

    async def wait_until_set(self, latch: Latch, timeout: float) -> None:
        if not latch.is_set and timeout > 0:
            woken: asyncio.Future[None] = self.loop.create_future()
            latch.when_set(partial(_call_soon, self.loop, _wake, woken))
            await _until(woken, timeout)

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        future = threads().copying.submit(partial(run_on, _callers_streams(), work, *arguments))
        try:
            await wait_or_cancel(future)  # it may be using a lease
            return future.result()
        finally:
            del future  # or an error would keep this frame, and so the arguments, in a cycle

    async def offload_engine(self, work: Callable[..., T], *arguments: Any) -> T:
        run = partial(run_on, _callers_streams(), work, *arguments)
        return await asyncio.wrap_future(threads().engines.submit(run))

    async def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        keep(self.loop.create_task(work))

    def _connected(self) -> SharedConnection:
        if self.connection is None or self.connection.has_ended:
            self.connection = SharedConnection(self.session, self.loop)
        return self.connection

    def _redial(self, delay: float) -> None:
        try:
            if self._awaiting_agent and not self.session.closed.is_set():
                self._connected()
        except OSError:
            delay = min(2 * delay, LONGEST_RETRY)
            self.loop.call_later(delay, self._redial, delay)
            return
        self._is_redialling = False
        for woken in self._awaiting_agent:
            _wake(woken)

    async def _until_loop_ends(self) -> AsyncGenerator[None, None]:
        """Closes the connection then, as a loop's last act is to close its async generators."""
        try:
            yield
        finally:
            if self.session.loop_drivers.get(self.loop) is self:  # or this is a forked child
                del self.session.loop_drivers[self.loop]
                if self.connection:
                    self.connection.end(StaleConnection())


class SharedConnection(Connection):
    """Requests wait here until the agent's welcome has come, and the pool is mapped."""

    def __init__(self, session: Session, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(session)
        self.is_open = self.has_ended = False
        self._loop = loop
        self._ids = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        # A cancelled take may yet be answered with an offer. Later takes wait until that has been
        # handed back, or they would overtake it.
        self._cancelled_takes: set[int] = set()
        self._deferred_takes: dict[int, bytes] = {}
        self._unsent = bytearray()
        self._sending = threading.RLock()
        self._heard_at = 0.0
        try:
            if session.closed.is_set():
                raise ConnectionError
            self.socket.setblocking(False)
            self.socket.connect(str(session.socket))
            self.socket.send(frame(session.hello()), socket.MSG_NOSIGNAL)
        except OSError:
            self.close()
            raise
        loop.add_reader(self.socket.fileno(), self._readable)

    async def exchange(self, request: Request, deadline: float) -> Reply:
        id_, timer = next(self._ids), None
        reply: asyncio.Future[Reply] = self._loop.create_future()
        self._calls[id_] = reply
        if deadline < math.inf:
            delay = min(max(0.0, deadline - time.monotonic()), _FOR_EVER) + ANSWER_GRACE
            timer = self._loop.call_later(delay, self._overdue, reply)
        is_take = isinstance(request, Receive) and request.address is None
        if is_take and self._cancelled_takes:
            self._deferred_takes[id_] = frame((id_, request))
        else:
            self._send(frame((id_, request)))
        try:
            return await reply
        except BaseException:
            if self._calls.pop(id_, None):
                self._cancel(id_, is_take)
            elif reply.done() and not reply.cancelled() and not reply.exception():
                self._hand_back(reply.result())
            raise
        finally:
            if timer:
                timer.cancel()

    def tell(self, request: Request) -> bool:
        """Send a request that needs no reply, from any thread. False if it is not open."""
        if is_usable := self.is_open and not self.has_ended:
            self._send(frame((0, request)))
        return is_usable

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        if not _call_soon(self._loop, self.end, ConnectionError()):
            self.has_ended = True
            self.close()

    def forget(self) -> None:
        self.has_ended = True
        super().forget()

    def _cancel(self, id_: int, is_take: bool) -> None:
        if self._deferred_takes.pop(id_, None) is None:
            self._send(frame((id_, Cancel())))
            if is_take:
                self._cancelled_takes.add(id_)

    def _readable(self) -> None:
        try:
            self._heard_at = time.monotonic()
            for message in self.read():
                if not isinstance(message, tuple):
                    keep(self._loop.create_task(self._open(self.session.welcome_in(message))))
                elif (reply := self._calls.pop(message[0], None)) and not reply.done():
                    reply.set_result(message[1])
                else:
                    self._hand_back(message[1])
                    self._cancelled_takes.discard(message[0])
            if self._deferred_takes and not self._cancelled_takes:
                self._send(b"".join(self._deferred_takes.values()))
                self._deferred_takes.clear()
        except BlockingIOError:
            pass
        except (OSError, StagewireError) as error:
            self.end(StaleConnection() if self.is_open and isinstance(error, OSError) else error)

    async def _open(self, welcome: Welcome) -> None:
        folder, id_ = self.session.socket.parent, welcome.pool_id
        try:
            if (known := Mapping.known(id_)) is None:
                opening = threads().copying.submit(partial(Mapping.open, folder, id_))
                pool = await asyncio.wrap_future(opening)
            else:
                pool = known
            self.session.attach(welcome, pool)
        except BaseException as error:
            self.end(error if isinstance(error, (OSError, ProtocolError)) else ConnectionError())
            if not isinstance(error, OSError):
                raise
        else:
            self.takes_descriptors, self.is_open = welcome.descriptors, True
            self._flush()

    def _send(self, data: bytes) -> None:
        if self.has_ended:
            return
        with self._sending:
            if self.is_open and not self._unsent:
                with contextlib.suppress(OSError):  # the reader will meet a lasting one
                    data = data[self.socket.send(data, socket.MSG_NOSIGNAL) :]
                if data:
                    _call_soon(self._loop, self._flush)
            self._unsent += data

    def _flush(self) -> None:
        with self._sending:
            if self.has_ended:
                return
            with contextlib.suppress(OSError):
                del self._unsent[: self.socket.send(self._unsent, socket.MSG_NOSIGNAL)]
            if self._unsent:
                self._loop.add_writer(self.socket.fileno(), self._flush)
            else:
                self._loop.remove_writer(self.socket.fileno())

    def _overdue(self, reply: asyncio.Future[Reply]) -> None:
        if reply.done():
            return
        if time.monotonic() - self._heard_at < 1.0:  # it is this loop that is behind
            self._loop.call_later(1.0, self._overdue, reply)
        else:
            reply.set_exception(TimeoutError("it does not answer"))

    def _hand_back(self, reply: Reply) -> None:
        """The reply to a call that was cancelled."""
        tokens = []
        if isinstance(reply, (Lease, Piece)):
            tokens = [reply.token, *(each.token for each in getattr(reply, "prefetched", ()))]
        elif isinstance(reply, Credits):
            tokens = [token for token, _, _ in reply.leases]
        for token in tokens:
            self.session.pool.ring(token)

    def end(self, error: Exception) -> None:
        with self._sending:
            if self.has_ended:
                return
            self.has_ended = True
            self._loop.remove_reader(self.socket.fileno())
            self._loop.remove_writer(self.socket.fileno())
            self.close()
        calls, self._calls = self._calls, {}
        for reply in calls.values():
            if not reply.done():
                reply.set_exception(type(error)(*error.args))


def _callers_streams() -> Streams:
    return _starters_streams.get(None) or current_streams()


async def _until(woken: asyncio.Future[None], timeout: float) -> None:
    if timeout == math.inf:
        await woken
        return
    timer = woken.get_loop().call_later(min(timeout, _FOR_EVER), _wake, woken)
    try:
        await woken
    finally:
        timer.cancel()


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _call_soon(loop: asyncio.AbstractEventLoop, work: Callable[..., None], *arguments: Any) -> bool:
    """From any thread. False if the loop has been closed."""
    try:
        loop.call_soon_threadsafe(work, *arguments)
    except RuntimeError:
        return False
    return True
