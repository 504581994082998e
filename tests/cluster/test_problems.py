"""`kubectl describe` alone says what is wrong, and where."""

import re

from tests.cluster.helpers import edge, eventually, stage, template
from tests.specs import manifest

MISSING_VOLUME = {"volumes": [{"name": "v", "configMap": {"name": "absent"}}]}

# By stage: its template, the reason, and what the message must match.
PROBLEMS = {
    "no-image": (
        template(image="localhost/absent:1", imagePullPolicy="Never"),
        "ImagePullFailed",
        "localhost/absent:1",
    ),
    "no-registry": (
        template(image="localhost:1/absent:1"),
        "ImagePullFailed",
        "localhost:1/absent:1",
    ),
    "too-big": (
        template(resources={"requests": {"cpu": 900}}),
        "Unschedulable",
        "Insufficient cpu",
    ),
    "crashing": (
        template("raise ValueError('no weights')"),
        "CrashLoop",
        "exit code 1.*no weights",
    ),
    "misspelt": (template(comand=["x"]), "Refused", 'unknown field "spec.containers.0..comand"'),
    "insecure": (template(securityContext={}), "Refused", "violates PodSecurity"),
    "malformed": (template(env=[{"name": "N", "value": 1}]), "Refused", r"env\[0\].value.*quotes"),
    "no-volume": (
        template(pod=MISSING_VOLUME, volumeMounts=[{"name": "v", "mountPath": "/v"}]),
        "FailedMount",
        '"absent" not found',
    ),
    "not-alive": (
        template(livenessProbe={"tcpSocket": {"port": 9}, "periodSeconds": 1}),
        "ProbeFailed",
        "Liveness probe failed",
    ),
    "not-ready": (
        template(readinessProbe={"tcpSocket": {"port": 9}, "periodSeconds": 2}),
        "Unhealthy",
        "Readiness probe failed",
    ),
}


def test_each_problem_is_named_with_its_stage_and_clears_when_it_is_fixed(kubectl):
    broken = [stage(name, template=each) for name, (each, _, _) in PROBLEMS.items()]
    kubectl.apply(manifest([stage("a"), stage("b"), *broken], [edge()]))
    for name, (_, reason, message) in PROBLEMS.items():
        event = re.compile(rf"Warning +{reason} .* stage {name}\b.*{message}")
        eventually(lambda event=event: event.search(kubectl("describe", "spl", "p")), event.pattern)
    conditions = kubectl.conditions()
    assert [conditions[kind]["status"] for kind in ("Ready", "Degraded")] == ["False", "True"]
    assert conditions["Progressing"]["reason"] == "Stalled"
    eventually(lambda: kubectl.get("spl", "p")["status"]["connectedEdges"] == "1/1")

    fixed = [stage(name) for name in ("a", "b", "crashing", "misspelt", "too-big")]
    kubectl.apply(manifest(fixed, [edge()]))
    kubectl.wait_settled()


def test_a_quota_and_a_name_that_is_taken_are_reported_until_they_are_gone(kubectl):
    kubectl("create", "quota", "few", "--hard=pods=1")
    kubectl("create", "service", "clusterip", "p-a", "--tcp=80")
    eventually(lambda: kubectl.get("quota", "few").get("status"))
    stages = [stage("a", replicas=0, ports=[{"name": "x", "port": 80}]), stage("b", replicas=2)]
    kubectl.apply(manifest(stages, [edge()]))
    expected = re.compile('stage a: .* services "p-a" already exists; stage b: .*exceeded quota')
    eventually(lambda: expected.search(kubectl.conditions().get("Degraded", {}).get("message", "")))
    kubectl("delete", "quota/few", "service/p-a")
    kubectl.wait_settled()
