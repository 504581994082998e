"""Puts with several readers, declines, keys that will never come, and evictable puts."""

import itertools
import random
from collections import Counter
from functools import partial

import pytest

from stagewire.ledger.sending.eviction import DRAIN_SECONDS
from stagewire.units import KiB
from tests.unit.simulation import LAPSE_SECONDS, LEASE_SECONDS, World, havoc

SIZES = [100, 100, 30 * KiB, 100 * KiB, 400 * KiB]


def get_now(world, pod, key, timeout=30.0):
    """Returns its client, after less than a second has passed."""
    client = world.get(pod, key, timeout)
    world.settle()
    return client


def get_until_none_is_left(world, rng, key):
    """Returns the client that got nothing."""
    for _ in range(10):
        client = get_now(world, rng.choice(world.receivers), key, timeout=1)
        if not isinstance(client.result, tuple):
            return client
    raise AssertionError(f"{key} never runs out")


def times_received(world):
    assert set(world.received) <= set(world.sent), "a reader got wrong bytes"
    return Counter(key for key, _ in world.received)


@pytest.mark.parametrize("seed", range(12))
def test_a_put_goes_to_exactly_its_number_of_readers_however_many_ask(seed):
    rng = random.Random(seed)
    world, readers = havoc.some_world(seed, senders=2, receivers=3), {}

    def put():
        readers[key := str(len(readers))] = rng.choice([1, 2, 3, 5])
        data = havoc.some_bytes(rng, key, SIZES)
        world.put(rng.choice(world.senders), key, data, timeout=1, readers=readers[key], credits=3)

    def get():
        key, keep = str(len(readers) - rng.randrange(4)), rng.random() < 0.2
        world.get(rng.choice(world.receivers), key, rng.choice([0, 1, 5]), keep=keep)

    havoc.run(world, rng, [put, put, *[get] * 10, *havoc.everything(world, rng)], steps=2500)
    havoc.calm_down(world)
    assert len(world.received) > len(times_received(world)) > 3
    for key, _ in world.sent:
        get_until_none_is_left(world, rng, key)
    assert times_received(world) == {key: readers[key] for key, _ in world.sent}
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("restarts", ["senders", "pods"])
def test_each_decline_counts_as_one_reader_before_or_after_the_put(seed, restarts):
    rng = random.Random(seed)
    world = havoc.some_world(seed, senders=2, receivers=2)
    keys = [str(number) for number in range(30)]
    readers = {key: rng.choice([1, 2, 4]) for key in keys}
    puts, asked, declined = {}, Counter(), Counter()
    most_lost = Counter()  # a receiver's agent keeps its declines only in memory

    def put():
        if len(puts) < len(keys):
            key, pod = keys[len(puts)], rng.choice(world.senders)
            data = havoc.some_bytes(rng, key, SIZES[:-1])
            puts[key] = world.put(pod, key, data, readers=readers[key], credits=3)

    def get_or_decline():
        key = rng.choice(keys[max(0, len(puts) - 3) : len(puts) + 2])
        if asked[key] < readers[key]:
            asked[key] += 1
            if rng.random() < 0.6:
                declined[key] += 1
                world.decline(rng.choice(world.receivers), key, ttl=10_000)
            else:
                world.get(rng.choice(world.receivers), key, rng.choice([0, 1, 5]))

    def restart():
        world.restart(pod := rng.choice(getattr(world, restarts)))
        if pod in world.receivers:
            most_lost.update(declined)

    cut, _, lose_rings = havoc.faults(world, rng)
    faults = [cut, cut, restart, lose_rings, lambda: havoc.kill_client(world, rng)]
    actions = [put, put, *[get_or_decline] * 8, *faults, *havoc.waits(world, rng)]
    havoc.run_until(world, rng, lambda: len(puts) == len(keys), actions)
    havoc.calm_down(world)

    assert declined.total() > 5
    for key, _ in world.sent:
        get_until_none_is_left(world, rng, key)
        lost = times_received(world)[key] + declined[key] - readers[key]
        assert 0 <= lost <= min(declined[key], most_lost[key]), key
    world.tick(10_000)  # for the declines of keys that never came
    havoc.assert_empty(world)


def test_a_decline_fetches_nothing_and_lapses_after_its_ttl():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    world.decline(receiver, "late", ttl=10)
    world.decline(receiver, "in time", ttl=20)
    world.settle()
    world.tick(11)
    world.settle()
    for key in ("late", "in time"):
        world.put(sender, key, bytes(200 * KiB))
    while events := world.events():
        events[0]()
        assert not world.is_fetching()
    assert world.states(sender, "in time") == ["declined"]
    assert world.states(sender, "late") == ["put"]


@pytest.mark.parametrize("kept_open_by", ["nothing", "polls", "a longer decline"])
def test_a_decline_that_has_lapsed_consumes_nothing(kept_open_by):
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    world.decline(receiver, "k", ttl=1)
    if others := kept_open_by == "a longer decline":
        world.decline(receiver, "k", ttl=60)
    for _ in range(10 if kept_open_by == "polls" else 2):
        if kept_open_by == "polls":
            world.get(receiver, "k", timeout=0)
        world.settle()
        world.tick(0.6)
    world.put(sender, "k", b"wanted", readers=1 + others)
    world.settle()
    assert get_now(world, receiver, "k").result == ("k", b"wanted")


