"""What a rollout needs of an agent: to pause, and to report on its programs."""

import pytest
from msgspec.structs import replace

import stagewire
from dev.rig import wait_until
from stagewire.core import session
from tests.process.helpers import outbound


def test_a_paused_receiver_claims_no_offer_and_still_gets_by_key(edge, background):
    rig, a, b = edge()

    def pause(routes):
        return replace(routes, paused=("a",)) if routes.inbound else routes

    rig.reroute = pause
    rig.push()
    rig.wait_connected()
    a.wire.offer("b", "k", "offered")
    a.wire.put("b", "k", "put")
    assert b.wire.get("a", "k") == "put"
    with pytest.raises(stagewire.Timeout, match="gets no work"):
        b.wire.take("a", timeout=0.3)

    taken = background(b.wire.take, "a")
    wait_until(lambda: b.wire.figures().inbound["a"].waiting)
    rig.reroute = lambda routes: routes
    rig.push()
    assert taken.result() == ("k", "offered")


def test_an_agent_reports_a_program_that_takes_until_it_has_gone(edge):
    rig, a, b = edge()
    a.wire.put("b", "k", 1)
    a.wire.offer("b", "k", 2)
    b.wire.get("a", "k")
    assert not rig.reports[b.uid].asking_since
    with stagewire.connect(socket=b.socket) as taker:
        taker.take("a")
        wait_until(lambda: rig.reports[b.uid].asking_since)
    wait_until(lambda: not rig.reports[b.uid].asking_since)


def test_the_age_of_the_oldest_payload_is_in_the_figures(edge):
    _, a, b = edge()
    a.wire.put("b", "k", 1)
    wait_until(lambda: outbound(a).oldest_age)
    b.wire.get("a", "k")
    wait_until(lambda: not outbound(a).oldest_age)


def test_a_client_of_another_release_is_told_the_edit_and_reported(make_rig, monkeypatch):
    rig = make_rig([{"from": "a", "to": "b", "payloadSize": "1Mi"}])
    pod = rig.add("a")
    wait_until(lambda: pod.uid in rig.reports)
    with monkeypatch.context() as patch:
        patch.setattr(session, "VERSION", 99)
        with pytest.raises(stagewire.AgentUnavailable, match=r"protocol 99 .* spec\.agent\.image"):
            stagewire.connect(socket=pod.socket)
    wait_until(lambda: rig.reports[pod.uid].refused_protocol == 99)
    pod.wire.figures()
    wait_until(lambda: not rig.reports[pod.uid].refused_protocol)
