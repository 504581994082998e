"""Stages that are asked on all their replicas: whom a request is for, and how they roll out."""

import random

import pytest

from stagewire_operator.plan.world import Phase, Problem
from tests.specs import edge, manifest, stage
from tests.unit.planning import figures, image, mixed_paths, settled
from tests.unit.test_convergence import HTTP, ROLLOUTS, assert_ends_as_a_fresh_apply_does, disturb


def document(version=0, shards=3, merge=0, **spec):
    stages = [
        stage("f", ports=HTTP),
        stage("s", replicas=shards, template=image(version)),
        stage("m", template=image(merge)),
    ]
    return manifest(stages, [edge("f", "s"), edge("s", "m"), edge("m", "f")], **spec)


def sharded(**options):
    """Its front has asked all the shards once, and its agent has since restarted."""
    site = settled(document(**options))
    site.previous.all_replica_edges.append("f -> s")
    return site


def asked(site):
    """The pods that would get a request for all, and the number of replicas that it is for."""
    routes, pods = site.routes[site.live("f")[0].uid], {pod.uid: pod for pod in site.pods}
    replicas, outbound = next(r for r in routes.replicas if r.stage == "s"), routes.outbound["s"]
    numbers = zip(outbound.receivers, outbound.numbers.get(replicas.revision, ()), strict=False)
    return [pods[uid] for uid, number in numbers if 0 <= number < replicas.count], replicas.count


def ready(site, *pods):
    for pod in pods:
        site.change(pod, phase=Phase.READY, host=f"host-{pod.uid}", ready_since=site.now)


def test_a_senders_report_marks_the_edge_and_the_status_remembers_it():
    site = settled(document())
    site.reported["asks_all"] = ("s",)
    site.step()
    del site.reported["asks_all"]
    site.step()
    assert site.previous.all_replica_edges == ["f -> s"]


def test_requests_switch_when_every_successor_is_ready_and_the_old_stop_when_idle():
    site = sharded()
    old = site.live("s")
    site.apply(document(1))
    assert site.step() == ["+s0", "+s1", "+s2"]
    new = site.live("s")[3:]
    ready(site, *new[:2])
    site.now += 100
    assert (site.step(), asked(site)) == ([], (old, 3))
    ready(site, new[2])
    assert (site.step(), asked(site)) == ([], (site.live("s")[3:], 3))
    site.now += 11
    site.busy[old[1].uid] = figures(executing=1)
    assert site.step() == []
    site.busy.clear()
    assert site.step() == ["-s0", "-s1", "-s2"]


def test_an_old_replica_that_is_lost_is_restored_while_the_new_are_broken():
    site = sharded()
    site.apply(document(1))
    site.step()
    *_, last, first_new, second_new, broken = site.live("s")
    ready(site, first_new, second_new)
    site.change(broken, problem=Problem("CrashLoop", ""))
    site.pods.remove(last)
    site.now += 100
    assert site.step() == ["+s2"]
    assert {pod.plan.stage_hash for pod in asked(site)[0]} == {last.plan.stage_hash}
    assert (len(asked(site)[0]), site.step()) == (3, [])


def test_a_second_edit_leaves_the_revision_that_serves_whole():
    site = sharded()
    old = site.live("s")
    site.apply(document(1))
    site.step()
    ready(site, site.live("s")[3])
    site.apply(document(2))
    site.step(), site.step()
    assert (asked(site), len(site.live("s"))) == ((old, 3), 6)


def test_the_desired_count_is_asked_and_scaling_leaves_no_gap():
    site = sharded()
    site.apply(document(shards=4))
    assert asked(site) == (site.live("s"), 4)
    site.settle()
    site.busy[site.live("s")[3].uid] = figures(executing=1)
    site.apply(document(shards=2))
    assert site.step() == ["-s2", "-s3"]


def test_with_no_surge_all_stop_together_and_the_status_says_so():
    site = sharded(rollout={"maxSurge": 0})
    site.apply(document(1, rollout={"maxSurge": 0}))
    assert site.step() == ["-s0", "-s1", "-s2"]
    assert "outage" in site.previous.conditions[1].message


def test_a_new_set_takes_over_in_one_step():
    site = sharded()
    old = site.live("s")
    site.apply(document(1, merge=1))
    assert sorted(site.step()) == ["+m0", "+s0", "+s1", "+s2"]
    ready(site, *site.live("m")[1:], *site.live("s")[3:5])
    site.now += 100
    assert (site.step(), asked(site)) == ([], (old, 3))
    site.settle()
    assert asked(site) == (site.live("s"), 3)


@pytest.mark.parametrize("seed", range(50))
def test_any_edits_and_failures_end_with_every_number_in_one_revision(seed):
    rng = random.Random(seed)
    rollout = rng.choice(ROLLOUTS)
    site, last = sharded(rollout=rollout), document(rollout=rollout)
    for _ in range(100):
        site.now += rng.choice([0, 1, 11])
        if rng.random() < 0.1:
            choices = rng.randint(0, 2), rng.randint(1, 4), rng.choice([0, 0, 0, 1])
            site.apply(last := document(*choices, rollout=rollout))
        else:
            disturb(site, rng)
        assert not mixed_paths(site, entry="f")
        if (fronts := site.live("f")) and fronts[0].running:
            assert len({pod.plan.revision for pod in asked(site)[0]}) <= 1
    assert_ends_as_a_fresh_apply_does(site, last)
    pods, count = asked(site)
    assert sorted(pod.plan.replica for pod in pods) == [*range(count)]
