"""What the API server and Helm make of the CRDs and the chart."""

import json

import pytest

from dev import ROOT
from tests.cluster.helpers import CHART, OPERATOR_NAMESPACE, Refused
from tests.specs import ACCEPTED, REFUSED, manifest


@pytest.mark.parametrize("case", ACCEPTED)
def test_the_api_server_accepts_what_check_accepts(system, case):
    assert "created" in system.apply(ACCEPTED[case], "--dry-run=server")


@pytest.mark.parametrize("case", REFUSED)
def test_the_api_server_refuses_what_check_refuses(system, case):
    with pytest.raises(Refused, match=r"is invalid|unknown field|cannot unmarshal|non-string"):
        system.apply(REFUSED[case][0], "--dry-run=server")


def test_defaults_descriptions_and_short_names(system):
    applied = system.apply(manifest(), "--dry-run=server", "--output=jsonpath={.spec.edges[0]}")
    defaults = {"dispatch": "Pull", "inFlight": 4, "payloadSize": "64Mi", "ttl": "300s"}
    assert json.loads(applied) == {"from": "a", "to": "b", "engine": "Stream"} | defaults
    assert "before `put` waits" in " ".join(system("explain", "spl.spec.edges.inFlight").split())
    assert "kubectl scale" in " ".join(system("explain", "pst.spec.replicas").split())


def test_the_plain_crds_apply_without_helm(system):
    assert (
        system("apply", "--dry-run=server", "--filename", ROOT / "crds").count("stagewire.dev") == 2
    )


@pytest.mark.parametrize("value", ["replicaCount=-1", "image.pullPolicy=Sometimes", "imgae.tag=x"])
def test_the_values_schema_refuses_mistakes(system, value):
    with pytest.raises(Refused, match="schema"):
        system.helm("template", CHART, "--set", value)


@pytest.mark.parametrize(
    "deed",
    [
        "list secrets",
        "delete secrets",
        "patch secrets",
        "create pods --subresource=exec",
        "patch nodes",
        "patch stagepipelines",
    ],
)
def test_the_operator_has_no_right_that_it_does_not_need(system, deed):
    account = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:stagewire"
    assert system("auth", "can-i", "create", "pods", account) == "yes\n"
    with pytest.raises(Refused):
        system("auth", "can-i", *deed.split(), account)
