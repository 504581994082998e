"""A pipeline's life on real nodes, in a namespace that enforces the `restricted` profile."""

import contextlib
import re
import time

from tests.cluster.helpers import IDLE, Refused, edge, eventually, name_of, stage, template
from tests.specs import manifest

DATA = "bytes(range(256)) * 16384"


def transfer(kubectl, sender="a", receiver="b"):
    kubectl.run(kubectl.pods(sender)[-1], f"wire.put('{receiver}', 'k', {DATA})")
    return received(kubectl, sender, receiver)


def received(kubectl, sender="a", receiver="b"):
    return (
        kubectl.run(kubectl.pods(receiver)[0], f"print(wire.get('{sender}', 'k') == {DATA})")
        == "True"
    )


def started(kubectl, stages=None, **spec):
    kubectl.apply(manifest(stages or [stage("a"), stage("b")], [edge()], **spec))
    kubectl.wait_settled()


def test_describe_tells_what_was_assigned_and_deleting_removes_everything(kubectl):
    started(kubectl, [stage("a", replicas=2), stage("b", ports=[{"name": "http", "port": 8000}])])
    assert transfer(kubectl)
    described = " ".join(kubectl("describe", "stagepipeline", "p").split())
    for pod in kubectl.pods():
        place = pod["status"]["podIP"], pod["metadata"]["name"], pod["spec"]["nodeName"]
        assert "Host: {} Name: {} Node: {} Pool: ".format(*place) in described
    assert "Ports: control 20000, data 20001, metrics 20002, http 8000" in described
    assert "Budget: 8Mi Connected: 2 Edge: a -> b Pairs: 2 State: Connected" in described
    assert "Normal PodCreated" in described
    assert "Warning" not in described
    assert kubectl("get", "spl", "--no-headers").split()[:5] == [
        "p",
        "True",
        "3/3",
        "1/1",
        "Connected",
    ]

    (b,) = kubectl.pods("b")
    names = ["PIPELINE", "STAGE", "REPLICA", "HOST", "PORT_HTTP"]
    source = f"import os; print(*(os.environ['STAGEWIRE_' + name] for name in {names}))"
    assert kubectl.run(b, source) == f"p b 0 {b['status']['podIP']} 8000"
    assert [service["metadata"]["name"] for service in kubectl.get("services")["items"]] == ["p-b"]

    kubectl.run(
        kubectl.pods("a")[0], "wire.put('b', 'never wanted', 1)"
    )  # this must not hold it up
    kubectl("delete", "stagepipeline", "p")
    eventually(
        lambda: not kubectl.get("stagewire,pods,services,secrets,controllerrevisions")["items"],
        seconds=60,
    )


def test_it_follows_edits_and_a_scaled_count_survives_a_reapply(kubectl):
    started(kubectl)
    a, b = kubectl.uids("a"), kubectl.uids("b")
    kubectl("scale", "pipelinestage/p-a", "--replicas=2")
    eventually(lambda: len(kubectl.pods("a")) == 2)
    kubectl.apply(manifest([stage("a"), stage("b")], [edge(ttl="1h")]))
    kubectl.wait_settled()
    assert (a < kubectl.uids("a"), kubectl.uids("b")) == (True, b)
    assert kubectl.get("pipelinestage", "p-a")["status"]["readyReplicas"] == 2

    a = kubectl.uids("a")
    changed = stage("b", template=template(IDLE + " # new"), ports=[{"name": "x", "port": 81}])
    started(kubectl, [stage("a", replicas=3), changed])
    assert (a < kubectl.uids("a"), kubectl.uids("b") & b) == (True, set())
    assert kubectl.get("service", "p-b")["spec"]["ports"][0]["port"] == 81
    assert transfer(kubectl)

    kubectl.apply(manifest([stage("b"), stage("c")], [edge("b", "c")]))
    kubectl.wait_settled()
    assert transfer(kubectl, "b", "c")
    eventually(lambda: not kubectl.pods("a", stopping=True))
    assert [s["metadata"]["name"] for s in kubectl.get("pst,services")["items"]] == ["p-b", "p-c"]


