"""A put that the budget has room for is never held up because that room is in pieces."""

import itertools
import random
from collections import Counter

import pytest

from stagewire.units import KiB, MiB
from tests.unit.simulation import World, havoc


def fragment(world, count, size):
    """Fill the sender's pool, and free every other payload. Returns the keys that are left."""
    (sender,), keys = world.senders, [f"left {number}" for number in range(count)]
    for key in keys:
        world.put(sender, key, key.encode().ljust(size), timeout=0)
        world.settle()
    assert len(world.sent) == count
    for key in keys[::2]:
        world.discard(sender, key)
    del world.sent[::2]
    return keys[1::2]


def get_all(world, keys):
    for key in keys:
        world.get(world.receivers[0], key)
        world.settle()


@pytest.mark.parametrize("path", ["fetched", "near", "pieces"])
@pytest.mark.parametrize("size", [200 * KiB, 2 * MiB - 1, 2 * MiB])
def test_a_put_is_scattered_over_the_holes_and_arrives_whole(path, size):
    world = World(budget=4 * MiB, near=path == "near")
    (sender,), (receiver,) = world.senders, world.receivers
    if path == "pieces":
        world.put(sender, "kept", bytes(4 * MiB))
        world.get(receiver, "kept", keep=True)
        world.settle()
        world.sent.clear()
        world.received.clear()
    left = fragment(world, 32, 128 * KiB)
    data = random.Random(0).randbytes(size)
    put = world.put(sender, "k", data, timeout=0)
    world.settle()
    assert put.result == "sent"
    assert [each[:size] for each in world.scattered] == [data]
    world.restart(sender)
    world.connect()
    get_all(world, ["k", *left])
    assert Counter(world.received) == Counter(world.sent)
    havoc.assert_empty(world)

    world.put(sender, "whole", bytes(4 * MiB), timeout=0)
    world.settle()
    assert (len(world.sent), len(world.scattered)) == (len(left) + 2, 1)


def test_a_put_that_the_holes_do_not_add_up_to_waits_and_takes_none_of_them():
    world = World(budget=4 * MiB)
    (sender,), left = world.senders, fragment(world, 32, 128 * KiB)
    before, put = world.figures(sender).used, world.put(sender, "k", bytes(2 * MiB + 256 * KiB))
    world.settle()
    assert (put.result, world.figures(sender).used) == (None, before)
    get_all(world, left[:2])
    assert (put.result, len(world.scattered)) == ("sent", 1)


@pytest.mark.parametrize("seed", range(4))
def test_whatever_lingers_a_put_that_fits_the_budget_does_not_wait(seed):
    rng, world = random.Random(seed), World(budget=8 * MiB)
    (sender,), lingering = world.senders, {}
    for number in range(250):
        size = rng.choice([4 * KiB, 60 * KiB, 200 * KiB, rng.randrange(MiB, 3 * MiB)])
        while sum(lingering.values()) + size > world.budget:
            world.discard(sender, key := rng.choice(list(lingering)))
            del lingering[key]
        put, lingering[str(number)] = world.put(sender, str(number), bytes(size), timeout=0), size
        world.settle()
        assert put.result == "sent", put.reason
    assert len(world.scattered) > 5


@pytest.mark.parametrize("seed", range(12))
def test_scattered_payloads_arrive_once_and_whole_under_faults(seed):
    rng = random.Random(seed)
    world, numbers = havoc.some_world(seed, receivers=2, budget=4 * MiB), itertools.count()
    left = fragment(world, 32, 128 * KiB)

    def keys():
        return rng.choice("op") + str(next(numbers))

    havoc.wreak_havoc(world, rng, keys, sizes=[100, 200 * KiB, 600 * KiB + 1], steps=2000)
    missing = sorted(key for key, _ in set(world.sent) - set(world.received))
    get_all(world, [None if key[0] == "o" else key for key in missing])
    assert len(world.scattered) > 3
    assert set(left) <= set(missing)
    assert Counter(world.received) == Counter(world.sent)
    havoc.assert_empty(world)
