"""Seeded schedules of events and faults. An action is a function with no arguments."""

import itertools

from stagewire.units import KiB, MiB
from tests.unit.simulation import LAPSE_SECONDS, LEASE_SECONDS, READ_SECONDS, World

MIXED = [100, 100, 30 * KiB, 100 * KiB, 600 * KiB, 1500 * KiB]


def some_world(seed, **fields):
    """With each of the optional paths on in some seeds."""
    return World(announce=seed % 2 * 6, near=seed % 3 == 0, **{"budget": 2 * MiB} | fields)


def some_bytes(rng, label, sizes):
    """With a pattern of odd length, so that bytes which are out of place differ."""
    label, size = f"{label} ".encode(), rng.choice(sizes)
    block = rng.randbytes(61) * 101
    count, rest = divmod(size - len(label), len(block))
    return b"".join([label, *[block] * count, block[:rest]])


def waits(world, rng):
    """Actions that let time pass, and mend the links."""
    return [lambda: world.tick(rng.choice([0.01, 0.3, 0.3, 4])), world.connect] * 3


def faults(world, rng):
    """Actions that cut a link, restart an agent, or lose a pod's rings."""
    return [
        lambda: world.links and world.cut(rng.choice(world.links)),
        lambda: world.restart(rng.choice(world.pods)),
        lambda: world.lose_rings(rng.choice(world.pods)),
    ]


def kill_client(world, rng):
    if clients := rng.choice(world.pods).clients:
        rng.choice(clients).die()


def kill_agent_midway(world, rng):
    """Between two writes, if it makes them soon. Not for a world with streams' writers."""
    events = (rng.choice(world.events() or [int]) for _ in range(30))
    return world.restart_midway(
        rng.choice(world.pods), rng.choice([0, 1, 1, 2, 2, 3, 4, 6, 9]), events
    )


def end_holding(world, rng):
    if holders := [holder for holder in world.holders if holder.holding]:
        holder = rng.choice(holders)
        if rng.random() < 0.5:
            holder.start()
        rng.choice([holder.acknowledge, holder.hand_back, holder.die])()


def everything(world, rng):
    """The waits and the faults, and actions that drop a view or kill a client."""
    return [
        *waits(world, rng),
        lambda: world.views and world.drop_view(rng.choice(world.views)),
        *faults(world, rng),
        lambda: kill_client(world, rng),
    ]


def run(world, rng, actions, steps):
    """Each step is most likely one of the events that are due, and otherwise an action."""
    for _ in range(steps):
        events = world.events()
        rng.choice(events if events and rng.random() < 0.85 else actions)()


def run_until(world, rng, done, actions):
    for _ in range(20_000):
        if done():
            return
        run(world, rng, actions, steps=1)
    raise AssertionError("it never happens")


def calm_down(world):
    """Mend the links, and wait for every call to end."""
    world.connect()
    for _ in range(4):
        world.settle()
        world.tick(31)
    world.settle()
    assert not any(pod.clients for pod in world.pods), "a call hangs"


def assert_empty(world):
    for view in world.views:
        world.drop_view(view)
    for _ in range(3):
        world.tick(LEASE_SECONDS + LAPSE_SECONDS + READ_SECONDS)
        world.settle()
    for pod in world.pods:
        left = world.leftovers(pod)
        assert not left, f"a {pod.edge.role} is left with {left}"


def traffic(world, rng, keys, sizes=MIXED, sharing=0.0):
    """Actions that put and get. A key that starts with "o" is offered, and one with "p" put.

    `sharing` is the part of the calls that go through their pod's shared connection.
    """
    serial = itertools.count()

    def put():
        key, pod = keys(), rng.choice(world.senders)
        data = some_bytes(rng, f"{key} {next(serial)}", sizes)
        timeout, credits = rng.choice([0, 1, 30]), rng.choice([0, 3, 3])
        shares = rng.random() < sharing
        world.put(pod, key, data, key[0] == "o", timeout, credits=credits, shares_connection=shares)

    def get():
        known = [key for key, _ in world.sent[-6:] if key[0] == "p"]
        key = rng.choice([None, None, *known[-2:], keys().replace("o", "p")])
        pod, timeout = rng.choice(world.receivers), rng.choice([0, 0.2, 1, 5])
        keep, prefetch, shares = rng.random() < 0.3, rng.choice([0, 4]), rng.random() < sharing
        world.get(pod, key, timeout, keep=keep, prefetch=prefetch, shares_connection=shares)

    return [put, get, get] * 4


def wreak_havoc(world, rng, keys, more_faults=(), sizes=MIXED, steps=2500, sharing=0.0):
    """Random traffic and faults, until all is calm again."""
    actions = [*traffic(world, rng, keys, sizes, sharing), *everything(world, rng), *more_faults]
    run(world, rng, actions, steps)
    for pod in world.pods:
        for client in pod.clients:
            client.suspended = False
    calm_down(world)
