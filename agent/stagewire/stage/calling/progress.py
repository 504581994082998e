"""Passing a request's progress to its `on_progress`, which may be slow, and holds nothing up."""

from __future__ import annotations

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable
from typing import Any

from stagewire import codec
from stagewire.core import Client, Driver, Latch, run
from stagewire.protocol.notices import ProgressUpdate
from stagewire.stage.metadata import decode_small

log = logging.getLogger("stagewire")

_SETTLE_SECONDS = 0.1  # how long a request's end waits for the last update to be handled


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
        self._numbers: dict[int, int] = {}  # these two by a handler's run, of its latest update
        self._unread: dict[int, bytes] = {}
        self._idle: Latch | None = None  # while some are being passed on

    def add(self, update: ProgressUpdate) -> None:
        with self._lock:
            if update.number <= self._numbers.get(update.run, 0):
                return
            self._numbers[update.run], self._unread[update.run] = update.number, update.data
            if self._idle:
                return
            self._idle = Latch()
        if self._loop is None:
            work = self._pass_on(lambda: self._client.blocking)
            threading.Thread(target=run, args=(work,), daemon=True).start()
        elif not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._pass_on(self._client.on_loop), self._loop)

    async def settle(self, io: Driver) -> None:
        if idle := self._idle:
            await io.wait_until_set(idle, _SETTLE_SECONDS)

    async def _pass_on(self, driver: Callable[[], Driver]) -> None:
        io = driver()
        while (data := self._next()) is not None:
            try:
                is_light = codec.is_light_payload(memoryview(data))
                value = decode_small(data) if is_light else await io.offload(decode_small, data)
                if inspect.isawaitable(outcome := self._callback(value)):
                    await outcome
            except Exception:
                log.exception("on_progress failed; its request goes on")

    def _next(self) -> bytes | None:
        with self._lock:
            if self._unread:
                return self._unread.pop(next(iter(self._unread)))
            idle, self._idle = self._idle, None
        if idle:
            idle.set()
        return None
