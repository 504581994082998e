"""Rolling and Lockstep, as whole sequences of the planner's steps."""

import dataclasses
import random

import pytest

from stagewire_operator.plan.world import Phase, Problem
from tests.specs import NEW, TEMPLATE, manifest, stage
from tests.unit.planning import figures, settled

HTTP = [{"name": "http", "port": 80}]


def rolling(template=TEMPLATE, replicas=4, **rollout):
    return manifest([stage("a", replicas=replicas, template=template)], [], rollout=rollout)


def lockstep(template=TEMPLATE, ports=HTTP, edges=None, **rollout):
    stages = [stage("a", ports=ports), stage("b", template=template)]
    return manifest(stages, edges, rollout={"strategy": "Lockstep", **rollout})


@pytest.mark.parametrize(
    ("rollout", "expected"),
    [
        ({"maxSurge": 2}, "+a0 +a1, +a2 +a3 -a0 -a1, -a2 -a3"),
        ({"maxSurge": "100%"}, "+a0 +a1 +a2 +a3, -a0 -a1 -a2 -a3"),
        ({"maxSurge": 0}, "-a0, +a0, -a1, +a1, -a2, +a2, -a3, +a3"),
        ({"maxSurge": 0, "maxUnavailable": "60%"}, "-a0 -a1, +a0 +a1, -a2 -a3, +a2 +a3"),
        ({"maxSurge": 1, "maxUnavailable": 1}, "+a1 -a0, +a0 +a2 -a1, -a2 -a3, +a3"),
    ],
)
def test_the_steps_follow_the_bounds(rollout, expected):
    site = settled(rolling(**rollout))
    site.apply(rolling(NEW, **rollout))
    assert ", ".join(map(" ".join, site.settle())) == expected


@pytest.mark.parametrize("seed", range(100))
def test_a_rollout_keeps_its_bounds_though_the_operator_dies_or_reads_a_stale_list(seed):
    rng = random.Random(seed)
    surge, unavailable = rng.choice([(1, 0), (0, 1), (2, 1), (0, 2)])
    bounds = {"maxSurge": surge, "maxUnavailable": unavailable}
    site = settled(rolling(**bounds))
    site.apply(rolling(NEW, **bounds))
    last_read = site.pods
    for _ in range(150):
        site.now += rng.choice([0, 3, 11])
        now, site.pods = list(site.pods), list(rng.choice([site.pods, site.pods, last_read]))
        steps, last_read, site.pods = site.plan(), site.pods, now
        # The API server refuses a name that exists, and a UID that does not.
        steps.create = [p for p in steps.create if p.name not in {x.plan.name for x in now}]
        writes = rng.randint(0, 4)  # before it dies
        site.act(
            dataclasses.replace(
                steps,
                delete=steps.delete[:writes],
                create=steps.create[: max(0, writes - len(steps.delete))],
            )
        )
        rng.choice([site.become_ready, site.finish_draining, list])()
        assert (
            len({p.plan.replica for p in site.live() if p.phase is Phase.READY}) >= 4 - unavailable
        )
        assert len(site.live()) <= 4 + surge
    site.settle()
    assert [p.plan.stage_hash for p in site.pods] == [
        p.plan.stage_hash for p in settled(rolling(NEW)).pods
    ]


def test_with_no_surge_a_broken_revision_takes_down_one_replica_and_says_why():
    site = settled(rolling(maxSurge=0))
    site.apply(rolling(NEW, maxSurge=0))
    assert [site.step(), site.step()] == [["-a0"], ["+a0"]]

    site.change(site.pods[-1], problem=Problem("Unschedulable", "no accelerator"))
    assert [c.reason for c in site.status().conditions] == ["Starting", "RollingOut", "Healthy"]
    site.finish_draining()
    site.now += 1000
    assert site.step() == []
    progressing = site.status().conditions[1]
    assert (progressing.reason, progressing.message[-14:]) == ("Stalled", "no accelerator")


def test_a_surge_that_cannot_be_scheduled_gets_its_predecessors_room_if_that_is_allowed():
    site = settled(rolling(replicas=1))
    site.apply(rolling(NEW, replicas=1))
    site.step()
    site.change(site.pods[-1], problem=Problem("Unschedulable", ""))
    assert site.step() == []
    site.apply(rolling(NEW, replicas=1, maxUnavailable=1))
    assert site.step() == ["-a0"]


def test_with_a_surge_the_last_replica_stays_until_its_successor_serves():
    site = settled(rolling(replicas=1, maxUnavailable=1))
    site.apply(rolling(NEW, replicas=1, maxUnavailable=1))
    assert site.settle() == [["+a0"], ["-a0"]]


def test_lockstep_starts_a_whole_set_that_no_edge_joins_to_the_old_one():
    site = settled(lockstep())
    old, old_set = list(site.pods), site.previous.serving_set
    site.apply(lockstep(NEW))
    assert site.step() == ["+a0", "+b0"]
    site.become_ready()

    for a, b in (old, site.pods[2:]):
        assert [sender.uid for sender in site.routes[b.uid].inbound["a"]] == [a.uid]
        assert site.routes[a.uid].outbound["b"].receivers == (b.uid,)
    assert (site.step(), site.previous.serving_set) == ([], old_set)
    assert [c.reason for c in site.previous.conditions] == ["Connected", "RollingOut", "Healthy"]


