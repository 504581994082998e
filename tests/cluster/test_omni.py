"""vllmOmni, engines and accelerators on real nodes."""

import json

import pytest

from tests.cluster.helpers import edge, eventually, stage, template
from tests.cluster.traffic import Traffic, row
from tests.specs import manifest

OMNI = {"model": "Qwen/Qwen3-Omni-30B-A3B-Instruct", "baseConfig": "qwen3_omni_moe.yaml"}


def test_describe_says_why_an_engine_or_a_base_config_does_not_work(kubectl, vllm_image):
    kubectl.apply(
        manifest(
            [stage("a"), stage("b")], [edge(engine="Yuanrong")], name="npu", networkPolicy=True
        )
    )
    stages = [stage(name, template=template(image=vllm_image)) for name in "ab"]
    kubectl.apply(manifest(stages, [edge()], vllmOmni=OMNI))
    eventually(lambda: kubectl.degraded("npu").startswith("EngineUnavailable"))
    said = " ".join(kubectl("describe", "stagepipeline", "npu").split())
    assert "engine Yuanrong does not work: Yuanrong cannot be loaded" in said
    assert kubectl.conditions("npu")["Ready"]["status"] == "False"
    eventually(lambda: "baseConfig: the base config has a stage 2" in kubectl.degraded())


@pytest.fixture
def devices(kubectl, machine):
    """The second node advertises accelerators, and has what an Ascend driver leaves on a host."""
    node, resources = kubectl.nodes()[1], ("nvidia.com/gpu", "huawei.com/ascend-1980")

    def advertise(count):
        capacity = json.dumps({"status": {"capacity": dict.fromkeys(resources, count)}})
        kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", capacity)

    # Over the node's own view of these folders, which leaves the machine's as they are.
    layer = (
        "at=/run/ascend$d; mkdir -p $at/upper $at/work;"
        " mount -t overlay none $d -o lowerdir=$d,upperdir=$at/upper,workdir=$at/work"
    )
    machine(node, f"for d in /etc /usr/local; do {layer}; done")
    try:
        machine(node, "mkdir -p /usr/local/Ascend/driver")
        machine(node, "echo hccn > /etc/hccn.conf; touch /etc/ascend_install.info")
        advertise("4")
        yield node
    finally:
        advertise(None)
        machine(node, "umount --lazy /etc /usr/local")


def test_accelerators_are_requested_and_set_up(namespaces, devices):
    kubectl = namespaces("privileged")
    npu = {"type": "Ascend", "count": 3, "resourceName": "huawei.com/ascend-1980"}
    stages = [stage("a", accelerator={"type": "NVIDIA"}, ranks=2), stage("b", accelerator=npu)]
    kubectl.apply(manifest(stages, [edge()]))
    kubectl.wait_settled()
    a, b = (kubectl.pods(name)[0] for name in "ab")
    assert {pod["spec"]["nodeName"] for pod in (a, b)} == {devices}
    assert a["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert (
        int(kubectl.run(a, "import shutil; print(shutil.disk_usage('/dev/shm').total)")) > 1 << 27
    )
    seen = "import os; print(os.environ['HCCL_IF_IP'], open('/etc/hccn.conf').read())"
    assert kubectl.run(b, seen) == f"{b['status']['podIP']} hccn"
    kubectl("scale", "pipelinestage/p-b", "--replicas=2")
    eventually(lambda: "Insufficient huawei.com/ascend-1980" in kubectl.degraded())


@pytest.mark.timeout(600)
def test_changing_an_edges_engine_under_load_loses_no_request(kubectl, vllm_image):
    def document(engine):
        """The image has Mooncake, and is given Stagewire as vLLM-Omni's are."""
        pipeline = row("a", vllm_image, networkPolicy=False)
        mount = {"volumeMounts": [{"name": "client", "mountPath": "/client"}]}
        copy = ["python", "-m", "stagewire.omni.inject", "/client"]
        copier = template(name="copy", command=copy, **mount)["spec"]["containers"]
        for pod in (each["template"]["spec"] for each in pipeline["spec"]["stages"]):
            pod |= {"initContainers": copier, "volumes": [{"name": "client", "emptyDir": {}}]}
            pod["containers"][0] |= mount
            pod["containers"][0].setdefault("env", []).append(
                {"name": "PYTHONPATH", "value": "/client"}
            )
        pipeline["spec"]["edges"][0]["engine"] = engine
        return pipeline

    kubectl.apply(document("Stream"))
    kubectl.wait_settled()
    traffic, pods = Traffic(kubectl, "a"), kubectl.uids()
    kubectl.apply(document("Mooncake"))
    kubectl.wait_settled(seconds=300)
    traffic.goes_on_with("a")
    assert (set(traffic.answers()), kubectl.uids() & pods) == ({"a"}, set())
    assert kubectl.get("spl", "p")["status"]["edges"][0]["engine"] == "Mooncake"
