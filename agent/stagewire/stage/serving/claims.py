"""Asking a join's sources for one request's offers, all at once, on the progress thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from stagewire import core
from stagewire.core import Delivery, Driver, Latch
from stagewire.errors import AgentUnavailable, PayloadLost, StagewireError
from stagewire.protocol.address import Address
from stagewire.protocol.local import MAX_AHEAD, Capacity
from stagewire.stage.notes import Origin


def address_of(origin: Origin) -> Address:
    """By which a request's offer is received ahead of any older ones."""
    return Address("offer", origin.id, origin.token)


class Claims:
    def __init__(self, io: Driver, origin: Origin, found: Callable[[str, Delivery], None]) -> None:
        """`found` gets each offer, held, with its sender's stage."""
        self._io, self._address, self._found = io, address_of(origin), found
        self._wanted: dict[str, int] = {}
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = Latch()

    def ask_for(self, wanted: Mapping[str, int]) -> None:
        """So many offers from each of these stages, and none from any other."""
        self._wanted = dict(wanted)
        for stage in self._asking.keys() - wanted.keys():
            self._asking.pop(stage).cancel()
        for stage in wanted:
            if stage not in self._asking or self._asking[stage].done():
                self._asking[stage] = self.spawn(self._ask(stage))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """`wait` returns when it has ended, and raises what it has."""
        self._tasks.append(task := asyncio.ensure_future(work))
        task.add_done_callback(lambda _: self.wake())
        return task

    def wake(self) -> None:
        self._changed.set()

    async def wait(self, timeout: float) -> None:
        """Until something has changed."""
        await self._io.wait_until_set(self._changed, timeout)
        self._changed, ended = Latch(), [each for each in self._tasks if each.done()]
        for task in ended:
            self._tasks.remove(task)
            if not task.cancelled():
                task.result()

    async def close(self) -> None:
        """After this, no more are found."""
        if running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running)

    async def _ask(self, stage: str) -> None:
        receiver = core.BatchReceiver(self._io, stage, self._address, hold=True)
        while self._wanted.get(stage, 0) > 0:
            try:
                found = await receiver.receive(Capacity(min(self._wanted[stage], MAX_AHEAD)))
            except PayloadLost:  # its Caller will replay the request, if it must
                continue
            except AgentUnavailable:  # the wire is closed
                await asyncio.Future()
            for each in found:
                if isinstance(each, Delivery):
                    self._wanted[stage] = self._wanted.get(stage, 1) - 1
                    self._found(stage, each)
            for each in found:
                if isinstance(each, StagewireError) and not isinstance(each, PayloadLost):
                    raise each
            self.wake()
