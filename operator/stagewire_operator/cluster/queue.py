"""A work queue: requests for a key coalesce, and one key's work never delays another's."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from stagewire_operator.cluster.kube import ApiError
from stagewire_operator.cluster.metrics import FAILED_PASSES

K = TypeVar("K", bound=Hashable)

log = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 0.25, 10.0


class WorkQueue(Generic[K]):
    def __init__(self, work: Callable[[K], Awaitable[float | None]]) -> None:
        """`work` returns the seconds until it should run again, or None to wait for `add`."""
        self._work = work
        self._workers: dict[K, tuple[asyncio.Task[None], asyncio.Event]] = {}

    def add(self, key: K) -> None:
        if key not in self._workers:
            queued = asyncio.Event()
            self._workers[key] = asyncio.create_task(self._run(key, queued)), queued
        self._workers[key][1].set()

    async def close(self) -> None:
        tasks = [task for task, _ in self._workers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, key: K, queued: asyncio.Event) -> None:
        retry = _FIRST_RETRY
        while True:
            queued.clear()
            try:
                delay, retry = await self._work(key), _FIRST_RETRY
            except Exception as error:
                FAILED_PASSES.inc()
                is_bug = not isinstance(error, ApiError)
                log.warning("%s: %s; trying again in %gs", key, error, retry, exc_info=is_bug)
                await asyncio.sleep(retry)  # even if queued: a server that says 429 means it
                delay, retry = 0.0, min(2 * retry, _LONGEST_RETRY)
            if delay is None and not queued.is_set():
                del self._workers[key]
                return
            timer = asyncio.get_running_loop().call_later(delay or 0, queued.set)
            await queued.wait()
            timer.cancel()
