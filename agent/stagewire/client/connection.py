"""Connections to the agent: one for each call in progress, so no thread waits on another."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from stagewire.client import forks
from stagewire.client.mapping import Interrupted, Mapping
from stagewire.errors import AgentUnavailable, ProtocolError
from stagewire.protocol import VERSION
from stagewire.protocol.framing import FrameReader, frame
from stagewire.protocol.local import Failure, Hello, Reply, Request, Welcome
from stagewire.protocol.versions import with_current_advice
from stagewire.units import KiB

R = TypeVar("R")
T = TypeVar("T")

_ANSWER_GRACE = 5.0  # the agent keeps a call's deadline; this long past it, the agent is stuck
_FOR_EVER = 1e9
MOST_IDLE = 256  # connections kept after a burst of calls
_RETRY_DELAYS = (0.005, 0.25)  # the first and the longest
_READ_SIZE = 120 * KiB  # more would be allocated by mapping fresh pages
_ONE_DESCRIPTOR = socket.CMSG_LEN(struct.calcsize("i"))
_ONE_SECOND = struct.pack("ll", 1, 0)


class Refused(Exception):
    """The agent answered with a failure, and the connection is fit for the next call."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Connection:
    welcome: Welcome
    pool: Mapping

    def __init__(self) -> None:
        self.deadline = 0.0
        self._descriptors: list[int] = []
        self._reader = FrameReader[Reply](Reply)
        self._unread: list[Reply] = []
        self._socket = socket.socket(socket.AF_UNIX)
        self._receive: Callable[[], bytes] = partial(self._socket.recv, _READ_SIZE)
        self._socket.settimeout(None)
        # The kernel's timeouts cost no extra call, and so no extra wait for the GIL.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _ONE_SECOND)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _ONE_SECOND)
        weakref.finalize(self, self._socket.close).atexit = False

    def open(self, path: Path) -> None:
        self._socket.connect(str(path))
        try:
            self.welcome = self.expect(Hello(VERSION), Welcome)
        except Refused as refused:
            refused.failure.reason = with_current_advice(refused.failure.reason)
            raise
        self.pool = Mapping.open(path.parent, self.welcome.pool_id)
        if self.welcome.descriptors:
            self._receive = partial(_receive_with_descriptors, self._socket, self._descriptors)

    @property
    def time_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def ask(self, request: Request) -> Reply:
        self._socket.sendall(frame(request), socket.MSG_NOSIGNAL)
        return self._answer()

    async def ask_async(self, request: Request) -> Reply:
        import asyncio  # only a program that uses it pays for loading it

        self._socket.sendall(frame(request), socket.MSG_NOSIGNAL)
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        readable: asyncio.Future[bool] = loop.create_future()

        def wake(is_readable: bool) -> None:
            if not readable.done():
                readable.set_result(is_readable)

        loop.add_reader(descriptor, wake, True)
        patience = min(self.time_left + _ANSWER_GRACE, _FOR_EVER)
        timer = loop.call_later(patience, wake, False)
        try:
            if not await readable:
                raise TimeoutError("it does not answer")
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)
        return self._answer()

    def _answer(self) -> Reply:
        replies, give_up = self._unread, None
        while not replies:
            try:
                data = self._receive()
            except BlockingIOError:  # after a second
                give_up = give_up or max(self.deadline, time.monotonic() - 1) + _ANSWER_GRACE
                if time.monotonic() > give_up:
                    raise TimeoutError("it does not answer") from None
                continue
            if not data:
                raise ConnectionError("it closed the connection")
            replies += self._reader.feed(data)
        if isinstance(reply := replies.pop(0), Failure):
            raise Refused(reply)
        return reply

    def expect(self, request: Request, kind: type[R]) -> R:
        return expected(self.ask(request), kind)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """The one that came with the last reply."""
        if not self._descriptors:
            raise ProtocolError("a shared payload came without its descriptor; raise `ulimit -n`")
        descriptor = self._descriptors.pop()
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def interrupt(self) -> None:
        """End the call that another thread is making."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def _receive_with_descriptors(connection: socket.socket, descriptors: list[int]) -> bytes:
    data, extras, _, _ = connection.recvmsg(_READ_SIZE, _ONE_DESCRIPTOR, socket.MSG_CMSG_CLOEXEC)
    for _, _, numbers in extras:
        descriptors += memoryview(numbers).cast("i")
    return data


def expected(reply: Reply, kind: type[R]) -> R:
    if not isinstance(reply, kind):
        raise ProtocolError(f"the agent sent {type(reply).__name__}, not {kind.__name__}")
    return reply


class Connections:
    """Runs calls, and repeats those that an agent's restart interrupts."""

    welcome: Welcome  # these two as of the latest connection
    pool: Mapping

    def __init__(self, path: Path) -> None:
        self.path = path
        self._closed = threading.Event()
        self._all: set[Connection] = set()
        self._idle: list[Connection] = []
        forks.registered.add(self)

    def call(self, timeout: float, step: Callable[[Connection], T]) -> T:
        """Run `step` on a connection of its own."""
        deadline, delay = time.monotonic() + timeout, 0.0
        while True:
            reused = bool(self._idle)  # one from before a restart fails, and proves nothing
            try:
                connection, reusable = self._check_out(deadline), False
                try:
                    result = step(connection)
                    reusable = True
                    return result
                except Refused:
                    reusable = True
                    raise
                finally:
                    self._check_in(connection, reusable)
            except (Refused, OSError, Interrupted) as error:
                delay = self._pause_after(error, reused, deadline, delay)
            self._closed.wait(delay)

    async def call_async(self, timeout: float, step: Callable[[Connection], Awaitable[T]]) -> T:
        import asyncio

        deadline, delay = time.monotonic() + timeout, 0.0
        while True:
            reused = bool(self._idle)
            try:
                connection, reusable = self._check_out(deadline), False
                try:
                    result = await step(connection)
                    reusable = True
                    return result
                except Refused:
                    reusable = True
                    raise
                finally:
                    self._check_in(connection, reusable)
            except (Refused, OSError, Interrupted) as error:
                delay = self._pause_after(error, reused, deadline, delay)
            await asyncio.sleep(delay)

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        self._closed.set()
        for connection in self._all.copy():
            connection.interrupt()
        while idle := self._pop_idle():
            self._drop(idle)

    def _pause_after(self, error: Exception, reused: bool, deadline: float, last: float) -> float:
        """How long to wait before the next attempt. Raises if there is to be none."""
        if isinstance(error, Refused):
            raise error.failure.error() from None
        if self._closed.is_set():
            raise AgentUnavailable("the wire is closed") from None
        if reused and not isinstance(error, TimeoutError):
            return 0.0
        if (left := deadline - time.monotonic()) <= 0:
            raise AgentUnavailable(
                f"no agent at {self.path} ({str(error) or 'it restarted'});"
                " see the log of the pod's stagewire-agent container"
            ) from None
        return min(max(2 * last, _RETRY_DELAYS[0]), _RETRY_DELAYS[1], left)

    def _check_out(self, deadline: float) -> Connection:
        connection = (idle := self._pop_idle()) or Connection()
        connection.deadline = deadline
        if idle is None:
            self._all.add(connection)
            try:
                if self._closed.is_set():
                    raise Interrupted
                connection.open(self.path)
            except BaseException:
                self._drop(connection)
                raise
            self.welcome, self.pool = connection.welcome, connection.pool
        return connection

    def _check_in(self, connection: Connection, reusable: bool) -> None:
        if reusable and len(self._idle) < MOST_IDLE and not self._closed.is_set():
            self._idle.append(connection)
        else:
            self._drop(connection)  # which tells the agent that the call is off

    def _pop_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _drop(self, connection: Connection) -> None:
        self._all.discard(connection)
        connection.close()

    def forget_parent(self) -> None:
        was_closed, self._closed = self._closed.is_set(), threading.Event()
        if was_closed:
            self._closed.set()
        self._idle.clear()
        for connection in self._all.copy():
            self._drop(connection)
