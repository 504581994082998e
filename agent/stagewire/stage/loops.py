"""Telling a loop from another calling stage, which the edges alone cannot.

Each has an edge from a worker, and leads back to it. So a Stage keeps telling such a sender that
it is a worker, and that sender listens for a moment before it takes its first request.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import permutations

from stagewire.protocol.keys import MARK
from stagewire.protocol.local import Edges, Notice
from stagewire.stage.graph import graph_of

SERVING = Notice(MARK, "a Stage serves this edge", request=True)
SERVING_SECONDS = 0.5  # between two of those
LISTEN_SECONDS = 1.0


def may_mistake_a_loop(edges: Edges, here: str) -> bool:
    """Whether each of two receivers leads back here, without passing the other."""
    receivers = [receiver for sender, receiver in edges if sender == here]
    return any(
        graph_of(edges, first).leads_back(second, [here])
        and graph_of(edges, second).distance(first, here) is not None
        for first, second in permutations(receivers, 2)
    )


def senders_to_tell(edges: Edges, here: str, sources: Iterable[str]) -> list[str]:
    """Those of a worker's `sources` that have another edge to choose, and that it leads back to."""
    graph = graph_of(edges, "")
    with_choice = (stage for stage in sources if sum(each == stage for each, _ in edges) > 1)
    return [stage for stage in with_choice if graph.distance(here, stage) is not None]
