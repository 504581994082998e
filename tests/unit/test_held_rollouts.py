"""Canaries, pauses, undo and suspension."""

import copy
from collections import Counter

import msgspec
import pytest

from stagewire.protocol.figures import LATENCY_BOUNDS, Histogram, RequestFigures
from stagewire_operator.api import PROMOTED_ANNOTATION, RESTART_PREFIX
from stagewire_operator.cluster import owned
from stagewire_operator.cluster.kinds import SERVICE
from stagewire_operator.plan.canary import Comparison
from stagewire_operator.plan.revisions import HISTORY, promotion
from stagewire_operator.plan.world import Image, Phase, Problem
from stagewire_operator.plugin import history
from stagewire_operator.plugin.overview import Resource
from tests.specs import edge, manifest, stage, vllm
from tests.unit.planning import OWNER, SETTINGS, figures, image, mixed_paths, settled

CANARY = {"canary": "10%"}
EDITS = {"one stage": {"a": 1}, "two stages": {"a": 1, "b": 1}, "the entry": {"f": 1}}
edits = pytest.mark.parametrize("edit", EDITS.values(), ids=list(EDITS))


def row(versions=None, rollout=None, count=4, **spec):
    stages = [
        stage(
            name,
            template=image((versions or {}).get(name, 0)),
            replicas=count,
            ports=[{"name": "http", "port": 80}] * (name == "f"),
        )
        for name in "fab"
    ]
    return manifest(stages, [edge(*p) for p in ("fa", "ab", "bf")], rollout=rollout or {}, **spec)


def uids(site):
    return {pod.uid for pod in site.live()}


def progress(site):
    return site.previous.conditions[1].reason


def selector(site):
    context = owned.Context(OWNER, site.pipeline, site.plan().sets, site.pods, [], SETTINGS)
    (service,) = owned.BUILDERS[SERVICE](context, site.pipeline.spec.stages[0], OWNER)
    return service.body["spec"]["selector"].get("stagewire.dev/set")


def undone(site, document, number=None):
    """The document after `kubectl stagewire rollout undo`."""
    document = copy.deepcopy(document)
    document["metadata"] |= {"namespace": "n"}
    resource = msgspec.convert(document | {"status": msgspec.to_builtins(site.previous)}, Resource)
    target = next((each for each in site.revisions if each.number == number), None)
    _, spec, annotations = history.undo_patch(
        resource, target or history.previous(resource, site.revisions), site.revisions[-1]
    )
    document["spec"], document["metadata"]["annotations"] = spec["value"], annotations["value"]
    return document


@edits
def test_a_canary_is_a_whole_new_graph_beside_all_the_old_pods(edit):
    site = settled(row(rollout=CANARY))
    old = uids(site)
    site.apply(row(edit, CANARY))
    site.settle()
    new = Counter(pod.plan.stage for pod in site.live() if pod.uid not in old)
    assert (old <= uids(site), new) == (True, Counter("fab" if "f" in edit else "ab"))
    assert not mixed_paths(site, entry="f")
    assert [each.reason for each in site.previous.conditions] == ["Connected", "Canary", "Healthy"]
    assert (site.previous.canary.share, selector(site)) == ("20%" if "f" in edit else "10%", None)
    shares = sorted(site.routes[site.live("f")[0].uid].outbound["a"].shares.values())
    assert shares == ([] if "f" in edit else [0.1, 0.9])


@edits
def test_a_canary_that_breaks_gets_no_request(edit):
    site = settled(row(rollout=CANARY))
    site.apply(row(edit, CANARY))
    site.settle()
    broken = site.live("b")[-1]
    site.change(broken, phase=Phase.STARTING, problem=Problem("CrashLoop", "it crashes"))
    site.step()
    assert (site.previous.canary.share, progress(site), selector(site)) == ("0%", "Stalled", "0")
    assert site.previous.conditions[0].status == "True"
    assert "f" in edit or site.routes[site.live("a")[-1].uid].paused == ("f",)


@edits
@pytest.mark.parametrize("by_command", [False, True])
def test_an_aborted_canary_goes_and_no_stable_pod_does(edit, by_command):
    site = settled(row(rollout=CANARY))
    old = uids(site)
    site.apply(document := row(edit, CANARY))
    site.settle()
    site.change(site.live("a")[0], phase=Phase.STARTING)  # so that the stable set is not whole
    site.apply(undone(site, document) if by_command else row(rollout=CANARY))
    site.step()
    assert len(site.plan().sets.working) == 1
    site.settle()
    assert (uids(site), progress(site), site.previous.canary) == (old, "Settled", None)


