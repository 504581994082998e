"""Requests that take random routes through random pipelines, with no agents."""

import itertools
import random
from collections import defaultdict
from functools import reduce
from operator import xor

import pytest

from stagewire.protocol.local import Topology
from stagewire.protocol.parts import WHOLE
from stagewire.stage.branches import Branch, joined
from stagewire.stage.forks import Fork, first_branches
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
    entries = ["w0", *(w for w in workers[1:] if len(fronts) == 1 and rng.random() < 0.15)]
    edges = tuple(sorted({*edges, *(("front", each) for each in entries)}))
    graph, inbox = Graph(Topology(edges), "front"), defaultdict(list)
    entry = rng.choice([each for each in entries if graph.distance(each, "front")])
    inbox[entry].append(("front", first_branches(graph, tuple(entries), (entry,), ())[entry]))
    for here in workers:
        sources = [a for a, b in edges if b == here and a != "admin"]
        outbound = [b for a, b in edges if a == here]
        inputs = [branch for _, branch in inbox[here]]
        if len(inputs) > 1:
            assert all(branch.may_meet or branch.unjoined_at for branch in inputs), (here, edges)
        is_join = len(sources) > 1 and rng.random() < 0.6
        if is_join and inputs:
            if any(branch.unjoined_at for branch in inputs):
                return None
            heard = [each for s, branch in inbox[here] for each in (s, *branch.skipped(here))]
            assert sorted(heard) == sources, (here, edges)  # once each, so that one replica leads
            inputs = [joined(inputs, here)]
        for came in inputs:
            fork = Fork(graph, here, outbound, came, is_join)
            used = [s for s in outbound if s != "admin" and not came.is_skip and rng.random() < 0.5]
            rng.shuffle(used)
            opened = {stage: fork.open(stage) for stage in used if rng.random() < 0.3}
            sent = fork.close(used, came)
            for stage, header in opened.items():
                assert {*header.skips} <= {*sent[stage].skips}
                late = {*sent[stage].skips} - {*header.skips}
                assert {goal for _, goal in late} <= {*header.undecided}, (here, edges)
            for stage, branch in sent.items():
                inbox[stage].append((here, branch))
                if branch.is_skip:  # only toward a stage that another branch alone may come to
                    live = [each for each in sent if not sent[each].is_skip]
                    alone = reach(graph, came.others) - reach(graph, live)
                    assert alone & reach(graph, [stage]), (here, edges)
    assert not inbox["admin"], edges
    return [branch for _, branch in inbox["front"]]


def reach(graph, branches):
    return {stage for each in branches for stage in graph.workers_from(each, ())}


@pytest.mark.parametrize("fronts", [["front"], ["front", "admin"]])
def test_joins_hear_of_every_source_once_and_the_caller_knows_when_it_has_all(fronts):
    outcomes = [travel(random.Random(seed), fronts) for seed in range(1500)]
    assert outcomes.count(None) < 150
    for replies in (each for each in outcomes if each is not None):
        shares = [reply.share for reply in replies]
        assert all(shares)
        assert reduce(xor, shares) == WHOLE
        assert len({reply.id for reply in replies}) == len(replies)


def walk(paths, *route, others=()):
    """What the last stage of `route` sends: by stage, the skips that the message carries."""
    edges = tuple(pair for each in paths for pair in itertools.pairwise(each.split()))
    came = Branch(others=others, live=others, ahead=others)
    for here, used in itertools.pairwise(route):
        outbound = [b for a, b in edges if a == here]
        sent = Fork(Graph(Topology(edges), "front"), here, outbound, came, False).close(
            [used], came
        )
        came = sent[used]
    return {stage: sorted(map("-".join, branch.skips)) for stage, branch in sent.items()}


def test_no_message_enters_an_unused_chain_or_fork():
    nested = "front s a a1 j front", "a a2 j", "s b b1 k j", "b b2 k", "s front"
    assert walk(nested, "s", "a") == {"a": ["k-j"]}
    assert walk(nested, "s", "a", "a2", "j") == {"j": ["a1-j", "k-j"]}
    assert walk(nested, "s", "b", "b1") == {"b1": ["a1-j", "a2-j", "b2-k"]}
    assert walk(nested, "s", "front") == {"front": []}


def test_skips_that_no_output_can_carry_take_the_shortest_edge_to_the_join():
    paths = "front s a c j front", "s b j", "a j", "a front"
    assert walk(paths, "a", "front", others=("b",)) == {"front": [], "j": ["c-j"]}


def test_a_join_inside_a_loop_gets_its_skip_and_one_after_a_loop_only_on_the_last_lap():
    inside = "front a search j a front", "a sum j"
    assert walk(inside, "a", "search") == {"search": ["sum-j"]}
    assert walk(inside, "a", "search", "j", "a", "sum") == {"sum": ["search-j"]}
    assert walk(inside, "a", "search", "j", "a", "front") == {"front": []}
    after = "front s a tool a j front", "s other j", "a log"
    assert walk(after, "s", "a", "tool", "a", "tool", "a", "j") == {"j": ["other-j"]}
    assert walk(after, "a", "tool", others=("other",)) == {"tool": []}
    assert walk(after, "a", "tool", "a", "log", others=("other",)) == {"log": [], "j": []}
