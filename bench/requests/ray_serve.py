"""Ray Serve, through deployment handles. Each stage calls the next, and relays its answer."""

from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve

from bench.requests.load import AT_ONCE, STAGES, Load


class _Stage:
    def __init__(self, onward: Any) -> None:
        self._onward = onward
        self._streaming = onward and onward.options(stream=True)

    async def ask(self, request: dict[str, Any]) -> Any:
        return await self._onward.ask.remote(request) if self._onward else request

    async def stream(self, request: dict[str, Any]) -> AsyncIterator[int]:
        if self._onward:
            async for token in self._streaming.stream.remote(request):
                yield token
        else:
            for token in range(request["tokens"]):
                yield token


class Front(Load):
    def __init__(self, folder: str) -> None:
        super().__init__()
        ray.init(
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            include_dashboard=False,
            log_to_driver=False,
            logging_level="ERROR",
            object_store_memory=256 << 20,
        )
        serve.start(proxy_location="Disabled")
        application = None
        for index in range(STAGES, 0, -1):
            deployment = serve.deployment(
                name=f"s{index}",
                max_ongoing_requests=2 * AT_ONCE,
                ray_actor_options={"num_cpus": 0},
                logging_config={"enable_access_log": False},
            )
            application = deployment(_Stage).bind(application)
        self._first = serve.run(application, route_prefix=None)
        self._streaming = self.loop.run_until_complete(self._streaming_handle())

    async def ask(self, request: dict[str, Any]) -> Any:
        return await self._first.ask.remote(request)

    async def stream(self, request: dict[str, Any]) -> AsyncIterator[int]:
        async for token in self._streaming.stream.remote(request):
            yield token

    async def _streaming_handle(self) -> Any:
        """It must be made on the loop that uses it."""
        return self._first.options(stream=True)

    def close(self) -> None:
        ray.shutdown()
