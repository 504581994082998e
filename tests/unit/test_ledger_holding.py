"""Payloads that a program holds while it works, under seeded faults."""

import itertools
import random
from collections import Counter

import pytest

from stagewire.protocol.local import Capacity
from stagewire.units import KiB
from tests.unit.simulation import LEASE_SECONDS, havoc

SIZES = [100, 100, 30 * KiB, 100 * KiB, 600 * KiB]


def work(world, rng, faults):
    """Offer payloads to workers that start, finish, give up and die, and then finish the rest."""
    numbers = itertools.count()

    def offer():
        key = str(next(numbers))
        data = havoc.some_bytes(rng, key, SIZES)
        world.put(rng.choice(world.senders), key, data, offered=True, timeout=1, credits=3)

    def hold():
        """As a join does, or a Stage that has a free slot, or one that is full."""
        capacity = rng.choice([None, Capacity(1, 1, None, 0.1), Capacity(1, 0, 0, 0.1)])
        world.hold(rng.choice(world.receivers), None, rng.choice([0, 1, 5]), capacity)

    def refuse():
        world.get(rng.choice(world.receivers), None, timeout=1).can_decode = False

    def holding():
        holders = [holder for holder in world.holders if holder.holding]
        keys = [holder.result[0] for holder in holders]
        assert len(keys) == len(set(keys)), "a payload has two holders"
        return holders

    def decide():
        # The one that has held longest is mostly left alone, so that it outlasts many faults.
        if holders := holding()[1 if rng.random() < 0.95 else 0 :]:
            holder = rng.choice(holders)
            if rng.random() < 0.5:
                holder.start()
            ends = [holder.acknowledge, holder.hand_back, holder.hand_back, holder.die, holder.die]
            rng.choice([*ends, holder.start])()

    actions = [offer, refuse, *[hold, decide] * 5, lambda: havoc.kill_client(world, rng)]
    for _ in range(2000):
        havoc.run(world, rng, [*actions, *havoc.waits(world, rng), *faults], steps=1)
        holding()

    world.connect()
    world.tick(LEASE_SECONDS)  # so that every lost ring is made good
    for _ in range(len(world.sent) + 50):
        if any(world.figures(pod).backlog for pod in world.senders):
            world.hold(rng.choice(world.receivers), None)
        world.settle()
        for holder in holding():
            holder.acknowledge()
        world.tick(1)
    havoc.calm_down(world)


def attempts_and_deaths(world, or_gave_up=False):
    """For each delivery, the attempts that it told of, and the workers that had died on it.

    If a link or a pod is lost, a sender cannot tell those from workers that began it and gave up.
    """
    deaths = Counter()
    for holder in world.holders:
        key, _ = holder.result
        yield holder.attempts, deaths[key]
        deaths[key] += holder.started and (or_gave_up or (holder.dead and not holder.settled))


@pytest.mark.parametrize("seed", range(16))
def test_a_held_payload_has_one_holder_at_a_time_and_is_acknowledged_once(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, senders=2, receivers=2)
    work(world, rng, havoc.faults(world, rng))
    assert len(world.holders) > len(world.sent) > 5
    assert Counter(world.received) == Counter(world.sent)
    assert all(attempts <= deaths for attempts, deaths in attempts_and_deaths(world, True))
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(8))
def test_attempts_count_the_workers_that_died_after_they_started(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, senders=2, receivers=2)
    work(world, rng, [lambda: world.lose_rings(rng.choice(world.pods))])
    attempts, deaths = zip(*attempts_and_deaths(world), strict=True)
    assert any(deaths)
    assert attempts == deaths
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(8))
def test_what_a_lost_pod_held_goes_to_another_and_counts_as_an_attempt_only_if_begun(seed):
    rng = random.Random(seed)
    world, repeats = havoc.some_world(seed, senders=2, receivers=2), []

    def replace_receiver():
        if rng.random() < 0.3:
            world.destroy(rng.choice(world.receivers))
            world.add_receiver()
            repeats.append(sum(world.figures(pod).repeated for pod in world.senders))

    work(world, rng, [replace_receiver])
    assert set(world.received) == set(world.sent)
    assert len(world.received) - len(world.sent) <= repeats[-1]
    for attempts, deaths in attempts_and_deaths(world, or_gave_up=True):
        assert attempts <= deaths  # word of a start can be lost with the pod
    havoc.assert_empty(world)
