"""A pipeline's live state, from its status and two samples of its agents' figures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from stagewire.protocol.figures import EdgeFigures, Figures, Histogram, RequestFigures
from stagewire_operator.api.spec import Edge, PipelineSpec
from stagewire_operator.api.status import Condition, PipelineStatus, PodStatus, StageStatus


class _Metadata(msgspec.Struct):
    name: str
    namespace: str
    uid: str = ""
    generation: int = 0
    annotations: dict[str, str] = msgspec.field(default_factory=dict)


class Resource(msgspec.Struct):
    metadata: _Metadata
    spec: PipelineSpec
    status: PipelineStatus = msgspec.field(default_factory=PipelineStatus)


@dataclass(frozen=True)
class Sample:
    at: float
    figures: Figures


class _View(msgspec.Struct, rename="camel", kw_only=True):
    """The base of the types that `-o json` prints."""


class PodView(_View):
    name: str
    state: str
    node: str
    agent_version: str
    note: str = ""  # what is wrong, or why there are no figures
    received_per_second: float = 0.0
    sent_per_second: float = 0.0
    unsent: int = 0
    queued: int = 0
    executing: int = 0
    pool_used: int = 0
    pool_budget: int = 0


class RequestsView(_View):
    """What a stage's handlers have done between the samples."""

    per_second: float
    errors_per_second: float
    retries_per_second: float
    mean_queue_seconds: float | None
    mean_handler_seconds: float | None
    mean_batch_size: float | None
    total: int  # these three since its agents started
    errors: int
    retries: int


class StageView(_View):
    name: str
    replicas: int
    ready_replicas: int
    requests: RequestsView | None  # None if it has handled none
    pods: list[PodView]


class EdgeView(_View):
    sender: str = msgspec.field(name="from")
    receiver: str = msgspec.field(name="to")
    state: str
    payloads_per_second: float
    bytes_per_second: float
    mean_latency_seconds: float | None
    backlog: int
    claimed: int  # those of them that a receiver is fetching, or working on
    blocked: int  # senders' calls that wait for room
    pool_use: float  # of the fullest sender, from 0 to 1
    expired: int


class Bottleneck(_View):
    stage: str
    reason: str


class Overview(_View):
    name: str
    namespace: str
    conditions: list[Condition]
    stages: list[StageView]
    edges: list[EdgeView]
    bottleneck: Bottleneck | None


@dataclass(frozen=True)
class _Change:
    """One end of an edge, then and now."""

    before: EdgeFigures
    after: EdgeFigures
    seconds: float

    def rate(self, count: str) -> float:
        """A counter's increase per second, allowing for a reset when the agent restarts."""
        before = self.before if self.before.delivered <= self.after.delivered else EdgeFigures(0)
        return float((getattr(self.after, count) - getattr(before, count)) / self.seconds)


Samples = Mapping[str, Sample | str]  # by pod; or why there is none


def overview(pipeline: Resource, before: Samples, after: Samples) -> Overview:
    status = pipeline.status
    stages = [_stage(stage, before, after) for stage in status.stages]
    states = {edge.edge: edge.state for edge in status.edges}
    edges, lasting = [], {}
    for edge in pipeline.spec.edges:
        pods = [pod for stage in status.stages if stage.name == edge.sender for pod in stage.pods]
        ends = [
            end
            for p in pods
            for to, end in _changes(p, "outbound", before, after)
            if to == edge.receiver
        ]
        edges.append(_edge(edge, states.get(str(edge), "Unknown"), ends))
        lasting[edge.sender, edge.receiver] = any(
            e.before.backlog and e.after.backlog for e in ends
        )
    return Overview(
        name=pipeline.metadata.name,
        namespace=pipeline.metadata.namespace,
        conditions=status.conditions,
        stages=stages,
        edges=edges,
        bottleneck=_bottleneck(
            stages, [e for e in edges if e.blocked or lasting[e.sender, e.receiver]]
        ),
    )


def _changes(
    pod: PodStatus, side: str, before: Samples, after: Samples
) -> Iterator[tuple[str, _Change]]:
    if isinstance(now := after.get(pod.name), Sample):
        then = earlier if isinstance(earlier := before.get(pod.name), Sample) else now
        for stage, end in getattr(now.figures, side).items():
            was = getattr(then.figures, side).get(stage, end)
            yield stage, _Change(was, end, now.at - then.at or 1.0)


def _stage(stage: StageStatus, before: Samples, after: Samples) -> StageView:
    pods = [_pod(pod, before, after) for pod in stage.pods]
    return StageView(
        name=stage.name,
        replicas=stage.replicas,
        ready_replicas=stage.ready_replicas,
        requests=_requests(stage, before, after),
        pods=pods,
    )