def switched(make=lockstep):
    site = settled(make())
    old = list(site.pods)
    site.apply(make(NEW))
    site.step()
    site.become_ready()
    site.busy[old[1].uid] = figures(executing=1)
    site.now += 10
    assert (site.step(), site.previous.serving_set) == ([], site.pods[-1].plan.pod_set)
    site.now += 5
    return site


def test_the_old_set_goes_stage_by_stage_once_all_of_it_is_idle():
    site = switched()
    assert site.step() == []
    site.busy.clear()
    assert [site.step(), site.step()] == [["-a0"], []]
    site.finish_draining()
    assert site.step() == ["-b0"]


def test_a_program_that_ignores_sigterm_holds_up_the_next_stage_only_for_its_grace_period():
    site = switched()
    site.busy.clear()
    site.step()
    site.now += 30
    assert site.step() == ["-b0"]


def test_an_old_set_that_is_never_idle_goes_after_the_drain_timeout_and_its_source_at_once():
    site = switched(lambda template=TEMPLATE: lockstep(template, ports=[]))
    assert [site.step(), site.step()] == [["-a0"], []]
    site.now += 295
    assert site.step() == ["-b0"]


def test_a_switch_is_not_undone_by_a_new_pod_that_fails():
    site = switched()
    serving = site.previous.serving_set
    site.change(site.pods[-1], phase=Phase.STARTING)
    site.step()
    assert site.previous.serving_set == serving


def test_lockstep_waits_for_the_new_sets_links_and_not_only_its_pods():
    site = settled(lockstep())
    site.apply(lockstep(NEW))
    site.step()
    site.become_ready()
    site.now += 100
    assert site.status(reports={}).serving_set == site.pods[0].plan.pod_set
    assert site.status().serving_set == site.pods[-1].plan.pod_set


def test_a_broken_set_never_serves_and_a_revert_removes_it_once_it_is_idle():
    site = settled(lockstep())
    old = list(site.pods)
    site.apply(lockstep(NEW))
    site.step()
    site.change(site.pods[-1], problem=Problem("ImagePullFailed", "no such image"))
    site.now += 1000
    assert site.step() == []
    assert [c.reason for c in site.previous.conditions][:2] == ["Connected", "Stalled"]
    site.apply(lockstep())
    site.change(site.pods[2], host="running")
    site.busy[site.pods[2].uid] = figures("b", backlog=1)
    assert site.step() == []
    site.now += 100
    assert site.step() == []
    site.busy.clear()
    assert (site.settle(), site.live()) == ([["-a0"], ["-b0"]], old)


def test_the_old_set_keeps_an_edge_and_a_stage_that_the_spec_has_dropped():
    site = settled(lockstep())
    a, b = site.pods
    site.apply(manifest([stage("a", ports=HTTP)], [], rollout={"strategy": "Lockstep"}))
    assert site.step() == ["+a0"]
    assert site.routes[a.uid].outbound["b"].receivers == (b.uid,)


def test_lockstep_with_no_surge_retires_the_old_set_first():
    site = settled(lockstep(maxSurge=0))
    site.apply(lockstep(NEW, maxSurge=0))
    assert site.settle() == [["-a0"], ["+a0", "-b0"], ["+b0"]]


@pytest.mark.parametrize("surge", [0, 1])
def test_an_unchanged_pod_that_is_slow_to_stop_does_not_bring_its_set_back(surge):
    site = settled(lockstep(maxSurge=surge))
    slow = site.pods[0].uid
    site.apply(lockstep(NEW, maxSurge=surge))
    steps = []
    for _ in range(30):
        site.now += 5
        site.become_ready()
        site.pods = [pod for pod in site.pods if not pod.terminating or pod.uid == slow]
        steps += site.step()
    assert sorted(steps) == ["+a0", "+b0", "-a0", "-b0"]


def test_a_removed_stages_pods_keep_the_pipeline_unsettled():
    site = settled(manifest([stage("old")], [], rollout={"strategy": "Lockstep"}))
    site.busy[site.pods[0].uid] = figures(executing=1)
    site.apply(manifest([stage("new")], [], rollout={"strategy": "Lockstep"}))
    site.step()
    site.become_ready()
    site.now += 20
    assert site.status().conditions[1].message == "stage old is being removed"


@pytest.mark.parametrize("problem", [None, Problem("ImagePullFailed", "")])
def test_while_the_new_revision_loads_or_is_broken_an_old_pod_outlives_a_failed_probe(problem):
    site = settled(rolling(replicas=2))
    site.apply(rolling(NEW, replicas=2))
    site.step()
    site.change(site.pods[-1], problem=problem)
    for pod in site.pods[:2]:
        site.change(pod, phase=Phase.STARTING, problem=Problem("Unhealthy", ""))
    assert site.step() == []