def test_a_decline_counts_once_wherever_its_link_is_cut():
    for events in range(6):
        world = World()
        (sender,), (receiver,) = world.senders, world.receivers
        world.put(sender, "k", b"x", readers=2)
        world.settle()
        world.decline(receiver, "k", ttl=10)
        for _ in range(events):
            (world.events() or [int])[0]()
        world.cut(world.links[0])
        world.connect()
        world.settle()
        assert world.states(sender, "k") == ["declined", "put"], f"cut after {events} events"


@pytest.mark.parametrize("seed", range(12))
def test_replacing_failing_and_expiry_never_give_a_put_to_more_than_its_readers(seed):
    rng = random.Random(seed)
    world, serial = havoc.some_world(seed, senders=2, receivers=2, ttl=6), itertools.count()

    def key():
        return "p" + rng.choice("123")

    def put():
        readers, evictable = rng.choice([1, 2, 3]), rng.random() < 0.5
        data = havoc.some_bytes(rng, f"{readers} {next(serial)}", havoc.MIXED)
        world.put(rng.choice(world.senders), key(), data, readers=readers, evictable=evictable)

    more = [
        *[put] * 4,
        lambda: world.fail(rng.choice(world.senders), key(), "no"),
        lambda: world.discard(rng.choice(world.senders), key()),
        lambda: world.decline(rng.choice(world.receivers), key(), ttl=2),
    ]
    havoc.wreak_havoc(world, rng, key, more)
    assert times_received(world)
    for (_, data), times in Counter(world.received).items():
        assert times <= (1 if data.startswith(b"p") else int(data[:1]))
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(12))
def test_a_reader_gets_the_senders_last_word_on_a_key(seed):
    """That is a put or a failure. An agent's restart forgets a failure, so it is said again."""
    rng = random.Random(seed)
    world, serial = havoc.some_world(seed, senders=2, receivers=2), itertools.count()
    sender, failed, puts = world.senders[0], {}, {}

    def put():
        if puts.get(key := rng.choice("abcd")) not in sender.clients:
            puts[key] = world.put(sender, key, havoc.some_bytes(rng, next(serial), SIZES))
            failed.pop(key, None)

    def fail():
        if puts.get(key := rng.choice("abcd")) not in sender.clients:
            failed[key] = f"reason {next(serial)}"
            world.fail(sender, key, failed[key])

    def get():
        world.get(rng.choice(world.receivers), rng.choice("abcd"), rng.choice([0, 0.5]))

    def restart():
        world.restart(pod := rng.choice(world.pods))
        for key, reason in failed.items() if pod is sender else ():
            world.fail(sender, key, reason)

    cut, _, _ = havoc.faults(world, rng)
    for _ in range(8):
        havoc.run(world, rng, [put, put, fail, get, cut, restart, *havoc.waits(world, rng)], 200)
        havoc.calm_down(world)
        for key in sorted(failed.keys() | puts.keys()):
            client = get_now(world, rng.choice(world.receivers), key, timeout=2)
            if key in failed:
                assert (client.result, client.reason) == ("PayloadLost", failed[key])
            else:
                assert world.received.count((key, puts[key].data)) == 1
                assert client.result in (None, (key, puts[key].data))
        havoc.calm_down(world)
    assert max(Counter(world.received).values()) == 1
    havoc.assert_empty(world)


@pytest.mark.parametrize("announce", [0, 6])
def test_a_failure_ends_every_wait_and_stands_for_the_ttl(announce):
    world = World(senders=2, receivers=2, ttl=20, announce=announce)
    waiting = [world.get(pod, "k") for pod in world.receivers * 2]
    world.settle()
    world.fail(world.senders[0], "k", "out of memory")
    world.settle()
    assert {(each.result, each.reason) for each in waiting} == {("PayloadLost", "out of memory")}

    polls = [get_now(world, world.receivers[0], "k", timeout=0).result for _ in range(2)]
    assert polls == ["Timeout", "PayloadLost"]
    world.tick(21)
    world.settle()
    assert get_now(world, world.receivers[0], "k").result is None


def test_a_poll_hears_of_no_failure_that_a_put_has_ended():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    world.fail(sender, "k", "out of memory")
    assert get_now(world, receiver, "k", timeout=0).result == "Timeout"
    world.put(sender, "k", b"after all")
    world.settle()
    assert get_now(world, receiver, "k", timeout=0).result == ("k", b"after all")


@pytest.mark.parametrize(("delay", "result"), [(0.9, ("k", b"here")), (1.1, "PayloadLost")])
def test_a_failure_waits_a_second_for_a_sender_that_is_slow_to_answer(delay, result):
    world = World(senders=2)
    world.fail(world.senders[0], "k", "out of memory")
    world.put(world.senders[1], "k", b"here")
    world.settle()
    get = world.get(receiver := world.receivers[0], "k")
    for seconds in 0, delay:
        world.tick(seconds)
        while events := [*receiver.events(), *world.links[0].events()]:
            events[0]()
    world.settle()
    assert get.result == result


