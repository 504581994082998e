"""Which pods an edit replaces, and how work moves from the old set to the new."""

import pytest

from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.cli.plan_tables import print_plan
from stagewire_operator.plan.world import Image, Phase, Problem, Scale, Secret
from tests.specs import edge, manifest, stage
from tests.unit.planning import figures, image, settled

HTTP = [{"name": "http", "port": 80}]
ROW = "fa ab bc cf"  # three workers behind the calling stage `f`
CHART = Image("agent:1", "Never")


def pipeline(edited="", edges=ROW, ported="f", replicas=1, version=1, edge_fields=None, **spec):
    pairs = edges.split()
    stages = [
        stage(
            name,
            template=image(version * (name in edited)),
            ports=HTTP * (name in ported),
            replicas=1 if name == "f" else replicas,
        )
        for name in dict.fromkeys("".join(pairs))
    ]
    return manifest(stages, [edge(*p, **(edge_fields or {}).get(p, {})) for p in pairs], **spec)


def replaced(site, document):
    site.apply(document)
    return "".join(sorted({action[1] for step in site.settle() for action in step}))


def advance(site, seconds=10):
    site.become_ready()
    site.now += seconds
    return site.step()


def paused(site):
    return [pod for pod in site.pods if site.routes[pod.uid].paused]


@pytest.mark.parametrize(
    ("edges", "edited", "expected"),
    [
        (ROW, "b", "b"),
        (ROW, "f", "f"),
        (ROW, "ac", "abc"),
        (ROW, "fc", "abcf"),
        ("fa ab bc", "ac", "abc"),
        ("fa ab ba bc cf", "a", "abc"),
        ("fa ab ba bc cf", "c", "c"),
        ("fa aa ab bf", "a", "ab"),
        ("fa fb ac bc cf", "a", "a"),
        ("fa fb ac bc cf", "ab", "abcf"),
        ("fa ga ab bf bg", "ab", "ab"),
    ],
)
def test_what_two_revisions_share(edges, edited, expected):
    site = settled(pipeline(edges=edges, ported="fg"))
    assert replaced(site, pipeline(edited, edges, ported="fg")) == expected


@pytest.mark.parametrize(("takers", "expected"), [("abc", "b"), ("", "abcf")])
def test_a_calling_stage_with_no_port_is_the_one_that_asks_for_no_work(takers, expected):
    site = settled(pipeline(ported=""))
    site.asking = {pod.uid: 1.0 for pod in site.pods if pod.plan.stage in takers}
    site.apply(pipeline("b", ported=""))
    assert "".join(sorted(action[1] for action in site.step())) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"agent": {"image": "agent:2"}},
        {"edge_fields": {"bc": {"engine": "Mooncake"}}, "networkPolicy": True},
        {"transport": {"checksum": False}},
        {"rollout": {"strategy": "Lockstep"}, "edited": "b"},
    ],
)
def test_these_edits_share_nothing(change):
    assert replaced(settled(pipeline()), pipeline(**change)) == "abcf"


def test_agents_that_cannot_pause_share_no_entry():
    site = settled(pipeline())
    site.reported = {}
    assert replaced(site, pipeline("ac")) == "abcf"


def test_an_edit_in_mid_rollout_is_compared_with_the_pods_that_still_run():
    site = settled(pipeline())
    site.apply(pipeline("a"))
    assert site.step() == ["+a0"]
    site.apply(pipeline("ac"))
    assert site.step() == ["+a0", "+b0", "+c0", "-a0"]


