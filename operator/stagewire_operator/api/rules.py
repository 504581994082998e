"""Rules that span fields, each twice: in CEL for the API server, and in Python for `check`.

One table of cases in the tests holds the two to the same answers.
"""

import difflib
import re
from collections.abc import Iterator

from stagewire.protocol.vllm import DECODE, PREFILL, ROUTER
from stagewire.units import format_size
from stagewire_operator.api import GROUP
from stagewire_operator.api.fields import NAME_PATTERN
from stagewire_operator.api.metadata import spelling_faults
from stagewire_operator.api.quantities import parse_duration, parse_quantity, parse_size
from stagewire_operator.api.spec import MAX_PODS, Metadata, PipelineSpec

_MAX_NAME = 63  # of a Service, and of a label's value
_MAX_BUDGET = 1 << 40

_BAD_NAME = "must be lower-case letters, digits and hyphens, and start with a letter"
_LONG_NAME = f"`<pipeline>-<stage>` names a Service, so it can have at most {_MAX_NAME} characters"
_ZERO_TTL = "a ttl of zero would drop every payload"
_SAME_PORT = "two ports of a stage have the same number"
_MIN_OVER_MAX = "min is more than max"
_NO_MOVE = "with maxSurge and maxUnavailable both 0, no pod could be replaced; raise one"
_NO_ROOM_FOR_CANARY = "a canary runs beside the old pods, so maxSurge cannot be 0"
_ZERO_TIMEOUT = "a timeout of zero would give no gang the time to be placed"
_NO_QUEUE = "the default scheduler has no queues; name a provider, or remove queue"
TOO_MANY_PODS = f"a pipeline can have {MAX_PODS:,} pods, counting each autoscale.max; split it"
_SAME_ID = "two stages have the same id"
_TLS_AND_ENGINE = "Mooncake and Yuanrong cannot encrypt; use engine: Stream, or turn tls off"
OPEN_PORTS = (
    "Mooncake and Yuanrong open ports that are not authenticated; set spec.networkPolicy to true to"
    " admit only this pipeline's pods there, or to false to admit anyone"
)
_NOT_ON_NPU = "Yuanrong moves only NPU memory; set pool.device: npu at both ends, or leave it out"
_RDMA_UNUSED = "rdmaResource needs transport.protocol: rdma, and an edge with engine: Mooncake"
_NO_HEAD = "vllmOmni.head names an unknown stage"
_ONE_HEAD = "vLLM-Omni's head can have only one replica"
_NOT_WITH_OMNI = (
    "vllmOmni goes with neither autoscale, as its head routes requests itself, nor podsPerReplica"
)
_BOTH_INTEGRATIONS = "a pipeline can have vllm or vllmOmni, not both"
_VLLM_STAGES = "vllm needs a stage named prefill, and one named decode"
_NOT_WITH_VLLM = (
    "with vllm, prefill, decode and router can have neither podsPerReplica, readyWhen nor an"
    " autoscale.min of 0, as the router refuses requests while a stage has no pod"
)
_VLLM_NAMES = f"['{PREFILL}', '{DECODE}', '{ROUTER}']"
_HEAD = "(has(self.vllmOmni.head) ? self.vllmOmni.head : self.stages[0].name)"


def _unknown_stage(end: str) -> dict[str, str]:
    unknown = f"!self.stages.exists(s, s.name == e.{end})"
    advice = "add that stage to spec.stages, or correct the edge"
    return {
        "rule": f"!has(self.edges) || !self.edges.exists(e, {unknown})",
        "fieldPath": ".edges",
        "message": f"an edge's `{end}` names an unknown stage: {advice}",
        "messageExpression": (
            f"'an edge leads {end} unknown stage \"%s\": {advice}'"
            f".format([self.edges.filter(e, {unknown})[0].{end}])"
        ),
    }


