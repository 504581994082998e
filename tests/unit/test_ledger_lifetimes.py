"""Puts that name a framework's request, whose head reports it as live or as ended."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagewire.omni.keys import request_of, token_of
from stagewire.pool.tokens import PRESENCE
from stagewire.protocol import local
from stagewire.protocol.address import Address, Header
from stagewire.units import KiB
from tests.unit.simulation import World, havoc
from tests.unit.simulation.clients import Connection
from tests.unit.simulation.programs import Put

HEAD = 1 << 60  # its wire


def report(pod, live=(), ended=()):
    pod.locks.add((HEAD, PRESENCE))
    Connection(pod, HEAD).call(local.ReportRequests(list(live), list(ended)), lambda *_: None)


def put(pod, key, request, size=100, **more):
    header = Header(request=request)
    return Put(pod, Address("put", key), bytes(size), timeout=1e6, header=header, **more)


def pass_time(world, seconds, head=None, live=()):
    for _ in range(seconds):
        if head:
            report(head, live)
        world.settle()
        world.tick(1)


def test_a_live_request_outlasts_the_ttl_which_then_counts_from_the_last_report():
    world = World(senders=2, ttl=10)
    head, sender = world.senders
    put(sender, "live", 1), put(sender, "unknown", 2)
    pass_time(world, 35, head, [1])
    assert (world.states(sender, "live"), world.states(sender, "unknown")) == (["put"], ["expired"])
    world.restart(sender)
    pass_time(world, 8)  # with no link to hear by
    assert world.states(sender, "live") == ["put"]
    pass_time(world, 4)
    assert world.states(sender, "live") == ["expired"]


@pytest.mark.parametrize("credits", [0, 4])
def test_an_ended_request_keeps_nothing_and_counts_as_no_loss(credits):
    world = World(senders=2)
    head, sender = world.senders
    put(sender, "held", 1, 600 * KiB), put(sender, "small", 1, credits=credits)
    world.settle()
    put(sender, "blocked", 1, 600 * KiB), put(sender, "wanted", 2, 600 * KiB)
    world.settle()
    assert world.figures(sender).waiting == 2
    report(head, [2], [1])
    world.settle()
    put(sender, "late", 1, credits=credits)
    world.settle()
    assert [each.address.key for each in sender.box.payloads] == ["wanted"]
    figures = world.figures(sender)
    assert (figures.waiting, figures.refused, figures.expired) == (0, 0, 0)


@pytest.mark.parametrize("fault", ["partition", "restart"])
def test_an_end_that_a_pod_missed_reaches_it_with_its_next_link(fault):
    world = World(senders=2)
    head, sender = world.senders
    put(sender, "k", 1)
    world.settle()
    if fault == "restart":
        world.restart(sender)
    else:
        world.cut(world.links[1])
    report(head, [], [1])
    world.settle()
    assert world.states(sender, "k") == ["put"]
    world.connect()
    world.settle()
    assert world.states(sender, "k") == ["discarded"]


def test_a_head_that_dies_ends_its_live_requests_and_no_others():
    world = World(senders=2)
    head, sender = world.senders
    put(sender, "its", 1), put(sender, "another's", 2)
    pass_time(world, 2, head, [1])
    head.end_presence(HEAD)
    pass_time(world, 2)
    assert [each.address.key for each in sender.box.payloads] == ["another's"]


@pytest.mark.parametrize("seed", range(10))
def test_under_faults_only_the_puts_of_ended_requests_go_and_all_of_those(seed):
    rng, world = random.Random(seed), World(senders=3, receivers=2, budget=64 << 20)
    head, numbers, owners, live, ended = world.senders[0], itertools.count(), {}, {1}, []
    for _ in range(1500):
        action = rng.randrange(40)
        if action < 4:
            owners[key := f"k{next(numbers)}"] = rng.choice([*live, *ended[-2:]])
            put(rng.choice(world.senders), key, owners[key], rng.choice([100, 90 * KiB]))
        elif action == 4:
            live.add(len(live) + len(ended) + 1)
            if rng.random() < 0.6:
                live.remove(request := rng.choice(sorted(live)))
                ended.append(request)
            report(head, live, ended[-1:])
        elif action == 5 and world.links:
            world.cut(rng.choice(world.links))
        elif action == 6 and rng.random() < 0.3:
            world.restart(rng.choice(world.pods[1:]))
        elif action == 7:
            world.connect()
        elif events := world.events():
            rng.choice(events)()
    world.connect()
    pass_time(world, 3)
    held = {each.address.key for pod in world.senders for each in pod.box.payloads}
    assert len(ended) > 5
    assert held == {key for key, request in owners.items() if request in live}
    for key in held:
        world.get(world.receivers[0], key)
    world.settle()
    havoc.assert_empty(world)


IDS = st.one_of(
    st.builds("{}-{:08x}".format, st.text(), st.integers(0, 0xFFFFFFFF)),  # the server's
    st.builds("{}_{}".format, st.integers(0), st.uuids()),  # an offline program's
    st.builds("{:08}{}".format, st.integers(0, 10**8 - 1), st.sampled_from(["", "__cfg_text"])),
    st.builds("duplex-s.{}.e.3.r.stage0-turn2".format, st.text("aZ09_-")),
)


@given(IDS, st.integers(0, 12), st.integers(0, 10**6))
def test_each_form_of_key_gives_its_request(request, stage, number):
    keys = f"{request}_{stage}_{number}", f"{request}_{stage}_0_{number}_1"
    for key in (*keys, f"omni_{stage}_to_{stage + 1}_kv_cache_{request}"):
        assert request_of(key, str(stage), str(stage + 1)) == request
    assert 0 < token_of(request) < 1 << 61
