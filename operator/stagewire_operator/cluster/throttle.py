"""A limit on concurrent API requests, which hung requests cannot exhaust.

Each request takes a TLS connection, which costs about 300 KiB. But a slow one, as when an admission
webhook hangs, must not hold up other pipelines, so it gives up its slot after a second.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

_LONGEST_HOLD_SECONDS = 1.0


class Throttle:
    def __init__(self, slots: int) -> None:
        self._slots = asyncio.Semaphore(slots)

    @contextlib.asynccontextmanager
    async def __call__(self) -> AsyncIterator[None]:
        await self._slots.acquire()
        with contextlib.ExitStack() as slot:
            slot.callback(self._slots.release)
            timer = asyncio.get_running_loop().call_later(_LONGEST_HOLD_SECONDS, slot.close)
            slot.callback(timer.cancel)
            yield