# By the path of the schema node that they belong to.
CEL: dict[str, list[dict[str, str]]] = {
    "": [
        {
            "rule": f"self.metadata.name.matches('{NAME_PATTERN}')",
            "message": f"metadata.name {_BAD_NAME}",
        },
        {
            "rule": "self.spec.stages.all(s,"
            f" size(s.name) < {_MAX_NAME} - size(self.metadata.name))",
            "fieldPath": ".spec.stages",
            "message": _LONG_NAME,
        },
    ],
    "spec": [
        _unknown_stage("from"),
        _unknown_stage("to"),
        {
            "rule": "!has(self.edges) || !has(self.transport) || !self.transport.tls"
            " || self.edges.all(e, e.engine == 'Stream')",
            "message": _TLS_AND_ENGINE,
        },
        {
            "rule": "!has(self.edges) || has(self.networkPolicy)"
            " || self.edges.all(e, e.engine == 'Stream')",
            "message": OPEN_PORTS,
        },
        {
            "rule": "!has(self.edges) || self.stages.all(s,"
            " !has(s.pool) || !has(s.pool.device) || s.pool.device == 'npu' || self.edges.all(e,"
            " e.engine != 'Yuanrong' || (e.from != s.name && e.to != s.name)))",
            "message": _NOT_ON_NPU,
        },
        {
            "rule": "!has(self.transport) || !has(self.transport.rdmaResource)"
            " || (has(self.transport.protocol) && self.transport.protocol == 'rdma'"
            " && has(self.edges) && self.edges.exists(e, e.engine == 'Mooncake'))",
            "message": _RDMA_UNUSED,
        },
        {
            "rule": f"!has(self.vllmOmni) || self.stages.exists(s, s.name == {_HEAD})",
            "message": _NO_HEAD,
        },
        {
            "rule": "!has(self.vllmOmni)"
            f" || self.stages.all(s, s.replicas < 2 || s.name != {_HEAD})",
            "message": _ONE_HEAD,
        },
        {
            "rule": "!has(self.vllmOmni)"
            " || self.stages.all(s, !has(s.autoscale) && s.podsPerReplica == 1)",
            "message": _NOT_WITH_OMNI,
        },
        {"rule": "!has(self.vllm) || !has(self.vllmOmni)", "message": _BOTH_INTEGRATIONS},
        {
            "rule": f"!has(self.vllm) || ['{PREFILL}', '{DECODE}'].all(n,"
            " self.stages.exists(s, s.name == n))",
            "message": _VLLM_STAGES,
        },
        {
            "rule": f"!has(self.vllm) || self.stages.all(s, !(s.name in {_VLLM_NAMES})"
            " || (s.podsPerReplica == 1 && !has(s.readyWhen)"
            " && (!has(s.autoscale) || s.autoscale.min > 0)))",
            "message": _NOT_WITH_VLLM,
        },
    ],
    "spec.stages": [
        {
            "rule": "self.all(s, !has(s.id) || self.exists_one(t, has(t.id) && t.id == s.id))",
            "message": _SAME_ID,
        },
        {
            "rule": "self.map(s, (has(s.autoscale) ? s.autoscale.max : s.replicas)"
            f" * s.podsPerReplica).sum() <= {MAX_PODS}",
            "message": TOO_MANY_PODS,
        },
    ],
    "spec.scheduling": [
        {"rule": "duration(self.timeout) > duration('0s')", "message": _ZERO_TIMEOUT},
        {
            "rule": "self.provider != 'Default' || !has(self.queue) || self.queue == ''",
            "message": _NO_QUEUE,
        },
    ],
    "spec.edges.ttl": [{"rule": "duration(self) > duration('0s')", "message": _ZERO_TTL}],
    "spec.stages.autoscale": [{"rule": "self.min <= self.max", "message": _MIN_OVER_MAX}],
    "spec.rollout": [
        {
            "rule": "!has(self.maxUnavailable)"
            " || ![self.maxSurge, self.maxUnavailable].all(x, string(x) in ['0', '0%'])",
            "message": _NO_MOVE,
        },
        {
            "rule": "!has(self.canary) || !(string(self.maxSurge) in ['0', '0%'])",
            "message": _NO_ROOM_FOR_CANARY,
        },
    ],
    "spec.stages.ports": [
        {"rule": "self.all(p, self.exists_one(q, q.port == p.port))", "message": _SAME_PORT}
    ],
}


