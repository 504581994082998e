"""What a stage's pods need: budgets, memory, and the hash that says when to replace them."""

import hashlib
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

import msgspec

from stagewire.pool.layout import EdgeEnd, pool_size, with_engine
from stagewire.protocol.address import REPLICA_EDGE
from stagewire.protocol.control import Transport
from stagewire.units import KiB, MiB, round_up
from stagewire_operator.api.devices import engine_setup, rdma_resource
from stagewire_operator.api.quantities import parse_duration, parse_size
from stagewire_operator.api.spec import SCRATCH_SIZE, Edge, Pipeline, PipelineSpec, Stage
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.placement import affinities

_AGENT_MEMORY = 64 * MiB
_HEADROOM = 192 * MiB  # socket buffers, and the preStop hook's process
_CPU_SECONDS_PER_GB, _CFS_PERIOD = 0.3, 0.1  # at one end, with checksums
_PER_RECORD = 2 * KiB  # the ledger's objects for one payload, with a long key


def edge_ends(spec: PipelineSpec, stage: Stage) -> tuple[EdgeEnd, ...]:
    """This stage's end of each of its edges, in an order that the manifest's does not affect."""
    sent = [(_end("sender", e.receiver, e), e) for e in spec.edges if e.sender == stage.name]
    got = [(_end("receiver", e.sender, e), e) for e in spec.edges if e.receiver == stage.name]
    ends, computed = [], sum(end.budget for end, _ in sent + got)
    for end, edge in sent + got:
        if stage.pool and stage.pool.size:
            budget = max(1, end.budget * parse_size(stage.pool.size) // computed)
            end = msgspec.structs.replace(end, budget=budget, share=True)
        ends.append(with_engine(end, edge.engine))
    if stage.pods_per_replica > 1:
        scratch = parse_size(stage.scratch_size)
        ends += [
            EdgeEnd("sender", REPLICA_EDGE, scratch, 1),
            EdgeEnd("receiver", REPLICA_EDGE, scratch, 1),
        ]
    return tuple(sorted(ends, key=lambda end: (end.role, end.stage)))


def _end(role: Literal["sender", "receiver"], other: str, edge: Edge) -> EdgeEnd:
    return EdgeEnd(role, other, parse_size(edge.payload_size) * edge.in_flight, edge.in_flight)


def known_ids(spec: PipelineSpec, stage: Stage) -> dict[str, int]:
    """The ids of the stage and of its neighbours."""
    near = {stage.name, *(end.stage for end in edge_ends(spec, stage))}
    return {name: number for name, number in spec.ids.items() if name in near}


def transport_of(spec: PipelineSpec, on_loopback: bool = False) -> Transport:
    if (asked := spec.transport) is None:
        return Transport()
    interface = "" if on_loopback else asked.interface
    return Transport(asked.checksum, asked.tls, asked.same_node == "SharedMemory", interface)


def memory_request(edges: Sequence[EdgeEnd]) -> int:
    """The agent's memory request. It includes the pool, whose pages the agent touches first."""
    return round_up(pool_size(edges), MiB) + _AGENT_MEMORY


def memory_limit(edges: Sequence[EdgeEnd]) -> int:
    ledger = sum(edge.records for edge in edges) * _PER_RECORD
    return memory_request(edges) + _HEADROOM + round_up(ledger, MiB)


def cpu_limit(edges: Sequence[EdgeEnd]) -> Decimal:
    """Cores with which the agent can move all its budgets in one CFS period, unthrottled.

    It is no whole number, or a Guaranteed agent would be confined to so many cores of its own.
    """
    bursts = sum(end.budget for end in edges) / 1e9 * _CPU_SECONDS_PER_GB / _CFS_PERIOD
    return Decimal(round_up(int(min(max(250 + 1000 * bursts, 500), 3900)), 100) + 50) / 1000


def grace_period(stage_grace: float, drain_timeout: float) -> int:
    return math.ceil(stage_grace + drain_timeout)


def stage_hash(pipeline: Pipeline, stage: Stage) -> str:
    """A hash of what the user wrote and the pod depends on, and of nothing that we add.

    A change to this function replaces every pod when the operator is upgraded.
    """
    spec, ends = pipeline.spec, edge_ends(pipeline.spec, stage)
    numbered = {each.name: each.id for each in spec.stages if each.id is not None}
    transport = msgspec.to_builtins(transport_of(spec))
    integration = integration_of(spec)
    if_set = {
        "transport": {name: value for name, value in transport.items() if value},
        "ranks": stage.ranks - 1,
        "podsPerReplica": stage.pods_per_replica - 1,
        "scratch": parse_size(stage.scratch_size) - parse_size(SCRATCH_SIZE),
        "restart": pipeline.restarts.get(stage.name),
        "engines": [(end.role, end.stage, end.engine) for end in ends if end.engine],
        "engineSetup": msgspec.to_builtins(engine_setup(spec, stage)),
        "accelerator": stage.accelerator,
        "rdmaResource": rdma_resource(spec, stage),
        "ids": {name: numbered[name] for name in known_ids(spec, stage) if name in numbered},
        integration.field: integration.hashed(stage),
        "affinity": [*affinities(spec, stage, 0), *affinities(spec, stage, 1)],
        "agentResources": spec.agent and spec.agent.resources,
        "agentSecurityContext": spec.agent and spec.agent.security_context,
    }
    return digest(
        {
            "template": stage.template,
            "ports": sorted((port.name, port.port) for port in stage.ports),
            "edges": [(e.role, e.stage, e.stated_budget, e.in_flight) for e in ends],
            "drainTimeout": parse_duration(spec.drain_timeout),
            **{name: value for name, value in if_set.items() if value},
        }
    )[:10]


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
