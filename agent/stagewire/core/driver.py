"""All the I/O that an operation may do. `blocking` and `event_loop` each implement it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

from stagewire.core.latch import Latch
from stagewire.core.session import Session
from stagewire.errors import AgentUnavailable, ProtocolError
from stagewire.protocol.local import Failure, Reply, Request

T = TypeVar("T")

ANSWER_GRACE = 5.0  # the agent keeps a call's deadline; this long past it, the agent is stuck
_FIRST_RETRY, LONGEST_RETRY = 0.005, 0.25


class StaleConnection(ConnectionError):
    """A connection that had worked has ended. The agent may be back, so retry at once."""


class Driver(ABC):
    blocks: bool  # if it does, nothing is gained by offloading
    # Entered before locking a lease whose copy is offloaded, as each lock slows the pod's others.
    copy_turn: AbstractAsyncContextManager[Any] = nullcontext()

    def __init__(self, session: Session) -> None:
        self.session = session

    async def ask(self, request: Request, deadline: float) -> Reply:
        """The agent's reply, which may be a Failure. It is asked again if it restarts.

        A request's own `timeout` is set from the deadline. Raises AgentUnavailable.
        """
        delay, has_timeout = _FIRST_RETRY, hasattr(request, "timeout")
        while True:
            if has_timeout:
                request.timeout = max(0.0, deadline - time.monotonic())  # type: ignore[union-attr]
            try:
                return await self.exchange(request, deadline)
            except OSError as error:
                if self.session.closed.is_set():
                    raise AgentUnavailable("the wire is closed") from None
                if isinstance(error, StaleConnection):
                    continue
                if (left := deadline - time.monotonic()) <= 0:
                    raise AgentUnavailable(
                        f"no agent at {self.session.socket} ({str(error) or 'it restarted'});"
                        " see the log of the pod's stagewire-agent container"
                    ) from None
            await self.wait_for_agent(delay, left)
            delay = min(2 * delay, LONGEST_RETRY)

    async def call(self, request: Request, timeout: float, kind: type[T]) -> T:
        """The same, for a reply of one kind. A Failure is raised."""
        reply = await self.ask(request, time.monotonic() + timeout)
        if not isinstance(reply, kind):
            raise error_in(reply)
        return reply

    def tell(self, request: Request) -> bool:
        """Send one that needs no reply, on the calls' shared connection. False if none is open."""
        return False

    @abstractmethod
    async def exchange(self, request: Request, deadline: float) -> Reply:
        """One attempt. Raises OSError."""

    @abstractmethod
    async def wait_for_agent(self, delay: float, timeout: float) -> None:
        """Until it is worth another attempt, which is likely after `delay`."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def wait(self, future: Future[Any], timeout: float) -> None:
        """Until it is done, or the time is up. It is not cancelled either way."""

    @abstractmethod
    async def wait_until_set(self, latch: Latch, timeout: float) -> None:
        """Or until the time is up."""

    @abstractmethod
    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run what would hold up an event loop. If this is cancelled, it waits for the work."""

    @abstractmethod
    async def offload_engine(self, work: Callable[..., T], *arguments: Any) -> T:
        """The same for an engine's call, which may hang. If this is cancelled, the work goes on."""

    @abstractmethod
    async def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run what the caller need not wait for. It must not raise."""


def error_in(reply: Reply) -> Exception:
    """For a reply that is not the one that was hoped for."""
    if isinstance(reply, Failure):
        return reply.error()
    return ProtocolError(f"the agent sent an unexpected {type(reply).__name__}")