def rule_violations(name: str, spec: PipelineSpec) -> Iterator[str]:
    if not re.fullmatch(NAME_PATTERN, name):
        yield f"metadata.name: {name!r} {_BAD_NAME}"
    for index, stage in enumerate(spec.stages):
        if len(name) + len(stage.name) >= _MAX_NAME:
            yield f"spec.stages[{index}].name: {_LONG_NAME}; shorten either name"
        if len({port.port for port in stage.ports}) < len(stage.ports):
            yield f"spec.stages[{index}].ports: {_SAME_PORT}"
        if stage.autoscale and stage.autoscale.min > stage.autoscale.max:
            yield f"spec.stages[{index}].autoscale: {_MIN_OVER_MAX}"
    yield from _pod_rules(spec)
    stages = [stage.name for stage in spec.stages]
    for index, edge in enumerate(spec.edges):
        for end, stage_name in (("from", edge.sender), ("to", edge.receiver)):
            if stage_name not in stages:
                close = difflib.get_close_matches(stage_name, stages, n=1)
                hint = (
                    f"did you mean {close[0]}?" if close else f"there are only {', '.join(stages)}"
                )
                yield f"spec.edges[{index}].{end}: unknown stage {stage_name!r}; {hint}"
        if not parse_duration(edge.ttl):
            yield f"spec.edges[{index}].ttl: {_ZERO_TTL}"
    yield from _engine_rules(spec)
    yield from _omni_rules(spec)
    yield from _vllm_rules(spec)


def _pod_rules(spec: PipelineSpec) -> Iterator[str]:
    if rollout := spec.rollout:
        if {rollout.max_surge, rollout.max_unavailable} <= {0, "0%"}:
            yield f"spec.rollout: {_NO_MOVE}"
        if rollout.canary and rollout.max_surge in (0, "0%"):
            yield f"spec.rollout: {_NO_ROOM_FOR_CANARY}"
    if scheduling := spec.scheduling:
        if not parse_duration(scheduling.timeout):
            yield f"spec.scheduling: {_ZERO_TIMEOUT}"
        if scheduling.queue and scheduling.provider == "Default":
            yield f"spec.scheduling: {_NO_QUEUE}"
    most = ((s.autoscale.max if s.autoscale else s.replicas, s) for s in spec.stages)
    if sum(replicas * stage.pods_per_replica for replicas, stage in most) > MAX_PODS:
        yield f"spec.stages: {TOO_MANY_PODS}"


def _engine_rules(spec: PipelineSpec) -> Iterator[str]:
    for index, edge in enumerate(spec.edges):
        if edge.engine != "Stream" and spec.transport and spec.transport.tls:
            yield f"spec.edges[{index}].engine: {_TLS_AND_ENGINE}"
        if edge.engine != "Stream" and spec.network_policy is None:
            yield f"spec.edges[{index}].engine: {OPEN_PORTS}"
    if (transport := spec.transport) and transport.rdma_resource:
        has_mooncake = any(edge.engine == "Mooncake" for edge in spec.edges)
        if transport.protocol != "rdma" or not has_mooncake:
            yield f"spec.transport: {_RDMA_UNUSED}"
    on_npu = {end for e in spec.edges if e.engine == "Yuanrong" for end in (e.sender, e.receiver)}
    for index, stage in enumerate(spec.stages):
        if stage.name in on_npu and stage.pool and stage.pool.device not in (None, "npu"):
            yield f"spec.stages[{index}].pool.device: {_NOT_ON_NPU}"


