"""Numbered, hashed payloads without pause, through all that happens to a pipeline in service."""

import collections
import json
import time

import pytest

from tests.cluster.helpers import edge, eventually, stage, template
from tests.specs import manifest

# Every pod posts its lines here before it goes on, so they outlive it.
BOOK = """
import http.server, os, signal
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
class Book(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        os.write(1, self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()
    def log_message(self, *_): pass
http.server.ThreadingHTTPServer(("", 8000), Book).serve_forever()
"""
COMMON = """
import itertools, json, os, random, signal, time, urllib.request, xxhash, stagewire
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(1))
wire, pod = stagewire.connect(), os.environ["UID"]
def note(what, key, data):
    line = json.dumps([what, key, len(data), xxhash.xxh3_64_hexdigest(data), pod, time.time()])
    urllib.request.urlopen(os.environ["BOOK"], line.encode()).close()
"""
SENDER = (
    COMMON
    + """
name = random.randbytes(8).hex()
sizes = [4 << 10, 64 << 10, 1 << 20, 8 << 20]
for number in itertools.count():
    size = 400_000_000 if number % 200 == 3 else sizes[number % 4]
    data, key = random.randbytes(64) * (size // 64), f"{name}-{number}"
    while not stopping:
        try:
            wire.offer("b", key, data, timeout=1)
        except stagewire.PoolFull:
            continue
        note("sent", key, data)
        break
    if stopping:
        break
"""
)
RECEIVER = (
    COMMON
    + """
while not stopping:
    try:
        note("got", *wire.take("a", timeout=1))
    except stagewire.Timeout:
        continue
    time.sleep(2 if os.path.exists("/tmp/slow") else 0.04)
"""
)


@pytest.mark.timeout(900)
def test_every_payload_arrives_once_through_scaling_a_rollout_a_drain_and_a_dead_operator(
    kubectl, system
):
    keep, drained = kubectl.nodes()[:2]
    book = template(BOOK, pod={"nodeName": keep})
    kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "book"}, **book})
    kubectl("wait", "--for=condition=Ready", "pod/book")
    address = f"http://{kubectl.get('pod', 'book')['status']['podIP']}:8000"

    def apply(mark):
        env = [{"name": "BOOK", "value": address}, {"name": "MARK", "value": mark}]
        # Names come again after a scale-down, so only a UID shows that this very pod is at work.
        env.append({"name": "UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}})
        spread = {
            "topologyKey": "kubernetes.io/hostname",
            "maxSkew": 1,
            "whenUnsatisfiable": "ScheduleAnyway",
        }
        spread |= {"labelSelector": {}, "matchLabelKeys": ["stagewire.dev/stage"]}
        pod = {"terminationGracePeriodSeconds": 30, "topologySpreadConstraints": [spread]}
        a, b = (template(source, pod=pod, env=env) for source in (SENDER, RECEIVER))
        stages = [stage("a", template=a), stage("b", template=b)]
        kubectl.apply(manifest(stages, [edge(payloadSize="220M", inFlight=2)]))

    def lines(*what):
        found = map(json.loads, kubectl("logs", "book").splitlines())
        return [line[1:] for line in found if line[0] in what]

    def reach(senders, receivers, gone=frozenset()):
        """Until exactly these run, and each has sent or received."""

        def reached():
            a, b = (kubectl.uids(name) for name in "ab")
            if (len(a), len(b)) != (senders, receivers) or kubectl.uids() & gone:
                return False
            return not kubectl.pods(stopping=True) and a | b <= {
                line[3] for line in lines("sent", "got")
            }

        eventually(reached, f"{senders} senders and {receivers} receivers at work", 300)

    def scale(senders, receivers):
        kubectl("scale", "pipelinestage/p-a", f"--replicas={senders}")
        kubectl("scale", "pipelinestage/p-b", f"--replicas={receivers}")

    apply("old")
    reach(1, 1)
    for counts in [(3, 2), (1, 1), (3, 2)]:
        scale(*counts)
        reach(*counts)

    old = kubectl.uids()
    apply("new")
    eventually(lambda: kubectl.uids() - old)
    system.kill(system.leader(), "operator")
    reach(3, 2, old)

    leaving = {p["metadata"]["uid"] for p in kubectl.pods() if p["spec"]["nodeName"] == drained}
    assert leaving & kubectl.uids("a")
    assert leaving & kubectl.uids("b")
    try:
        ours = "--pod-selector=stagewire.dev/pipeline"
        kubectl("drain", drained, ours, "--delete-emptydir-data", "--timeout=300s")
    finally:
        kubectl("uncordon", drained)
    reach(3, 2, leaving)

    scale(1, 1)
    reach(1, 1)
    (sender,), (receiver,) = kubectl.pods("a"), kubectl.pods("b")
    kubectl.run(receiver, "open('/tmp/slow', 'w')")
    eventually(lambda: int(kubectl.run(sender, "print(wire.figures().outbound['b'].backlog)")) > 25)
    scale(0, 1)
    stopped_at = time.time()
    eventually(lambda: lines("got")[-1][4] > stopped_at + 35, "a drain of over 30 s")
    kubectl.run(receiver, "import os; os.remove('/tmp/slow')")
    eventually(lambda: not kubectl.pods("a") + kubectl.pods("a", stopping=True))

    def tally(what):
        return collections.Counter(tuple(line[:3]) for line in lines(what))

    eventually(lambda: tally("sent") <= tally("got"), "the last payload to be noted", 30)
    assert tally("got") == tally("sent")
    assert set(tally("sent").values()) == {1}
    assert {size for _, size, _ in tally("got")} >= {4 << 10, 400_000_000}
    assert not kubectl.events("PayloadsAbandoned") + kubectl.events("PayloadsExpired")
    print(f"{len(tally('got'))} payloads, {sum(size for _, size, _ in tally('got')):,} bytes")
