"""Workers are told which edges lead to a Stage and which to a Caller, whether or not those run."""

import pytest
from msgspec.structs import replace

from stagewire.protocol.local import EdgeRoles
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.status import blocked
from stagewire_operator.plan.world import Problem
from tests.specs import edge, manifest, stage
from tests.unit.planning import settled

LOOP = (("a", "tool"),)


def site_with(**tool):
    edges = [edge(*pair) for other in ("front", "tool") for pair in ((other, "a"), ("a", other))]
    return settled(manifest([stage("front"), stage("a"), stage("tool", **tool)], edges))


def told(site, **said):
    """What `a` is told after one pass in which tool's agent reports `said`."""
    reports, uid = site.reports(), site.live("tool")[0].uid
    reports[uid] = replace(reports[uid], **said)
    routes = plan(site.pipeline, site.world(reports=reports)).routes
    site.previous = site.status(reports)
    return routes[site.live("a")[0].uid].roles


def test_a_role_is_remembered_until_the_stage_shows_another():
    site = site_with()
    assert told(site) == EdgeRoles()
    assert told(site, requests_from=("a",)) == EdgeRoles(requests=LOOP)
    assert site.previous.request_edges == ["a -> tool"]
    site.previous = blocked(Problem("Invalid", ""), 2, site.previous, site.now)
    assert told(site) == EdgeRoles(requests=LOOP)
    assert told(site, results_from=("a",)) == EdgeRoles(results=LOOP)
    assert told(site) == EdgeRoles(results=LOOP)
    assert told(site, requests_from=("a",), results_from=("a",)) == EdgeRoles(requests=LOOP)


@pytest.mark.parametrize("fields", [{"readyWhen": "AskingForWork"}, {"autoscale": {"max": 2}}])
def test_a_stage_that_never_ran_is_a_worker_if_its_fields_say_so(fields):
    site = site_with(**fields)
    assert told(site) == EdgeRoles(requests=LOOP)
    assert told(site, results_from=("a",)) == EdgeRoles(results=LOOP)
