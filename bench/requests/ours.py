"""Stagewire's programs, all with default options but for the batch size."""

import asyncio
import random
import runpy
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

import stagewire
from bench.requests.load import STAGES, Load
from dev import ROOT
from stagewire.units import MiB

BATCH = 16
SERVICE_SECONDS = 0.02
_PROMPT_TOKENS = 8
_LARGE = 16 * MiB


def _in_background(handler: Callable[[Any], Any], **options: Any) -> None:
    threading.Thread(target=stagewire.Stage(handler, **options).run, daemon=True).start()


def serve(index: int) -> None:
    def last(request: stagewire.Request) -> Any:
        count = request.payload.get("tokens")
        return request.payload if count is None else (token for token in range(count))

    _in_background(last if index == STAGES else lambda request: request.payload)


class Front(Load):
    def __init__(self) -> None:
        super().__init__()
        self._caller = stagewire.AsyncCaller()
        self._large = np.random.default_rng(0).integers(256, size=_LARGE, dtype=np.uint8)

    async def ask(self, request: dict[str, Any]) -> Any:
        return (await (await self._caller.submit(request)).result()).value

    async def stream(self, request: dict[str, Any]) -> AsyncIterator[int]:
        async for result in await self._caller.submit(request):
            yield result.value

    def large(self, count: int) -> list[float]:
        def ask(value: dict[str, Any]) -> Any:
            return self.loop.run_until_complete(self.ask(value))

        return _time_large(ask, self._large, count)

    def queued(self, count: int, size: int) -> float:
        """The seconds for so many requests, submitted at once."""
        began, request = time.monotonic(), {"data": bytes(size), "tokens": 0}
        self.loop.run_until_complete(asyncio.gather(*(self.ask(request) for _ in range(count))))
        return time.monotonic() - began

    def sessions(self, sessions: int, count: int, per_second: float) -> tuple[float, int]:
        """The share of requests on their session's usual replica, and how many replicas served."""
        served: dict[int, Counter[str]] = defaultdict(Counter)

        async def ask(session: int, delay: float) -> None:
            await asyncio.sleep(delay)
            call = await self._caller.submit(affinity=f"user-{session}")
            served[session][(await call.result()).value] += 1

        delays = np.cumsum([random.expovariate(per_second) for _ in range(count)])
        asks = (ask(random.randrange(sessions), delay) for delay in delays)
        self.loop.run_until_complete(asyncio.gather(*asks))
        usual = sum(max(replicas.values()) for replicas in served.values())
        return usual / count, len(set().union(*served.values()))

    def prompts_per_second(self, count: int, expected: list[int]) -> float:
        began = time.monotonic()
        asks = (self.ask({"prompt": prompt}) for prompt in _prompts(count))
        tokens = self.loop.run_until_complete(asyncio.gather(*asks))
        seconds = time.monotonic() - began
        if tokens != expected:
            raise AssertionError("the model's answers differ through Stagewire")
        return count / seconds


class BareHop:
    """One of four `put` → `get` hops round a ring."""

    def __init__(self, index: int) -> None:
        self._wire = stagewire.connect()
        self._before, self._after = (f"s{(index + step) % (STAGES + 1)}" for step in (-1, 1))
        self._large = np.random.default_rng(0).integers(256, size=_LARGE, dtype=np.uint8)
        if index:
            threading.Thread(target=self._pass_on, daemon=True).start()

    def large(self, count: int) -> list[float]:
        def ask(value: dict[str, Any]) -> Any:
            self._wire.put(self._after, "k", value)
            return self._wire.get(self._before, "k")

        return _time_large(ask, self._large, count)

    def _pass_on(self) -> None:
        while True:
            self._wire.put(self._after, "k", self._wire.get(self._before, "k", timeout=None))


def _time_large(ask: Callable[[dict[str, Any]], Any], data: Any, count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        began = time.monotonic()
        answer = ask({"data": data})
        seconds.append(time.monotonic() - began)
        if not np.array_equal(answer["data"], data):
            raise AssertionError("a request came back changed")
        del answer
    return seconds


def serve_sessions(name: str) -> None:
    def handle(request: stagewire.Request) -> str:
        time.sleep(SERVICE_SECONDS)
        return name

    _in_background(handle)


def load_model() -> Any:
    return runpy.run_path(str(ROOT / "examples/chat/model.py"))["load_model"]()


class Model:
    """The chat example's model, which gives the next token of each prompt."""

    def __init__(self, batch_size: int) -> None:
        self._model = load_model()
        self._batch_size = batch_size
        if batch_size > 1:
            _in_background(self._handle, batch_size=batch_size, batch_wait=0.01)
        else:
            _in_background(lambda request: self._handle([request])[0])

    def directly(self, count: int) -> tuple[float, list[int]]:
        """Prompts per second with no Stagewire, and their tokens."""
        prompts, size, began = _prompts(count), self._batch_size, time.monotonic()
        batches = (prompts[start : start + size] for start in range(0, count, size))
        tokens = [token for batch in batches for token in self._next_tokens(batch)]
        return count / (time.monotonic() - began), tokens

    def _handle(self, requests: list[stagewire.Request]) -> list[int]:
        return self._next_tokens([request.payload["prompt"] for request in requests])

    def _next_tokens(self, prompts: list[list[int]]) -> list[int]:
        import torch

        output = self._model(torch.tensor(prompts), logits_to_keep=1, use_cache=False)
        return list(output.logits[:, -1].argmax(-1).tolist())


def _prompts(count: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(100, 40_000), k=_PROMPT_TOKENS) for _ in range(count)]
