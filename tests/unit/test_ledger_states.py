"""The table in `pool.states` is exact. Every simulated run checks that nothing else happens."""

import itertools
import random
from collections import Counter

import pytest

from stagewire.pool.states import CONSUMED, READY
from stagewire.units import KiB
from tests.unit.simulation import World, havoc
from tests.unit.simulation.transitions import LEGAL


def do_a_bit_of_everything(seed):
    rng = random.Random(seed)
    world, numbers = havoc.some_world(seed, receivers=2, ttl=10), itertools.count()
    (sender,) = world.senders

    def key():
        return rng.choice("op") + rng.choice("1234")

    def put_for_two():
        world.put(sender, key(), havoc.some_bytes(rng, next(numbers), havoc.MIXED), readers=2)

    def refuse():
        world.get(rng.choice(world.receivers), None).can_decode = False

    def abandon_stream():
        world.write_stream(sender, "s", [b"x"] * 3, timeout=5)
        world.read_stream(rng.choice(world.receivers), "s").abort("not wanted")

    def cancel():
        if puts := [client for client in sender.clients if client not in sender.writers]:
            rng.choice(puts).cancel()

    more = [
        *[lambda: world.hold(rng.choice(world.receivers), None)] * 4,
        *[lambda: havoc.end_holding(world, rng)] * 4,
        *[put_for_two, refuse, abandon_stream, cancel],
        lambda: world.discard(sender, key()),
        lambda: world.links and world.damage(rng.choice(world.links)),
    ]
    actions = havoc.traffic(world, rng, key) + havoc.everything(world, rng) + more
    havoc.run(world, rng, actions, steps=3000)
    return world.transitions


def test_the_simulation_makes_every_transition_in_the_table():
    made = set()
    for seed in range(20):
        made |= do_a_bit_of_everything(seed)
        if made == LEGAL:
            break
    assert made == LEGAL


@pytest.mark.parametrize("state", [READY, CONSUMED])
def test_a_transition_that_is_not_in_the_table_fails_the_run(state):
    (sender,) = World().senders
    with pytest.raises(AssertionError, match="not in the table"):
        sender.slot(sender.layout.records).state = state  # FREE to READY is only the agent's


@pytest.mark.parametrize("seed", range(12))
def test_an_agent_that_is_killed_between_any_two_writes_loses_and_repeats_nothing(seed):
    rng = random.Random(seed)
    world, numbers = havoc.some_world(seed, receivers=2), itertools.count()

    def keys():
        return rng.choice("op") + str(next(numbers))

    def put_for_three():
        key = f"p{next(numbers)} for three"
        world.put(world.senders[0], key, havoc.some_bytes(rng, key, havoc.MIXED), readers=3)

    def kill():
        kills.append(havoc.kill_agent_midway(world, rng))

    kills, more = [], [put_for_three, *[kill, world.connect] * 10]
    havoc.wreak_havoc(world, rng, keys, more, steps=2000)
    expected = Counter({each: 3 if "three" in each[0] else 1 for each in world.sent})
    for key, _ in (expected - Counter(world.received)).elements():
        world.get(world.receivers[0], key if key[0] == "p" else None)
        world.settle()
    assert len(world.sent) > 5
    assert any(kills)
    assert Counter(world.received) == expected
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_payload_is_fetched_again_or_counted_as_lost(seed):
    rng = random.Random(seed)
    world, numbers = havoc.some_world(seed, senders=2, receivers=2), itertools.count()
    cut, _, lose_rings = havoc.faults(world, rng)

    def damage():
        if world.links:
            world.damage(rng.choice(world.links))

    actions = havoc.traffic(world, rng, lambda: f"o{next(numbers)}", [100, 100 * KiB])
    havoc.run(
        world, rng, [*actions, *havoc.waits(world, rng), cut, lose_rings, *[damage] * 6], steps=2000
    )
    havoc.calm_down(world)
    for _ in range(len(world.sent) - len(world.received)):
        world.get(world.receivers[0], None, timeout=1)
        world.settle()
    figures = [world.figures(pod) for pod in world.senders]
    assert sum(each.mismatches for each in figures) > 3
    assert Counter(world.received) <= Counter(world.sent)
    assert len(world.sent) - len(world.received) == sum(each.corrupted for each in figures)
    havoc.assert_empty(world)
