"""The examples, end to end: real models' tensors cross two nodes."""

import shlex
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from dev import ROOT, images
from tests.cluster.helpers import Refused, eventually
from tests.docs import TUTORIAL, files_in, snippets
from tests.examples import PROMPT, reference_answer, reference_transcript

MANIFEST = ROOT / "examples/chat/pipeline.yaml"


@pytest.fixture
def kubectl(examples_image, namespaces):
    return namespaces("baseline")


def test_the_speech_pipeline(kubectl):
    kubectl("apply", "--filename", ROOT / "examples/speech/pipeline.yaml")
    kubectl.wait_settled("speech")
    front = kubectl.pods("front")[0]["metadata"]["name"]
    said = kubectl("exec", front, "--", "python", "front.py", "sample.wav")
    assert said == f"{reference_transcript()}\n"


@pytest.mark.timeout(900)
def test_curl_streams_tokens_through_a_rollout_with_no_failed_request(kubectl, machine):
    prompt, done = "What is the capital of France?", threading.Event()
    expected = f"{reference_answer(prompt)}\n"
    kubectl("apply", "--filename", MANIFEST)
    kubectl("wait", "--for=condition=Ready", "stagepipeline/chat", "--timeout=300s")
    address = kubectl.get("service", "chat-front")["spec"]["clusterIP"]
    curl = f"curl -sSfN --noproxy '*' -m 300 -d {shlex.quote(prompt)} {address}:8000"
    eventually(
        lambda: machine("node1", f"{curl} || true") == expected, "the Service's first answer"
    )
    assert len(machine("node1", f"{curl} --raw").splitlines()) > 10  # a chunk for each token

    def keep_asking():
        answers = []
        while not done.is_set():
            answers.append(machine("node1", curl))
        return answers

    with ThreadPoolExecutor() as threads:
        old, asking = kubectl.uids(), [threads.submit(keep_asking) for _ in range(2)]
        try:
            assert kubectl.plugin("restart", "chat").returncode == 0
            eventually(lambda: not kubectl.uids() & old, "the rollout", 600)
            kubectl.wait_settled("chat")
        finally:
            done.set()
    assert [set(each.result()) for each in asking] == [{expected}] * 2


@pytest.mark.timeout(900)
def test_the_chat_pipeline(kubectl):
    def ask(prompt):
        path = f"/api/v1/namespaces/{kubectl.namespace}/services/chat-front:http/proxy/"
        return kubectl("create", "--raw", path, "--filename=-", stdin=prompt).removesuffix("\n")

    def facts(stage, *path):
        return {pod[path[0]][path[1]] for pod in kubectl.pods(stage)}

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


def test_the_tutorial(namespaces):
    """With its scripts as arguments, in place of an image that has them."""
    kubectl, files = namespaces("baseline"), files_in(TUTORIAL)
    document = yaml.safe_load(files["pipeline.yaml"])
    for stage in document["spec"]["stages"]:
        (main,) = stage["template"]["spec"]["containers"]
        main.update(image=images.STAGEWIRE.tag, command=["python", "-c", files[main["command"][1]]])
    _, describe, logs, delete = (
        line.split()[1:] for line in snippets(TUTORIAL, "sh")[-1].splitlines()
    )
    kubectl.apply(document)
    eventually(lambda: [pod["status"]["phase"] for pod in kubectl.pods("consume")] == ["Succeeded"])
    assert "batch-2: 3000000 bytes" in kubectl(*logs)
    assert "mine-consume-0" in kubectl(*describe)
    kubectl(*delete)
    eventually(lambda: not kubectl.get("pods")["items"])
