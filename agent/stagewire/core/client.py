"""The state of one wire: its drivers, its events, and its transfers in flight."""

from __future__ import annotations

import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from stagewire.core.background import Transfers
from stagewire.core.blocking import BlockingDriver, run
from stagewire.core.driver import Driver
from stagewire.core.events import Events
from stagewire.core.forks import reset_after_fork
from stagewire.core.onesided.edges import EngineEnd
from stagewire.core.ordering import KeyOrder
from stagewire.core.pinning import pin_for
from stagewire.core.session import Session
from stagewire.protocol import local

T = TypeVar("T")

_ENDING_SECONDS = 5.0  # how long `close` waits for a transfer that is in the middle of its copy


class Client:
    """It does no I/O until an operation is run."""

    def __init__(self, socket: Path, rank: int = 0) -> None:
        self.socket = socket
        self.session = Session(socket, rank)
        self.blocking: Driver = BlockingDriver(self.session)
        self.events = Events(self.session)
        self.order = KeyOrder()
        self.transfers = Transfers(self.session, self.order)
        weakref.finalize(self, self.session.close).atexit = False
        reset_after_fork(self)

    @property
    def welcome(self) -> local.Welcome:
        """What the agent has said of this pod."""
        return self.session.welcome

    @property
    def token(self) -> int:
        """The wire's presence lock."""
        return self.session.token

    @property
    def is_closed(self) -> bool:
        return self.session.closed.is_set()

    @property
    def changes(self) -> int:
        """A count that changes when a key that was polled may have arrived."""
        return self.session.pool.watches.changes

    def wait_for_change(self, seen: int, deadline: float) -> None:
        """Block until `changes` is no longer `seen`. It may return early."""
        self.session.pool.futex.wait(lambda: self.changes != seen, deadline)

    def end_waits(self) -> None:
        """Have those calls return now."""
        self.session.pool.futex.wake()

    def add_presence(self) -> int:
        """A token that the agent sees as alive until `end_presence`, or the wire's end."""
        return self.session.add_presence()

    def end_presence(self, token: int) -> None:
        self.session.end_presence(token)

    def on_loop(self) -> Driver:
        """The driver for the running event loop."""
        import asyncio

        from stagewire.core import event_loop

        return event_loop.driver_for(self.session, asyncio.get_running_loop())

    def call(self, request: local.Request, timeout: float) -> local.Reply:
        """One blocking request. A Failure is raised."""
        reply = run(self.blocking.ask(request, time.monotonic() + timeout))
        if isinstance(reply, local.Failure):
            raise reply.error()
        return reply

    def spawn(self, operation: Callable[[Driver], Awaitable[T]]) -> Future[T]:
        """Run it on the progress thread. Cancelling the result cancels it."""
        from stagewire.core import event_loop

        return event_loop.in_background(self.session, operation)

    def prepare_for(self, tensor: Any) -> None:
        """Do now the slow set-up that the first copy to or from this tensor's device would."""
        pin_for(self.session.pool, tensor)

    def engine(self, role: str, stage: str) -> EngineEnd | None:
        """The one-sided engine of this end of an edge, if it has one."""
        return EngineEnd.find(self.session, role, stage)

    def try_engine(self, kind: str) -> None:
        """Start a separate engine, and make one read with it. Raises if that does not work."""
        from stagewire.core.onesided.selftest import try_engine

        try_engine(self.socket.parent, self.welcome, kind)

    def stop_engines(self) -> None:
        """Drain and stop all of this process's engines on this agent's edges."""
        from stagewire.core.onesided.context import EngineContext

        EngineContext.stop_all(self.welcome.pool_id)

    async def close(self, io: Driver) -> None:
        """Calls and transfers in progress end with AgentUnavailable."""
        if not self.is_closed:
            await self.events.flush(io)
        self.session.close()
        await self.transfers.wait(io, _ENDING_SECONDS, only_puts=False)
        await io.sleep(0)  # for this loop to close its connection

    def after_fork(self) -> None:
        self.events.after_fork()
