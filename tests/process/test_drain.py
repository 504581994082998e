"""Stopping without losing a payload."""

import subprocess
import sys

import pytest

import stagewire
from dev.rig import wait_until
from tests.process.helpers import MiB, fetch_offer_ahead, inbound, is_payload, payload, poll


def pre_stop(pod):
    argv = [sys.executable, "-m", "stagewire.agent", "drain"]
    subprocess.run(argv, env=pod.env, check=True, capture_output=True)


def test_a_stopping_sender_waits_for_a_receiver_that_does_not_exist_yet(edge):
    rig, a = edge(receivers=0)
    pre_stop(a)
    a.wire.put("b", "last words", payload("k", MiB))
    a.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        a.process.wait(1)
    assert is_payload(rig.add("b").wire.get("a", "last words"), "k", MiB)
    assert a.process.wait(10) == 0
    assert not rig.events


def test_a_stopping_receiver_hands_back_and_claims_no_more_offers(edge):
    _, a, stopping, other = edge(receivers=2)
    a.wire.offer("b", "ahead", 1)
    fetch_offer_ahead(stopping)
    pre_stop(stopping)
    assert inbound(stopping).used == 0
    with pytest.raises(stagewire.Timeout, match="this pod is stopping"):
        stopping.wire.take("a", timeout=0.3)
    assert other.wire.take("a") == ("ahead", 1)
    a.wire.put("b", "part", 2)
    assert stopping.wire.get("a", "part") == 2  # work in hand can still be finished
    stopping.process.terminate()
    assert stopping.process.wait(10) == 0


def test_what_outlasts_the_drain_timeout_is_reported(edge):
    rig, a, _ = edge(spec={"drainTimeout": "300ms"})
    a.wire.put("b", "k", 1)
    a.process.terminate()
    assert a.process.wait(10) == 0
    (event,) = wait_until(lambda: rig.events)
    assert event.reason == "PayloadsAbandoned"
    assert "1 payload " in event.message


def test_deleting_the_edge_ends_the_drain(edge):
    rig, a, b = edge()
    a.wire.put("b", "k", 1)
    a.process.terminate()
    rig.set_edges([])
    assert a.process.wait(10) == 0
    with pytest.raises(stagewire.UnknownEdge):
        wait_until(lambda: poll(b.wire.get, "a", "other"))
