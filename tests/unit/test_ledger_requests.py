"""Replies to a Caller, and skips, under seeded faults."""

import itertools
import random
from collections import Counter

import pytest

from stagewire.protocol.peer import REPLY_CREDITS
from stagewire.units import KiB
from tests.unit.simulation import World, havoc

SIZES = [100, 100, 100, 30 * KiB, 100 * KiB, 400 * KiB]


@pytest.mark.parametrize("seed", range(12))
def test_each_reply_reaches_its_own_caller_once_and_a_dead_callers_are_freed(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, senders=2, receivers=2)
    callers, addressees = [world.add_caller(pod) for pod in world.receivers * 2], {}

    def reply():
        caller = addressees[key := str(len(addressees))] = rng.choice(callers[-6:])
        data = havoc.some_bytes(rng, key, SIZES)
        world.reply(rng.choice(world.senders), caller, key, data, timeout=1, credits=3)

    def living():
        return [caller for caller in callers if not caller.dead]

    def replace_caller():
        if rng.random() < 0.3:
            rng.choice(living()[1:]).die()
            callers.append(world.add_caller(rng.choice(world.receivers)))

    def get():
        rng.choice(living()).get(rng.choice([0, 1, 5]))

    actions = [*[reply, get] * 6, replace_caller, *havoc.everything(world, rng)]
    havoc.run(world, rng, actions, steps=2500)
    havoc.calm_down(world)
    for caller in callers:
        sent = Counter(each for each in world.sent if addressees[each[0]] is caller)
        for _ in range(0 if caller.dead else sent.total() - len(caller.received) + 1):
            caller.get(timeout=1)
            world.settle()
        received = Counter(caller.received)
        assert received <= sent if caller.dead else received == sent
    assert len(world.received) > 10
    havoc.assert_empty(world)


def test_a_caller_that_reads_nothing_has_only_its_credits_worth_and_holds_up_no_other():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    slow, quick = world.add_caller(receiver), world.add_caller(receiver)
    for number in range(REPLY_CREDITS + 10):
        world.reply(sender, slow, str(number), b"x")
        world.settle()
        world.tick(0.01)
    for pod in world.pods:
        assert len(world.claimed(sender)) == REPLY_CREDITS
        world.restart(pod)
        world.connect()
        world.settle()

    world.reply(sender, quick, "other", b"y")
    quick.get()
    slow.get()
    world.settle()
    assert (quick.received, len(slow.received)) == ([("other", b"y")], 1)
    assert len(world.claimed(sender)) == REPLY_CREDITS
    for _ in range(REPLY_CREDITS + 9):
        slow.get()
        world.settle()
    assert Counter(world.received) == Counter(world.sent)
    havoc.assert_empty(world)


@pytest.mark.parametrize("lost", ["caller", "pod"])
def test_replies_that_nobody_will_read_are_freed_long_before_their_ttl(lost):
    world = World(receivers=2)
    (sender,), caller = world.senders, world.add_caller(world.receivers[0])
    for number in range(REPLY_CREDITS + 10):
        world.reply(sender, caller, str(number), b"x")
    world.settle()
    caller.die() if lost == "caller" else world.destroy(caller.pod)
    world.reply(sender, caller, "later", b"x")
    world.settle()
    assert world.figures(sender).backlog == REPLY_CREDITS + 11
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(12))
def test_a_skip_arrives_once_in_its_queue_unless_its_request_is_cancelled(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, senders=2, receivers=2)
    serial, gets, cancelled = itertools.count(), [], set()

    def skip(requests=range(1, 20)):
        queue, request = rng.randrange(2), rng.choice(requests)
        data = f"{queue} {request} {next(serial)} ".encode()
        world.skip(rng.choice(world.senders), queue, request, data, credits=3)

    def get(queue, timeout):
        gets.append((queue, world.get_skip(rng.choice(world.receivers), queue, timeout)))
        return gets[-1][1]

    def cancel():
        if rng.random() < 0.3:
            cancelled.add(request := rng.randrange(1, 10))
            world.cancel_request(rng.choice(world.pods), request)

    def of(requests, log):
        return Counter(data for _, data in log if int(data.split()[1]) in requests)

    faults = havoc.everything(world, rng)
    actions = [*[skip, lambda: get(rng.randrange(2), rng.choice([0, 1, 5]))] * 5, cancel]
    havoc.run(world, rng, actions + faults, steps=1500)
    havoc.calm_down(world)
    # These are cancelled before anyone asks. A notice is told only once, so no fault follows it.
    havoc.run(world, rng, [lambda: skip([20, 21, 22])] * 8 + faults, steps=400)
    havoc.calm_down(world)
    for pod in world.senders:
        world.cancel_request(pod, 20)
    world.cancel_request(rng.choice(world.receivers), 21)
    world.settle()
    for queue in range(2):
        for _ in range(len(world.sent) + 1):
            last = get(queue, timeout=1)
            world.settle()
            if not last.result:
                break
    havoc.calm_down(world)

    assert of({20, 21}, world.sent)
    assert not of({20, 21}, world.received)
    assert Counter(world.received) <= Counter(world.sent)
    wanted = {*range(1, 20), 22} - cancelled
    assert of(wanted, world.received) == of(wanted, world.sent)
    for queue, client in gets:
        assert not isinstance(client.result, tuple) or int(client.result[1][:1]) == queue
    havoc.assert_empty(world)
