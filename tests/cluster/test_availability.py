"""The operator without its leader, its API server, its rights elsewhere, or a node."""

import json
from pathlib import Path

import pytest

from tests.cluster.helpers import Refused, edge, eventually, name_of, on_node, stage, template
from tests.cluster.test_lifecycle import DATA, received, started, transfer
from tests.specs import manifest

KUBECONFIG = {
    "current-context": "proxy",
    "clusters": [{"name": "proxy", "cluster": {"server": "http://127.0.0.1:8001"}}],
    "users": [{"name": "proxy", "user": {"token": "none"}}],
    "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
}


def scale(kubectl, count):
    kubectl("scale", "pipelinestage/p-a", f"--replicas={count}")
    eventually(lambda: len(kubectl.pods("a")) == count, f"{count} senders")
    kubectl.wait_settled()


def test_a_standby_takes_over_from_a_leader_that_stops_or_dies_or_loses_its_lease(
    kubectl, system, reinstall
):
    reinstall("replicaCount=2")
    started(kubectl)
    pods = kubectl.uids()

    first = system.leader()
    system("delete", "pod", first, "--wait=false")
    scale(kubectl, 2)
    assert system.leader() not in ("", first)
    system("rollout", "status", "deployment/stagewire")

    term = system.get("lease", "stagewire")["spec"]["leaseTransitions"]
    system.kill(system.leader(), "operator")
    scale(kubectl, 3)
    assert system.get("lease", "stagewire")["spec"]["leaseTransitions"] == term + 1

    system("delete", "lease", "stagewire")
    eventually(
        lambda: (
            system("get", "leases")
            and system.get("lease", "stagewire")["spec"]["leaseTransitions"] > term + 1
        )
    )
    scale(kubectl, 4)
    assert (pods < kubectl.uids(), transfer(kubectl)) == (True, True)


@pytest.fixture
def faults(system, kubectl, reinstall):
    """Limits the operator to the test's namespace, and puts the faulty proxy in its way."""
    reinstall(f"watchNamespaces={{{kubectl.namespace}}}")
    source = Path(__file__).with_name("faulty_api.py").read_text()
    proxy = template(source, name="proxy")["spec"]["containers"][0]
    config = {"name": "config", "mountPath": "/config"}
    operator = {
        "name": "operator",
        "env": [{"name": "KUBECONFIG", "value": "/config/kube"}],
        "volumeMounts": [config],
    }
    system.apply(
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "kube"},
            "data": {"kube": json.dumps(KUBECONFIG)},
        }
    )
    pod = {
        "containers": [operator, proxy],
        "volumes": [{"name": "config", "configMap": {"name": "kube"}}],
    }
    system(
        "patch",
        "deployment/stagewire",
        "--patch",
        json.dumps({"spec": {"template": {"spec": pod}}}),
    )
    system("rollout", "status", "deployment/stagewire")
    eventually(lambda: [name_of(pod) for pod in system.operators()] == [system.leader()])
    path = f"/api/v1/namespaces/{system.namespace}/pods/{system.leader()}:8001/proxy/fault"

    def control(fault=None):
        return json.loads(system("get", "--raw", path + ("" if fault is None else f"?set={fault}")))

    yield control
    print(system("logs", "deployment/stagewire", "--all-containers", "--tail=150"))
    system("delete", "deployment/stagewire", "--cascade=foreground")


