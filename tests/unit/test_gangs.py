"""Gangs, on a scheduler that binds pods one by one and in any order."""

import dataclasses
import itertools
import random

import pytest

from stagewire_operator.cluster.providers import PROVIDERS
from stagewire_operator.plan.gangs import turn_of, unplaced_gangs
from stagewire_operator.plan.world import Phase, Problem
from tests.specs import NEW, edge, manifest, stage
from tests.unit.planning import Site, pod_of, settled

FULL = Problem("Unschedulable", "no node can run it: Insufficient example.com/card")


def ganged(replicas=1, pods=4, gang="Replica", template=None, **settings):
    fields = {"replicas": replicas, "podsPerReplica": pods} | (
        {"template": NEW} if template else {}
    )
    scheduling = {"gang": gang, "timeout": "30s", **settings}
    return manifest([stage("a", **fields)], [], scheduling=scheduling)


class Cluster:
    """Each pod takes one card."""

    def __init__(self, cards, *documents, seed=0):
        self.cards, self.rng, self.sites = cards, random.Random(seed), list(map(Site, documents))
        for number, site in enumerate(self.sites):
            site.prefix = f"pod{number}"

    @property
    def pods(self):
        return [(site, pod) for site in self.sites for pod in site.pods]

    def reconcile(self, site, crash=False):
        others = (
            gang for each in self.sites if each is not site for gang in unplaced_gangs(each.pods)
        )
        site.world_fields["turns"] = list(filter(None, map(turn_of, others)))
        site.step_halfway(self.rng) if crash else site.step()

    def bind(self):
        waiting = [(s, p) for s, p in self.pods if p.opened and not (p.node or p.terminating)]
        for site, pod in self.rng.sample(waiting, min(len(waiting), 2)):
            if sum(bool(each.node) for _, each in self.pods) < self.cards:
                site.change(pod, node="node", bound_at=site.now, problem=None)
            else:
                site.change(pod, problem=FULL)

    def run(self, seconds, crashes=0.0):
        for _ in range(seconds):
            for site in self.rng.sample(self.sites, len(self.sites)):
                site.now += 1
                site.finish_draining()
                self.reconcile(site, self.rng.random() < crashes)
                self.bind()
                for pod in site.pods:
                    if pod.node and not pod.unplaced and pod.phase is Phase.STARTING:
                        site.change(pod, phase=Phase.READY, host=pod.uid, ready_since=site.now)
                self.check()

    def check(self):
        placing = 0
        for site in self.sites:
            for gang in unplaced_gangs(site.pods):
                is_released = not all(pod.unplaced for pod in gang)
                assert all(pod.node for pod in gang) or not is_released
                is_whole = not any(pod.terminating for pod in gang)
                is_bound = all(pod.node for pod in gang)
                placing += is_whole and not is_bound and any(pod.opened for pod in gang)
        assert placing <= 1

    def ready(self):
        return [sum(p.phase is Phase.READY for p in site.live()) for site in self.sites]


@pytest.mark.parametrize("crashes", [0, 0.3])
@pytest.mark.parametrize("seed", range(10))
def test_two_gangs_that_cannot_both_fit_take_turns(seed, crashes):
    cluster = Cluster(6, ganged(), ganged(), seed=seed)
    cluster.run(150, crashes)
    assert sorted(cluster.ready()) == [0, 4]
    winner = cluster.sites[cluster.ready().index(4)]
    winner.apply(ganged(replicas=0))
    cluster.run(250, crashes)
    assert (sorted(cluster.ready()), winner.pods) == ([0, 4], [])


def test_a_partly_placed_gang_gives_its_nodes_back_says_why_and_backs_off():
    cluster = Cluster(3, ganged())
    (site,), held = cluster.sites, []
    for _ in range(400):
        cluster.run(1)
        held.append(any(pod.node for pod in site.pods))
    spells = [(holds, len(list(run))) for holds, run in itertools.groupby(held)]
    assert max(seconds for holds, seconds in spells if holds) <= 32
    pauses = [seconds for holds, seconds in spells[1:-1] if not holds]
    assert (pauses[0] < 16, 60 <= pauses[-1] < 80) == (True, True)
    (status,) = site.previous.stages
    assert status.reason == "GangNotPlaced"
    assert "3 of its 4 pods had a node after 30s" in status.problem
    assert FULL.message in status.problem


def test_a_gang_that_never_fits_holds_up_no_other_for_long():
    cluster = Cluster(4, ganged(pods=5, replicas=20), ganged(replicas=0))
    cluster.run(20)
    cluster.sites[1].apply(ganged())
    cluster.run(35)
    assert cluster.ready() == [0, 4]


def test_a_gang_with_no_node_waits_for_one_until_another_wants_its_turn():
    cluster = Cluster(0, ganged(), ganged(replicas=0))
    cluster.run(2)
    first = cluster.sites[0].pods
    cluster.run(200)
    assert [pod.uid for pod in cluster.sites[0].live()] == [pod.uid for pod in first]
    cluster.sites[1].apply(ganged())
    cluster.run(4)
    assert [bool(p.opened) for p in cluster.sites[1].live()] == [True] * 4


def test_scaled_past_capacity_it_has_as_many_whole_replicas_as_fit():
    cluster = Cluster(10, ganged(replicas=5))
    cluster.run(100)
    assert cluster.ready() == [8]


