"""Building a pod from a plan, and reading what Kubernetes says of it."""

import copy

import pytest

from stagewire_operator.cluster.observe import observe
from stagewire_operator.cluster.settings import AgentImage, OperatorSettings
from stagewire_operator.plan.world import Phase
from tests.specs import manifest, stage
from tests.unit.planning import pod_of, settled

TEMPLATE = {
    "metadata": {"labels": {"team": "x", "stagewire.dev/stage": "lie"}},
    "spec": {
        "future": {"field": 1},
        "terminationGracePeriodSeconds": 10,
        "initContainers": [{"name": "fetch"}],
        "containers": [{"name": "main", "env": [{"name": "OWN", "value": "1"}]}],
    },
}
SITE = settled(manifest([stage("a", template=TEMPLATE), stage("b")]))


def built():
    return pod_of(
        SITE, SITE.pods[0].plan, OperatorSettings(AgentImage("agent", "Never", ("pull",)))
    )


def test_the_template_passes_through_with_the_agent_in_front():
    original = copy.deepcopy(TEMPLATE)
    metadata, spec = built().values()
    assert original == TEMPLATE
    assert spec["future"] == {"field": 1}
    assert (metadata["labels"]["team"], metadata["labels"]["stagewire.dev/stage"]) == ("x", "a")
    assert [c["name"] for c in spec["initContainers"]] == ["stagewire-agent", "fetch"]
    assert spec["terminationGracePeriodSeconds"] == 310
    assert spec["automountServiceAccountToken"] is False
    assert spec["imagePullSecrets"] == [{"name": "pull"}]


def test_only_the_agent_mounts_the_secret():
    spec = built()["spec"]
    _, *others = *spec["initContainers"], *spec["containers"]
    assert {m["name"] for c in others for m in c["volumeMounts"]} == {"stagewire-pool"}
    names = [variable["name"].removeprefix("STAGEWIRE_") for variable in others[-1]["env"]]
    assert names[:4] + names[-2:] == ["SOCKET", "PIPELINE", "STAGE", "REPLICA", "HOST", "OWN"]


def seen(status, policy="Always", warnings=(), now=50):
    pod = built()
    pod["metadata"] |= {"uid": "u", "creationTimestamp": at(0)}
    pod["spec"] |= {"restartPolicy": policy, "nodeName": "n1"}
    return observe(pod | {"status": status}, now, warnings)


def at(second):
    return f"1970-01-01T00:00:{second:02}Z"


def container(ready=False, **fields):
    conditions = [{"type": kind, "status": str(ready)} for kind in ("Ready", "ContainersReady")]
    statuses = [{"name": "main", "image": "app", **fields}]
    return {"phase": "Running", "conditions": conditions, "containerStatuses": statuses}


def ended(code, **fields):
    return {"terminated": {"exitCode": code, "startedAt": at(1), "finishedAt": at(2), **fields}}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


BACKOFF = waiting("CrashLoopBackOff")
CRASH = ended(1, message="Traceback\nValueError: \x1bboom\n")


