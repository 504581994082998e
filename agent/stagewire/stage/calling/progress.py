"""Passing a request's progress to its `on_progress`, which may be slow, and holds nothing up."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from stagewire import codec
from stagewire.core import Client, Driver, Latch, run
from stagewire.protocol.notices import ProgressUpdate
from stagewire.stage.metadata import decode_small

log = logging.getLogger("stagewire")

_SETTLE_SECONDS = 0.1  # how long a request's end waits for the last update to be handled
_AWAIT_SECONDS = 0.5  # for a large update that something later has overtaken


class ProgressReceiver:
    """It calls back on the event loop of an asyncio `submit`, or else on a thread of its own."""

    def __init__(self, client: Client, io: Driver, callback: Callable[[Any], object]) -> None:
        if not callable(callback) or (io.blocks and inspect.iscoroutinefunction(callback)):
            raise TypeError(
                f"on_progress is a function, which only an AsyncCaller awaits; got {callback!r:.80}"
            )
        self._client, self._callback = client, callback
        self._loop = None if io.blocks else asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._numbers: dict[int, int] = {}  # these three by a handler's run, of its latest update
        self._unread: dict[int, bytes | None] = {}  # in order; None while it is awaited
        self._awaited: dict[int, tuple[int, float]] = {}  # its number, and until when
        self._came = Latch()
        self._idle: Latch | None = None  # while some are being passed on

    def add(self, updates: Sequence[ProgressUpdate]) -> None:
        """They are passed on in this order."""
        with self._lock:
            for update in updates:
                if update.number > self._numbers.get(update.run, 0):
                    self._add(update)
            if self._idle or not self._unread:
                return
            self._idle = Latch()
        if self._loop is None:
            work = self._pass_on(lambda: self._client.blocking)
            threading.Thread(target=run, args=(work,), daemon=True).start()
        elif not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._pass_on(self._client.on_loop), self._loop)

    def add_if_awaited(self, update: ProgressUpdate) -> None:
        if update.run in self._awaited:
            self.add([update])

    async def settle(self, io: Driver) -> None:
        if idle := self._idle:
            await io.wait_until_set(idle, _SETTLE_SECONDS + _AWAIT_SECONDS * bool(self._awaited))

    def _add(self, update: ProgressUpdate) -> None:
        number, until = self._awaited.pop(update.run, (0, time.monotonic() + _AWAIT_SECONDS))
        if update.data is None:
            self._unread.setdefault(update.run, None)
        else:
            self._numbers[update.run], self._unread[update.run] = update.number, update.data
            self._came.set()
        if update.data is None or update.number < number:
            self._awaited[update.run] = max(number, update.number), until

    async def _pass_on(self, driver: Callable[[], Driver]) -> None:
        io = driver()
        while (data := await self._next(io)) is not None:
            try:
                is_light = codec.is_light_payload(memoryview(data))
                value = decode_small(data) if is_light else await io.offload(decode_small, data)
                if inspect.isawaitable(outcome := self._callback(value)):
                    await outcome
            except Exception:
                log.exception("on_progress failed; its request goes on")

    async def _next(self, io: Driver) -> bytes | None:
        while True:
            with self._lock:
                if not self._unread:
                    idle, self._idle = self._idle, None
                    break
                handler, data = next(iter(self._unread.items()))
                number, until = self._awaited.get(handler, (0, 0.0))
                if (left := until - time.monotonic()) > 0:
                    self._unread[handler], self._came = None, (came := Latch())
                else:  # one that is still to come would be out of order
                    self._numbers[handler] = max(number, self._numbers.get(handler, 0))
                    del self._unread[handler]
                    self._awaited.pop(handler, None)
            if data is not None:
                return data
            if left > 0:
                await io.wait_until_set(came, left)
        if idle:
            idle.set()
        return None
