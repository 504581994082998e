"""`ai-dynamo-runtime`, with file discovery and TCP. Each stage calls the next, and relays."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from typing import Any

import uvloop
from dynamo.runtime import DistributedRuntime

from bench.requests.load import STAGES, Load


def _discard_log() -> None:
    """It logs a line for each request, whatever its level."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def serve(index: int) -> None:
    _discard_log()
    threading.Thread(target=uvloop.run, args=(_serve(index),), daemon=True).start()


async def _serve(index: int) -> None:
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    onward = await _client(runtime, index + 1) if index < STAGES else None

    async def handle(request: dict[str, Any]) -> AsyncIterator[Any]:
        if onward:
            async for answer in await onward.round_robin(request):
                yield answer.data()
        elif "tokens" in request:
            for token in range(request["tokens"]):
                yield token
        else:
            yield request

    await runtime.endpoint(f"bench.s{index}.generate").serve_endpoint(handle)


async def _client(runtime: Any, index: int) -> Any:
    client = await runtime.endpoint(f"bench.s{index}.generate").client()
    await client.wait_for_instances()
    return client


class Front(Load):
    def __init__(self) -> None:
        super().__init__()
        _discard_log()
        self._first = self.loop.run_until_complete(self._connect())

    async def ask(self, request: dict[str, Any]) -> Any:
        (answer,) = [each.data() async for each in await self._first.round_robin(request)]
        return answer

    async def stream(self, request: dict[str, Any]) -> AsyncIterator[int]:
        async for answer in await self._first.round_robin(request):
            yield answer.data()

    async def _connect(self) -> Any:
        self._runtime = DistributedRuntime(self.loop, "file", "tcp")
        return await _client(self._runtime, 1)
