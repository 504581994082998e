"""A successor serves only once its program asks for work, and speaks its agent's protocol."""

import pytest

from stagewire_operator.plan.world import Phase, Problem
from tests.specs import NEW, edge, manifest, stage
from tests.unit.planning import Site, figures, settled


def pipeline(edges=None, **b):
    return manifest([stage("a"), stage("b", **b)], edges)


def rolled(document, asking=True):
    site = settled(pipeline())
    site.asking[site.live("b")[0].uid] = float(asking)
    site.apply(document)
    site.step()
    site.become_ready()
    site.now += 1000
    return site


@pytest.mark.parametrize("fields", [{}, {"podsPerReplica": 2}])
def test_a_successor_that_loads_for_long_displaces_nothing_until_it_asks(fields):
    site = rolled(pipeline(template=NEW, **fields))
    assert site.step() == []
    assert site.previous.stages[1].pods[1].state == "Loading"
    assert "to ask for work" in site.previous.conditions[1].message
    site.asking[site.live("b")[1].uid] = site.now
    assert site.step() == []
    site.now += 10
    assert site.step() == ["-b0"]


def test_it_holds_for_a_new_set_too():
    site = rolled(pipeline([edge(inFlight=2)]))
    assert (site.step(), site.previous.serving_set) == ([], "0")


def test_what_the_last_run_asked_does_not_count_after_a_crash():
    site = rolled(pipeline(template=NEW))
    new = site.live("b")[1]
    site.asking[new.uid] = site.now
    site.step()
    site.change(new, restarts=1, ready_since=site.now)
    site.step()
    del site.asking[new.uid]
    site.now += 1000
    assert site.step() == []


def test_a_pod_that_has_asked_stays_ready_while_its_agent_is_silent():
    site = settled(pipeline())
    site.apply(pipeline(template=NEW, readyWhen="AskingForWork"))
    site.step()
    site.asking[site.pods[-1].uid] = site.now
    site.settle()
    assert site.status(reports={}).stages[1].ready_replicas == 1


@pytest.mark.parametrize(
    ("document", "asking"),
    [
        (pipeline(template=NEW), False),
        (pipeline(template=NEW, readyWhen="Running"), True),
        (pipeline([]), True),
    ],
)
def test_a_program_that_need_not_ask_becomes_ready(document, asking):
    site = rolled(document, asking)
    site.settle()
    assert [c.reason for c in site.previous.conditions] == ["Connected", "Settled", "Healthy"]


def test_ready_when_holds_a_first_start_and_running_releases_it():
    site = Site(pipeline(readyWhen="AskingForWork"))
    site.settle()
    assert site.previous.ready_replicas == "1/2"
    site.change(site.pods[1], gate=False)
    assert site.plan().gates == []
    site.apply(pipeline(readyWhen="Running"))
    assert [(pod.uid, ready) for pod, ready in site.plan().gates] == [(site.pods[1].uid, True)]
    assert (site.settle(), site.previous.ready_replicas) == ([], "2/2")


def test_the_first_agents_show_a_program_that_waits_by_their_figures():
    site = settled(pipeline())
    site.reported = {}
    site.busy[site.pods[1].uid] = figures(asking=1)
    site.apply(pipeline(template=NEW))
    assert site.settle() == [["+b0"]]
    site.busy[site.pods[2].uid] = figures(asking=1)
    assert site.settle() == [["-b0"]]


def test_ready_when_is_refused_by_name_for_the_first_agents():
    site = settled(pipeline())
    site.reported = {}
    site.apply(pipeline(readyWhen="AskingForWork"))
    assert "too old for spec.stages[1].readyWhen" in site.status().conditions[2].message


def test_a_client_of_another_release_stalls_the_rollout_and_the_edit_is_named():
    site = rolled(pipeline(template=NEW), asking=False)
    reports, new = site.reports(), site.pods[-1]
    reports[new.uid].refused_protocol = 1
    site.change(new, phase=Phase.READY, problem=Problem("CrashLoop", ""))
    progressing = site.status(reports=reports).conditions[1]
    assert progressing.reason == "Stalled"
    assert "protocol 1 and the agent 2; in one edit, set spec.agent.image" in progressing.message
