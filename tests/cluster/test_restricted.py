"""In a namespace with the restricted profile, a quota, a limit range and a policy on users."""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from stagewire_operator.api.quantities import parse_timestamp
from tests.cluster.helpers import edge, eventually, name_of, stage, template
from tests.cluster.policies import (
    CARD,
    FIRST_UID,
    cards,
    policy,
    restrictions,
    within_range,
    would_refuse,
)
from tests.cluster.test_lifecycle import transfer
from tests.cluster.traffic import Traffic, row
from tests.specs import manifest

PIPELINE = "stagewire.dev/pipeline"


@pytest.fixture
def guest(kubectl):
    with restrictions(kubectl):
        yield kubectl


def test_two_gangs_that_cannot_both_fit_take_turns(guest, system):
    def ganged(name, **spec):
        pod = within_range(template(resources={"limits": {CARD: 1}}))
        stages = [stage("a", podsPerReplica=3, template=pod)]
        return manifest(stages, [], name, scheduling={"gang": "Replica", "timeout": "5s"}, **spec)

    def check_programs(names):
        """None has started in a gang that is not whole."""
        pods = [p for p in guest.pods() if p["metadata"]["labels"][PIPELINE] in names]
        bound = Counter(
            p["metadata"]["labels"]["stagewire.dev/gang"] for p in pods if "nodeName" in p["spec"]
        )
        for pod in (pod for pod in pods if pod["status"]["phase"] == "Running"):
            assert bound[pod["metadata"]["labels"]["stagewire.dev/gang"]] == 3

    def reasons(running="pq"):
        check_programs(running)
        return {name: guest.conditions(name).get("Ready", {}).get("reason") for name in "pq"}

    with cards(guest, 2, 2):
        guest.apply({"apiVersion": "v1", "kind": "List", "items": [ganged("p"), ganged("q")]})
        eventually(lambda: sorted(reasons().values(), key=str) == ["Connected", "GangNotPlaced"])
        first, second = sorted("pq", key=reasons().get)
        assert "1 of its 3 pods had a node after 5s" in guest.degraded(second)
        assert f"Insufficient {CARD}" in guest.degraded(second)
        assert "Stalled" in guest("get", "spl", second)

        system("delete", "pod", system.leader(), "--wait=false")
        guest.apply(ganged(first, suspend=True))
        eventually(lambda: reasons(running=second) == {first: "Suspended", second: "Connected"})


def test_a_gang_whose_pods_may_not_be_deleted_holds_up_no_other(kubectl):
    def ganged(name, pod):
        stages = [stage("a", podsPerReplica=2, template=pod)]
        return manifest(stages, [], name, scheduling={"gang": "Replica", "timeout": "5s"})

    with cards(kubectl, 1), policy(kubectl, "DELETE", "false", "pods stay"):
        kubectl.apply(ganged("p", template(resources={"limits": {CARD: 1}})))
        eventually(lambda: "pods stay" in kubectl("describe", "stagepipeline", "p"))
        kubectl.apply(ganged("q", template()))
        eventually(lambda: kubectl.conditions("q").get("Ready", {}).get("status") == "True")


def test_a_gang_in_a_namespace_that_refuses_all_updates_holds_up_no_other(kubectl, namespaces):
    ganged = manifest([stage("a", podsPerReplica=2)], [], "p", scheduling={"gang": "Replica"})
    other, frozen = namespaces(), ["pods", "stagepipelines/status", "configmaps"]
    kubectl("create", "configmap", "probe")
    with policy(kubectl, "UPDATE", "false", "nothing changes", frozen):
        eventually(lambda: would_refuse(kubectl, "label", "configmap", "probe", "a=b"))
        kubectl.apply(ganged)
        eventually(lambda: len(kubectl.pods()) == 2)
        made = max(parse_timestamp(pod["metadata"]["creationTimestamp"]) for pod in kubectl.pods())
        eventually(lambda: time.time() > made + 1)  # gangs' ages are in whole seconds
        other.apply(ganged)
        eventually(lambda: "WaitingForTurn" in other("describe", "stagepipeline", "p"))
        eventually(lambda: other.conditions("p").get("Ready", {}).get("status") == "True")
        assert all(pod["spec"].get("schedulingGates") for pod in kubectl.pods())
    eventually(lambda: kubectl.conditions("p").get("Ready", {}).get("status") == "True")


def test_a_service_that_may_not_be_deleted_is_named_and_holds_up_no_pod(kubectl):
    kubectl.apply(manifest([stage("a", ports=[{"name": "http", "port": 80}])], [], "p"))
    eventually(lambda: kubectl.conditions("p").get("Ready", {}).get("status") == "True")
    with policy(kubectl, "DELETE", "false", "services stay", ["services"]):
        eventually(lambda: would_refuse(kubectl, "delete", "service", "p-a"))
        kubectl.apply(manifest([stage("a")], [], "p"))
        eventually(lambda: "services stay" in kubectl("describe", "stagepipeline", "p"))
        kubectl("scale", "pipelinestage/p-a", "--replicas=2")
        eventually(lambda: kubectl.get("pipelinestage", "p-a")["status"]["readyReplicas"] == 2)


