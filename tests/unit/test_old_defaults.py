"""A `false` that the first release's CRD filled in, and one that a user wrote."""

import json

import pytest

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.plan.status import blocked
from stagewire_operator.plan.world import Problem
from tests.specs import edge, manifest
from tests.unit.planning import settled

OWNS = {"f:checksum": {}}


def stored(*managers, applied=None, edges=None):
    document = manifest(edges=edges, transport={"checksum": False}, networkPolicy=False)
    document["metadata"]["managedFields"] = [
        {"operation": operation, "fieldsV1": {"f:spec": {"f:transport": fields}}}
        for operation, fields in managers
    ]
    if applied is not None:
        name = "kubectl.kubernetes.io/last-applied-configuration"
        document["metadata"]["annotations"] = {name: json.dumps({"spec": applied})}
    return document


def upgraded(document):
    site = settled(document)
    site.revisions = []
    site.settle()
    return site


def is_checked(site):
    return site.revisions[-1].pipeline.spec.transport.checksum is not False


@pytest.mark.parametrize(
    ("document", "checked"),
    [
        (stored(("Apply", {"f:tls": {}})), True),
        (stored(("Apply", OWNS)), False),
        (stored(("Update", OWNS | {".": {}}), applied={"transport": {}}), True),
        (stored(("Update", OWNS | {".": {}}), applied={"transport": {"checksum": False}}), False),
        (stored(("Update", {".": {}}), ("Update", OWNS)), False),
    ],
)
def test_checksums_come_on_unless_a_user_wrote_false(document, checked):
    assert is_checked(upgraded(document)) == checked


@pytest.mark.parametrize("has_pods", [True, False])
def test_they_come_on_too_if_the_pipeline_was_blocked_at_the_upgrade(has_pods):
    site = settled(stored())
    site.revisions, site.pods = [], site.pods if has_pods else []
    site.previous = blocked(Problem("InvalidSpec", ""), 1, PipelineStatus(), site.now)
    site.step()
    assert is_checked(site)


def test_in_a_new_pipeline_false_is_always_the_users():
    assert not is_checked(settled(stored(("Update", OWNS | {".": {}}))))


def test_a_stored_engine_runs_on_but_another_needs_network_policy_stated():
    edges = [edge(engine="Mooncake")]
    site = upgraded(stored(edges=edges))
    edges = [*edges, edge("b", "a", engine="Mooncake")]
    site.apply(stored(edges=edges))
    with pytest.raises(InvalidSpec, match=r"edges\[1\].engine: .* set spec.networkPolicy.* apply"):
        site.step()
    site.apply(stored(edges=edges, applied={"networkPolicy": False}))
    assert site.step() == ["+a0", "+b0"]
