"""Requests that outlive pods, and what the status says of handlers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.helpers import edge, eventually, name_of, stage, template
from tests.specs import manifest

EDGES = [edge("front", "prefill"), edge("prefill", "decode"), edge("decode", "front")]
PREFILL = """
import stagewire, time
def prefill(requests):
    time.sleep(0.2)
    return [{"seed": each.payload, "kv": bytes(100_000)} for each in requests]
stagewire.Stage(prefill, batch_size=8).run()
"""
CRASHES = "import time; time.sleep(1); raise RuntimeError('the weights are corrupt')"
DECODE = """
import asyncio, stagewire
async def decode(request):
    for index in range(len(request.delivered), 40):
        await asyncio.sleep(0.1)
        yield [request.payload["seed"], index, request.attempt]
stagewire.Stage(decode, concurrency=12).run()
"""
CALLERS = """
import itertools, json, os, stagewire
from concurrent.futures import ThreadPoolExecutor
caller, seeds = stagewire.Caller(), itertools.count()
def keep_asking(_):
    answers = {}
    while not os.path.exists("/tmp/stop") and (seed := next(seeds)) < 5000:
        answers[seed] = [each.value for each in caller.submit(seed, resume=True, timeout=200)]
    return answers
print(json.dumps(list(ThreadPoolExecutor(16).map(keep_asking, range(16)))))
"""


def pipeline(prefill):
    stages = [
        stage("front", replicas=2),
        stage("prefill", template=template(prefill)),
        stage("decode", replicas=2, template=template(DECODE)),
    ]
    return manifest(stages, EDGES, drainTimeout="1s")


def handled(kubectl):
    stages = json.loads(kubectl.plugin("status", "p", "-o", "json").stdout)["stages"]
    return {each["name"]: each["requests"] for each in stages if each["requests"]}


@pytest.mark.timeout(600)
def test_streams_get_each_token_once_though_pods_are_deleted_and_a_rollout_crashes(kubectl):
    kubectl.apply(pipeline(PREFILL))
    kubectl.wait_settled()
    calling, *doomed = (*kubectl.pods("front"), *kubectl.pods("prefill"), kubectl.pods("decode")[0])
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(kubectl, "exec", name_of(calling), "--", "python", "-c", CALLERS)
        try:
            eventually(lambda: "decode" in handled(kubectl), "the first answers")
            kubectl.apply(pipeline(CRASHES))
            eventually(lambda: "the weights are corrupt" in kubectl.degraded(), "the crash")
            kubectl("delete", "pods", *map(name_of, doomed), "--force", "--grace-period=0")
            eventually(lambda: handled(kubectl).get("prefill", {}).get("total", 0) > 32)
            eventually(lambda: "the weights are corrupt" in kubectl("describe", "stagepipeline/p"))
        finally:
            kubectl("exec", name_of(calling), "--", "touch", "/tmp/stop")
    callers = json.loads(asking.result())
    answers = {int(seed): tokens for each in callers for seed, tokens in each.items()}
    assert len(callers) == 16
    for seed, tokens in answers.items():
        assert [token[:2] for token in tokens] == [[seed, index] for index in range(40)]
    assert any(tokens[0][2] < tokens[-1][2] for tokens in answers.values()), "none was resumed"


FAULTY = """
import os, stagewire, time
def handle(request):
    if request.payload == "hang" and request.attempt == 1:
        time.sleep(1000)
    return os.environ["STAGEWIRE_REPLICA"] if request.payload else 1 / 0
stagewire.Stage(handle, hang_timeout=3).run()
"""


@pytest.mark.timeout(600)
def test_an_unready_replica_gets_no_work_and_the_status_names_what_ails_a_stage(kubectl):
    def ask(payloads, timeout=100):
        source = f"""caller = stagewire.Caller()
def outcome(call):
    try: return call.result().value
    except stagewire.StagewireError as error: return type(error).__name__
print(*map(outcome, [caller.submit(each, timeout={timeout}) for each in {payloads}]))"""
        return kubectl.run(kubectl.pods("front")[0], source).split()

    probe = {"exec": {"command": ["test", "!", "-e", "/tmp/unready"]}, "periodSeconds": 1}
    work = stage("work", replicas=2, template=template(FAULTY, readinessProbe=probe))
    edges = [edge("front", "work"), edge("work", "front")]
    kubectl.apply(manifest([stage("front"), work], edges, drainTimeout="1s"))
    kubectl.wait_settled()
    assert set(ask([1] * 100)) == {"0", "1"}

    kubectl("exec", name_of(kubectl.pods("work")[0]), "--", "touch", "/tmp/unready")
    eventually(lambda: kubectl.conditions()["Ready"]["status"] == "False")
    assert set(ask([1] * 100)) == {"1"}

    assert set(ask([0] * 400)) == {"RequestFailed"}
    eventually(lambda: re.search("HandlerFailing: .* ZeroDivisionError", kubectl.degraded()))
    assert handled(kubectl)["work"]["errors"] == 400

    assert ask(["hang"]) == ["1"]
    eventually(lambda: "the handler has not returned or yielded" in kubectl.degraded())
    assert kubectl.pods("work")[1]["status"]["containerStatuses"][0]["restartCount"] == 1

    kubectl("scale", "pipelinestage/p-work", "--replicas=0")
    eventually(lambda: not kubectl.pods("work") and not kubectl.pods("work", stopping=True))
    assert ask([1], timeout=1) == ["Timeout"]
    eventually(lambda: kubectl.degraded().startswith("NoReplicas: edge front -> work"))
    assert "raise the callers' timeout" in eventually(lambda: kubectl.events("DeadlinesPassed"))[0]
