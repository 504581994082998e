"""The state of one wire: its drivers, its events, and its transfers in flight."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from stagewire.core.blocking import BlockingDriver, run
from stagewire.core.driver import Driver
from stagewire.core.events import Events
from stagewire.core.forks import reset_after_fork
from stagewire.core.onesided.edges import EngineEnd
from stagewire.core.session import Session
from stagewire.core.transfer import Transfer
from stagewire.devices.streams import current_side_streams
from stagewire.protocol import local

T = TypeVar("T")

log = logging.getLogger("stagewire")

_EXIT_SECONDS = 5.0  # how long a program's exit waits for the puts that it has started


class Client:
    """It does no I/O until an operation is run."""

    def __init__(self, socket: Path, rank: int = 0) -> None:
        self.socket = socket
        self.session = Session(socket, rank)
        self.blocking: Driver = BlockingDriver(self.session)
        self.events = Events(self.session)
        self.puts: dict[tuple[str, str], list[Transfer]] = {}  # in flight, by stage and key
        self._puts_lock = threading.RLock()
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

    def start(self, operation: Callable[[Driver], Awaitable[Any]], transfer: Transfer) -> Transfer:
        """The same, for an operation that commits `transfer` before it has any effect."""
        streams = current_side_streams()

        async def run_transfer(io: Driver) -> None:
            try:
                for stream in streams:
                    await io.offload(stream.synchronize)
                result = await operation(io)
            except Exception as error:  # noqa: BLE001  (the transfer raises it)
                if transfer.commit():
                    transfer.set_exception(error.with_traceback(None))
            else:
                if transfer.commit():
                    transfer.set_result(result)
            finally:
                transfer.commit()

        if transfer.is_put:
            with self._puts_lock:
                self.puts.setdefault((transfer.stage, transfer.key), []).append(transfer)
        task = weakref.ref(self.spawn(run_transfer))
        transfer.add_done_callback(lambda ended: self._transfer_ended(ended, task()))
        if transfer.is_put:
            _sending.add(self)
            _wait_for_puts_at_exit()
        return transfer

    def puts_of(self, stage: str, key: str) -> list[Transfer]:
        """The puts of this key that are in flight, oldest first."""
        return list(self.puts.get((stage, key), ()))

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

    async def finish_puts(self, io: Driver, deadline: float) -> list[Transfer]:
        """Wait for the puts in flight. Returns the ones that are not done by the deadline."""
        with self._puts_lock:
            puts = [put for each in self.puts.values() for put in each]
        for put in puts:
            await io.wait(put, deadline - time.monotonic())
        return [put for put in puts if not put.done()]

    async def close(self, io: Driver) -> None:
        """Calls and transfers in progress end with AgentUnavailable."""
        if not self.is_closed:
            await self.events.flush(io)
        self.session.close()
        await io.sleep(0)  # for this loop to close its connection

    def after_fork(self) -> None:
        self.events.after_fork()
        self.puts, self._puts_lock = {}, threading.RLock()

    def _transfer_ended(self, transfer: Any, task: Future[None] | None) -> None:
        if task and transfer.cancelled():
            task.cancel()
            transfer.commit()  # which `concurrent.futures.wait` needs to see
        with self._puts_lock:
            if transfer in (puts := self.puts.get(name := (transfer.stage, transfer.key), [])):
                puts.remove(transfer)
                if not puts:
                    del self.puts[name]


_sending: weakref.WeakSet[Client] = weakref.WeakSet()


@cache
def _wait_for_puts_at_exit() -> None:
    """`atexit` would be too late, as the copying threads have been stopped by then."""
    threading._register_atexit(_finish_all_puts)  # type: ignore[attr-defined]


def _finish_all_puts() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for client in list(_sending):
        for transfer in run(client.finish_puts(client.blocking, deadline)):
            log.error("exiting with the put of %r to %s unsent", transfer.key, transfer.stage)