@pytest.mark.timeout(900)
def test_a_pipeline_under_load_goes_through_a_canary_a_rollout_and_an_undo(guest):
    def apply(mark, **spec):
        document = row([mark, mark], **spec)
        for each in document["spec"]["stages"]:
            within_range(each["template"])
        guest.apply(document)

    def rollout(verb, *arguments):
        done = guest.plugin("rollout", verb, "p", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def since(count):
        return Counter(traffic.answers()[count:])

    apply("old", rollout={"canary": "25%"})
    guest.wait_settled()
    traffic, stable = Traffic(guest, "old+old", within_range), guest.uids()

    apply("bad", rollout={"canary": "25%"})
    assert "serves 25% of the requests" in rollout("status", "--timeout=3m")
    count = len(traffic.answers())
    eventually(lambda: since(count).total() >= 300)
    assert 0.15 < since(count)["bad+bad"] / since(count).total() < 0.35
    compared = [line.split() for line in rollout("status").splitlines()[2:]]
    assert [each[:2] for each in compared] == [
        [w, r] for w in ("w1", "w2") for r in ("stable", "canary")
    ]
    assert int(compared[0][2]) > int(compared[1][2]) > 0
    rollout("abort")
    assert rollout("status", "--timeout=3m").splitlines()[-1].startswith("Settled")
    traffic.goes_on_with("old+old")
    assert guest.uids() == stable

    apply("new", rollout={"canary": "25%"})
    rollout("status", "--timeout=3m")
    rollout("promote")
    assert rollout("status", "--timeout=3m").splitlines()[-1].startswith("Settled")
    traffic.goes_on_with("new+new")
    assert rollout("history").splitlines()[-1].split() == [
        "4",
        "current",
        "edited",
        "w1,",
        "edited",
        "w2",
    ]

    rollout("pause")
    apply("held", rollout={"canary": "25%", "paused": True})
    assert rollout("status", "--timeout=1m").splitlines()[-1].startswith("Paused")
    assert len(guest.pods()) == 3
    rollout("undo", "--to-revision=1")
    rollout("status", "--timeout=3m")
    traffic.goes_on_with("old+old")
    assert set(traffic.answers()) == {"old+old", "bad+bad", "new+new"}

    guest("scale", "pipelinestage/p-w1", "--replicas=2")
    guest("patch", "spl/p", "--type=merge", '--patch={"spec": {"suspend": true}}')
    assert rollout("status", "--timeout=2m").splitlines()[-1].startswith("Suspended")
    assert guest.pods() + guest.pods(stopping=True) == []
    guest("patch", "spl/p", "--type=merge", '--patch={"spec": {"suspend": false}}')
    guest.wait_settled()
    assert len(guest.pods("w1")) == 2
    eventually(lambda: set(traffic.answers()[-20:]) == {"old+old"})


def test_check_asks_the_server_and_a_pod_keeps_its_class(guest, cluster, tmp_path):
    def check(document):
        (path := tmp_path / "p.json").write_text(json.dumps(document))
        where = f"--kubeconfig={cluster.kubeconfig}", f"--namespace={guest.namespace}"
        argv = [Path(sys.executable).with_name("stagewire"), "check", "--server", *where, path]
        done = subprocess.run(argv, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    equal = {kind: {"cpu": "100m", "memory": "96Mi"} for kind in ("requests", "limits")}
    stages = [stage("a", template=within_range(template(resources=equal))), stage("b")]
    status, said = check(manifest(stages, [edge()]))
    assert (status, "Stage a: admitted as Guaranteed" in said) == (1, True), said
    assert "a user is out of range" in said.partition("Stage b: refused")[2]
    guest.apply(manifest(stages, [edge()]))
    eventually(lambda: "a user is out of range" in guest.degraded())

    within_range(stages[1]["template"])["spec"]["schedulingGates"] = [{"name": "example.com/wait"}]
    assert check(manifest(stages, [edge()]))[0] == 0
    guest.apply(manifest(stages, [edge()]))
    eventually(lambda: "scheduling gate example.com/wait" in guest.degraded())
    (gated,) = guest.pods("b")
    guest("patch", "pod", name_of(gated), "--type=merge", '-p={"spec": {"schedulingGates": null}}')
    guest.wait_settled()
    assert [pod["status"]["qosClass"] for pod in guest.pods()] == ["Guaranteed", "Burstable"]
    assert transfer(guest)
    assert (
        guest("exec", name_of(gated), "-c", "stagewire-agent", "--", "id", "-u")
        == f"{FIRST_UID + 5}\n"
    )