@pytest.mark.parametrize(
    ("status", "reason", "message"),
    [
        (
            container(state=waiting("ErrImagePull", "denied")),
            "ImagePullFailed",
            "image app: denied",
        ),
        (
            container(
                state=waiting(
                    "ImagePullBackOff", 'Back-off pulling image "app": ErrImagePull: denied'
                )
            ),
            "ImagePullFailed",
            "image app: denied",
        ),
        (
            container(state=waiting("CreateContainerConfigError", "no secret")),
            "CreateContainerConfigError",
            "no secret",
        ),
        (container(state=BACKOFF, lastState=CRASH), "CrashLoop", "last output: ValueError: boom"),
        (
            container(state=BACKOFF, lastState=ended(137, reason="OOMKilled")),
            "CrashLoop",
            "memory limit",
        ),
        (container(state=BACKOFF, lastState=ended(0)), "CrashLoop", "restartPolicy: OnFailure)"),
        (
            container(
                True, state={"running": {"startedAt": at(49)}}, lastState=CRASH, restartCount=3
            ),
            "CrashLoop",
            "boom",
        ),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "low on disk"},
            "Evicted",
            "low on disk",
        ),
        (
            {
                "conditions": [
                    {
                        "type": "PodScheduled",
                        "reason": "Unschedulable",
                        "message": "no cpu. preemption: no",
                    }
                ]
            },
            "Unschedulable",
            "no cpu.",
        ),
        (
            {
                "conditions": [
                    {"type": "ContainersReady", "status": "True"},
                    {"type": "Ready", "status": "False"},
                ]
            },
            "NodeNotReady",
            "n1, does not respond",
        ),
    ],
)
def test_what_is_wrong_is_put_in_words(status, reason, message):
    pod = seen(status)
    assert (pod.problem.reason, pod.problem.message[-len(message) :]) == (reason, message)
    assert pod.phase is not Phase.READY


def test_a_pod_that_has_recovered_is_ready():
    pod = seen(
        container(True, state={"running": {"startedAt": at(5)}}, lastState=CRASH, restartCount=3)
    )
    assert (pod.phase, pod.problem, pod.plan) == (Phase.READY, None, SITE.pods[0].plan)


def test_events_tell_what_the_status_does_not():
    event = {"reason": "FailedMount", "message": "no configmap", "involvedObject": {}}
    assert seen({"phase": "Pending"}, warnings=[event]).problem.reason == "FailedMount"
    assert seen(container(state={"running": {}}), warnings=[event]).problem is None


def test_only_a_pod_that_may_finish_completes():
    assert seen({"phase": "Succeeded"}, "OnFailure").phase is Phase.COMPLETED
    assert seen({"phase": "Succeeded"}).phase is Phase.FAILED


def probe_failure(kind):
    place = {"fieldPath": "spec.containers{main}"}
    return {"reason": "Unhealthy", "message": f"{kind} probe failed: 500", "involvedObject": place}


@pytest.mark.parametrize("kind", ["Liveness", "Startup"])
def test_a_probe_is_blamed_for_the_restarts_that_it_causes(kind):
    def problem(last):
        status = container(state=BACKOFF, lastState=last)
        return seen(status, warnings=[probe_failure(kind)]).problem

    assert problem(ended(0)).message.endswith(f"container main: {kind} probe failed: 500")
    assert problem(CRASH).reason == "CrashLoop"


def test_a_readiness_probe_may_fail_while_a_model_loads():
    status, warnings = (
        container(state={"running": {"startedAt": at(5)}}),
        [probe_failure("Readiness")],
    )
    assert seen(status, warnings=warnings, now=50).problem is None
    assert seen(status, warnings=warnings, now=70).problem.reason == "Unhealthy"
    status["conditions"][0]["lastTransitionTime"] = at(30)  # it has been ready
    assert seen(status, warnings=warnings, now=50).problem.reason == "Unhealthy"


def test_a_slow_crash_loop_is_not_healthy_between_crashes():
    last = ended(1, finishedAt=at(15))
    status = container(
        True, state={"running": {"startedAt": at(37)}}, lastState=last, restartCount=2
    )
    assert (seen(status).problem.reason, seen(status).restarts) == ("CrashLoop", 2)
    assert seen(status, now=70).problem is None


def test_only_shared_memory_brings_a_host_folder_and_only_to_our_containers():
    assert not any("hostPath" in volume for volume in built()["spec"]["volumes"])
    site = settled(manifest(transport={"sameNode": "SharedMemory"}))
    spec = pod_of(site, site.pods[0].plan)["spec"]
    (folder,) = (volume["name"] for volume in spec["volumes"] if "hostPath" in volume)
    containers = *spec["initContainers"], *spec["containers"]
    mounting = [c["name"] for c in containers if folder in [m["name"] for m in c["volumeMounts"]]]
    assert mounting == ["stagewire-node", "stagewire-agent"]