@pytest.mark.timeout(600)
def test_with_roles_alone_it_converges_through_every_bad_answer(
    kubectl, system, namespaces, faults
):
    account = f"--as=system:serviceaccount:{system.namespace}:stagewire"
    other = namespaces()
    with pytest.raises(Refused):
        other("auth", "can-i", "list", "pods", account)
    other.apply(manifest([stage("a")], []))
    started(kubectl)
    (receiver,), keeper = kubectl.uids("b"), kubectl.pods("a")[0]
    kubectl.run(keeper, f"wire.put('b', 'k', {DATA})")

    for turn, fault in enumerate(["401", "409", "410", "429", "500", "503", "stale", "outage"]):
        count = 2 + turn % 2
        faults(fault)
        kubectl("scale", "pipelinestage/p-a", f"--replicas={count}")
        # An outage of this many tries outlasts the Lease.
        eventually(
            lambda fault=fault: faults().get(fault, 0) >= (60 if fault == "outage" else 3), fault
        )
        faults("")
        scale(kubectl, count)

    faults("drop")
    victim = kubectl.pods("a")[-1]
    kubectl("delete", "pod", name_of(victim))
    eventually(lambda: len(kubectl.pods("a")) == 3)
    kubectl.wait_settled()
    assert faults()["drop"] > 0

    assert (kubectl.uids("b"), received(kubectl)) == ({receiver}, True)
    assert not any(c["restartCount"] for c in system.operators()[0]["status"]["containerStatuses"])
    assert (other.pods(), other.conditions()) == ([], {})


def test_a_pipeline_whose_pods_hang_in_admission_delays_no_other(namespaces):
    stuck, well = namespaces(), namespaces()
    silent = template("import socket, signal; s = socket.create_server(('', 8443)); signal.pause()")
    well.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "silent"}, **silent})
    well("wait", "--for=condition=Ready", "pod/silent")
    hook = {
        "name": "silent.test.stagewire.dev",
        "clientConfig": {"url": f"https://{well.get('pod', 'silent')['status']['podIP']}:8443"},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": stuck.namespace}},
        "rules": [
            {
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "operations": ["CREATE"],
                "resources": ["pods"],
            }
        ],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 25,
    }
    kind = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
    }
    stuck.apply(kind | {"metadata": {"name": stuck.namespace}, "webhooks": [hook]})
    try:
        stuck.apply(manifest([stage(f"s{index}", replicas=100) for index in range(16)], []))
        eventually(lambda: len(stuck.get("pdb")["items"]) == 16)
        well.apply(manifest([stage("a"), stage("b")], [edge()]))
        eventually(lambda: len(well.pods()) == 2)
        assert stuck.conditions() == {}  # its first pass has yet to end
        eventually(lambda: "silent.test.stagewire.dev" in stuck.degraded())
    finally:
        stuck("delete", "stagepipeline/p", "--cascade=foreground")
        stuck("delete", "validatingwebhookconfiguration", stuck.namespace)


def test_a_dead_node_degrades_its_edge_and_its_senders_are_replaced_once_evicted(
    kubectl, system, machine
):
    alive = system.get("pod", system.leader())["spec"]["nodeName"]
    (dying,) = set(kubectl.nodes()) - {alive}
    rather = {
        "weight": 100,
        "preference": {
            "matchFields": [{"key": "metadata.name", "operator": "In", "values": [dying]}]
        },
    }
    pod = {
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [rather]}},
        "tolerations": [
            {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute", "tolerationSeconds": 1}
        ],
    }
    started(
        kubectl,
        [stage("a", template=template(pod=pod)), stage("b", template=template(pod=on_node(alive)))],
    )
    (old,), (b,) = kubectl.pods("a"), kubectl.pods("b")
    assert old["spec"]["nodeName"] == dying

    machine("control", f"ip link set {dying} down")
    try:
        eventually(lambda: kubectl.degraded().startswith("EdgeDisconnected: edge a -> b"))
        assert kubectl.pods("a") == [old]  # Kubernetes has noticed nothing yet
        eventually(lambda: kubectl.pods("a", stopping=True), "the eviction", 180)
        eventually(lambda: kubectl.pods("a") and kubectl.conditions()["Ready"]["status"] == "True")
        assert transfer(kubectl)
        listed = kubectl.run(b, "print(open('/run/stagewire/assignment.json').read())")
        assert old["metadata"]["uid"] not in listed
    finally:
        machine("control", f"ip link set {dying} up")
        eventually(lambda: len(kubectl.nodes()) == 2)
    kubectl.wait_settled()
