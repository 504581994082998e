"""Telling a loop from another calling stage, which the edges alone cannot.

Each has an edge from a worker, and leads back to it. The operator says which it is, once a Stage or
a Caller has run there. A worker that starts before it has said so waits a moment for that.
"""

from __future__ import annotations

from itertools import permutations

from stagewire.protocol.local import Topology
from stagewire.stage.graph import graph_of

WAIT_SECONDS = 2.0


def may_mistake_a_loop(topology: Topology, here: str) -> bool:
    """Whether a next stage whose role is not known leads back here, beside one that may call."""
    receivers = [receiver for sender, receiver in topology.edges if sender == here]
    known = {*topology.roles.requests, *topology.roles.results}
    return any(
        (here, other) not in known
        and graph_of(topology, caller).leads_back(other, [here])
        and graph_of(topology, other).distance(caller, here) is not None
        for caller, other in permutations(receivers, 2)
    )
