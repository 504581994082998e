"""Rollouts, where the scheduler, the kubelet and Services matter."""

import pytest

import stagewire
from tests.cluster.helpers import IDLE, edge, eventually, name_of, stage, template
from tests.cluster.policies import CARD, cards
from tests.cluster.test_lifecycle import started, transfer
from tests.specs import manifest


@pytest.fixture
def one_card(kubectl):
    with cards(kubectl, 1):
        yield


def test_with_no_accelerator_to_spare_a_surge_stalls_and_no_surge_goes_through(kubectl, one_card):
    def stages(mark):
        return [
            stage("a"),
            stage("b", template=template(IDLE + mark, resources={"limits": {CARD: 1}})),
        ]

    started(kubectl, stages(""))
    old = kubectl.uids("b")
    kubectl.apply(manifest(stages(" # new"), [edge()]))
    eventually(
        lambda: (
            f"Insufficient {CARD}" in kubectl.conditions().get("Progressing", {}).get("message", "")
        )
    )
    started(kubectl, stages(" # new"), rollout={"maxSurge": 0})
    assert not kubectl.uids("b") & old

    old, warnings = kubectl.uids("b"), kubectl.events("Unschedulable")
    started(kubectl, stages(" # newer"), rollout={"maxSurge": 0})
    assert (kubectl.uids("b") & old, kubectl.events("Unschedulable")) == (set(), warnings)


def test_a_broken_image_stalls_while_the_old_pods_serve_and_a_revert_completes(kubectl):
    started(kubectl)
    old = kubectl.uids()
    broken = template(image="localhost/absent:1", imagePullPolicy="Never")
    kubectl.apply(manifest([stage("a"), stage("b", template=broken)], [edge()]))
    eventually(lambda: kubectl.conditions().get("Progressing", {}).get("reason") == "Stalled")
    conditions = kubectl.conditions()
    assert "localhost/absent:1" in conditions["Progressing"]["message"]
    assert conditions["Ready"]["status"] == "True"
    started(kubectl)
    assert (kubectl.uids(), transfer(kubectl)) == (old, True)


def test_restart_renews_the_named_stages_once_and_status_shows_agents_versions(kubectl):
    started(kubectl)
    a, b = kubectl.uids("a"), kubectl.uids("b")
    assert "has no stage 'c', only a, b" in kubectl.plugin("restart", "p", "c").stderr
    assert kubectl.plugin("restart", "p", "b").returncode == 0
    eventually(lambda: not kubectl.uids("b") & b)
    renewed = kubectl.uids("b")
    kubectl.apply(manifest([stage("a"), stage("b")], [edge(ttl="1h")]))
    kubectl.wait_settled()
    assert (kubectl.uids("a"), kubectl.uids("b")) == (a, renewed)
    stages = kubectl.get("spl", "p")["status"]["stages"]
    assert {pod["agentVersion"] for s in stages for pod in s["pods"]} == {stagewire.__version__}


FRONT = """
import http.server, os, signal, stagewire, uuid
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
wire = stagewire.connect()
class Front(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        wire.offer("back", key := uuid.uuid4().hex, None)
        answer = f"{os.environ['MARK']}+{wire.get('back', key)}"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer.encode())
http.server.ThreadingHTTPServer(("", 8000), Front).serve_forever()
"""
BACK = """
import os, signal, stagewire
signal.signal(signal.SIGTERM, lambda *_: exit())
wire = stagewire.connect()
while True:
    wire.put("front", wire.take("front", timeout=None)[0], os.environ["MARK"])
"""
CALLER = """
import time, urllib.request
for _ in range(3000):
    try:
        print(urllib.request.urlopen("http://p-front:8000", timeout=10).read().decode())
    except OSError as error:
        print(repr(error))
    time.sleep(0.1)
"""


def test_lockstep_switches_the_service_and_no_request_fails_or_meets_two_revisions(kubectl):
    def apply(mark):
        env = [{"name": "MARK", "value": mark}]
        probe = {"tcpSocket": {"port": "http"}, "periodSeconds": 1}
        front = template(FRONT, env=env, readinessProbe=probe)
        stages = [
            stage("front", template=front, ports=[{"name": "http", "port": 8000}]),
            stage("back", replicas=2, template=template(BACK, env=env)),
        ]
        edges = [edge("front", "back"), edge("back", "front")]
        kubectl.apply(manifest(stages, edges, rollout={"strategy": "Lockstep"}))
        kubectl.wait_settled()

    def answers():
        return kubectl("logs", "caller").splitlines()

    apply("old")
    kubectl.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "caller"}, **template(CALLER)}
    )
    kubectl("wait", "--for=condition=Ready", "pod/caller")
    eventually(lambda: "old+old" in answers())
    old = set(map(name_of, kubectl.pods()))
    apply("new")

    seen = answers()
    assert set(seen[seen.index("old+old") :]) == {"old+old", "new+new"}
    assert (seen[-1], old & set(map(name_of, kubectl.pods()))) == ("new+new", set())
    assert len(kubectl.events("Switched")) == 1
