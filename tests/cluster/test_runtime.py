"""Workers, callers and ranks in real pods."""

import json
from functools import partial

from tests.cluster.helpers import edge, eventually, name_of, stage, template
from tests.specs import manifest

PASS_ON = "import stagewire; stagewire.Stage(lambda r: [*r.payload, r.wire.stage]).run()"
SLOW = """
import os, signal, stagewire, time
def transform(request):
    if request.id == "20" and request.attempt == 1 and not os.fork():
        os.execvp("python", ["python", "-c", "import resource; resource.prlimit(1, 0, (0, 0))"])
    time.sleep(1)
    while request.id == "20" and request.attempt == 1:
        pass  # until that limit on its processor time has the kernel kill it
    return [*request.payload, (os.environ["STAGEWIRE_REPLICA"], request.attempt)]
stagewire.Stage(transform).run()
"""
ASK = """
import json, stagewire
with stagewire.Caller() as caller:
    calls = [caller.submit({payload}, id=str(n)) for n in range({count})]
    print(json.dumps([[result.value for result in call] for call in calls]))
"""


def ask(kubectl, count, payload):
    source = ASK.format(count=count, payload=payload)
    return json.loads(
        kubectl("exec", name_of(kubectl.pods("front")[0]), "--", "python", "-c", source)
    )


def ring(*names):
    return [edge(x, y) for x, y in zip(names, [*names[1:], names[0]], strict=True)]


def test_a_slow_middle_stage_scales_up_survives_a_kill_and_answers_every_request_once(kubectl):
    limits = {"min": 1, "max": 3, "targetBacklog": 4}
    stages = [
        stage("front"),
        stage("encoder", template=template(PASS_ON)),
        stage("transformer", template=template(SLOW), autoscale=limits),
        stage("decoder", template=template(PASS_ON)),
    ]
    kubectl.apply(manifest(stages, ring("front", "encoder", "transformer", "decoder")))
    kubectl.wait_settled()

    answers = ask(kubectl, 60, "[n]")
    assert [[(a[0], a[1], a[3]) for a in each] for each in answers] == [
        [(n, "encoder", "decoder")] for n in range(60)
    ]
    replicas, attempts = zip(*(each[0][2] for each in answers), strict=True)
    assert (set(replicas), attempts[20], sum(attempts)) == ({"0", "1", "2"}, 2, 61)
    assert (
        sum(
            pod["status"]["containerStatuses"][0]["restartCount"]
            for pod in kubectl.pods("transformer")
        )
        == 1
    )


def test_status_says_when_in_flight_is_what_keeps_replicas_idle(kubectl):
    source = "import stagewire; c = stagewire.Caller()\nwhile True: c.submit(bytes(1 << 20))"
    slow = template("import stagewire, time; stagewire.Stage(lambda r: time.sleep(3)).run()")
    stages = [stage("front", template=template(source)), stage("work", replicas=3, template=slow)]
    edges = [edge("front", "work", payloadSize="1Mi", inFlight=1), edge("work", "front")]
    kubectl.apply(manifest(stages, edges, drainTimeout="1s"))
    eventually(lambda: kubectl.degraded().startswith("InFlightLimited: edge front -> work"))
    assert kubectl.degraded().endswith("raise spec.edges[0].inFlight")


# The first rank of a replica serves requests, and passes each to all ranks through the queue.
RANKS = """
import os, signal, stagewire, threading
local = int(os.environ["STAGEWIRE_RANKS"])
rank = next((rank for rank in range(1, local) if not os.fork()), 0)
wire = stagewire.connect(rank=rank)
queue = wire.rank_queue()
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
def follow():
    for request in queue:
        step(request)
def shard(request, number):
    return f"{request}/{number}".encode() * 50_000
%s
if queue.rank:
    follow()
else:
    threading.Thread(target=follow, daemon=True).start()
    stagewire.Stage(handle, wire=wire).run()
"""
PREFILL = """
def step(request):
    wire.put("decode", f"{request}/{queue.rank}", shard(request, queue.rank))
def handle(request):
    queue.put(request.id, timeout=request.time_left)
    return queue.size
"""
DECODE = """
checked = wire.signal("checked", (2, 2), "int64")
def step(request):
    mine = [2 * queue.rank, 2 * queue.rank + 1]
    right = sum(wire.get("prefill", f"{request}/{n}") == shard(request, n) for n in mine)
    checked.set([int(request) + 1, right], queue.rank)
def handle(request):
    queue.put(request.id)
    done = checked.wait(lambda array: (array[:, 0] == int(request.id) + 1).all())
    return [os.environ["STAGEWIRE_REPLICA"], request.payload, int(done[:, 1].sum())]
"""


def test_four_ranks_hand_each_requests_shards_to_one_of_two_replicas_of_two(
    kubectl, examples_image
):
    stages = [
        stage("front"),
        stage("prefill", ranks=2, podsPerReplica=2, template=template(RANKS % PREFILL)),
        stage(
            "decode", replicas=2, ranks=2, template=template(RANKS % DECODE, image=examples_image)
        ),
    ]
    edges = ring("front", "prefill", "decode")
    edges[1] |= {"dispatch": "RoundRobin", "inFlight": 16}
    kubectl.apply(manifest(stages, edges, drainTimeout="1s"))
    kubectl.wait_settled()

    answers = [each for (each,) in ask(kubectl, 20, "n")]
    assert sorted(answers) == [["0", 4, 4]] * 10 + [["1", 4, 4]] * 10


IN_A_CONTAINER = """
import signal, stagewire
signal.signal(signal.SIGTERM, lambda *_: exit())
queue = stagewire.connect().rank_queue()
if queue.rank == 0:
    queue.put("small")
    queue.put(bytes(1 << 20))
print(len(queue.get()), len(queue.get()), queue.connected)
signal.pause()
"""


def test_ranks_in_containers_of_different_users_share_a_queue(kubectl):
    def container(rank):
        env = [{"name": "LOCAL_RANK", "value": str(rank)}]
        (found,) = template(IN_A_CONTAINER, name=f"rank{rank}", env=env)["spec"]["containers"]
        found["securityContext"]["runAsUser"] += rank
        return found

    pod = {"spec": {"containers": [container(0), container(1)]}}
    kubectl.apply(manifest([stage("a", ranks=2, template=pod)], []))
    kubectl.wait_settled()
    for rank in range(2):
        log = partial(kubectl, "logs", name_of(kubectl.pods()[0]), f"--container=rank{rank}")
        assert eventually(lambda log=log: log().endswith("\n") and log()) == "5 1048576 [0, 1]\n"
