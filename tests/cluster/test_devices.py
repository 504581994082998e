"""Engines in pods that ask for devices, on nodes that advertise some and have none."""

import json

import pytest

from tests.cluster.helpers import edge, eventually, stage, template
from tests.specs import manifest

CARDS = "rdma/hca"


@pytest.fixture
def cards(kubectl):
    def advertise(count):
        capacity = json.dumps({"status": {"capacity": {CARDS: count}}})
        kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", capacity)

    node = kubectl.nodes()[1]
    advertise("8")
    yield
    advertise(None)


def with_mooncake(image, **container):
    """The image has Mooncake, and an init container gives it Stagewire."""
    mount = {"volumeMounts": [{"name": "client", "mountPath": "/client"}]}
    copy = ["python", "-m", "stagewire.omni.inject", "/client"]
    pod = {
        "initContainers": template(name="copy", command=copy, **mount)["spec"]["containers"],
        "volumes": [{"name": "client", "emptyDir": {}}],
    }
    env = [{"name": "PYTHONPATH", "value": "/client"}]
    idle = ["python3", "-c", "import signal; signal.signal(15, lambda *_: exit()); signal.pause()"]
    return template(pod=pod, image=image, env=env, command=idle, **mount, **container)


@pytest.mark.timeout(600)
def test_a_stage_with_devices_checks_its_engine_and_rdma_never_falls_back(
    namespaces, cards, vllm_image
):
    kubectl = namespaces("privileged")
    edges = [edge(engine="Mooncake", payloadSize="1Mi")]

    own = with_mooncake(vllm_image, resources={"limits": {CARDS: 1}})
    kubectl.apply(manifest([stage(n, template=own) for n in "ab"], edges, networkPolicy=False))
    stages = [stage(name, template=with_mooncake(vllm_image)) for name in "ab"]
    transport = {"protocol": "rdma", "rdmaResource": CARDS}
    kubectl.apply(manifest(stages, edges, name="rdma", transport=transport, networkPolicy=False))

    eventually(lambda: kubectl.conditions("p").get("Ready", {}).get("status") == "True")
    eventually(lambda: kubectl.degraded("rdma").startswith("EngineUnavailable"))
    assert "it needs an active RDMA card" in kubectl.degraded("rdma")
    assert kubectl.conditions("rdma")["Ready"]["status"] == "False"
    for pod in kubectl.get("pods")["items"]:
        assert CARDS not in str([each["resources"] for each in pod["spec"]["initContainers"]])
        (main,) = pod["spec"]["containers"]
        assert main["resources"]["limits"] == {CARDS: "1"}
        added = main["securityContext"]["capabilities"].get("add", [])
        assert added == (["IPC_LOCK"] if pod["metadata"]["name"].startswith("rdma-") else [])
