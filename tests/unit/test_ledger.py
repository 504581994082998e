"""The delivery promises, under seeded interleavings of calls, messages and faults."""

import random
from collections import Counter

import pytest

from stagewire.protocol.control import Losses
from stagewire.units import KiB, MiB
from tests.unit.simulation import LAPSE_SECONDS, LEASE_SECONDS, World
from tests.unit.simulation.havoc import (
    MIXED,
    assert_empty,
    calm_down,
    some_bytes,
    some_world,
    wreak_havoc,
)


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.parametrize("sizes", [MIXED, [100, 500, 4 * KiB]], ids=["mixed", "small"])
def test_every_payload_arrives_once_and_whole(seed, sizes):
    rng = random.Random(seed)
    world = some_world(seed, senders=2, receivers=2)
    numbers = iter(range(10**6))
    wreak_havoc(
        world, rng, lambda: rng.choice(["o1", "o2", *[f"p{next(numbers)}"] * 2]), sizes=sizes
    )
    for key, _ in sorted(set(world.sent) - set(world.received)):
        world.get(world.receivers[0], key if key[0] == "p" else None)
        world.settle()
    assert len(world.sent) > 10
    assert Counter(world.received) == Counter(world.sent)
    assert_empty(world)


@pytest.mark.parametrize("seed", range(36))
def test_reused_keys_expiry_and_lost_pods_never_give_wrong_or_doubled_bytes(seed):
    rng = random.Random(seed)
    world = some_world(seed, senders=3, receivers=2, ttl=6)

    def keys():
        return rng.choice("op") + rng.choice("123")

    def destroy_sender():
        if len(world.senders) > 1 and rng.random() < 0.1:
            world.destroy(rng.choice(world.senders))

    wreak_havoc(
        world, rng, keys, [lambda: world.discard(rng.choice(world.senders), keys()), destroy_sender]
    )
    assert world.received
    assert not Counter(world.received) - Counter(world.sent)
    assert_empty(world)


@pytest.mark.parametrize("seed", range(20))
def test_only_a_lost_receiver_repeats_a_payload_and_that_is_counted(seed):
    rng = random.Random(seed)
    world, numbers = some_world(seed, senders=1, receivers=3), iter(range(10**6))
    (sender,), repeats = world.senders, []

    def destroy_receiver():
        if len(world.receivers) > 1 and rng.random() < 0.2:
            doomed, before = rng.choice(world.receivers), world.figures(sender).repeated
            world.destroy(doomed)
            repeats.append(world.figures(sender).repeated - before)

    wreak_havoc(world, rng, lambda: f"o{next(numbers)}", [destroy_receiver])
    for _ in world.sent:
        world.get(world.receivers[0], None)
        world.settle()
    assert set(world.received) == set(world.sent)
    assert len(world.received) - len(world.sent) <= sum(repeats)
    assert_empty(world)


@pytest.mark.parametrize("seed", range(3))
def test_payloads_fetched_while_they_are_written_are_never_wrong_or_doubled(seed):
    rng = random.Random(seed)
    world = some_world(seed, senders=2, receivers=2, budget=72 * MiB, ttl=20)
    wreak_havoc(world, rng, lambda: "p" + rng.choice("12"), sizes=[33 * MiB], steps=800)
    assert world.received
    assert not Counter(world.received) - Counter(world.sent)
    assert_empty(world)


@pytest.mark.parametrize("writer_dies", [False, True])
def test_a_large_put_is_fetched_while_it_is_written_and_handed_over_only_once_whole(writer_dies):
    world, data = World(budget=40 * MiB), some_bytes(random.Random(0), "k", [33 * MiB])
    get = world.get(world.receivers[0], "k")
    world.settle()
    put = world.put(world.senders[0], "k", data)
    put.step()
    put.step()  # it has passed the first mark
    put.suspended = True
    while not world.is_fetching():
        world.events()[0]()
    world.settle()
    assert (put.result, get.result) == (None, None)
    put.suspended = False
    if writer_dies:
        put.die()
    calm_down(world)
    assert get.result == ("Timeout" if writer_dies else ("k", data))
    assert_empty(world)


@pytest.mark.parametrize("seed", range(30))
def test_one_taker_gets_each_senders_offers_in_order_however_it_pauses(seed):
    rng = random.Random(seed)
    world = World(senders=2)
    (receiver,) = world.receivers
    for number in range(1500):
        sender = rng.choice(world.senders)
        if not sender.clients and rng.random() < 0.5:
            data = f"{number} ".encode().ljust(rng.choice([64] * 9 + [70_000]))
            world.put(sender, str(world.senders.index(sender)), data, True, credits=4)
        if seed % 2 and rng.random() < 0.01:
            world.restart(rng.choice(world.pods))
            world.connect()
        if not receiver.clients and number > 300:
            world.get(receiver, None, rng.choice([0, 30, 30]), prefetch=rng.choice([0, 8, 8]))
        world.tick(0.06 if rng.random() < 0.02 else 0.0001)
        for _ in range(rng.randrange(4)):
            rng.choice(world.events() or [int])()
    for sender in "01":
        sent, taken = (
            [int(data.split()[0]) for key, data in log if key == sender]
            for log in (world.sent, world.received)
        )
        assert len(taken) > 20
        assert taken == sent[: len(taken)]