def test_an_evicted_sender_drains_and_is_replaced(kubectl):
    started(kubectl)
    (old,) = kubectl.pods("a")
    name = old["metadata"]["name"]
    kubectl.run(old, f"wire.put('b', 'k', {DATA})")
    kubectl.evict(old)

    def stage_has_exited():
        with contextlib.suppress(Refused):
            return kubectl.run(old, "print(1)") != "1"
        return True

    eventually(stage_has_exited)
    eventually(lambda: "Draining" in kubectl("describe", "stagepipeline", "p"))
    eventually(lambda: kubectl.pods("a") and kubectl.conditions()["Ready"]["status"] == "True")
    assert received(kubectl)
    kubectl("wait", "--for=delete", f"pod/{name}", "--timeout=60s")
    kubectl.wait_settled()
    assert transfer(kubectl)


def test_a_stage_that_ignores_sigterm_is_drained_at_once_and_ends_with_its_own_grace(kubectl):
    source = "import stagewire; stagewire.connect().take('a', timeout=None)"
    stubborn = template(source, pod={"terminationGracePeriodSeconds": 15})
    started(kubectl, [stage("a"), stage("b", template=stubborn)])
    (old,) = kubectl.pods("b")
    kubectl("delete", "pod", old["metadata"]["name"], "--wait=false")
    eventually(lambda: kubectl.run(old, "print(wire.figures().draining)") == "True", seconds=15)
    kubectl("wait", "--for=delete", f"pod/{old['metadata']['name']}", "--timeout=90s")


def test_a_stage_that_was_still_loading_when_told_to_stop_hears_of_it_on_connecting(kubectl):
    source = (
        "import os, signal, time, stagewire\n"
        "while not os.path.exists('/tmp/loaded'): time.sleep(0.1)\n"
        "signal.signal(signal.SIGTERM, lambda *_: exit()); stagewire.connect(); signal.pause()"
    )
    started(kubectl, [stage("a"), stage("b", template=template(source))])
    (old,) = kubectl.pods("b")
    kubectl("delete", "pod", old["metadata"]["name"], "--wait=false")
    eventually(lambda: kubectl.run(old, "print(wire.figures().draining)") == "True", seconds=30)
    with contextlib.suppress(Refused):  # the container may end before this command does
        kubectl.run(old, "open('/tmp/loaded', 'w')")
    eventually(lambda: not kubectl.pods("b", stopping=True), "the pod to end", 90)


def test_a_stage_that_connects_before_its_agent_hears_of_the_stop_is_told_later(kubectl):
    source = (  # the signal is taken to be lost, and the program stands in for the late hook
        "import signal, stagewire, stagewire.protocol.local as local\n"
        "signal.signal(signal.SIGTERM, lambda *_: exit(7))\n"
        "stagewire.connect().client.call(local.Drain(), 30); signal.pause()"
    )
    kubectl.apply(manifest([stage("a", template=template(source))], []))

    def exit_codes():
        statuses = (s for pod in kubectl.pods() for s in pod["status"].get("containerStatuses", ()))
        states = (each[when] for each in statuses for when in ("state", "lastState"))
        return {state["terminated"]["exitCode"] for state in states if "terminated" in state}

    assert eventually(exit_codes) == {7}


