"""Transfers in vLLM's own log and /metrics. The scheduler counts each request once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from stagewire.protocol.figures import LATENCY_BOUNDS
from stagewire.units import MiB
from stagewire.vllm.jobs import EVENTS

_DIRECTIONS = "sent", "received"


@dataclass
class Stats(KVConnectorStats):
    """`data` has each transfer's bytes and seconds by direction, and the reason for each miss."""

    def transferred(self, direction: str, size: int, seconds: float) -> None:
        self.data.setdefault(direction, []).append((size, seconds))

    def missed(self, reason: str) -> None:
        self.data.setdefault("recomputed", []).append(reason)

    def reset(self) -> None:
        self.data: dict[str, list[Any]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Stats) -> Stats:
        names = {*self.data, *other.data}
        return Stats({n: [*self.data.get(n, ()), *other.data.get(n, ())] for n in names})

    def reduce(self) -> dict[str, float]:
        summary: dict[str, float] = {}
        for direction in filter(self.data.get, _DIRECTIONS):
            sizes, seconds = zip(*self.data[direction], strict=True)
            summary[direction] = len(sizes)
            summary[f"MiB {direction}"] = round(sum(sizes) / MiB, 1)
            summary[f"mean ms {direction}"] = round(1000 * sum(seconds) / len(seconds), 1)
        return summary | {"recomputed": len(self.data.get("recomputed", ()))}


class PromMetrics(KVConnectorPromMetrics):
    def __init__(
        self, vllm_config: Any, types: Any, labels: list[str], by_engine: dict[int, list[object]]
    ) -> None:
        super().__init__(vllm_config, types, labels, by_engine)
        self._bytes = self._counter_cls(
            "vllm:stagewire_kv_bytes", "Bytes of KV cache transferred.", [*labels, "direction"]
        )
        self._seconds = self._histogram_cls(
            "vllm:stagewire_kv_transfer_seconds",
            "From scheduling a request's transfer until the scheduler hears of its end.",
            [*labels, "direction"],
            buckets=LATENCY_BOUNDS,
        )
        self._recomputed = self._counter_cls(
            "vllm:stagewire_recomputed_requests",
            "Requests whose KV cache did not come, so that decode computed the prompt.",
            [*labels, "reason"],
        )
        for values in by_engine.values():  # so that an alert sees the first one as an increase
            for reason in EVENTS:
                self._recomputed.labels(*values, reason)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        values = self.per_engine_labelvalues[engine_idx]
        for direction in _DIRECTIONS:
            for size, seconds in transfer_stats_data.get(direction, ()):
                self._bytes.labels(*values, direction).inc(size)
                self._seconds.labels(*values, direction).observe(seconds)
        for reason in transfer_stats_data.get("recomputed", ()):
            self._recomputed.labels(*values, reason).inc()
