"""The CPU example on two nodes, under `vllm bench serve`, through a day's changes."""

import json

import pytest
import yaml

from dev import ROOT, vllm_cpu
from tests.cluster.helpers import eventually, name_of, on_node, template

# It imports vLLM once, so that one run follows another with no pause.
LOAD = """
import argparse, contextlib, io, itertools, sys
from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser
add_cli_args(parser := FlexibleArgumentParser())
for seed in range(200):
    with contextlib.redirect_stdout(io.StringIO()):
        result = main(parser.parse_args([*sys.argv[1:], f"--seed={seed}", "--save-detailed"]))
    print("RESULT", result["completed"], result["failed"], set(result["errors"]), flush=True)
"""
BENCH = [
    *("--base-url=http://llm-router:8000", "--dataset-name=random", "--disable-tqdm"),
    *("--random-input-len=24", "--random-output-len=6", "--num-prompts=12"),
    *("--max-concurrency=2", "--request-rate=1"),
]
ASK = """
import json, sys, urllib.request as web
data = sys.argv[2].encode() if sys.argv[2:] else None
request = web.Request(sys.argv[1], data, {"Content-Type": "application/json"})
print(web.urlopen(request).read().decode())
"""
QUESTION = {"role": "user", "content": "What is the capital of France?"}


def fetch(kubectl, url, *body):
    return kubectl("exec", "load", "--", "python", "-c", ASK, url, *map(json.dumps, body))


def computed_prompt_tokens(kubectl):
    lines = fetch(kubectl, "http://llm-decode:8000/metrics").splitlines()
    by_source = (line for line in lines if line.startswith("vllm:prompt_tokens_by_source_total"))
    counts = {
        line.partition('source="')[2].partition('"')[0]: float(line.split()[-1])
        for line in by_source
    }
    assert counts["external_kv_transfer"] > 0
    return counts["local_compute"]


@pytest.mark.timeout(1800)
def test_no_request_fails_through_a_scale_up_a_rollout_and_a_deleted_pod(namespaces, vllm_servers):
    kubectl = namespaces("baseline")
    service = {"ports": [{"port": 8000}]}  # whose name would set VLLM_PORT
    kubectl.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "vllm"}, "spec": service}
    )
    document = json.loads(json.dumps(yaml.safe_load((ROOT / "examples/vllm/cpu.yaml").read_text())))
    prefill, decode = document["spec"]["stages"]
    for stage, node in zip((prefill, decode), kubectl.nodes(), strict=False):
        stage["template"]["spec"] |= on_node(node)
    decode["template"]["spec"]["containers"][0]["command"] = ["sh", "-c", "vllm serve | cat"]
    kubectl.apply(document)
    kubectl.wait_settled("llm", 600)
    pod = template(
        image=vllm_servers, command=["python", "-c", LOAD, *BENCH], pod={"restartPolicy": "Never"}
    )
    kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "load"}, **pod})
    kubectl("wait", "--for=condition=Ready", "pod/load", "--timeout=120s")

    url = kubectl.get("stagepipeline", "llm")["status"]["url"]
    assert url in kubectl("describe", "stagepipeline", "llm")
    chat = {"model": vllm_cpu.MODEL, "messages": [QUESTION], "max_tokens": 12, "temperature": 0}
    split, whole = (
        json.loads(fetch(kubectl, f"{base}/chat/completions", chat))["choices"][0]["message"]
        for base in (url, "http://llm-prefill:8000/v1")
    )
    assert split == whole
    assert "Paris" in split["content"]

    def results():
        return [
            line.split()[1:] for line in kubectl("logs", "load").splitlines() if "RESULT" in line
        ]

    def wait_for_a_run():
        count = len(results())
        eventually(lambda: len(results()) > count, "a run of the benchmark", 300)
        assert results() == [["12", "0", "{''}"]] * len(results())

    wait_for_a_run()
    kubectl("scale", "pipelinestage/llm-prefill", "--replicas=2")
    eventually(lambda: len(kubectl.pods("prefill")) == 2)
    kubectl.wait_settled("llm", 600)
    wait_for_a_run()

    kubectl("delete", "pod", name_of(kubectl.pods("prefill")[0]), "--timeout=120s")
    kubectl("scale", "pipelinestage/llm-prefill", "--replicas=1")
    kubectl.wait_settled("llm", 600)
    assert computed_prompt_tokens(kubectl) == 0

    old = kubectl.uids()
    document["spec"]["vllm"]["args"].append("--block-size=32")  # which no old pod could read
    kubectl.apply(document)
    eventually(lambda: not old & kubectl.uids(), "the old pods to be stopped", 600)
    eventually(lambda: not kubectl.pods(stopping=True), "them to exit, shell and all", 120)
    kubectl.wait_settled("llm", 600)
    wait_for_a_run()
    assert computed_prompt_tokens(kubectl) == 0
    assert not [each for each in kubectl.get("events")["items"] if "KVCache" in each["reason"]]
    print(f"{12 * len(results())} requests")
