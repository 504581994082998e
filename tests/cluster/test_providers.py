"""Volcano, KAI and Kueue. None of them runs here: the test binds the pods, as each would."""

import json

import pytest

from dev import ROOT
from tests.cluster.helpers import edge, eventually, name_of, stage, template
from tests.cluster.policies import thing
from tests.specs import manifest

# Their own CRDs, which are not ours to keep. Without them, any PodGroup is accepted.
REAL_CRDS = ROOT.parent / "shared/schedulers"
GROUPS = {"Volcano": ("scheduling.volcano.sh", "v1beta1"), "KAI": ("scheduling.run.ai", "v2alpha2")}
FINALIZER = "kueue.x-k8s.io/managed"


def document(provider, replicas=2, pod=None, **spec):
    sized = template(pod=pod, resources={"requests": {"cpu": "10m"}})
    stages = [stage("a", template=sized), stage("b", template=sized, replicas=replicas)]
    scheduling = {"gang": "Pipeline", "provider": provider, "queue": "team"}
    return manifest(stages, [edge()], scheduling=scheduling, **spec)


def install(kubectl, provider):
    group, version = GROUPS[provider]
    if (real := REAL_CRDS / f"{provider.lower()}-podgroups.yaml").exists():
        kubectl("apply", "--server-side", "--filename", real)
        return
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": "PodGroup", "plural": "podgroups"},
    }
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    kubectl.apply(
        thing(
            "CustomResourceDefinition", f"podgroups.{group}", "apiextensions.k8s.io/v1", spec=spec
        )
    )


def bind(kubectl, pod):
    target = {"kind": "Node", "name": kubectl.nodes()[0]}
    path = f"/api/v1/namespaces/{kubectl.namespace}/pods/{name_of(pod)}/binding"
    kubectl(
        "create",
        "--raw",
        path,
        "-f-",
        stdin=json.dumps(thing("Binding", name_of(pod), target=target)),
    )


def unplaced(kubectl, count):
    def found():
        pods = [p for p in kubectl.pods() if "stagewire.dev/unplaced" in p["metadata"]["labels"]]
        return len(pods) == count and all("nodeName" not in p["spec"] for p in pods) and pods

    return eventually(found)


@pytest.mark.parametrize("provider", GROUPS)
def test_a_pod_group_is_there_before_its_pods_shrinks_with_them_and_goes_after_them(
    kubectl, provider
):
    kind = f"podgroups.{GROUPS[provider][0]}"
    annotation = {"Volcano": "scheduling.k8s.io/group-name", "KAI": "pod-group-name"}[provider]

    def sizes():
        return {name_of(each): each["spec"]["minMember"] for each in kubectl.get(kind)["items"]}

    kubectl("delete", "crd", kind, "--ignore-not-found")
    kubectl.apply(document(provider))
    eventually(lambda: f"{'/'.join(GROUPS[provider])}; install that" in kubectl.degraded())
    assert kubectl.pods() == []
    install(kubectl, provider)
    first = unplaced(kubectl, 2)
    (base,) = {pod["metadata"]["annotations"][annotation] for pod in first}
    assert (sizes(), kubectl.get(kind, base)["spec"]["queue"]) == ({base: 2}, "team")
    for pod in first:
        bind(kubectl, pod)
    (further,) = unplaced(kubectl, 1)
    assert sizes() == {base: 2, name_of(further): 1}

    kubectl.apply(document(provider, replicas=0))
    eventually(lambda: sizes() == {base: 1})
    kubectl.apply(document(provider, suspend=True))
    eventually(lambda: sizes() == {})
    kubectl.apply(document(provider))
    unplaced(kubectl, 2)
    kubectl("delete", "spl/p")
    eventually(lambda: sizes() == {} and not kubectl.pods())


def test_kueues_pods_are_marked_wait_for_its_gate_and_are_not_kept_by_its_finalizer(kubectl):
    gate = {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}
    ganged = document("Kueue", 1, gate)
    for each in ganged["spec"]["stages"]:  # as its webhook would add
        each["template"]["metadata"] = {"finalizers": [FINALIZER]}
    kubectl.apply(ganged)
    pods = unplaced(kubectl, 2)
    marks = [
        {
            key.removeprefix("kueue.x-k8s.io/"): value
            for key, value in (m["labels"] | m["annotations"]).items()
        }
        for m in (pod["metadata"] for pod in pods)
    ]
    assert [each["pod-group-pod-index"] for each in marks] == ["0", "1"]
    assert (
        len({(m["queue-name"], m["pod-group-name"], m["pod-group-total-count"]) for m in marks})
        == 1
    )
    assert (marks[0]["queue-name"], marks[0]["pod-group-total-count"]) == ("team", "2")
    eventually(lambda: "kueue.x-k8s.io/admission" in kubectl.degraded())

    kubectl("delete", "pods", "--all", "--timeout=60s")  # as it does to preempt
    assert {p["metadata"]["uid"] for p in unplaced(kubectl, 2)}.isdisjoint(
        p["metadata"]["uid"] for p in pods
    )
    kubectl("delete", "spl/p")
    eventually(lambda: not kubectl.get("pods")["items"])
