"""A bound on requests in progress that no hung request can use up.

Each takes a TLS connection, which costs about 300 KiB. But one that is slow, as when an admission
webhook hangs, must not hold up other pipelines' requests, so it counts only for a moment.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

_COUNTS_SECONDS = 1.0


class Throttle:
    def __init__(self, places: int) -> None:
        self._places = asyncio.Semaphore(places)

    @contextlib.asynccontextmanager
    async def __call__(self) -> AsyncIterator[None]:
        await self._places.acquire()
        with contextlib.ExitStack() as place:
            place.callback(self._places.release)
            timer = asyncio.get_running_loop().call_later(_COUNTS_SECONDS, place.close)
            place.callback(timer.cancel)
            yield