def test_a_pod_that_the_kubelet_evicts_is_replaced(kubectl):
    mount = {"volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}]}
    pod = {"volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}]}
    started(kubectl, [stage("a", template=template(pod=pod, **mount)), stage("b")])
    old = kubectl.uids("a")
    kubectl.run(kubectl.pods("a")[0], "open('/scratch/big', 'wb').write(bytes(8 << 20))")
    eventually(lambda: kubectl.uids("a") - old, "a replacement", 240)
    kubectl.wait_settled()
    assert transfer(kubectl)
    assert "because it failed: Usage of EmptyDir" in kubectl("describe", "stagepipeline", "p")


def test_deleting_the_namespace_does_not_wait_for_undelivered_payloads(kubectl):
    started(kubectl)
    kubectl.run(kubectl.pods("a")[0], "wire.put('b', 'never wanted', 1)")
    assert "deleted" in kubectl("delete", "namespace", kubectl.namespace, "--timeout=90s")


def test_with_no_operator_a_namespace_can_still_be_deleted(kubectl, reinstall):
    started(kubectl)
    reinstall("replicaCount=0")
    assert "deleted" in kubectl("delete", "namespace", kubectl.namespace, "--timeout=90s")


def test_a_restarted_agent_carries_on(kubectl):
    started(kubectl)
    (a,) = kubectl.pods("a")
    name = a["metadata"]["name"]
    kubectl.run(a, f"wire.put('b', 'k', {DATA})")
    kubectl.kill(name, "stagewire-agent")

    def restarts():
        status = kubectl.get("pod", name)["status"]
        return [
            status[kind][0]["restartCount"]
            for kind in ("initContainerStatuses", "containerStatuses")
        ]

    eventually(lambda: restarts() == [1, 0])
    assert received(kubectl)


def test_pipelines_outlive_the_operator_and_a_settled_one_is_never_written_to(kubectl, system):
    # Earlier tests' namespaces may still be ending, and writes for their pipelines would count.
    for other in system.get("stagepipelines", "--all-namespaces")["items"]:
        where = f"--namespace={other['metadata']['namespace']}"
        system("delete", "stagepipeline", name_of(other), where, "--ignore-not-found")
    limits = {"limits": [{"type": "Container", "defaultRequest": {"ephemeral-storage": "1Mi"}}]}
    editor = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "edits-our-pods"}}
    kubectl.apply(editor | {"spec": limits})
    served = stage("b", ports=[{"name": "http", "port": 80}])
    started(kubectl, [stage("a"), served], networkPolicy=True)
    kubectl("scale", "pipelinestage/p-a", "--replicas=2")
    eventually(lambda: len(kubectl.pods("a")) == 2)
    kubectl.wait_settled()
    assert (
        "ephemeral-storage" in kubectl.pods()[0]["spec"]["containers"][0]["resources"]["requests"]
    )

    def versions():
        found = kubectl.get("stagewire,pods,secrets,services,networkpolicies")["items"]
        found += kubectl.get("events", "--field-selector=involvedObject.kind=StagePipeline")[
            "items"
        ]
        return {item["metadata"]["uid"]: item["metadata"]["resourceVersion"] for item in found}

    eventually(lambda: "Normal  Ready" in kubectl("describe", "stagepipeline", "p"))
    before = versions()
    assert len(kubectl.get("networkpolicies")["items"]) == 2
    system.helm("uninstall", "stagewire", "--wait")
    try:
        assert transfer(kubectl)
    finally:
        system.install_chart()
        system("rollout", "status", "deployment/stagewire", "--timeout=120s")
    # The uninstall took away the old leader's right to release the Lease, so that must run out.
    eventually(lambda: system.leader() in map(name_of, system.operators()), "a new leader")
    window_ends = time.monotonic() + 10  # well past its first look at the pipeline
    while time.monotonic() < window_ends:
        assert versions() == before
    metrics = system(
        "get",
        "--raw",
        f"/api/v1/namespaces/{system.namespace}/pods/{system.leader()}:8080/proxy/metrics",
    )
    assert f'condition="Ready",pipeline="p",pipeline_namespace="{kubectl.namespace}"' in metrics
    assert not re.search(r'method="(POST|PATCH)",resource="(?!leases)', metrics)

    kubectl("delete", "secret", "--selector=stagewire.dev/pipeline=p")
    b = kubectl.uids("b")
    kubectl("delete", "pod", "--selector=stagewire.dev/stage=a")
    kubectl.wait_settled()
    assert (transfer(kubectl), kubectl.uids("b")) == (True, b)
