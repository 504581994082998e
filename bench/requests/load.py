"""The same load for every framework. It runs in their environments too, which lack Stagewire."""

import asyncio
import importlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

import uvloop

STAGES = 3
AT_ONCE = 64
_TEXT = "x" * 4096  # Dynamo's values are JSON


def create(module: str, name: str, *arguments: object) -> object:
    """For a peer's process, as its modules cannot be imported in ours."""
    return getattr(importlib.import_module(module), name)(*arguments)


class Load(ABC):
    """Three stages pass a request on. The last returns its text, or yields that many tokens."""

    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        asyncio.set_event_loop(self.loop)

    @abstractmethod
    async def ask(self, request: dict[str, Any]) -> Any: ...

    @abstractmethod
    def stream(self, request: dict[str, Any]) -> AsyncIterator[int]: ...

    def latencies(self, count: int) -> list[float]:
        return self.loop.run_until_complete(self._one_by_one(count))

    def requests_per_second(self, each: int) -> float:
        return AT_ONCE * each / self._seconds_for_all(self._one_by_one, each)

    def tokens_per_second(self, each: int) -> float:
        return AT_ONCE * each / self._seconds_for_all(self._read_tokens, each)

    def _seconds_for_all(self, work: Any, count: int) -> float:
        began = time.monotonic()
        self.loop.run_until_complete(asyncio.gather(*(work(count) for _ in range(AT_ONCE))))
        return time.monotonic() - began

    async def _one_by_one(self, count: int) -> list[float]:
        seconds = []
        for _ in range(count):
            began = time.monotonic()
            answer = await self.ask({"text": _TEXT})
            seconds.append(time.monotonic() - began)
            if answer != {"text": _TEXT}:
                raise AssertionError("a request came back changed")
        return seconds

    async def _read_tokens(self, count: int) -> None:
        if [token async for token in self.stream({"tokens": count})] != [*range(count)]:
            raise AssertionError("tokens were lost, or came out of order")
