"""Which workers the router may still send a request to. No I/O.

A stopping worker waits for that to end. Its own queue does not show it: the router chooses decode
when it admits a request, and calls it only after prefill.
"""

from collections import Counter
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families

from stagewire.protocol.local import Server

FORGOTTEN_SECONDS = 6.0  # after its last registration; the router keeps one for up to 5

_AT_PREFILL = "vllm_router_pd_prefill_occupancy"
_FOR_DECODE = "vllm_router_pd_pending_decode_requests", "vllm_router_pd_active_decode_requests"


def address_of(server: Server) -> str:
    return (
        f"[{server.host}]:{server.port}" if ":" in server.host else f"{server.host}:{server.port}"
    )


class Workers:
    def __init__(self) -> None:
        self.open_requests = 0
        self._registered_at: dict[Server, float] = {}

    @property
    def in_use(self) -> tuple[str, ...]:
        return tuple(server.uid for server in self._registered_at)

    def registered(self, servers: Iterable[Server], now: float) -> None:
        self._registered_at |= dict.fromkeys(servers, now)

    def observe(self, metrics: str, taken_at: float) -> None:
        """`metrics` are the router's, in Prometheus's text format."""
        by_url, self.open_requests = Counter[str](), 0
        gauges = (
            line for line in metrics.splitlines() if line.startswith((_AT_PREFILL, *_FOR_DECODE))
        )
        for family in text_string_to_metric_families("\n".join(gauges)):
            for sample in family.samples:
                by_url[sample.labels["worker"]] += int(sample.value)
                self.open_requests += int(sample.value) * (sample.name in _FOR_DECODE)
        self._registered_at = {
            server: at
            for server, at in self._registered_at.items()
            if taken_at < at + FORGOTTEN_SECONDS or by_url[f"http://{address_of(server)}"]
        }