def test_a_failure_that_was_meant_for_a_lapsed_poll_does_not_fail_a_later_get():
    world = World()
    (sender,), (receiver,), (link,) = world.senders, world.receivers, world.links
    world.fail(sender, "k", "out of memory")
    world.get(receiver, "k", timeout=0).step()
    while link.up:
        next(link.events())()
    world.tick(LAPSE_SECONDS + 1)  # while the answer is on its way
    put, get = world.put(sender, "k", b"after all"), world.get(receiver, "k")
    while put in sender.clients:
        put.step()
    sender.answer_doorbell()
    get.step()
    while link.down:
        list(link.events())[-1]()
    world.settle()
    assert get.result == ("k", b"after all")


@pytest.mark.parametrize("announce", [0, 6])
@pytest.mark.parametrize("failing", [0, 1])
def test_one_senders_failure_does_not_hide_anothers_put(announce, failing):
    world = World(senders=2, announce=announce)
    world.fail(world.senders[failing], "k", "out of memory")
    world.put(world.senders[1 - failing], "k", b"computed again")
    world.settle()
    assert get_now(world, world.receivers[0], "k").result == ("k", b"computed again")


@pytest.mark.parametrize("seed", range(12))
def test_only_an_unclaimed_evictable_put_is_evicted_and_its_reader_is_told(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, receivers=2)
    (sender,), readers, evictable, evicted = world.senders, {}, set(), {}

    def put():
        readers[key := str(len(readers))] = rng.choice([1, 1, 2])
        if rng.random() < 0.9:
            evictable.add(key)
        data = havoc.some_bytes(rng, key, [100, 200 * KiB, 400 * KiB, 600 * KiB])
        world.put(sender, key, data, False, 1, readers[key], key in evictable, credits=3)

    def receive():
        if world.sent:
            key, _ = rng.choice(world.sent[-5:])
            rng.choice([world.get, world.hold])(rng.choice(world.receivers), key, 1)

    def note_evictions(claimed):
        for key in readers.keys() - evicted.keys():
            if "evicted" in world.states(sender, key):
                assert key in evictable
                assert key not in claimed
                evicted[key] = sender.starts

    end_holding = partial(havoc.end_holding, world, rng)
    actions = [*[put, receive] * 4, end_holding, end_holding, *havoc.everything(world, rng)]
    for step in range(10_000):
        if step == 2000:  # let every call end
            actions = [end_holding, *havoc.waits(world, rng)]
        if step > 2000 and not any(pod.clients for pod in world.pods):
            break
        claimed, before = world.claimed(sender), world.figures(sender).evicted
        havoc.run(world, rng, actions, steps=1)
        if world.figures(sender).evicted > before:
            note_evictions(claimed)
    havoc.calm_down(world)

    assert len(evicted) > 3
    for key, _ in world.sent:
        last = get_until_none_is_left(world, rng, key)
        assert (times_received(world)[key] < readers[key]) == (key in evicted)
        assert times_received(world)[key] <= readers[key]
        if evicted.get(key) == sender.starts:  # the next agent does not know of an eviction
            assert last.result == "PayloadLost"
            assert "evicted" in last.reason
    havoc.assert_empty(world)


def test_the_oldest_evictable_puts_go_and_only_if_that_makes_room():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    for key in ("held", "plain", "old", "new"):
        world.put(sender, key, bytes(250 * KiB), evictable=key != "plain")
        world.settle()
        world.tick(0.01)
    world.hold(receiver, "held")
    world.settle()
    world.restart(sender)
    world.connect()
    puts = []
    for size in (700 * KiB, 200 * KiB):
        puts.append(world.put(sender, "more", bytes(size), timeout=1))
        world.settle()
        world.tick(LEASE_SECONDS)
        world.settle()
    assert [put.result for put in puts] == ["PoolFull", "sent"]
    states = [world.states(sender, key) for key in ("held", "plain", "old", "new")]
    assert states == [["claimed"], ["put"], ["evicted"], ["put"]]


def test_a_stopping_pod_drops_only_the_evictable_puts_that_nobody_came_for():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers

    def wait(seconds):
        for _ in range(int(seconds)):
            world.tick(1)
            world.settle()

    for key in ("held", "plain", "old"):
        world.put(sender, key, bytes(100 * KiB), evictable=key != "plain")
    world.hold(receiver, "held")
    wait(DRAIN_SECONDS + 2)
    assert world.states(sender, "old") == ["put"]
    world.put(sender, "new", bytes(100 * KiB), evictable=True)
    sender.ledger.drain()
    wait(2)
    states = [world.states(sender, key) for key in ("held", "plain", "old", "new")]
    assert states == [["claimed"], ["put"], ["evicted"], ["put"]]
    assert get_now(world, receiver, "old").result == "PayloadLost"
    wait(DRAIN_SECONDS)
    assert world.states(sender, "new") == ["evicted"]
