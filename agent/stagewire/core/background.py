"""A wire's transfers in flight: running them, and ending them."""

from __future__ import annotations

import atexit
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from stagewire.core.blocking import BlockingDriver, run
from stagewire.core.driver import Driver
from stagewire.core.forks import reset_after_fork
from stagewire.core.ordering import KeyOrder
from stagewire.core.session import Session
from stagewire.core.threads import threads
from stagewire.core.transfer import Transfer
from stagewire.errors import StagewireError

log = logging.getLogger("stagewire")

_EXIT_SECONDS = 5.0  # how long a program's exit waits for the puts that it has started


class Transfers:
    def __init__(self, session: Session, order: KeyOrder) -> None:
        self._session, self._order = session, order
        self.after_fork()
        reset_after_fork(self)
        _of_each_wire.add(self)

    def after_fork(self) -> None:
        self._in_flight: dict[Transfer, None] = {}
        self._lock = threading.RLock()

    def start(self, operation: Callable[[Driver], Awaitable[Any]], transfer: Transfer) -> Transfer:
        """Run it on the progress thread. It must commit `transfer` before it has any effect."""
        from stagewire.core import event_loop  # only a program that needs asyncio loads it

        work = partial(self._run, operation, transfer)
        with self._lock:
            self._in_flight[transfer] = None
            if transfer.is_put:
                self._order.join((transfer.stage, transfer.key), transfer)
        task = weakref.ref(event_loop.in_background(self._session, work))
        Future.add_done_callback(transfer, partial(self._forget, task))
        return transfer

    async def wait(self, io: Driver, timeout: float, *, only_puts: bool) -> list[Transfer]:
        """For those in flight. Returns the ones that have not ended in time."""
        deadline = time.monotonic() + timeout
        transfers = [each for each in self.in_flight if each.is_put or not only_puts]
        for transfer in transfers:
            await io.wait(transfer, deadline - time.monotonic())
        return [transfer for transfer in transfers if not transfer.done()]

    @property
    def in_flight(self) -> list[Transfer]:
        with self._lock:
            return list(self._in_flight)

    def wait_for_puts(self, timeout: float) -> list[Transfer]:
        return run(self.wait(BlockingDriver(self._session), timeout, only_puts=True))

    async def _run(
        self, operation: Callable[[Driver], Awaitable[Any]], transfer: Transfer, io: Driver
    ) -> None:
        try:
            result = await operation(io)
        except Exception as error:  # noqa: BLE001  (the transfer raises it)
            if isinstance(error, StagewireError):  # their frames would keep the value alive
                error.__traceback__ = error.__context__ = None
            self._end(transfer, transfer.set_exception, error)
        else:
            self._end(transfer, transfer.set_result, result)

    def _end(self, transfer: Transfer, end: Callable[[Any], None], outcome: object) -> None:
        if transfer.commit():
            self._order.leave((transfer.stage, transfer.key), transfer)  # before it is seen done
            end(outcome)

    def _forget(self, task: weakref.ref[Future[None]], transfer: Any) -> None:
        if transfer.cancelled():
            if running := task():
                running.cancel()
            transfer.commit()  # which `concurrent.futures.wait` needs to see
            self._order.leave((transfer.stage, transfer.key), transfer)
        with self._lock:
            del self._in_flight[transfer]


_of_each_wire: weakref.WeakSet[Transfers] = weakref.WeakSet()
_reported: weakref.WeakSet[Transfer] = weakref.WeakSet()


def _finish_puts() -> None:
    """Wait for those in flight, and name each that is not sent in time."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for transfers in list(_of_each_wire):
        if any(each.is_put and each not in _reported for each in transfers.in_flight):
            for put in transfers.wait_for_puts(deadline - time.monotonic()):
                if put not in _reported:
                    _reported.add(put)
                    log.error("exiting with the put of %r to %s unsent", put.key, put.stage)


def _finish_work() -> None:
    """A thread that is still inside torch when the interpreter stops would abort the process."""
    _finish_puts()
    for transfers in list(_of_each_wire):
        for transfer in reversed(transfers.in_flight):
            transfer.cancel()
    for workers in threads().copying, threads().engines, threads().callbacks:
        workers.wait_until_idle(_EXIT_SECONDS)


atexit.register(_finish_work)
with contextlib.suppress(RuntimeError):  # the main thread has ended already
    # A child of multiprocessing runs these hooks, and not those of `atexit`.
    threading._register_atexit(_finish_puts)  # type: ignore[attr-defined]
