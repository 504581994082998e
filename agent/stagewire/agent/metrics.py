"""An agent's figures as Prometheus metrics. docs/monitoring.md lists them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, repeat

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.core import Metric

from stagewire.protocol.control import AgentConfig
from stagewire.protocol.figures import (
    BATCH_BOUNDS,
    LATENCY_BOUNDS,
    EdgeFigures,
    Figures,
    RequestFigures,
)
from stagewire.version import __version__

_POD = ["pipeline", "stage"]
_EDGE = [*_POD, "sender", "receiver", "role"]

# The kind, the name, the field of EdgeFigures, and the help.
_Row = tuple[type[Counter | Gauge], str, str, str]
_AT_BOTH_ENDS: list[_Row] = [
    (Counter, "delivered_payloads", "delivered", "Payloads that a receiving program has had."),
    (Counter, "delivered_bytes", "delivered_bytes", "The bytes of those payloads."),
    (Counter, "checksum_mismatches", "mismatches", "Payloads that came with a wrong checksum."),
    (Gauge, "pool_used_bytes", "used", "The part of the edge's budget that is in use."),
    (Gauge, "pool_budget_bytes", "budget", "The edge's budget in this pod."),
    (Gauge, "waiting_calls", "waiting", "Calls that wait for room, or for a payload."),
    (Gauge, "connected_peers", "peers", "Agents at the other end that have a link."),
]
_AT_SENDERS: list[_Row] = [
    (Gauge, "backlog_payloads", "backlog", "Payloads that no receiving program has yet."),
    (Counter, "cross_zone_bytes", "cross_zone_bytes", "Bytes delivered to another zone."),
    (Counter, "blocked_puts", "waits", "Calls that had to wait for room."),
    (Counter, "refused_puts", "refused", "Calls that ended in PoolFull."),
    (Counter, "expired_payloads", "expired", "Payloads dropped after the edge's ttl."),
    (Counter, "late_requests", "late", "Requests that passed their deadline unclaimed."),
    (Counter, "evicted_payloads", "evicted", "Evictable payloads dropped to make room."),
    (Counter, "reassigned_payloads", "repeated", "Claims passed on from a receiver that is gone."),
    (Counter, "corrupted_payloads", "corrupted", "Payloads dropped for wrong checksums."),
]
_OF_REQUESTS = [  # the name, the field of RequestFigures, and the help
    ("requests", "requests", "Requests that a handler has finished with, in any way."),
    ("request_errors", "errors", "Those that failed in this stage."),
    ("cancelled_requests", "cancelled", "Those that nobody wanted any more."),
    ("request_retries", "retries", "Those that were not on their first attempt."),
    ("replays", "replays", "Requests that a Caller sent again, as they were lost."),
]
_OUTCOMES = {  # the label, and the field
    "answered": "answered",
    "failed": "failed",
    "timeout": "timed_out",
    "cancelled": "withdrawn",
    "refused": "refused",
}


def exposition(config: AgentConfig, figures: Figures) -> bytes:
    return generate_latest(_Snapshot([config.pipeline, config.stage], figures))


@dataclass(frozen=True)
class _Snapshot:
    pod: list[str]
    figures: Figures

    def collect(self) -> Iterator[Metric]:
        pod, here, figures = self.pod, self.pod[1], self.figures
        sending = [([*pod, here, to, "sender"], end) for to, end in figures.outbound.items()]
        receiving = [([*pod, by, here, "receiver"], end) for by, end in figures.inbound.items()]
        for rows, ends in ((_AT_BOTH_ENDS, sending + receiving), (_AT_SENDERS, sending)):
            for kind, name, field, text in rows:
                family = kind(f"stagewire_{name}", text, labels=_EDGE)
                for labels, end in ends:
                    family.add_metric(labels, getattr(end, field))
                yield family
        yield _latencies(sending)
        yield from _requests(pod, figures.requests)
        for kind, name, value, text in (
            (Gauge, "queued_requests", figures.queued, "As the pod's programs report them."),
            (Gauge, "executing_requests", figures.executing, "As the pod's programs report them."),
            (Gauge, "fetching_requests", figures.fetching, "Queued ones that wait for data."),
            (Gauge, "draining", figures.draining, "1 once the pod has been told to stop."),
            (Counter, "refused_connections", figures.strangers, "Peers that were not admitted."),
        ):
            family = kind(f"stagewire_{name}", text, labels=_POD)
            family.add_metric(pod, value)
            yield family
        info = Gauge("stagewire_agent_info", "The agent's version.", labels=[*_POD, "version"])
        info.add_metric([*pod, __version__], 1)
        yield info


def _latencies(ends: list[tuple[list[str], EdgeFigures]]) -> Metric:
    text = "From put or offer until the sender hears of the delivery."
    family = Histogram("stagewire_delivery_seconds", text, labels=_EDGE)
    for labels, end in ends:
        family.add_metric(labels, _buckets(LATENCY_BOUNDS, end.latencies), end.latency_sum)
    return family


def _requests(pod: list[str], figures: RequestFigures) -> Iterator[Metric]:
    for name, field, text in _OF_REQUESTS:
        counter = Counter(f"stagewire_{name}", text, labels=_POD)
        counter.add_metric(pod, getattr(figures, field))
        yield counter
    calls = Counter(
        "stagewire_calls", "Callers' requests that have ended.", labels=[*_POD, "outcome"]
    )
    for outcome, field in _OUTCOMES.items():
        calls.add_metric([*pod, outcome], getattr(figures, field))
    yield calls
    for name, found, bounds, text in (
        ("queue_seconds", figures.queue_seconds, LATENCY_BOUNDS, "A request's wait for a handler."),
        ("handler_seconds", figures.handler_seconds, LATENCY_BOUNDS, "Its time in the handler."),
        ("batch_size", figures.batch_sizes, BATCH_BOUNDS, "Requests in one call of a handler."),
    ):
        family = Histogram(f"stagewire_{name}", text, labels=_POD)
        family.add_metric(pod, _buckets(bounds, found.counts), found.sum)
        yield family


def _buckets(bounds: Sequence[float], counts: Sequence[int]) -> list[tuple[str, int]]:
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    return list(zip(names, accumulate(chain(counts, repeat(0))), strict=False))