def test_an_offer_whose_ring_was_lost_keeps_its_place_under_its_key():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    for data in (b"1", b"2", b"3"):
        offer = world.put(sender, "k", data, offered=True)
        while offer in sender.clients:
            offer.step()
        if data == b"1":
            world.lose_rings(sender)
        world.tick(0.01)
    world.tick(LEASE_SECONDS)
    for _ in range(3):
        world.get(receiver, None)
        world.settle()
    assert world.received == world.sent


def test_offers_that_are_asked_for_by_name_come_oldest_first():
    world = World(receivers=2)
    for data in (b"1", b"2", b"3"):
        world.put(world.senders[0], "k", data, offered=True)
        world.settle()
    for receiver in *world.receivers, world.receivers[0]:
        world.get(receiver, "k", offered=True)
        world.settle()
    assert [data for _, data in world.received] == [b"1", b"2", b"3"]


def test_a_large_payload_is_overtaken_by_at_most_one_budget():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    world.put(sender, "0", bytes(300 * KiB))
    large = world.put(sender, "large", bytes(MiB))
    for index in range(1, 7):  # each put is made before the last is fetched, so there is no gap
        world.put(sender, str(index), bytes(300 * KiB))
        world.settle()
        world.get(receiver, str(index - 1))
        world.settle()
        if large.result:
            break
    assert [key for key, _ in world.sent] == ["0", "1", "2", "3", "4", "large"]


def test_an_offer_that_is_given_back_keeps_its_place():
    world = World(receivers=3)
    for key in "123":
        world.put(world.senders[0], key, b"x", offered=True)
        world.settle()
        world.tick(0.01)
    for receiver in world.receivers[:2]:
        world.get(receiver, None, timeout=0)
        world.settle()
    world.tick(2 * LAPSE_SECONDS)
    for _ in range(3):
        world.settle()
        world.get(world.receivers[2], None)
    world.settle()
    assert [key for key, _ in world.received] == ["1", "2", "3"]


def test_a_client_that_wakes_after_its_lease_was_revoked_writes_nothing():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    sleeper = world.put(sender, "late", b"L" * 100)
    sleeper.step()  # it has its lease, and has not locked it
    world.tick(LEASE_SECONDS)
    prompt = world.put(sender, "prompt", b"P" * 100)
    while prompt.result is None:
        prompt.step()
    for key in ("prompt", "late"):
        world.get(receiver, key)
    world.settle()
    assert sorted(world.received) == [("late", b"L" * 100), ("prompt", b"P" * 100)]


def test_a_poller_learns_that_the_holder_is_gone():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    world.put(sender, "k", bytes(200 * KiB))
    world.settle()
    world.get(receiver, "k", timeout=0)
    while not world.is_fetching():
        world.events()[0]()
    world.destroy(sender)
    again = world.get(receiver, "k", timeout=0)
    world.settle()
    assert again.result == "PayloadLost"


def test_a_large_payload_that_can_never_fit_does_not_block_the_edge():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    world.put(sender, "stuck", bytes(200 * KiB))
    large = world.put(sender, "large", bytes(MiB), timeout=1000)
    for index in range(20):
        world.put(sender, str(index), bytes(300 * KiB), timeout=3)
        world.get(receiver, str(index))
        for _ in range(8):
            world.settle()
            if len(world.received) == index:
                world.tick(0.25)
    assert (len(world.received), large.result) == (20, None)


def test_a_slow_receiver_does_not_starve_a_large_payload():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    for index in range(20):
        world.put(sender, str(index), bytes(300 * KiB), offered=True, timeout=1000)
        if index == 2:
            world.put(sender, "large", bytes(MiB), offered=True, timeout=1000)
    for _ in range(10):
        world.get(receiver, None)
        for _ in range(10):
            world.settle()
            world.tick(1)
    assert "large" in dict(world.received)


def test_a_call_that_dies_in_the_bounce_buffer_leaves_the_payload_to_the_next():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    for key in ("kept", "k"):
        world.put(sender, key, bytes(900 * KiB))
        world.settle()
        if key == "kept":
            world.get(receiver, key, keep=True)
            world.settle()
    first, second = world.get(receiver, "k"), world.get(receiver, "k")
    while not (first.replies and second.call):
        world.events()[-1]() if second.call else [first.step(), second.step()]
    first.die()
    world.settle()
    assert second.result == ("k", bytes(900 * KiB))


@pytest.mark.parametrize("seed", range(20))
def test_removing_an_edge_ends_every_call_and_counts_all_that_it_drops(seed):
    rng = random.Random(seed)
    world, numbers = some_world(seed, senders=2, receivers=2), iter(range(10**6))
    for _ in range(rng.randrange(200, 600)):
        if (events := world.events()) and rng.random() < 0.8:
            rng.choice(events)()
        elif rng.random() < 0.6:
            key, data = str(next(numbers)), bytes(rng.choice(MIXED))
            world.put(rng.choice(world.senders), key, data, rng.random() < 0.5, 1e6, credits=3)
        else:
            key = rng.choice([None, str(rng.randrange(50))])
            world.get(rng.choice(world.receivers), key, 1e6, keep=True, prefetch=4)
    claimed = sum(world.figures(pod).claimed for pod in world.senders)
    world.remove_edge()
    world.settle()

    assert not any(pod.clients for pod in world.pods), "a call hangs"
    losses = [world.losses(pod) for pod in world.senders]
    assert losses == [Losses(removed=each.removed) for each in losses]
    missing = len(world.sent) - len(world.received)
    assert missing <= sum(each.removed for each in losses) <= missing + claimed
    assert_empty(world)