def test_a_lost_replica_is_restored_though_the_new_revision_never_fits():
    cluster = Cluster(4, ganged(pods=2, replicas=2))
    (site,) = cluster.sites
    cluster.run(30)
    site.apply(ganged(pods=2, replicas=2, template=NEW))
    cluster.run(100)
    assert cluster.ready() == [4]
    site.change(next(pod for pod in site.pods if pod.phase is Phase.READY), terminating=True)
    cluster.run(200)
    assert cluster.ready() == [4]


def test_a_gang_that_a_quota_cut_short_is_deleted_and_the_refusal_stays_in_view():
    site = Site(ganged())
    steps = site.plan()
    site.act(dataclasses.replace(steps, create=steps.create[:3]))
    site.previous = site.status(refusals={"a": Problem("Refused", "exceeded quota")})
    assert site.step() == ["-a0"] * 3
    site.finish_draining()
    assert site.step() == []
    assert "exceeded quota" in site.previous.stages[0].problem


def test_a_gang_behind_anothers_gate_takes_no_turn():
    cluster = Cluster(8, ganged(), ganged(replicas=0))
    first, second = cluster.sites
    cluster.reconcile(first)
    for pod in first.pods:
        first.change(pod, problem=Problem("SchedulingGated", "theirs"))
    second.apply(ganged())
    cluster.run(20)
    assert (cluster.ready(), any(pod.opened for pod in first.pods)) == ([0, 4], False)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_pipelines_first_replicas_go_together_and_the_rest_after_them(provider):
    def document(template=NEW, **spec):
        stages = [
            stage("a", replicas=2),
            stage("b", replicas=3, podsPerReplica=2, template=template),
        ]
        return manifest(
            stages, [edge()], scheduling={"gang": "Pipeline", "provider": provider}, **spec
        )

    site = Site(document())
    assert site.step() == ["+a0", "+b0", "+b0"]
    assert {(pod.plan.gang.size, pod.plan.gang.stages) for pod in site.pods} == {(3, ("a", "b"))}
    assert site.step() == []
    site.settle()
    sizes = [pod.plan.gang and pod.plan.gang.size for pod in site.pods if pod.plan.replica]
    assert sorted(sizes, key=str) == ([2] * 4 + [None] if provider == "Default" else [1] + [2] * 4)

    site.apply(document(stage("b")["template"]))
    assert site.step() == ["+b0", "+b0"]  # a surge is a gang of its own
    assert site.pods[-1].plan.gang.size == 2
    site.settle()
    site.apply(document(suspend=True))
    site.settle()
    site.apply(document())
    assert site.step() == ["+a0", "+b0", "+b0"]


def test_turning_gangs_on_or_off_replaces_no_pod():
    plain = manifest([stage("a", podsPerReplica=4)], [])
    for before, after in itertools.permutations([plain, ganged()]):
        site = settled(before)
        site.apply(after)
        assert site.settle() == []


def built(provider, **settings):
    limits = {"example.com/card": 1, "cpu": "1", "memory": "1Gi"}
    spec = {
        "containers": [{"name": "m", "resources": {"limits": limits}}],
        "priorityClassName": "hi",
    }
    scheduling = {"gang": "Replica", "provider": provider, **settings}
    stages = [stage("a", podsPerReplica=2, template={"spec": spec}), stage("b", replicas=0)]
    site = Site(manifest(stages, scheduling=scheduling))
    site.step()
    return site.pods[0].plan.gang, [pod_of(site, pod.plan) for pod in site.pods]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_no_container_of_the_user_runs_before_the_one_that_waits_for_the_gang(provider):
    _, (pod, _) = built(provider)
    assert pod["spec"]["initContainers"][0]["name"] == "stagewire-gang"
    assert ("schedulingGates" in pod["spec"]) == (provider == "Default")


def test_volcanos_least_resources_count_the_agent_and_its_pool():
    gang, pods = built("Volcano", queue="q")
    group = PROVIDERS["Volcano"].group(gang, [pod["spec"] for pod in pods])
    agent = pods[0]["spec"]["initContainers"][1]["resources"]["requests"]
    assert int(agent["memory"].removesuffix("Mi")) > 256 + 2 * 64
    assert group == {
        "minMember": 2,
        "queue": "q",
        "priorityClassName": "hi",
        "minResources": {
            "cpu": f"{2 * (1000 + int(agent['cpu'].removesuffix('m')))}m",
            "example.com/card": "2",
            "memory": f"{2 * (1024 + int(agent['memory'].removesuffix('Mi')))}Mi",
        },
    }


@pytest.mark.parametrize("step", ["open", "release"])
def test_a_gang_whose_pods_cannot_be_marked_gives_way(step):
    cluster = Cluster(8, ganged(), ganged(replicas=0))
    stuck, other = cluster.sites

    def refused():
        steps = stuck.plan()
        what = [f"refused marking the pod {pod.plan.name}" for pod in getattr(steps.gangs, step)]
        stuck.act(dataclasses.replace(steps, gangs=dataclasses.replace(steps.gangs, **{step: []})))
        stuck.previous = (
            stuck.status(refusals={"a": Problem("Refused", *what[:1])}) if what else stuck.previous
        )

    stuck.step = refused
    cluster.run(2)
    first = {pod.uid for pod in stuck.pods}
    other.apply(ganged())
    cluster.run(22)
    assert (cluster.ready(), first & {pod.uid for pod in stuck.pods}) == ([0, 4], set())