def _requests(stage: StageStatus, before: Samples, after: Samples) -> RequestsView | None:
    earlier, latest, seconds = RequestFigures(), RequestFigures(), 1.0
    for pod in stage.pods:
        if isinstance(now := after.get(pod.name), Sample):
            then = found if isinstance(found := before.get(pod.name), Sample) else now
            has_restarted = then.figures.requests.requests > now.figures.requests.requests
            earlier += RequestFigures() if has_restarted else then.figures.requests
            latest, seconds = latest + now.figures.requests, now.at - then.at or seconds
    if not latest.requests:
        return None
    return RequestsView(
        per_second=(latest.requests - earlier.requests) / seconds,
        errors_per_second=(latest.errors - earlier.errors) / seconds,
        retries_per_second=(latest.retries - earlier.retries) / seconds,
        mean_queue_seconds=_mean(earlier.queue_seconds, latest.queue_seconds),
        mean_handler_seconds=_mean(earlier.handler_seconds, latest.handler_seconds),
        mean_batch_size=_mean(earlier.batch_sizes, latest.batch_sizes),
        total=latest.requests,
        errors=latest.errors,
        retries=latest.retries,
    )


def _mean(before: Histogram, after: Histogram) -> float | None:
    """Between the samples; or of all so far, if there were none between them."""
    for since in before, Histogram():
        if count := sum(after.counts) - sum(since.counts):
            return (after.sum - since.sum) / count
    return None


def _pod(pod: PodStatus, before: Samples, after: Samples) -> PodView:
    view = PodView(name=pod.name, state=pod.state, node=pod.node, agent_version=pod.agent_version)
    sample = after.get(pod.name, "")
    view.note = pod.problem or (sample if isinstance(sample, str) else "")
    if isinstance(sample, Sample):
        inbound = [end for _, end in _changes(pod, "inbound", before, after)]
        outbound = [end for _, end in _changes(pod, "outbound", before, after)]
        view.received_per_second = sum(end.rate("delivered") for end in inbound)
        view.sent_per_second = sum(end.rate("delivered") for end in outbound)
        view.unsent = sample.figures.unsent
        view.queued, view.executing = sample.figures.queued, sample.figures.executing
        view.pool_used = sum(end.after.used for end in inbound + outbound)
        view.pool_budget = sum(end.after.budget for end in inbound + outbound)
    return view


def _edge(edge: Edge, state: str, senders: Sequence[_Change]) -> EdgeView:
    payloads = sum(end.rate("delivered") for end in senders)
    waited = sum(end.rate("latency_sum") for end in senders)
    return EdgeView(
        sender=edge.sender,
        receiver=edge.receiver,
        state=state,
        payloads_per_second=payloads,
        bytes_per_second=sum(end.rate("delivered_bytes") for end in senders),
        mean_latency_seconds=waited / payloads if payloads else None,
        backlog=sum(end.after.backlog for end in senders),
        claimed=sum(end.after.claimed for end in senders),
        blocked=sum(end.after.waiting for end in senders),
        pool_use=min(1.0, max((end.after.used / end.after.budget for end in senders), default=0.0)),
        expired=sum(end.after.expired for end in senders),
    )


def _bottleneck(stages: list[StageView], congested: list[EdgeView]) -> Bottleneck | None:
    """The stage with the most work waiting for each replica, unless it is itself held up."""
    found = []
    for stage in stages:
        inbound = [edge for edge in congested if edge.receiver == stage.name]
        backlog, blocked = sum(e.backlog for e in inbound), sum(e.blocked for e in inbound)
        queued = sum(pod.queued for pod in stage.pods)
        if waiting := backlog + blocked + queued:
            held_up = any(edge.blocked for edge in congested if edge.sender == stage.name)
            reason = (
                f"{backlog} payloads wait for it, {queued} requests are queued in it, and"
                f" {blocked} senders wait for room; {stage.ready_replicas} of its"
                f" {stage.replicas} replicas are ready"
            )
            idle = sum(pod.state == "Ready" and not pod.executing for pod in stage.pods)
            if blocked and idle and all(edge.claimed == edge.backlog for edge in inbound):
                reason = f"its edge's inFlight keeps {idle} of its pods idle; raise that"
            weight = not held_up, bool(blocked), waiting / max(stage.ready_replicas, 0.5)
            found.append((weight, Bottleneck(stage=stage.name, reason=reason)))
    return max(found, key=lambda pair: pair[0])[1] if found else None
