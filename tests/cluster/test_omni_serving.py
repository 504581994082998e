"""Real vLLM-Omni on two nodes, with a small pipeline whose audio spells its text."""

import contextlib

import msgspec
import pytest

from dev import ROOT
from stagewire.protocol.figures import Figures
from tests.cluster.helpers import Refused, eventually, name_of, on_node, stage, template
from tests.specs import manifest

TOY = ROOT / "tests/omni/toy"
FILES = {p.name: p for p in TOY.rglob("*") if p.is_file() and "__pycache__" not in p.parts}
MODEL, URL = "/opt/models/model", "http://p-talker:8091"
STATUS = """
import http.client, sys
for path in "/health", "/version":
    (api := http.client.HTTPConnection("localhost", 8091)).request("GET", path)
    print(api.getresponse().status)
"""
HANG_UP = f"""
import toy_client
long = dict(stream=True, max_tokens=900, min_tokens=900)
toy_client.post("{URL}/v1", "Tell a story.", **long).read(2000)
"""


def with_toy(image, pod=None, env=(), **container):
    items = [{"key": name, "path": str(path.relative_to(TOY))} for name, path in FILES.items()]
    volumes = [{"name": "toy", "configMap": {"name": "toy", "items": items}}]
    one_process = {"name": "VLLM_ENABLE_V1_MULTIPROCESSING", "value": "0"}  # it starts sooner
    return template(
        image=image,
        env=[{"name": "PYTHONPATH", "value": "/toy"}, one_process, *env],
        volumeMounts=[{"name": "toy", "mountPath": "/toy"}],
        pod={"volumes": volumes, **(pod or {})},
        **container,
    )


def document(image, nodes, mark):
    """Both stages have one template, as a Deployment of the whole model would have it."""
    probe = {"httpGet": {"path": "/health", "port": 8091}, "periodSeconds": 2}
    written = {
        "command": ["/bin/sh", "-c"],
        "args": [f"vllm serve {MODEL} --omni --port 8091"],
        "readinessProbe": probe,
        "livenessProbe": probe | {"timeoutSeconds": 20},
    }
    marked = [{"name": "MARK", "value": mark}]
    stages = [
        stage("talker", template=with_toy(image, on_node(nodes[0]), **written)),
        stage("code2wav", template=with_toy(image, on_node(nodes[1]), marked, **written)),
    ]
    stages[1]["replicas"] = 2
    omni = {"model": MODEL, "baseConfig": "/toy/base.yaml"}
    edges = [{"from": "talker", "to": "code2wav", "payloadSize": "1Mi"}]
    return manifest(stages, edges, vllmOmni=omni, drainTimeout="60s")


@pytest.mark.timeout(1800)
def test_the_head_serves_on_as_workers_are_lost_scaled_and_rolled(namespaces, vllm_servers):
    kubectl = namespaces("baseline")
    data = {name: path.read_text() for name, path in FILES.items()}
    kubectl.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "toy"}, "data": data}
    )
    kubectl("create", "service", "clusterip", "vllm", "--tcp=8000")  # it would set VLLM_PORT
    client = with_toy(vllm_servers)
    kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, **client})
    kubectl.apply(document(vllm_servers, kubectl.nodes(), "old"))
    head = name_of(eventually(lambda: kubectl.pods("talker"))[0])

    def in_pod(pod, *arguments):
        return kubectl("exec", pod, "--", "python", *arguments).splitlines()

    def ask(count=2):
        return in_pod("client", "/toy/toy_client.py", f"{URL}/v1", str(count))

    def head_says(text):
        try:
            return text in kubectl("logs", head)
        except Refused:  # it has yet to start
            return False

    def sent():
        path = f"/api/v1/namespaces/{kubectl.namespace}/pods/{head}:20002/proxy/figures"
        return msgspec.json.decode(kubectl("get", "--raw", path), type=Figures).outbound["code2wav"]

    # The first worker to register is lost while it loads, and the second is never there again.
    eventually(lambda: head_says("Stage 1 replica 0 registered"), "a worker to register", 600)
    kubectl("scale", "pipelinestage/p-code2wav", "--replicas=1")
    kubectl("delete", "pods", "--selector=stagewire.dev/stage=code2wav", "--wait=false")
    kubectl.wait_settled(seconds=600)
    eventually(lambda: not kubectl.pods(stopping=True))
    # One of those may have loaded and then been killed, which the head notices only after 30 s.
    eventually(lambda: ask(3) == ["ok"] * 3, "the head to serve", 300)
    assert sent().delivered >= 4  # in chunks

    old = kubectl.uids("code2wav")
    kubectl.apply(document(vllm_servers, kubectl.nodes(), "new"))
    eventually(lambda: len(kubectl.pods("code2wav")) == 2)
    eventually(
        lambda: any(
            p["metadata"]["uid"] not in old and is_ready(p) for p in kubectl.pods("code2wav")
        ),
        "the new worker",
        600,
    )

    def has_rolled():
        assert ask() == ["ok"] * 2
        return not (old & kubectl.uids() or kubectl.pods(stopping=True))

    eventually(has_rolled, "the old worker to go", 300)

    in_pod("client", "-c", HANG_UP)
    assert ask(1) == ["ok"]
    eventually(lambda: not sent().used, "the aborted request's chunks to go")

    kubectl("delete", "pod", name_of(kubectl.pods("code2wav")[0]), "--wait=false")
    eventually(lambda: in_pod(head, "-c", STATUS) == ["503", "200"], "the head to miss it")
    assert sent().expired == 0
    assert kubectl.get("pod", head)["status"]["containerStatuses"][0]["restartCount"] == 0

    workers = kubectl.uids("code2wav")
    with contextlib.suppress(Refused):  # the container may end before this call does
        in_pod(head, "-c", "import os; os.kill(-1, 9)")  # all in it but its shell
    eventually(lambda: not kubectl.uids() & workers, "the worker to be replaced")
    kubectl.wait_settled(seconds=600)
    eventually(lambda: ask(1) == ["ok"], "the new head to serve")


def is_ready(pod):
    return any(each["ready"] for each in pod["status"].get("containerStatuses", ()))
