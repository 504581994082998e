"""Scaling, disruption budgets, and replicas of several pods."""

import contextlib

import pytest

from tests.cluster.helpers import Refused, eventually, name_of, stage, template
from tests.cluster.test_lifecycle import DATA, received, started

# Takes one offer, and is busy with it for as long as its key is a file.
WORKER = """
import os, signal, stagewire, time
signal.signal(signal.SIGTERM, lambda *_: exit())
wire = stagewire.connect()
while True:
    key, _ = wire.take("a", timeout=None)
    open("/tmp/busy", "w").close()
    wire.report_load(executing=1)
    print(key)
    while os.path.exists("/tmp/busy"):
        time.sleep(0.1)
    wire.report_load()
"""
FINISH = "import os; os.remove('/tmp/busy')"


def test_a_stage_scales_from_zero_by_backlog_and_back_and_its_busy_replica_goes_last(kubectl):
    limits = {"min": 0, "max": 3, "targetBacklog": 1, "cooldown": "3s"}
    started(
        kubectl, [stage("a"), stage("b", replicas=0, template=template(WORKER), autoscale=limits)]
    )
    (a,) = kubectl.pods("a")
    kubectl.run(a, "[wire.offer('b', f'k{n}', n) for n in range(3)]")

    eventually(lambda: len(kubectl.pods("b")) == 3)
    kubectl.wait_settled()
    *others, last = kubectl.pods("b")
    eventually(lambda: all(kubectl("logs", name_of(pod)) for pod in kubectl.pods("b")))
    for pod in others:
        kubectl.run(pod, FINISH)
    eventually(lambda: kubectl.uids("b") == {last["metadata"]["uid"]})

    kubectl.run(last, FINISH)
    eventually(lambda: not kubectl.pods("b"))
    kubectl.wait_settled()
    assert kubectl.events("Autoscaled")[0].startswith("Scaled stage b from 0 to")
    kubectl.run(a, "wire.offer('b', 'again', 1)")
    eventually(lambda: len(kubectl.pods("b")) == 1)


def test_a_horizontal_pod_autoscaler_can_aim_at_a_stage(kubectl):
    started(kubectl)
    target = {"apiVersion": "stagewire.dev/v1alpha1", "kind": "PipelineStage", "name": "p-b"}
    kind = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
    spec = {"scaleTargetRef": target, "minReplicas": 2, "maxReplicas": 3}
    kubectl.apply(kind | {"metadata": {"name": "b"}, "spec": spec})
    eventually(lambda: len(kubectl.pods("b")) == 2)
    kubectl.wait_settled()
    status = kubectl.get("pipelinestage/p-b", "--subresource=scale")["status"]
    assert (
        len(kubectl.get("pods", f"--selector={status['selector']}")["items"])
        == status["replicas"]
        == 2
    )


def test_one_replica_may_go_at_a_time_even_the_only_one_and_payloads_wait(kubectl):
    slow = template(
        readinessProbe={"exec": {"command": ["true"]}, "initialDelaySeconds": 5, "periodSeconds": 1}
    )
    started(kubectl, [stage("a", replicas=2, template=slow), stage("b")])
    eventually(
        lambda: [b["status"]["disruptionsAllowed"] for b in kubectl.get("pdb")["items"]] == [1, 1]
    )
    first, second = kubectl.pods("a")
    kubectl.run(second, f"wire.put('b', 'k', {DATA})")

    kubectl.evict(first)
    with pytest.raises(Refused, match="disruption budget"):
        kubectl.evict(second)
    kubectl.evict(kubectl.pods("b")[0])
    for count in (0, 1):
        kubectl("scale", "pipelinestage/p-b", f"--replicas={count}")
        eventually(lambda count=count: len(kubectl.pods("b")) == count)
    kubectl.wait_settled()  # not at 0, where the waiting payload soon makes it Degraded
    assert received(kubectl)


def test_what_a_drain_abandons_is_reported(kubectl):
    started(kubectl, drainTimeout="2s")
    kubectl.run(kubectl.pods("a")[0], "wire.put('b', 'k1', 1); wire.put('b', 'k2', 2)")
    kubectl("scale", "pipelinestage/p-a", "--replicas=0")
    (event,) = eventually(lambda: kubectl.events("PayloadsAbandoned"))
    assert "2 payloads had no receiver" in event


MEMBER = """
import os, pathlib, socket, time
env = {name[10:]: value for name, value in os.environ.items() if name.startswith("STAGEWIRE_")}
if env["POD_INDEX"] == "0":
    server = socket.create_server(("", int(env["LEADER_PORT"])))
while True:
    try:
        socket.create_connection((env["LEADER_ADDRESS"], int(env["LEADER_PORT"])), 1)
        break
    except OSError:
        time.sleep(0.2)
print(env["POD_INDEX"], env["PODS_PER_REPLICA"])
while not os.path.exists("/tmp/crash"):
    time.sleep(0.1)
raise SystemExit("crashed")
"""


def test_the_pods_of_a_replica_find_their_leader_and_are_ready_and_restarted_together(kubectl):
    near = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {},
        "matchLabelKeys": ["stagewire.dev/replica-id"],
    }
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [near]}}
    probe = {"exec": {"command": ["test", "!", "-e", "/tmp/unready"]}, "periodSeconds": 1}
    member = template(MEMBER, pod={"affinity": affinity}, readinessProbe=probe)
    started(kubectl, [stage("a", podsPerReplica=3, template=member), stage("b")], drainTimeout="1s")
    old = kubectl.pods("a")
    eventually(lambda: [kubectl("logs", name_of(p)).strip() for p in old] == ["0 3", "1 3", "2 3"])
    assert len({pod["spec"]["nodeName"] for pod in old}) == 1

    members = "pods", "--selector=stagewire.dev/stage=a"
    kubectl("wait", "--for=condition=Ready", *members)
    kubectl.run(old[2], "open('/tmp/unready', 'w')")
    kubectl("wait", "--for=condition=Ready=false", *members)

    for pod in old[1:]:
        with contextlib.suppress(Refused):  # the first crash may have ended it already
            kubectl.run(pod, "open('/tmp/crash', 'w')")
    eventually(lambda: not kubectl.uids("a") & {pod["metadata"]["uid"] for pod in old})
    kubectl.wait_settled()
    assert [name_of(pod) for pod in kubectl.pods("a")] == [
        f"{name_of(old[0])[:-1]}1{end}" for end in ("", "-1", "-2")
    ]
    assert "crashed" in kubectl.events("PodDeleted")[0]