def test_a_shared_entry_offers_only_to_sets_that_have_every_stage():
    site = settled(pipeline(edge_fields=(turns := {"fa": {"dispatch": "RoundRobin"}})))
    front, old_a, *_ = site.pods
    site.apply(pipeline("ac", edge_fields=turns))
    site.step()
    site.become_ready()
    new_a, _, new_c = site.pods[4:]

    def takers():
        return [pod.uid for pod in paused(site)], set(site.routes[front.uid].outbound["a"].turns)

    site.change(new_c, phase=Phase.STARTING)
    assert takers() == ([new_a.uid], {old_a.uid})
    site.become_ready()
    assert takers() == ([], {old_a.uid, new_a.uid})
    advance(site)
    assert takers() == ([old_a.uid], {new_a.uid})
    assert len(site.routes[front.uid].inbound["c"]) == 2
    assert site.settle() == [["-a0"], ["-b0"], ["-c0"]]


@pytest.mark.parametrize(("surge", "unavailable"), [(1, 0), (2, 1), (0, 1)])
def test_replicas_move_in_proportion_and_the_service_switches_at_halfway(surge, unavailable):
    def document(version):
        stages = [
            stage("a", replicas=4, ports=HTTP, template=image(version)),
            stage("b", replicas=8, template=image(version)),
        ]
        return manifest(stages, rollout={"maxSurge": surge, "maxUnavailable": unavailable})

    site = settled(document(0))
    site.apply(document(1))
    switched_with = None
    for _ in range(40):
        site.finish_draining()
        advance(site)
        for name, count in (("a", 4), ("b", 8)):
            ready = [pod for pod in site.live(name) if pod.phase is Phase.READY]
            assert count - unavailable <= len(ready) <= len(site.live(name)) <= count + surge
        if switched_with is None and site.previous.serving_set != "0":
            new = [p for p in site.live("b") if p.plan.pod_set != "0" and p.phase is Phase.READY]
            switched_with = len(new)
    assert 4 <= switched_with < 8
    assert {pod.plan.pod_set for pod in site.pods} == {site.previous.current_set}


def test_a_stalled_rollout_gives_the_old_set_back_a_pod_that_it_loses():
    site = settled(pipeline())
    lost = site.live("c")[0]
    site.apply(pipeline("ac"))
    site.step()
    site.change(site.pods[-1], problem=Problem("ImagePullFailed", ""))
    site.pods.remove(lost)
    assert site.step() == ["+c0"]
    assert (site.pods[-1].plan.stage_hash, site.pods[-1].plan.pod_set) == (
        lost.plan.stage_hash,
        "0",
    )


def with_two_old_sets():
    """A second edit to several stages comes when a third of the replicas have moved."""
    site = settled(pipeline(replicas=3))
    site.apply(pipeline("fc", replicas=3))
    site.step()
    advance(site)
    site.apply(pipeline("fc", replicas=3, version=2))
    site.step()
    site.finish_draining()
    site.step()
    assert (len({pod.plan.pod_set for pod in site.pods}), site.previous.retiring_sets) == (3, [])
    return site


def test_a_second_old_set_serves_until_the_first_has_grown_back():
    site = with_two_old_sets()
    site.change(broken := site.pods[-1], problem=Problem("ImagePullFailed", ""))
    assert (site.step(), site.previous.retiring_sets) == (["+a2", "+b2", "+c2"], [])
    site.become_ready()
    site.change(broken, phase=Phase.STARTING, problem=Problem("ImagePullFailed", ""))
    site.step()
    assert len(site.previous.retiring_sets) == 1


def test_a_second_old_set_gives_up_room_that_the_new_one_needs():
    site = with_two_old_sets()
    _, second, new = site.live("f")
    site.change(new, problem=Problem("Unschedulable", ""))
    site.step()
    assert site.previous.retiring_sets == [second.plan.pod_set]


def test_the_only_replica_does_not_stop_for_room_that_another_is_giving_up():
    rollout = {"maxUnavailable": 1}
    site = settled(pipeline(rollout=rollout))
    for version in (1, 2):
        site.apply(pipeline("ac", version=version, rollout=rollout))
        site.step()
    site.change(site.pods[-1], problem=Problem("Unschedulable", ""))
    for _ in range(3):
        site.now += 10
        site.step()
        assert site.previous.serving_set == "0"
    site.finish_draining()
    site.step()
    assert site.previous.retiring_sets == ["0"]


