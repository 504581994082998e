"""What the operator does for requests: routes, rosters, restored replicas and advice."""

import pytest

from stagewire.ledger.health import Health
from stagewire.protocol.control import HandlerFault
from stagewire.protocol.figures import EdgeFigures, Figures, RequestFigures
from stagewire.units import MiB
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.world import Phase, Problem
from tests.specs import manifest, stage
from tests.unit.planning import image, settled


def chain(version=1, replicas=1):
    return manifest([stage("a"), stage("b", replicas=replicas, template=image(version))])


def degraded(site, reports):
    condition = site.status(reports).conditions[2]
    return f"{condition.reason}: {condition.message}"


def test_an_unready_replica_claims_no_offers():
    site = settled(chain(replicas=2))
    unready, ready = site.live("b")
    site.change(unready, unready=True)
    assert (site.routes[unready.uid].paused, site.routes[ready.uid].paused) == (("a",), ())


def test_only_a_caller_has_a_roster_and_it_changes_with_a_restart_or_a_silence():
    def roster(pod):
        return plan(site.pipeline, site.world(reports=reports)).routes[pod.uid].roster

    site = settled(chain(replicas=2))
    (front, first, second), reports = site.pods, site.reports()
    reports[front.uid].results_from = ("b",)
    before = roster(front)
    assert (before.pods, roster(first).checksum) == ((first.uid, second.uid), 0)
    site.change(first, restarts=1)
    assert roster(front).checksum != before.checksum
    del reports[second.uid]
    assert roster(front).pods == (first.uid,)


@pytest.mark.parametrize("replicas", [1, 3])
def test_an_old_replica_that_is_lost_while_a_rollout_stalls_is_restored(replicas):
    site = settled(chain(replicas=replicas))
    old = site.live("b")[0].plan.stage_hash
    site.apply(chain(2, replicas))
    site.step()
    site.change(site.pods[-1], host="new", problem=Problem("CrashLoop", "it crashes"))
    assert site.step() == []
    assert len(site.routes[site.pods[0].uid].outbound["b"].revisions) == 2
    site.pods = [pod for pod in site.pods if pod.plan.stage_hash != old]
    assert sorted(site.step()) == [f"+b{number}" for number in range(replicas)]
    assert [pod.plan.stage_hash for pod in site.live("b")[1:]] == [old] * replicas
    assert site.step() == []


def test_a_revision_that_has_served_is_not_rolled_back_when_it_crashes():
    site = settled(chain(replicas=2))
    site.apply(chain(2, replicas=2))
    site.settle()
    crashing, lost = site.live("b")
    site.change(crashing, phase=Phase.STARTING, problem=Problem("CrashLoop", "x"))
    site.pods.remove(lost)
    assert site.step() == ["+b1"]
    assert site.pods[-1].plan.stage_hash == lost.plan.stage_hash


@pytest.mark.parametrize(
    ("cause", "replicas", "reason", "advice"),
    [
        ("size", 1, "PayloadTooLarge", "raise spec.edges[0].payloadSize to 9Mi"),
        ("deadline", 1, "DeadlinesPassing", "or the callers' timeout"),
        ("unserved", 0, "NoReplicas", "scale it up, or set spec.stages[1].autoscale"),
        ("expiry", 0, "NoReplicas", "scale it up"),
        ("unserved", 1, "Healthy", "Nothing is wrong"),
    ],
)
def test_the_advice_fits_the_cause(cause, replicas, reason, advice):
    site = settled(chain(replicas=replicas))
    report = (reports := site.reports())[site.pods[0].uid]
    report.back_pressure["b"], report.oversize["b"] = cause, 9 * MiB
    assert (found := degraded(site, reports)).startswith(reason)
    assert advice in found


def test_a_failing_handler_degrades_its_stage_and_does_not_stall_a_rollout():
    site = settled(chain())
    site.apply(chain(2))
    site.step()
    reports = site.reports()
    reports[site.pods[1].uid].handler_fault = HandlerFault("KeyError:\n\x1b'x'")
    assert "HandlerFailing: stage b" in degraded(site, reports)
    assert "fail with KeyError: 'x';" in degraded(site, reports)
    assert site.status(reports).conditions[1].reason == "RollingOut"


def test_a_handler_is_at_fault_while_most_of_its_recent_requests_fail():
    health, faulty = Health(0.0), []
    for second in range(300):
        errors = second // 10 if second < 100 else 10 + min(second - 100, 50)
        figures = Figures({}, {}, False, requests=RequestFigures(second, errors))
        health.observe(figures, second, HandlerFault(f"at {second}"))
        faulty += [(second, health.handler_fault.error)] if health.handler_fault else []
    assert 100 < faulty[0][0] < 150 < faulty[-1][0] < 210
    assert len({error for _, error in faulty}) == 1


def test_payloads_that_can_never_fit_are_no_pressure():
    health, causes = Health(0.0), set()
    for second in range(1, 100):
        refusals = EdgeFigures(1, peers=1, refused=second, oversized=second, oversize=second)
        health.observe(Figures({"b": refusals}, {}, False), second)
        causes.add(health.back_pressure["b"])
    assert (causes, health.oversize) == ({"size"}, {"b": 99})
