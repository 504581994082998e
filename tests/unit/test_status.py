import msgspec
import pytest

from stagewire.ledger.health import Health
from stagewire.protocol.control import Losses
from stagewire.protocol.figures import EdgeFigures, Figures
from stagewire_operator.plan.events import loss_events, status_events
from stagewire_operator.plan.status import blocked
from stagewire_operator.plan.world import Phase, Problem
from tests.specs import manifest, stage
from tests.unit.planning import Site, settled

TWO_SENDERS = manifest([stage("a", replicas=2), stage("b")])


def reasons(status):
    return [(condition.status == "True", condition.reason) for condition in status.conditions]


def test_a_settled_pipeline_is_ready_and_its_status_never_changes():
    site = settled(TWO_SENDERS)
    status = site.status()
    assert reasons(status) == [(True, "Connected"), (False, "Settled"), (False, "Healthy")]
    assert (status.ready_replicas, status.connected_edges, status.edges[0].pairs) == (
        "3/3",
        "1/1",
        2,
    )
    site.now += 3600
    assert site.status(previous=status) == status
    assert not list(status_events(status, status))


def test_ready_pods_are_not_enough():
    site = Site(TWO_SENDERS)
    site.step()
    assert reasons(site.status())[:2] == [(False, "Starting"), (True, "Starting")]
    site.become_ready()
    assert reasons(site.status({})) == [
        (False, "Connecting"),
        (False, "Settled"),
        (False, "Healthy"),
    ]
    site.now += 10
    assert "the operator cannot reach the agent" in site.status({}).conditions[2].message


def test_a_link_counts_only_if_both_ends_report_it():
    site = settled(TWO_SENDERS)
    sender, _, receiver = site.pods
    reports = site.reports()
    reports[sender.uid].receivers.clear()
    reports[receiver.uid].errors[sender.uid] = "no answer"
    status = site.status(reports)
    assert (status.edges[0].connected, status.edges[0].state) == (1, "Disconnected")
    assert reasons(status)[::2] == [(False, "EdgeDisconnected"), (True, "EdgeDisconnected")]
    expected = f"cannot reach {sender.plan.name} at {sender.host} port 20001: no answer"
    assert status.conditions[0].message == f"edge a -> b: {receiver.plan.name} {expected}"


def test_a_stage_at_zero_does_not_count_against_ready():
    status = settled(manifest([stage("a"), stage("b", replicas=0)])).status()
    assert (reasons(status)[0], status.edges[0].state) == ((True, "Connected"), "Idle")


def test_a_broken_rollout_is_stalled_and_degraded_while_the_old_pods_serve():
    site = settled(TWO_SENDERS)
    before = site.status()
    site.apply(manifest([stage("a", replicas=2, pool={"size": "1Gi"}), stage("b")]))
    site.step()
    assert reasons(site.status())[1] == (True, "RollingOut")
    site.change(site.pods[-1], problem=Problem("Unschedulable", "no node"))
    status = site.status()
    assert reasons(status) == [(True, "Connected"), (False, "Stalled"), (True, "Unschedulable")]
    (event,) = status_events(before, status)
    assert event.message == f"stage a, pod {site.pods[-1].plan.name}: no node"


def test_a_refusal_names_its_stage():
    status = Site(TWO_SENDERS).status(refusals={"b": Problem("Refused", "exceeded quota")})
    assert status.conditions[0].message == "stage b: exceeded quota"


def test_a_completed_replica_is_not_waited_for():
    site = settled(TWO_SENDERS)
    site.change(site.pods[0], phase=Phase.COMPLETED)
    assert (site.status().ready_replicas, reasons(site.status())[0]) == ("2/2", (True, "Connected"))
    for pod in site.pods[1:]:
        site.change(pod, phase=Phase.COMPLETED)
    assert site.status().conditions[0].message == "Every replica has completed"


def test_an_invalid_spec_is_announced_once():
    before = settled(TWO_SENDERS).status()
    status = blocked(Problem("InvalidSpec", "too large"), 2, before, 0.0)
    assert [(e.type, e.message) for e in status_events(before, status)] == [
        ("Warning", "too large")
    ]
    assert not list(status_events(status, status))


def test_losses_are_announced_as_they_grow_also_across_a_restart():
    site = settled(manifest())
    pod = site.pods[0]

    def announced(before, after):
        report = site.reports()[pod.uid]
        pair = [msgspec.structs.replace(report, losses={"b": Losses(n)}) for n in (before, after)]
        return [event.message.split(": ")[1].split()[0] for event in loss_events(pod.plan, *pair)]

    assert [announced(2, 2), announced(2, 5), announced(5, 0), announced(5, 1)] == [
        [],
        ["3"],
        [],
        ["1"],
    ]


@pytest.mark.parametrize(
    ("cause", "reason", "fields"),
    [
        ("pressure", "PoolPressure", "raise spec.stages[1].replicas or spec.edges[0].inFlight"),
        ("expiry", "PayloadsExpiring", "raise spec.edges[0].ttl or spec.stages[1].replicas"),
    ],
)
def test_back_pressure_degrades_a_ready_pipeline_and_names_the_fields(cause, reason, fields):
    site = settled(TWO_SENDERS)
    reports = site.reports()
    reports[site.pods[1].uid].back_pressure["b"] = cause
    status = site.status(reports)
    assert reasons(status) == [(True, "Connected"), (False, "Settled"), (True, reason)]
    assert fields in status.conditions[2].message


def test_pressure_must_last_and_both_causes_pass():
    health, seen = Health(0.0), {}
    for second in range(200):
        waits, expired = min(second, 5) + max(0, min(second, 60) - 30) // 3, int(second >= 100)
        edge = EdgeFigures(1, waits=waits, expired=expired)
        health.observe(Figures({"b": edge}, {}, False), second)
        seen.setdefault(health.back_pressure.get("b"), []).append(second)
    assert (seen["pressure"], seen["expiry"]) == ([*range(54, 70)], [*range(100, 160)])


def test_a_dead_node_degrades_its_edge_and_its_senders_are_delisted_once_evicted():
    site = settled(manifest([stage("a", replicas=5), stage("b")]))
    *senders, receiver = site.pods
    for pod in senders:
        site.change(pod, phase=Phase.STARTING, problem=Problem("NodeNotReady", "it is silent"))
    alive = {receiver.uid: site.reports()[receiver.uid]}
    assert site.status(alive).conditions[2].message.startswith("edge a -> b: ")
    assert (site.step(), len(site.routes[receiver.uid].inbound["a"])) == ([], 5)

    for pod in senders:
        site.change(pod, terminating=True, lost=True)
    assert site.routes[receiver.uid].inbound["a"] == ()
    assert len(site.step()) == 5
    site.become_ready()
    assert reasons(site.status())[0] == (True, "Connected")