@edits
@pytest.mark.parametrize("by_command", [False, True])
def test_a_promoted_canary_keeps_its_pods_and_the_next_edit_is_a_canary_again(edit, by_command):
    site = settled(row(rollout=CANARY))
    old = uids(site)
    site.apply(row(edit, CANARY))
    site.settle()
    canary, document = uids(site) - old, row(edit, CANARY if by_command else None)
    marks = (
        {PROMOTED_ANNOTATION: promotion(site.revisions[-1], site.revisions[-1])}
        if by_command
        else {}
    )
    site.apply(document | {"metadata": {"name": "p", "annotations": marks}})
    site.settle()
    assert (canary <= uids(site), len(uids(site)), progress(site)) == (True, 12, "Settled")
    site.apply(row({"b": 2}, CANARY) | {"metadata": {"name": "p", "annotations": marks}})
    site.settle()
    assert progress(site) == "Canary"
    for versions, rollout in ({}, None), (edit, CANARY):  # and so is the same edit, later
        site.apply(row(versions, rollout) | {"metadata": {"name": "p", "annotations": marks}})
        site.settle()
    assert progress(site) == "Canary"


@edits
def test_applying_the_old_manifest_in_mid_promotion_keeps_the_old_pods_that_remain(edit):
    site = settled(row(rollout=CANARY, count=10))
    old = uids(site)
    site.apply(row(edit, CANARY, count=10))
    site.settle()
    site.apply(row(edit, count=10))
    while site.previous.serving_set == "0":
        site.now += 100
        site.become_ready()
        site.step()
    left = old & uids(site)
    site.apply(row(rollout=CANARY, count=10))
    site.settle()
    assert (left <= uids(site), len(site.pods), progress(site)) == (True, 30, "Settled")


def test_undo_passes_over_a_canary_that_was_aborted():
    site = settled(row())
    first = site.revisions[-1].hashes
    for versions, rollout in ({"a": 1}, None), ({"a": 2}, CANARY), ({"a": 1}, CANARY):
        site.apply(document := row(versions, rollout))
        site.settle()
    site.apply(undone(site, document))
    site.settle()
    assert {pod.plan.stage_hash for pod in site.pods} == set(first.values())


def test_both_revisions_are_compared_over_the_canarys_time_alone():
    def report(pod, requests, errors, seconds):
        took = Histogram()
        for _ in range(requests):
            took.observe(seconds, LATENCY_BOUNDS)
        site.busy[pod.uid] = figures(
            requests=RequestFigures(requests, errors, handler_seconds=took)
        )

    site, comparison = settled(row(rollout=CANARY, count=1)), Comparison()
    site.apply(row({"a": 1}, CANARY, count=1))
    site.settle()
    old, new = site.live("a")
    report(old, 1000, 500, 0.02)
    assert comparison.update(site.plan().sets, site.world()) == []
    report(old, 1090, 501, 0.02)
    report(new, 10, 4, 0.2)
    comparison.update(site.plan().sets, site.world())
    report(new, 5, 1, 0.2)  # its agent has restarted
    (found,) = comparison.update(site.plan().sets, site.world())
    assert msgspec.structs.astuple(found.stable) == (90, 1, 0, 0, "20ms", "25ms")
    assert msgspec.structs.astuple(found.canary) == (15, 5, 0, 0, "200ms", "250ms")


def halfway(edit):
    site = settled(row())
    old = uids(site)
    site.apply(row(edit))
    while not old - uids(site):
        site.now += 100
        site.become_ready()
        site.step()
    return site, old


@edits
def test_a_paused_rollout_holds_but_repairs_and_scales_from_the_old_revision(edit):
    site, old = halfway(edit)
    site.apply(row(edit, {"paused": True}))
    site.settle()
    assert (progress(site), site.previous.conditions[0].status) == ("Paused", "True")
    new = uids(site) - old
    assert new
    kept = next(pod for pod in site.live(next(iter(edit))) if pod.uid in old)
    site.change(kept, terminating=True)
    site.apply(row(edit, {"paused": True}, count=6))
    assert site.step()
    assert site.step() == []  # though the new pods are not ready yet
    site.settle()
    numbers = Counter(p.plan.stage_hash for p in site.live(kept.plan.stage) if p.uid not in new)
    assert (list(numbers), site.previous.ready_replicas) == ([kept.plan.stage_hash], "18/18")
    assert not mixed_paths(site, entry="f")
    site.apply(row(edit))
    site.settle()
    assert (progress(site), len(site.pods)) == ("Settled", 12)


