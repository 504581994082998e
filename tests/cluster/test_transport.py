"""Shared memory, TLS and checksums between real pods."""

from tests.cluster.helpers import edge, on_node, stage, template
from tests.specs import manifest

DATA = "bytes(range(256)) * 8192"
GET = f"print(wire.get('a', 'k') == {DATA})"
SHARED = "print(wire.figures().outbound['{}'].shared)"


def on(name, node):
    return stage(name, template=template(pod=on_node(node)))


def test_pods_share_memory_within_a_node_and_use_tls_across_nodes(namespaces):
    kubectl = namespaces("privileged")
    here, there = kubectl.nodes()[:2]
    stages = [on("a", here), on("near", here), on("far", there)]
    edges = [edge("a", "near"), edge("a", "far")]
    transport = {"sameNode": "SharedMemory", "tls": True, "checksum": True}
    kubectl.apply(manifest(stages, edges, transport=transport))
    kubectl.wait_settled()

    (a,) = kubectl.pods("a")
    for receiver, shared in (("near", "1"), ("far", "0")):
        kubectl.run(a, f"wire.put('{receiver}', 'k', {DATA})")
        assert kubectl.run(kubectl.pods(receiver)[0], GET) == "True"
        assert kubectl.run(a, SHARED.format(receiver)) == shared


def test_describe_says_that_shared_memory_needs_a_privileged_namespace(kubectl):
    kubectl.apply(manifest([stage("a")], [], transport={"sameNode": "SharedMemory"}))
    kubectl("wait", "--for=condition=Degraded", "stagepipeline/p", "--timeout=60s")
    assert "hostPath" in kubectl.conditions()["Degraded"]["message"]
