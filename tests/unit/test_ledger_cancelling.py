"""Calls that are cancelled while their connection, which others share, stays open."""

import itertools
import random
from collections import Counter

import pytest

from stagewire.units import KiB, MiB
from tests.unit.simulation import World, havoc


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("sizes", [havoc.MIXED, [100, 500, 4 * KiB]], ids=["mixed", "small"])
def test_a_cancelled_call_sends_and_consumes_nothing(seed, sizes):
    rng = random.Random(seed)
    world, numbers = havoc.some_world(seed, senders=2, receivers=2), itertools.count()
    cancelled = []

    def cancel():
        if clients := rng.choice(world.pods).clients:
            cancelled.append(rng.choice(clients))
            cancelled[-1].cancel()

    def keys():
        return rng.choice("op") + str(next(numbers))

    havoc.wreak_havoc(world, rng, keys, [cancel] * 8, sizes, steps=2000, sharing=0.8)
    for key, _ in sorted(set(world.sent) - set(world.received)):
        world.get(world.receivers[0], key if key[0] == "p" else None)
        world.settle()
    assert len(cancelled) > 10
    assert Counter(world.received) == Counter(world.sent)
    havoc.assert_empty(world)


def cancel_after(world, client, events):
    """False if it has ended by then."""
    for _ in range(events):
        if client.result:
            return False
        world.events()[0]()
    if client.result:
        return False
    client.cancel()
    world.settle()
    return True


@pytest.mark.parametrize("path", ["inline", "fetched", "shared", "pieces"])
@pytest.mark.parametrize("key", ["k", None], ids=["get", "take"])
def test_the_next_call_need_not_wait_for_what_a_cancelled_one_had(path, key):
    data = bytes(100 if path == "inline" else 1500 * KiB)
    for events in itertools.count(1):
        world = World(budget=2 * MiB, near=path == "shared")
        (sender,), (receiver,) = world.senders, world.receivers
        if path == "pieces":
            world.put(sender, "kept", data)
            world.get(receiver, "kept", keep=True)
            world.settle()
        world.put(sender, "k", data, offered=not key)
        world.settle()
        if not cancel_after(world, world.get(receiver, key, shares_connection=True), events):
            break
        following = world.get(receiver, key, shares_connection=True)
        world.settle()
        assert following.result == ("k", data), f"cancelled after {events} events"
        havoc.assert_empty(world)
    assert events > 3


def test_a_cancelled_puts_room_goes_to_the_next_at_once():
    for events in itertools.count(1):
        world = World()
        (sender,) = world.senders
        first = world.put(sender, "first", bytes(MiB), shares_connection=True)
        second = world.put(sender, "second", bytes(MiB), shares_connection=True)
        first.step()
        second.step()
        if not cancel_after(world, first, events - 1):
            break
        assert [key for key, _ in world.sent] == ["second"]
    assert events > 2
