"""Memory is not reused while a slow client, or an engine, may still touch it."""

import itertools
import math
import random
from collections import Counter

import pytest

from stagewire.units import KiB
from tests.unit.simulation import LEASE_SECONDS, READ_SECONDS, havoc


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("sizes", [havoc.MIXED, [100, 500, 4 * KiB]], ids=["mixed", "small"])
def test_a_suspended_client_never_touches_reused_memory(seed, sizes):
    rng = random.Random(seed)
    world, numbers = havoc.some_world(seed, senders=2, receivers=2), itertools.count()

    def clients():
        return [client for pod in world.pods for client in pod.clients]

    def suspend():
        if running := [client for client in clients() if client.can_step]:
            rng.choice(running).suspended = True

    def resume():
        if suspended := [client for client in clients() if client.suspended]:
            world.tick(rng.choice([0, LEASE_SECONDS]))
            rng.choice(suspended).suspended = False

    def keys():
        return rng.choice("op") + str(next(numbers))

    havoc.wreak_havoc(world, rng, keys, [suspend] * 6 + [resume], sizes, steps=2000)
    for key, _ in sorted(set(world.sent) - set(world.received)):
        world.get(world.receivers[0], key if key[0] == "p" else None)
        world.settle()
    assert world.revoked
    assert Counter(world.received) == Counter(world.sent)
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(40))
def test_a_remote_payload_outlasts_a_claim_that_its_sender_ends(seed):
    """Each payload is being read throughout, so only the sender can end its claim."""
    rng = random.Random(seed)
    world = havoc.some_world(seed, receivers=4, ttl=rng.choice([20, 1e9]))
    (sender,), readers = world.senders, dict(zip("abc", world.receivers[1:], strict=True))
    puts = {key: world.put(sender, key, key.encode(), remote=True) for key in readers}
    holders = [world.hold(pod, key) for key, pod in readers.items()]
    world.settle()
    assert all(holder.holding for holder in holders)
    withdrawn, ended = set(), {}  # keys; and the earliest that each claim can have ended

    def withdraw():
        withdrawn.add(key := rng.choice("abc"))
        world.discard(sender, key) if rng.random() < 0.5 else world.put(sender, key, b"newer")

    def delist():
        if (pod := readers[rng.choice("abc")]) in world.receivers and rng.random() < 0.3:
            world.delist(pod)

    def get_elsewhere():
        world.get(world.receivers[0], rng.choice("abc"), timeout=1)

    def restart():
        # A sender keeps this wait only in memory. So if its agent restarts after a receiver was
        # delisted, the rank's memory can be reused while that receiver's engine still reads it.
        all_listed = all(pod in world.receivers for pod in readers.values())
        world.restart(rng.choice(world.pods if all_listed else world.receivers))

    actions = [withdraw, delist, get_elsewhere, restart, *havoc.waits(world, rng)]
    actions.append(lambda: world.links and world.cut(rng.choice(world.links)))
    while world.now < 3 * READ_SECONDS:
        havoc.run(world, rng, actions, steps=1)
        for key, pod in readers.items():
            unwanted = key in withdrawn or world.now > world.ttl
            if pod not in world.receivers or (unwanted and not world.is_connected(sender, pod)):
                ended.setdefault(key, world.now)
            if puts[key].is_freed:
                assert world.now >= ended.get(key, math.inf) + READ_SECONDS
    assert ended

    for holder in holders:
        holder.die()
    havoc.calm_down(world)
    for key in readers:
        world.discard(sender, key)
    havoc.assert_empty(world)
    assert all(put.is_freed for put in puts.values())
