"""The edges that a pod has to other stages."""

from stagewire.protocol.address import REPLICA_EDGE
from stagewire.protocol.local import Welcome


def edges_of(welcome: Welcome, role: str) -> dict[str, int]:
    """The budget of each on which this pod has that role, by the stage at its other end."""
    ends = (end for end in welcome.edges if end.role == role and end.stage != REPLICA_EDGE)
    return {end.stage: end.stated_budget for end in ends}
