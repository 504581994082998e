"""The operator's Prometheus metrics. docs/monitoring.md lists them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.plan.autoscale import backlog
from stagewire_operator.plan.world import World

LEADER = Gauge("stagewire_operator_leader", "1 while this replica holds the Lease.")
PASSES = Histogram("stagewire_operator_pass_seconds", "Passes over one pipeline.")
FAILED_PASSES = Counter("stagewire_operator_failed_passes", "Passes that will be tried again.")
REQUESTS = Counter(
    "stagewire_operator_api_requests", "Requests, but for watches.", ["method", "resource", "code"]
)

# Not `namespace`, which Prometheus sets to the operator's own.
_PIPELINE = ["pipeline_namespace", "pipeline"]


@dataclass(frozen=True)
class Pipelines(Collector):
    """Read when scraped, so nothing is left behind by a deleted pipeline or a lost Lease."""

    current: Callable[[], Iterable[tuple[tuple[str, str], PipelineStatus, World]]]

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"stagewire_{name}", text, labels=[*_PIPELINE, *labels])

        conditions = gauge("pipeline_condition", "1 if it holds.", "condition", "reason")
        wanted = gauge("stage_replicas", "Replicas that are wanted.", "stage")
        ready = gauge("stage_ready_replicas", "Replicas that are ready.", "stage")
        waiting = gauge("stage_backlog", "What `autoscale` goes by.", "stage")
        for key, status, world in self.current():
            for each in status.conditions:
                conditions.add_metric([*key, each.type, each.reason], each.status == "True")
            for stage in status.stages:
                wanted.add_metric([*key, stage.name], stage.replicas)
                ready.add_metric([*key, stage.name], stage.ready_replicas)
                waiting.add_metric([*key, stage.name], backlog(stage.name, world))
        yield from (conditions, wanted, ready, waiting)
