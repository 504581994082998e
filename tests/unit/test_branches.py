"""Requests that take random routes through random pipelines, with no agents."""

import itertools
import random
from collections import defaultdict
from functools import reduce
from operator import xor

import pytest

from stagewire.stage.branches import WHOLE, Branch, Fork, joined
from stagewire.stage.graph import Graph


def random_edges(rng, fronts):
    """With no loop. Every worker can be reached from the first, and some lead nowhere."""
    workers = [f"w{n}" for n in range(rng.randint(2, 7))]
    edges = {(rng.choice(workers[:n]), workers[n]) for n in range(1, len(workers))}
    edges |= {pair for pair in itertools.combinations(workers, 2) if rng.random() < 0.25}
    answering = {workers[-1], *(each for each in workers if rng.random() < 0.3)}
    for front in fronts:
        edges |= {(front, workers[0]), *((each, front) for each in answering)}
    return workers, tuple(sorted(edges))


def travel(rng, fronts):
    """The branches that reach the caller. None if a join refuses the request."""
    workers, edges = random_edges(rng, fronts)
    graph, inbox = Graph(edges, "front"), defaultdict(list, w0=[("front", Branch())])
    for here in workers:
        sources = [a for a, b in edges if b == here and a not in fronts]
        outbound = [b for a, b in edges if a == here]
        inputs = [branch for _, branch in inbox[here]]
        is_join = len(sources) > 1 and rng.random() < 0.6
        if is_join and inputs:
            if any(branch.unjoined_at for branch in inputs):
                return None
            assert sorted(source for source, _ in inbox[here]) == sources, (here, edges)
            inputs = [joined(inputs, here)]
        for came in inputs:
            fork = Fork(graph, here, outbound, came, is_join)
            used = [s for s in outbound if s != "admin" and not came.is_skip and rng.random() < 0.5]
            for stage, branch in fork.close(used, came).items():
                inbox[stage].append((here, branch))
    assert not inbox["admin"], edges
    return [branch for _, branch in inbox["front"]]


@pytest.mark.parametrize("fronts", [["front"], ["front", "admin"]])
def test_joins_hear_from_every_source_and_the_caller_knows_when_it_has_all(fronts):
    outcomes = [travel(random.Random(seed), fronts) for seed in range(1500)]
    assert outcomes.count(None) < 150
    for replies in (each for each in outcomes if each is not None):
        shares = [reply.share for reply in replies]
        assert all(shares)
        assert reduce(xor, shares) == WHOLE
        assert len({reply.id for reply in replies}) == len(replies)


def test_a_join_inside_a_loop_gets_its_skip_and_one_after_a_loop_only_on_the_last_lap():
    def sent(paths, path, used, others=()):
        edges = tuple(pair for each in paths for pair in itertools.pairwise(each.split()))
        *earlier, here = path.split()
        came = Branch(path=tuple(earlier), others=others, live=others, ahead=others)
        outbound = [b for a, b in edges if a == here]
        fork = Fork(Graph(edges, "front"), here, outbound, came, is_join=False)
        return {stage: branch.is_skip for stage, branch in fork.close(used, came).items()}

    inside = "front a search j a front", "a sum j"
    assert sent(inside, "a", ["search"]) == {"search": False, "sum": True}
    assert sent(inside, "a search j a", ["front"]) == {"front": False}
    after = "front s a tool a j front", "s other j", "a log"
    assert sent(after, "s a", ["tool"], others=("other",)) == {"tool": False}
    assert sent(after, "s a tool a", ["log"], others=("other",)) == {"log": False, "j": False}
