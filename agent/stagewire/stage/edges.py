"""The edges that a pod has to other stages."""

from stagewire.errors import UnknownEdge
from stagewire.protocol.address import REPLICA_EDGE
from stagewire.protocol.local import Replicas, Topology, Welcome


def edges_of(welcome: Welcome, role: str) -> dict[str, int]:
    """The budget of each on which this pod has that role, by the stage at its other end."""
    ends = (end for end in welcome.edges if end.role == role and end.stage != REPLICA_EDGE)
    return {end.stage: end.stated_budget for end in ends}


def asked_in(topology: Topology, stage: str) -> Replicas:
    """Whom a request for all replicas of `stage` is for. One waits for a stage that has none."""
    for each in topology.replicas:
        if each.stage == stage:
            return each if each.count else Replicas(stage, 1, each.revision)
    raise UnknownEdge(
        f"the operator has not said how many replicas {stage} has; see `kubectl describe`"
    )
