"""Large payloads on a link that caps each connection."""

import contextlib
import itertools
import os
import sys
import time
from threading import Event, Lock

import psutil
import pytest

from dev.rig import wait_until
from tests.process.helpers import KiB, MiB, Proxy, wait_empty

DATA = os.urandom(4 * MiB + 1000)
EDGE = {"from": "a", "to": "b", "payloadSize": "8Mi"}


def with_limits(**limits):
    """Begins an agent's command."""
    source = (
        "import sys, runpy; from stagewire.engines.stream import stripes;"
        f" vars(stripes).update({limits}); del sys.argv[1:];"
        " runpy.run_module('stagewire.agent', run_name='__main__')"
    )
    return [sys.executable, "-c", source]


@pytest.fixture
def capped(make_rig):
    def make(sender=(), receiver=()):
        rig = make_rig([EDGE])
        a, b = rig.add("a", prefix=sender), rig.add("b", prefix=receiver)
        rig.wait_connected()
        proxy = stack.enter_context(Proxy(rig, a))
        proxy.alter = lambda data: time.sleep(len(data) / (4 * MiB)) or data
        return a, b, proxy

    with contextlib.ExitStack() as stack:
        yield make


def bulk_connections(sender):
    found = psutil.Process(sender.process.pid).net_connections()
    return sum(each.laddr.port == sender.ports.data and bool(each.raddr) for each in found) - 1


def move(a, b, starts=itertools.count()):  # noqa: B008
    """Returns how many connections there are afterwards."""
    value = DATA[next(starts) % 1000 :]
    a.wire.put("b", "k", value)
    assert b.wire.get("a", "k") == value
    return bulk_connections(a)


def test_connections_are_added_while_they_help_and_closed_when_idle(capped):
    a, b, _ = capped(receiver=with_limits(IDLE_SECONDS=2))
    wait_until(lambda: move(a, b) >= 16, seconds=120)
    wait_until(lambda: bulk_connections(a) == 2)
    assert move(a, b) > 2


def test_a_payload_is_whole_though_its_connections_are_cut(capped, background):
    a, b, proxy = capped()
    wait_until(lambda: move(a, b) >= 8, seconds=120)
    proxy.stall_after(MiB)
    moving = background(move, a, b)
    proxy.wait_stalled()
    proxy.cut(), proxy.resume()
    moving.result()
    wait_empty(a, b)


def test_a_connection_that_stalls_is_given_up_and_others_carry_its_piece(capped):
    a, b, proxy = capped()
    wait_until(lambda: move(a, b) >= 8, seconds=120)
    usual, links, first, released = proxy.alter, b.log.count("linked to"), Lock(), Event()

    def stall_one(data):
        if len(data) > 32 * KiB and first.acquire(blocking=False):
            released.wait()
        return usual(data)

    proxy.alter = stall_one
    try:
        move(a, b)
        wait_empty(a, b)
    finally:
        released.set()
    assert first.locked()
    assert b.log.count("linked to") == links


@pytest.mark.parametrize("end", ["sender", "receiver"])
def test_an_agent_with_too_many_connections_keeps_to_a_few_and_loses_no_link(capped, end):
    a, b, _ = capped(**{end: with_limits(MOST_CONNECTIONS=1)})
    wait_until(lambda: move(a, b) >= 8, seconds=120)
    links = b.log.count("linked to")
    assert max(move(a, b) for _ in range(12)) == 8
    assert b.log.count("linked to") == links > 0