def _omni_rules(spec: PipelineSpec) -> Iterator[str]:
    if (head := spec.omni_head) is None:
        return
    if head not in spec.ids:
        yield f"spec.vllmOmni.head: unknown stage {head!r}; there are {', '.join(spec.ids)}"
    for index, stage in enumerate(spec.stages):
        if stage.name == head and stage.replicas > 1:
            yield f"spec.stages[{index}].replicas: {_ONE_HEAD}"
        if stage.autoscale or stage.pods_per_replica > 1:
            yield f"spec.stages[{index}]: {_NOT_WITH_OMNI}"


def _vllm_rules(spec: PipelineSpec) -> Iterator[str]:
    if spec.vllm is None:
        return
    if spec.vllm_omni:
        yield f"spec.vllm: {_BOTH_INTEGRATIONS}"
    if not {PREFILL, DECODE} <= spec.ids.keys():
        yield f"spec.stages: {_VLLM_STAGES}; there are {', '.join(spec.ids)}"
    for index, stage in enumerate(spec.stages):
        may_vanish = stage.autoscale and not stage.autoscale.min
        is_odd = stage.pods_per_replica > 1 or stage.ready_when or may_vanish
        if is_odd and stage.name in (PREFILL, DECODE, ROUTER):
            yield f"spec.stages[{index}]: {_NOT_WITH_VLLM}"


def default_conflicts(spec: PipelineSpec) -> Iterator[str]:
    """Conflicts with defaults that CEL cannot see, such as a stage's position as its id."""
    ids = list(spec.ids.values())
    for index, stage in enumerate(spec.stages):
        if stage.id is not None and ids.count(stage.id) > 1:
            yield f"spec.stages[{index}].id: {_SAME_ID}; one with no id has its position"
        if len({port.port for port in stage.ports}) < len(stage.ports):
            numbers = [port.port for port in stage.ports]
            added = [port for port in stage.ports if numbers.count(port.port) > 1][-1]
            whose = "the API's" if added.name == "http" else "taken"
            fix = f"unless a port is named {added.name}"
            yield f"spec.stages[{index}].ports: {added.port} is {whose}, {fix}"


def metadata_violations(spec: PipelineSpec) -> Iterator[str]:
    """Labels and annotations that no object could have, or that would pass for ours."""
    given: dict[str, Metadata | None] = {"spec.commonMetadata": spec.common_metadata}
    given |= {f"spec.stages[{at}].service": stage.service for at, stage in enumerate(spec.stages)}
    for path, each in given.items():
        if each:
            faults = spelling_faults(each.labels, each.annotations)
            yield from (path + fault.removeprefix("metadata") for fault in faults)
            ours = (key for key in (*each.labels, *each.annotations) if key.startswith(f"{GROUP}/"))
            yield from (f"{path}: the key {key} is Stagewire's; choose another" for key in ours)


def size_violations(spec: PipelineSpec) -> Iterator[str]:
    """Sizes that no machine has. CEL cannot afford to parse these, so conditions report them."""
    limit = f"is over the limit of {format_size(_MAX_BUDGET)}"
    for index, edge in enumerate(spec.edges):
        if parse_size(edge.payload_size) * edge.in_flight > _MAX_BUDGET:
            yield f"spec.edges[{index}].payloadSize: payloadSize x inFlight {limit}"
    resources = spec.agent and spec.agent.resources
    for name, request in resources.requests.items() if resources else ():
        if resources and parse_quantity(request) > parse_quantity(
            resources.limits.get(name, request)
        ):
            yield f"spec.agent.resources.requests.{name}: it is more than its limit"
    for index, stage in enumerate(spec.stages):
        if parse_size(stage.scratch_size) > _MAX_BUDGET:
            yield f"spec.stages[{index}].scratchSize: it {limit}"
        if stage.pool and stage.pool.size and parse_size(stage.pool.size) > _MAX_BUDGET:
            yield f"spec.stages[{index}].pool.size: it {limit}"
