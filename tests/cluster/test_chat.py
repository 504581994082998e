"""The example, end to end: a real model's KV cache crosses two nodes."""

import json

import pytest
import yaml

from dev import ROOT, images
from tests.chat import PROMPT, reference_answer
from tests.cluster.helpers import Refused

MANIFEST = ROOT / "examples/chat/pipeline.yaml"


@pytest.fixture
def chat_image(cluster):
    images.build(images.CHAT)
    cluster.load(images.CHAT)


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("chat_image")
def test_the_chat_pipeline(kubectl):
    def ask(prompt):
        path = f"/api/v1/namespaces/{kubectl.namespace}/services/chat-front:http/proxy/"
        return json.loads(kubectl("create", "--raw", path, "--filename=-", stdin=prompt))

    def facts(stage, *path):
        return {pod[path[0]][path[1]] for pod in kubectl.pods(stage)}

    kubectl(
        "label",
        "namespace",
        kubectl.namespace,
        "pod-security.kubernetes.io/enforce=baseline",
        "--overwrite",
    )
    kubectl("apply", "--filename", MANIFEST)
    kubectl("wait", "--for=condition=Ready", "stagepipeline/chat", "--timeout=300s")
    assert (len(kubectl.pods("prefill")), len(kubectl.pods("decode"))) == (2, 1)
    assert facts("prefill", "spec", "nodeName").isdisjoint(facts("decode", "spec", "nodeName"))
    assert ask(PROMPT) == reference_answer(PROMPT)

    old_addresses, decode = facts("prefill", "status", "podIP"), kubectl.uids("decode")
    kubectl("delete", "pods", "--selector=stagewire.dev/stage=prefill")
    kubectl.wait_settled("chat")
    assert facts("prefill", "status", "podIP").isdisjoint(old_addresses)
    assert ask("Name three colours.") == reference_answer("Name three colours.")
    assert kubectl.uids("decode") == decode
    status = kubectl.pods("decode")[0]["status"]
    assert [
        c["restartCount"] for c in status["initContainerStatuses"] + status["containerStatuses"]
    ] == [0, 0]

    broken = yaml.safe_load(MANIFEST.read_text())
    broken["spec"]["edges"][1]["to"] = "decoder"
    with pytest.raises(Refused, match='an edge leads to unknown stage "decoder"'):
        kubectl.apply(broken)