def test_an_edit_to_a_set_that_gets_no_work_yet_takes_no_further_surge():
    site = settled(pipeline())
    site.apply(pipeline("ac"))
    site.step()
    site.change(site.pods[-2], phase=Phase.READY)
    site.apply(pipeline("abc"))
    assert [site.step(), site.step()] == [["-b0"], ["+b0"]]


def test_the_service_goes_back_if_the_new_set_loses_a_stage_before_the_old_one_retires():
    site = settled(pipeline(edges="ab", ported="a", replicas=2))
    site.apply(pipeline("ab", edges="ab", ported="a", replicas=2))
    site.step()
    advance(site)
    assert site.previous.serving_set != "0"
    for pod in site.live("b"):
        if pod.plan.pod_set != "0":
            site.change(pod, phase=Phase.STARTING, problem=Problem("CrashLoop", ""))
    site.step()
    assert site.previous.serving_set == "0"


def test_a_retiring_set_gets_a_replica_for_what_waits_at_a_stage_that_was_at_zero():
    site = settled(pipeline())
    old_a = site.live("a")[0]
    site.scales["b"] = Scale("uid-b", 0)
    site.settle()
    site.apply(pipeline("ac"))
    site.scales["b"] = Scale("uid-b", 0)
    site.busy[old_a.uid] = figures("b", backlog=1)
    site.step()
    assert (advance(site), site.previous.retiring_sets) == ([], ["0"])
    site.scales["b"] = Scale("uid-b", 1)
    assert site.step() == ["+b0", "+b0"]
    assert site.routes[old_a.uid].outbound["b"].receivers == (site.pods[-1].uid,)


@pytest.mark.parametrize("edited", ["b", "ac"])
def test_with_no_surge_and_one_replica_check_and_describe_name_the_outage(edited, capsys):
    for surge in (1, 0):
        site = settled(pipeline(rollout={"maxSurge": surge}))
        print_plan(site.pipeline)
        assert ("outage" in capsys.readouterr().out) == (surge == 0)
    site.apply(pipeline(edited, rollout={"maxSurge": 0}))
    site.step()
    assert "there is an outage" in site.previous.conditions[1].message
    site.settle()
    assert site.previous.conditions[1].reason == "Settled"


def test_the_next_edit_waits_for_the_requests_that_a_replaced_stage_served():
    site = settled(pipeline())
    site.busy[site.live("b")[0].uid] = figures("c", backlog=1, age=1000)
    site.apply(pipeline("a"))
    assert [site.step(), advance(site)] == [["+a0"], ["-a0"]]
    site.finish_draining()
    site.step()
    site.apply(pipeline("ac"))
    assert advance(site, 60) == []
    assert "stage c's edit waits" in site.previous.conditions[1].message
    site.busy[site.live("b")[0].uid] = figures("c", backlog=1, age=5)
    assert [site.step(), site.step()] == [[], ["+c0"]]


@pytest.mark.parametrize(("edited", "version", "at_once"), [("ab", 1, []), ("a", 2, ["+a0"])])
def test_an_edit_waits_too_for_those_that_are_queued_for_another_branch(edited, version, at_once):
    branches = "fa fb af bf"
    site = settled(pipeline(edges=branches))
    site.busy[site.live("f")[0].uid] = figures("b", backlog=1, age=1000)
    site.apply(pipeline("a", branches))
    assert [site.step(), advance(site)] == [["+a0"], ["-a0"]]
    site.finish_draining()
    site.step()
    site.apply(pipeline(edited, branches, version=version))
    assert advance(site, 60) == at_once
    site.busy.clear()
    assert sorted(sum(site.settle(), at_once)) == [f"{sign}{edited[-1]}0" for sign in "+-"]


