"""RoundRobin dispatch, as receivers come and go under seeded faults."""

import itertools
import random

import pytest

from stagewire.units import KiB
from tests.unit.simulation import havoc


def change_receivers(world, rng):
    """One joins, is lost, or changes its readiness. The first stays, and stays ready."""
    others = world.receivers[1:]
    if len(others) < 4 and (not others or rng.random() < 0.4):
        world.add_receiver()
    elif rng.random() < 0.5:
        world.destroy(rng.choice(others))
    else:
        world.set_ready(pod := rng.choice(others), not pod.ready)


def take_all(world, rng):
    """Take at uneven speeds until all that was sent has come. Returns each pod's keys."""
    takes = {pod: [] for pod in world.receivers}
    speeds = [rng.choice([1, 4]) for _ in takes]

    def take():
        (pod,) = rng.choices(world.receivers, speeds)
        if not pod.clients:
            takes[pod].append(
                world.get(pod, None, rng.choice([0, 0.1]), prefetch=rng.choice([0, 4]))
            )

    actions = [take, take, take, lambda: world.tick(rng.choice([0.002, 0.06]))]
    havoc.run_until(world, rng, lambda: len(world.received) == len(world.sent), actions)
    havoc.calm_down(world)
    return {
        pod: [take.result[0] for take in each if take.result != "Timeout"]
        for pod, each in takes.items()
    }


@pytest.mark.parametrize("seed", range(12))
def test_offers_are_dealt_in_turn_to_the_ready_receivers_however_fast_each_takes(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, receivers=3, round_robin=True)
    (sender,), numbers = world.senders, itertools.count()

    def offer_some():
        for number in itertools.islice(numbers, rng.randrange(6, 12)):
            data = havoc.some_bytes(rng, number, [100, 100, 80 * KiB])
            world.put(sender, str(number), data, offered=True, credits=3)
            world.settle()

    for _ in range(4):
        offer_some()
        change_receivers(world, rng)
        rng.choice(havoc.faults(world, rng))()
        world.connect()
        offer_some()
        ready = sum(pod.ready for pod in world.receivers)
        for pod, keys in take_all(world, rng).items():
            gaps = {int(later) - int(earlier) for earlier, later in itertools.pairwise(keys)}
            assert (gaps == {ready}) if pod.ready else not keys
    assert sorted(world.received) == sorted(world.sent)
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(16))
def test_no_offer_is_lost_as_receivers_come_and_go(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, senders=2, receivers=3, round_robin=True)
    numbers, repeats = itertools.count(), []

    def repeated():
        return sum(world.figures(pod).repeated for pod in world.senders)

    def change():
        before = repeated()
        change_receivers(world, rng)
        repeats.append(repeated() - before)

    sizes = [100, 100, 30 * KiB, 300 * KiB]
    havoc.wreak_havoc(world, rng, lambda: f"o{next(numbers)}", [change], sizes, steps=2000)
    for _ in world.sent:
        before = len(world.received)
        for pod in world.receivers:
            world.get(pod, None, timeout=1)
        havoc.calm_down(world)
        if len(world.received) == before:
            break
    assert len(world.sent) > 10
    assert set(world.received) == set(world.sent)
    assert len(world.received) - len(world.sent) <= sum(repeats)
    havoc.assert_empty(world)
