"""The examples, end to end: real models' tensors cross two nodes."""

import collections
import contextlib
import itertools
import json
import shlex
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from dev import ROOT, images
from tests.cluster.helpers import Refused, eventually, name_of
from tests.docs import TUTORIAL, files_in, snippets
from tests.examples import PROMPT, QUERIES, check_hits, reference_answer, reference_transcript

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


@pytest.mark.timeout(900)
def test_retrieval_answers_in_time_while_shards_are_killed_added_and_rolled_out(kubectl, machine):
    document = yaml.safe_load((ROOT / "examples/retrieval/pipeline.yaml").read_text())
    kubectl.apply(document)
    kubectl.wait_settled("retrieval", 400)
    address = kubectl.get("service", "retrieval-front")["spec"]["clusterIP"]
    answers, done = [], threading.Event()

    def ask(query):
        """The front answers 504 at its time limit, on which curl fails."""
        options = (
            f"-sSf --noproxy '*' -m 60 -w ' %{{time_total}}' --url-query q={shlex.quote(query)}"
        )
        body, _, seconds = machine("node1", f"curl {options} {address}:8000/search").rpartition(" ")
        return query, json.loads(body), float(seconds)

    def keep_asking():
        for query in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(QUERIES)):
            answers.append(ask(query))

    def wait_for(indexes):
        def has_come():
            return asking.done() or indexes in [each["indexes"] for _, each, _ in answers[count:]]

        count = len(answers)
        eventually(has_come, f"an answer from {indexes}", 400)

    def has_answered():
        with contextlib.suppress(subprocess.CalledProcessError):
            return ask(QUERIES[0])

    eventually(has_answered, "the Service's first answer")
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(keep_asking)
        try:
            wait_for(["v1"] * 3)
            others = kubectl.uids() - kubectl.uids("shard")
            kubectl("delete", "pod", name_of(kubectl.pods("shard")[1]), "--force", "--wait=false")
            wait_for(["v1", None, "v1"])
            wait_for(["v1"] * 3)
            (shard,) = (each for each in document["spec"]["stages"] if each["name"] == "shard")
            shard["replicas"] = 4
            kubectl.apply(document)
            wait_for(["v1", "v1", "v1", None])
            wait_for(["v1"] * 4)
            shard["template"]["spec"]["containers"][0]["env"][0]["value"] = "v2"
            kubectl.apply(document)
            wait_for(["v2"] * 4)
            kubectl.wait_settled("retrieval")
        finally:
            done.set()
    asking.result()
    assert kubectl.uids() - kubectl.uids("shard") == others
    for query, answer, _ in answers:
        check_hits(query, answer)
    kinds = collections.Counter(str(answer["indexes"]) for _, answer, _ in answers)
    print(kinds, "the slowest took", max(seconds for *_, seconds in answers))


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
