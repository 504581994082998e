"""Autoscaling, which replica goes, and replicas of several pods."""

import pytest

from stagewire_operator.plan.autoscale import Autoscaler
from stagewire_operator.plan.world import Phase, Problem, Scale
from tests.specs import manifest, stage
from tests.unit.planning import Site, figures, settled

CRASH = Problem("Crashed", "exit code 1")


class Scaled:
    """a -> b, where b scales."""

    def __init__(self, rollout=None, **limits):
        limits = {"min": 0, "max": 5, "targetBacklog": 4, "cooldown": "60s"} | limits
        self.site = settled(
            manifest([stage("a", replicas=2), stage("b", autoscale=limits)], rollout=rollout)
        )
        self.autoscaler = Autoscaler()

    def after(self, seconds, **world):
        site = self.site
        site.now += seconds
        for change in self.autoscaler.decide(site.pipeline, site.world(**world)):
            site.scales["b"] = Scale("uid-b", change.after)
        site.step()
        site.become_ready()
        return site.scales["b"].replicas


def test_backlog_is_what_waits_at_any_sender_or_in_the_stage_itself():
    scaled = Scaled()
    first, second, b = scaled.site.pods
    scaled.site.change(second, terminating=True)
    scaled.site.busy = {
        first.uid: figures("b", backlog=4, blocked=1, queued=100),  # its own load is not b's
        second.uid: figures("b", backlog=4),
        b.uid: figures(queued=3, executing=1),
    }
    assert scaled.after(0) == 4
    scaled.site.busy[first.uid] = figures("b", backlog=1000)
    assert scaled.after(0) == 5


def test_it_comes_down_only_after_the_cooldown_and_back_from_zero_at_once():
    scaled = Scaled()
    sender, busy = scaled.site.pods[0].uid, scaled.site.busy
    counts = []
    for seconds, backlog in [(0, 12), (30, 5), (29, 0), (2, 0), (28, 0), (2, 0), (1, 1)]:
        busy[sender] = figures("b", backlog=backlog)
        counts.append(scaled.after(seconds))
    assert counts == [3, 3, 3, 2, 2, 0, 1]


def test_a_stage_that_keeps_up_with_steady_work_keeps_a_replica():
    scaled = Scaled()
    scaled.site.busy[scaled.site.pods[2].uid] = figures()
    assert [scaled.after(0), scaled.after(1000)] == [1, 1]


def test_under_lockstep_a_stage_scales_to_zero_too():
    scaled = Scaled({"strategy": "Lockstep"})
    assert [scaled.after(0), scaled.after(1000)] == [1, 0]


def test_silence_is_not_taken_for_an_empty_backlog():
    scaled = Scaled()
    assert [scaled.after(0), scaled.after(1000, heartbeats={}), scaled.after(61)] == [1, 1, 0]


def test_a_new_operator_and_a_manual_count_each_get_a_whole_cooldown_within_the_limits():
    scaled = Scaled(min=2)
    assert scaled.after(0) == 2
    scaled.site.scales["b"] = Scale("uid-b", 9)
    assert [scaled.after(0), scaled.after(59)] == [5, 5]
    scaled.autoscaler = Autoscaler()
    assert [scaled.after(10), scaled.after(59), scaled.after(2)] == [5, 5, 2]


@pytest.mark.parametrize(
    ("states", "gone"),
    [
        ([{}, {}, {}], "-a2"),
        ([{"executing": 1}, {}, {"queued": 2}], "-a1"),
        ([{"asking": 1}, {}, {}], "-a0"),
        ([{"to": "b", "backlog": 1}, {}, {"to": "b", "backlog": 1}], "-a1"),
    ],
)
def test_scaling_down_removes_an_idle_replica_and_scaling_up_reuses_its_number(states, gone):
    site = settled(manifest([stage("a", replicas=3)], []))
    site.busy = {pod.uid: figures(**state) for pod, state in zip(site.pods, states, strict=True)}
    site.scales["a"] = Scale("uid-a", 2)
    assert site.settle() == [[gone]]
    assert site.status().ready_replicas == "2/2"
    site.scales["a"] = Scale("uid-a", 3)
    assert site.settle() == [[f"+{gone[1:]}"]]


def test_a_replica_that_does_not_serve_goes_before_an_idle_one():
    site = settled(manifest([stage("a", replicas=2)], []))
    site.change(site.pods[0], phase=Phase.STARTING)
    site.scales["a"] = Scale("uid-a", 1)
    assert site.step() == ["-a0"]


TRIO = manifest([stage("a", podsPerReplica=3), stage("b")])


@pytest.mark.parametrize(
    "fault", [{"phase": Phase.FAILED}, {"crash": CRASH}, {"terminating": True}]
)
@pytest.mark.parametrize("victims", [[0], [2], [1, 2]])
def test_any_pods_of_a_replica_failing_restart_all_of_it_once(fault, victims):
    site = settled(TRIO)
    old = site.live("a")
    for index in victims:
        site.change(old[index], **fault)
    (step,) = site.settle()
    assert step.count("+a0") == 3
    assert [(pod.plan.index, pod.plan.attempt) for pod in site.live("a")] == [
        (0, 1),
        (1, 1),
        (2, 1),
    ]


def test_a_pod_that_vanished_restarts_its_replica_and_one_never_created_does_not():
    site = Site(TRIO)
    steps = site.plan()
    del steps.create[0]
    site.act(steps)
    assert site.settle() == [["+a0"]]
    assert len({(pod.plan.leader, pod.plan.leader_port) for pod in site.live("a")}) == 1

    site.pods.remove(site.live("a")[0])
    assert site.settle() == [["+a0"] * 3 + ["-a0"] * 2]


def test_the_pods_of_a_replica_are_ready_together():
    site = settled(TRIO)
    assert site.status().edges[0].pairs == 3
    for pod in site.live("a"):
        site.change(pod, gate=False)
    assert [ready for _, ready in site.plan().gates] == [True] * 3

    for pod in site.live("a"):
        site.change(pod, gate=True)
    assert site.plan().gates == []
    site.change(site.pods[1], phase=Phase.STARTING)
    assert [ready for _, ready in site.plan().gates] == [False] * 3
    assert site.status().ready_replicas == "1/2"
