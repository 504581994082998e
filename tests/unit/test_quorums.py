"""Random requests with copies and slow branches, through joins with a quorum, with no agents."""

import itertools
import random
from collections import defaultdict

import pytest

from stagewire.protocol.local import EdgeRoles, Topology
from stagewire.stage.branches import joined
from stagewire.stage.calling.calls import Results
from stagewire.stage.calling.replies import ReplyCollector
from stagewire.stage.forks import Fork, first_branches
from stagewire.stage.graph import Graph
from stagewire.stage.notes import Note
from stagewire.stage.serving.tally import Tally, slot_of


class Journey:
    """Every stage with several sources is a join, and so are some with one."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.workers = workers = [f"w{n}" for n in range(rng.randint(2, 7))]
        edges = {(rng.choice(["front", *workers[:n]]), workers[n]) for n in range(len(workers))}
        edges |= {pair for pair in itertools.combinations(workers, 2) if rng.random() < 0.25}
        edges |= {(w, "front") for w in workers if w == workers[-1] or rng.random() < 0.2}
        self.edges = tuple(sorted(edges))
        self.joins = {w for w in workers if len(self.sources(w)) > 1 or rng.random() < 0.3}
        # Late work that a later join awaits would be cancelled, so only the last have a quorum.
        leads_on = Graph(Topology(self.edges), "front").workers_from
        self.quorums = {w for w in self.joins if leads_on(w, ()) & self.joins == {w}}
        roles = EdgeRoles(
            joins=tuple(edge for edge in self.edges if edge[1] in self.joins),
            quorums=tuple(edge for edge in self.edges if edge[1] in self.quorums),
        )
        self.topology = Topology(self.edges, roles)
        self.graph = Graph(self.topology, "front")
        self.inbox, self.cutoffs, self.partial_joins = defaultdict(list), [], 0

    def sources(self, stage):
        return [a for a, b in self.edges if b == stage]

    def outbound(self, stage):
        return tuple(b for a, b in self.edges if a == stage)

    def choose(self, here, may_copy):
        used = [stage for stage in self.outbound(here) if self.rng.random() < 0.7]
        plain = (stage for stage in used if stage not in {*self.joins, "front"})
        return used, tuple((s, self.rng.randint(1, 4)) for s in plain if may_copy and s < "w4")

    def send(self, here, branches):
        for stage, branch in branches.items():
            copy = branch.copy
            is_fresh = copy and (copy.sender, copy.stage) == (here, stage)
            copies = [branch.of_replica(n) for n in range(copy.count)] if is_fresh else [branch]
            self.inbox[stage] += [(here, each) for each in copies]

    def is_late(self, branch):
        passed = [(part, each.join) for each in self.cutoffs for part in each.shared]
        unwanted = {p.mark for p, _ in passed if all((p, join) in passed for join in p.joins)}
        return any(map(branch.is_late_for, self.cutoffs)) or bool(unwanted & {*branch.lineage})

    def gather(self, here, has_quorum):
        came = {slot_of(source, branch): branch for source, branch in self.inbox[here]}
        assert len(came) == len(self.inbox[here])
        sources = self.sources(here)
        assert not Tally(self.graph, self.topology, here, sources, came).absent
        if not has_quorum:
            return joined(list(came.values()), here)
        kept = dict(self.rng.sample(list(came.items()), self.rng.randint(1, len(came))))
        if all(each.is_skip for each in kept.values()):  # which make no quorum
            kept = came
        cut = Tally(self.graph, self.topology, here, sources, kept).cut(kept)
        whole = Tally(self.graph, self.topology, here, sources, came).cut(came)
        assert cut.branch.id == whole.branch.id  # so that a second run is dropped as a repeat
        for branch in (came[slot] for slot in came.keys() - kept.keys()):
            self.partial_joins += 1
            if not branch.is_late_for(cut.cutoff):
                assert {*branch.lineage} & {*cut.late.passed_over}
                self.inbox["front"] += [(here, branch.passed_over())] * bool(branch.share)
        assert not cut.branch.is_late_for(cut.cutoff)
        self.cutoffs.append(cut.cutoff)
        return cut.branch

    def run(self):
        used, counts = self.choose("front", may_copy=True)
        if not any(self.graph.distance(stage, "front") for stage in used):
            return []
        self.send("front", first_branches(self.graph, self.outbound("front"), tuple(used), counts))
        for here in filter(self.inbox.get, self.workers):
            inputs, is_join = [branch for _, branch in self.inbox[here]], here in self.joins
            if is_join:
                inputs = [self.gather(here, has_quorum=here in self.quorums)]
            for came in inputs:
                used, counts = ([], ()) if came.is_skip else self.choose(here, not came.copy)
                fork = Fork(self.graph, here, self.outbound(here), came, is_join)
                self.send(here, fork.close(used, came, counts))
        return self.inbox["front"]


@pytest.mark.parametrize("late_replies_come", [True, False])
def test_the_caller_knows_when_it_has_all_that_a_join_has_not_gone_on_without(late_replies_come):
    partial_joins = 0
    for seed in range(3000):
        replies = (journey := Journey(seed)).run()
        journey.rng.shuffle(replies)
        partial_joins += journey.partial_joins
        due = [each for each in replies if not journey.is_late(each[1])]
        collector = ReplyCollector("id", "front", Results(merge=False), True, None)
        for source, branch in replies if late_replies_come else due:
            note = Note("front", 0.0, branch=branch)
            if reply := collector.begin(source, note, is_whole=True):
                collector.add(reply, [], 0, note, is_last=True)
            due = [each for each in due if each[1] is not branch]
            assert collector.is_complete == (not any(each.share for _, each in due)), seed
    assert partial_joins > 1000