@pytest.mark.parametrize("strategy", ["Rolling", "Lockstep"])
def test_an_entry_that_makes_its_own_work_starts_when_the_rest_of_its_set_asks_for_it(strategy):
    def document(edited):
        return pipeline(edited, "fa ab", ported="", rollout={"strategy": strategy})

    site = settled(document(""))
    site.asking = {pod.uid: 1.0 for pod in site.pods[1:]}
    site.apply(document("fb"))
    assert site.step() == ["+a0", "+b0"]
    new_a, new_b = site.pods[3:]
    site.asking[new_a.uid] = site.now
    assert advance(site, 1000) == []
    site.asking[new_b.uid] = site.now
    assert site.settle() == [["+f0"], ["-f0"], ["-a0"], ["-b0"]]


def with_marks(document, stages, mark="today"):
    document["metadata"]["annotations"] = {f"restart.stagewire.dev/{s}": mark for s in stages}
    return document


def images(site):
    return {pod.image for pod in site.pods}


@pytest.mark.parametrize("has_history", [True, False])
def test_the_charts_image_reaches_a_pipeline_only_by_a_whole_restart(has_history):
    site, later = settled(pipeline(), image=CHART), Image("agent:2", "Always")
    site.world_fields["image"] = later
    site.revisions *= has_history
    assert site.settle() == []
    site.pods.pop()
    assert (site.settle(), images(site)) == ([["+c0"]], {CHART})
    assert (replaced(site, with_marks(pipeline("a"), "b")), images(site)) == ("abc", {CHART})
    site.apply(with_marks(pipeline("a"), "fabc", "tomorrow"))
    site.settle()
    assert (images(site), site.previous.agent_image) == ({later}, later.name)


def test_a_pipeline_with_no_pods_keeps_its_image_too():
    site = settled(pipeline(edges="ab", replicas=0), image=CHART)
    site.world_fields["image"] = Image("agent:2")
    site.apply(pipeline(edges="ab"))
    site.settle()
    assert images(site) == {CHART}


def test_removing_the_agents_image_goes_back_to_the_pinned_one():
    site = settled(pipeline(), image=CHART)
    assert replaced(site, pipeline(agent={"image": CHART.name})) == ""
    assert replaced(site, pipeline(agent={"image": "agent:3"})) == "abcf"
    site.world_fields["image"] = Image("agent:2")
    assert (replaced(site, pipeline()), images(site)) == ("abcf", {CHART})


def test_pods_of_a_shared_entry_are_one_set_again_if_the_history_is_lost():
    site = settled(pipeline())
    replaced(site, pipeline("ac"))
    routes, site.revisions = site.routes, []
    assert (site.settle(), site.routes) == ([], routes)


@pytest.mark.parametrize("known", [{"old"}, set()])
def test_a_new_secret_is_a_new_set_and_the_old_one_serves_until_then(known):
    site = settled(pipeline(), secret=Secret(fingerprint="old"))
    site.world_fields |= {"secret": Secret(fingerprint="new"), "old_secrets": known}
    assert site.settle() == [["+f0", "+a0", "+b0", "+c0"], ["-f0"], ["-a0"], ["-b0"], ["-c0"]]


def test_ten_revisions_are_kept_and_those_of_a_set_that_still_serves():
    site = settled(pipeline())
    for version in range(1, 15):
        site.apply(pipeline("ac", version=version))
        site.step()
        site.now += 5
        site.step()
        site.finish_draining()
    site.step()
    assert [each.number for each in site.revisions] == [1, *range(6, 16)]
    site.settle()
    assert [each.number for each in site.revisions] == [*range(6, 16)]


def test_a_set_that_never_served_is_not_waited_for():
    site = settled(pipeline())
    site.previous = PipelineStatus()
    site.change(site.pods[-1], phase=Phase.STARTING, problem=Problem("CrashLoop", ""))
    site.apply(pipeline("ac"))
    site.step()
    assert site.previous.retiring_sets == ["0"]