@pytest.mark.parametrize(
    "change",
    [
        {"stages": row({"a": 1})["spec"]["stages"]},
        {"stages": [stage("x")], "edges": []},
        {"agent": {"image": "other"}},
        {"transport": {"checksum": False}},
    ],
)
def test_no_edit_begins_a_rollout_while_it_is_paused(change):
    site, document = settled(row()), row(rollout={"paused": True})
    document["spec"] |= change
    site.apply(document)
    assert site.settle() == []
    document["spec"]["rollout"] = {}
    site.apply(document)
    assert site.settle()


@edits
def test_an_undo_in_mid_rollout_deletes_no_old_pod_and_keeps_every_stage_served(edit):
    site, old = halfway(edit)
    left = old & uids(site)
    site.apply(undone(site, row(edit)))
    for _ in range(30):
        site.step()
        assert all(sum(p.phase is Phase.READY for p in site.live(name)) >= 4 for name in "fab")
        site.now += 100
        site.become_ready()
        site.finish_draining()
    assert (left <= uids(site), len(site.pods), progress(site)) == (True, 12, "Settled")


def test_undo_works_with_no_old_pod_after_much_scaling_and_keeps_the_counts():
    site = settled(row())
    hashes = site.revisions[-1].hashes
    for count in range(1, 2 * HISTORY):
        site.apply(document := row({"a": 1, "b": 1}, count=1 + count % 3))
        site.settle()
    site.apply(undone(site, document))
    site.settle()
    assert Counter(pod.plan.stage_hash for pod in site.pods) == dict.fromkeys(hashes.values(), 2)


def test_undoing_a_whole_restart_returns_to_the_agents_of_before():
    site, document = settled(row(), image=Image("agent:1")), row()
    site.world_fields["image"] = Image("agent:2")
    document["metadata"]["annotations"] = {RESTART_PREFIX + name: "now" for name in "fab"}
    site.apply(document)
    site.settle()
    assert {pod.image.name for pod in site.pods} == {"agent:2"}
    site.apply(undone(site, document))
    site.settle()
    assert {pod.image.name for pod in site.pods} == {"agent:1"}


def test_undo_puts_back_what_was_written_and_none_of_an_integrations_defaults():
    site = settled(vllm())
    site.apply(document := vllm(args=["--max-model-len=2k"]))
    site.settle()
    spec = undone(site, document)["spec"]
    assert (spec["vllm"], len(spec["stages"]), "edges" in spec) == ({"model": "org/m"}, 2, False)


def test_suspension_stops_the_stages_in_the_order_of_a_request_and_remembers_the_counts():
    site = settled(row(count=1))
    site.scales["a"] = scale = type(site.scales["a"])("uid-a", 3)  # as by `kubectl scale`
    site.settle()
    site.apply(row(count=1, suspend=True))
    site.scales["a"] = scale
    assert site.settle() == [["-f0"], ["-a0", "-a1", "-a2"], ["-b0"]]
    assert [each.reason for each in site.previous.conditions] == [*["Suspended"] * 2, "Healthy"]
    site.apply(row(count=1))
    site.scales["a"] = scale
    assert site.settle() == [["+f0", "+a0", "+a1", "+a2", "+b0"]]


@edits
def test_a_canary_is_still_one_after_a_suspension(edit):
    site = settled(row(rollout=CANARY))
    site.apply(row(edit, CANARY))
    site.settle()
    before = Counter(pod.plan.revision for pod in site.pods)
    site.apply(row(edit, CANARY, suspend=True))
    site.settle()
    assert not site.pods
    site.apply(row(edit, CANARY))
    site.settle()
    assert (Counter(pod.plan.revision for pod in site.pods), progress(site)) == (before, "Canary")


@edits
@pytest.mark.parametrize("stop", [{"suspend": True}, {"count": 0}])
def test_a_paused_rollout_gets_no_further_for_having_had_no_pods(edit, stop):
    site, old = halfway(edit)
    hashes = {pod.plan.stage_hash for pod in site.pods if pod.uid in old}
    for change in {}, stop, {}:
        site.apply(row(edit, {"paused": True}, **change))
        site.settle()
    assert ({pod.plan.stage_hash for pod in site.pods}, len(site.pods)) == (hashes, 12)


def test_suspension_starts_a_stage_at_zero_for_the_work_that_waits_for_it():
    stages = [stage("a"), stage("b", replicas=0, autoscale={"min": 0, "max": 2})]
    site = settled(manifest(stages))
    site.busy[site.pods[0].uid] = figures("b", backlog=3)
    site.apply(manifest(stages, suspend=True))
    assert (site.step(), site.step()) == (["+b0", "-a0"], [])
    assert site.settle() == [["-b0"]]
