"""What a stage's pods need: budgets, memory, and the revision that says when to replace them."""

import hashlib
import math
from collections.abc import Sequence
from typing import Literal

import msgspec

from stagewire.pool.layout import EdgeEnd, pool_size
from stagewire.protocol.control import Transport
from stagewire.protocol.keys import REPLICA_EDGE
from stagewire.units import KiB, MiB, round_up
from stagewire_operator.api.quantities import parse_duration, parse_size
from stagewire_operator.api.spec import SCRATCH_SIZE, Edge, Pipeline, PipelineSpec, Stage

_AGENT_MEMORY = 64 * MiB
_HEADROOM = 192 * MiB  # socket buffers, and the preStop hook's process
_PER_RECORD = 2 * KiB  # the ledger's objects for one payload, with a long key


def edge_ends(spec: PipelineSpec, stage: Stage) -> tuple[EdgeEnd, ...]:
    """This stage's end of each of its edges, in an order that the manifest's does not affect."""
    ends = [_end("sender", e.receiver, e) for e in spec.edges if e.sender == stage.name]
    ends += [_end("receiver", e.sender, e) for e in spec.edges if e.receiver == stage.name]
    if stage.pool:
        size, computed = parse_size(stage.pool.size), sum(end.budget for end in ends)
        ends = [
            msgspec.structs.replace(end, budget=max(1, end.budget * size // computed), share=True)
            for end in ends
        ]
    if stage.pods_per_replica > 1:
        scratch = parse_size(stage.scratch_size)
        ends += [
            EdgeEnd("sender", REPLICA_EDGE, scratch, 1),
            EdgeEnd("receiver", REPLICA_EDGE, scratch, 1),
        ]
    return tuple(sorted(ends, key=lambda end: (end.role, end.stage)))


def _end(role: Literal["sender", "receiver"], other: str, edge: Edge) -> EdgeEnd:
    return EdgeEnd(role, other, parse_size(edge.payload_size) * edge.in_flight, edge.in_flight)


def transport_of(spec: PipelineSpec, on_loopback: bool = False) -> Transport:
    if (asked := spec.transport) is None:
        return Transport()
    interface = "" if on_loopback else asked.interface
    return Transport(asked.checksum, asked.tls, asked.same_node == "SharedMemory", interface)


def memory_request(edges: Sequence[EdgeEnd]) -> int:
    """The agent touches every page of the pool first, so the pool is charged to the agent."""
    return round_up(pool_size(edges), MiB) + _AGENT_MEMORY


def memory_limit(edges: Sequence[EdgeEnd]) -> int:
    ledger = sum(edge.records for edge in edges) * _PER_RECORD
    return memory_request(edges) + _HEADROOM + round_up(ledger, MiB)


def grace_period(stage_grace: float, drain_timeout: float) -> int:
    return math.ceil(stage_grace + drain_timeout)


def revision(pipeline: Pipeline, stage: Stage) -> str:
    """A hash of what the user wrote and the pod depends on, and of nothing that we add.

    A change to this function replaces every pod when the operator is upgraded.
    """
    spec = pipeline.spec
    if_set = {
        "transport": msgspec.to_builtins(transport_of(spec)),
        "ranks": stage.ranks - 1,
        "podsPerReplica": stage.pods_per_replica - 1,
        "scratch": parse_size(stage.scratch_size) - parse_size(SCRATCH_SIZE),
        "restart": pipeline.restarts.get(stage.name),
    }
    return digest(
        {
            "template": stage.template,
            "ports": sorted((port.name, port.port) for port in stage.ports),
            "edges": [(e.role, e.stage, e.budget, e.in_flight) for e in edge_ends(spec, stage)],
            "drainTimeout": parse_duration(spec.drain_timeout),
            **{name: value for name, value in if_set.items() if value},
        }
    )[:10]


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
