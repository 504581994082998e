"""The driver that does each step on the calling thread, so that no other thread is in its way.

A call has a connection to itself while it waits. Past MOST_CONNECTIONS, calls share the progress
thread's.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from stagewire.core.connection import Connection
from stagewire.core.driver import ANSWER_GRACE, Driver, StaleConnection
from stagewire.core.latch import Latch
from stagewire.core.mapping import Mapping
from stagewire.errors import ProtocolError
from stagewire.protocol.framing import frame
from stagewire.protocol.local import FromAgent, Reply, Request

T = TypeVar("T")

MOST_CONNECTIONS = 16
_FOR_EVER = 1e9
_ONE_SECOND = struct.pack("ll", 1, 0)


def run(operation: Coroutine[Any, Any, T]) -> T:
    """The result of an operation that was given the blocking driver."""
    try:
        operation.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    operation.close()
    raise RuntimeError("an operation awaited something other than its driver")


def is_on_event_loop() -> bool:
    """Whether this thread runs an event loop, which a blocking call would hold up."""
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None


class BlockingDriver(Driver):
    blocks = True

    async def exchange(self, request: Request, deadline: float) -> Reply:
        session = self.session
        try:
            connection, is_new = session.idle.pop(), False
        except IndexError:
            if (new := self._new_connection()) is None:
                return self._exchange_on_progress_thread(request, deadline)
            connection, is_new = new, True
        try:
            if is_new:
                self._open(connection, deadline)
            answer = _round_trip(connection, (1, request), deadline)
        except BaseException as error:
            connection.close()  # which tells the agent that the call is off
            if isinstance(error, ConnectionError) and not is_new:
                raise StaleConnection from None
            raise
        session.idle.append(connection)
        if session.closed.is_set():
            connection.interrupt()
        if not isinstance(answer, tuple):
            raise ProtocolError("the agent sent a reply with no id")
        return answer[1]

    async def wait_for_agent(self, delay: float, timeout: float) -> None:
        self.session.closed.wait(min(delay, timeout))

    async def sleep(self, seconds: float) -> None:
        self.session.closed.wait(seconds)

    async def wait(self, future: futures.Future[Any], timeout: float) -> None:
        with contextlib.suppress(futures.TimeoutError, futures.CancelledError):
            futures.Future.exception(future, min(max(timeout, 0.0), threading.TIMEOUT_MAX))

    async def wait_until_set(self, latch: Latch, timeout: float) -> None:
        woken = SimpleQueue[None]()
        latch.when_set(partial(woken.put, None))
        with contextlib.suppress(Empty):
            woken.get(timeout=min(max(timeout, 0.0), _FOR_EVER))

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        return work(*arguments)

    offload_engine = offload

    async def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        await work

    def _new_connection(self) -> Connection | None:
        """None if the wire has as many as it may."""
        if len(self.session.connections) < MOST_CONNECTIONS:
            connection = Connection(self.session)
            if len(self.session.connections) <= MOST_CONNECTIONS:  # other threads ran meanwhile
                return connection
            connection.close()
        return None

    def _open(self, connection: Connection, deadline: float) -> None:
        session = self.session
        if session.closed.is_set():
            raise ConnectionError
        connection.socket.settimeout(None)
        # The kernel's timeouts cost no extra call, and so no extra wait for the GIL.
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _ONE_SECOND)
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _ONE_SECOND)
        connection.socket.connect(str(session.socket))
        welcome = session.welcome_in(_round_trip(connection, session.hello(), deadline))
        session.attach(welcome, Mapping.open(session.socket.parent, welcome.pool_id))
        connection.takes_descriptors = welcome.descriptors

    def _exchange_on_progress_thread(self, request: Request, deadline: float) -> Reply:
        from stagewire.core import event_loop  # only a program that needs asyncio loads it

        future = event_loop.in_background(self.session, lambda io: io.exchange(request, deadline))
        try:
            return future.result()
        finally:
            future.cancel()


def _round_trip(connection: Connection, message: object, deadline: float) -> FromAgent:
    connection.socket.sendall(frame(message), socket.MSG_NOSIGNAL)
    give_up = None
    while True:
        try:
            if answers := connection.read():
                return answers[0]
        except BlockingIOError:  # after a second
            give_up = give_up or max(deadline, time.monotonic() - 1) + ANSWER_GRACE
            if time.monotonic() > give_up:
                raise TimeoutError("it does not answer") from None
