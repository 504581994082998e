"""Keeping pods together, and offers in their zone."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from stagewire.protocol.control import Location
from stagewire.protocol.local import Capacity
from stagewire_operator.plan.views import cross_zone
from tests.specs import edge, manifest, stage
from tests.unit.planning import figures, pod_of, settled
from tests.unit.simulation import havoc
from tests.unit.simulation.world import World

LABELS = {"Node": "kubernetes.io/hostname", "Rack": "rack", "Zone": "topology.kubernetes.io/zone"}
NODES = [
    dict(zip(LABELS.values(), (f"{z}{r}{n}", f"{z}{r}", z), strict=True))
    for z, r, n in itertools.product("xy", "12", "12")
]


def matches(selector, pod):
    labels = pod["metadata"]["labels"]
    expressions = selector.get("matchExpressions", ())
    return selector["matchLabels"].items() <= labels.items() and all(
        labels[each["key"]] in each["values"] for each in expressions
    )


def allows(node, pod, placed):
    """As the scheduler does: only pods that match every term count, and the first is free."""
    affinity = pod["spec"].get("affinity", {}).get("podAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", ())
    found = [at for other, at in placed if all(matches(t["labelSelector"], other) for t in terms)]
    if not found:
        return all(matches(term["labelSelector"], pod) for term in terms)
    return all(any(at[t["topologyKey"]] == node[t["topologyKey"]] for at in found) for t in terms)


@pytest.mark.parametrize("seed", range(40))
def test_every_requirement_holds_in_whatever_order_the_pods_are_placed(seed):
    rng = random.Random(seed)
    own, first, second = (rng.choice([None, *LABELS]) for _ in range(3))

    def rule(within):
        return {"colocate": {"within": within, "required": True}} if within else {}

    stages = [stage(name, replicas=2, podsPerReplica=2, **rule(own)) for name in "abc"]
    edges = [edge("a", "b", **rule(first)), edge("b", "c", **rule(second))]
    site = settled(manifest(stages, edges, topology={"rack": "rack"}))
    waiting, placed = [pod_of(site, pod.plan) for pod in site.pods], []
    while waiting:
        pod, node = rng.choice([(p, n) for p in waiting for n in NODES if allows(n, p, placed)])
        waiting.remove(pod)
        placed.append((pod, node))

    def domains(within, label, values):
        return {at[LABELS[within]] for p, at in placed if p["metadata"]["labels"][label] in values}

    for within, ends in (first, "ab"), (second, "bc"):
        assert not within or len(domains(within, "stagewire.dev/stage", ends)) == 1
    for pod in site.pods if own else ():
        assert len(domains(own, "stagewire.dev/replica-id", [pod.plan.replica_id])) == 1


def test_a_preference_adds_to_the_templates_own_and_replaces_only_the_pods_that_it_concerns():
    theirs = {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": ["theirs"]}}
    template = {"spec": {"containers": [{"name": "m"}], "affinity": theirs}}
    stages = [stage("a", template=template), stage("b"), stage("c")]
    site = settled(manifest(stages, [edge(), edge("b", "c")]))
    before = site.revisions[-1].hashes
    site.apply(manifest(stages, [edge(colocate={"within": "Node"}), edge("b", "c")]))
    site.settle()
    assert [name for name in before if before[name] == site.revisions[-1].hashes[name]] == ["c"]
    affinity = pod_of(site, site.live("a")[0].plan)["spec"]["affinity"]["podAffinity"]
    ((first, ours),) = affinity.values()
    assert first == "theirs"
    assert matches(ours["podAffinityTerm"]["labelSelector"], pod_of(site, site.live("b")[0].plan))


def test_senders_are_told_how_far_each_receiver_is_and_status_says_what_crosses():
    site = settled(manifest([stage("a"), stage("b", replicas=5)]))
    sender, *receivers = site.pods
    assert site.routes[sender.uid].outbound["b"].locations == ()
    places = "x1n", "x1n", "x1m", "x2o", "y1p", "  q"
    for pod, (zone, rack, node) in zip(site.pods, places, strict=True):
        site.change(pod, zone=zone.strip(), rack=rack.strip(), node=node)
    route = site.routes[sender.uid].outbound["b"]
    assert route.receivers == tuple(pod.uid for pod in receivers)
    assert list(map(route.location.distance, route.locations)) == [0, 1, 2, 3, 2]

    site.busy[sender.uid] = sent = figures("b")
    sent.outbound["b"].delivered_bytes, sent.outbound["b"].cross_zone_bytes = (
        20 * 10**9,
        1234 * 10**6,
    )
    assert cross_zone(site.pipeline.spec.edges[0], site.pods, site.world()) == "1.2G, or 6%"


SERVICE_SECONDS = 0.1


def serve(loads, workers, is_stage, seed=0, seconds=12, shares=None):
    """By zone, so many workers and offers a second at random times, over what one worker can do.

    Returns the share that crossed, how many each worker served, and how many are left.
    """
    rng = random.Random(seed)
    world = World(len(loads), sum(workers), budget=64 << 20)
    zones = [zone for zone, count in enumerate(workers, 1) for _ in range(count)]
    places = {pod: Location(zone) for zone, pod in enumerate(world.senders, 1)}
    world.place(places | dict(zip(world.receivers, map(Location, zones), strict=True)), shares)
    due, order, served, calls = [], itertools.count(), Counter(), {}

    def later(delay, *work):
        heapq.heappush(due, (world.now + delay, next(order), *work))

    def offer(pod, load):
        world.put(pod, str(next(order)), bytes(100), offered=True)
        later(rng.expovariate(load / SERVICE_SECONDS), offer, pod, load)

    def take(pod):
        capacity = Capacity(1, 1, interval=SERVICE_SECONDS) if is_stage else None
        calls[pod] = world.get(pod, None, 1e6, capacity=capacity)

    for pod, load in zip(world.senders, loads, strict=True):
        later(0, offer, pod, load)
    for pod in world.receivers:
        take(pod)
    while world.now < seconds:
        world.tick(0.004)
        while due and due[0][0] <= world.now:
            _, _, work, *arguments = heapq.heappop(due)
            work(*arguments)
        while events := world.events():
            events[0]()
        for pod in [pod for pod, call in calls.items() if call.result]:
            del calls[pod]
            served[world.receivers.index(pod)] += 1
            later(SERVICE_SECONDS * rng.uniform(0.5, 1.5), take, pod)
    ends = list(map(world.figures, world.senders))
    crossed = sum(end.cross_zone_bytes for end in ends) / sum(end.delivered_bytes for end in ends)
    return crossed, served, sum(end.backlog for end in ends)


kinds = pytest.mark.parametrize("is_stage", [False, True], ids=["take", "Stage"])


@kinds
@pytest.mark.parametrize("seed", range(8))
def test_a_balanced_load_stays_in_its_zone(is_stage, seed):
    workers, busy = [1, 3][seed % 2], [0.7, 0.3, 0.9, 1.3][seed // 2]
    crossed, _, _ = serve([busy * workers] * 2, [workers] * 2, is_stage, seed, seconds=30 / workers)
    assert crossed <= 0.1


@kinds
def test_work_crosses_from_a_zone_that_is_saturated_or_empty(is_stage):
    crossed, _, left = serve([3, 0.01], [1, 3], is_stage)
    assert (0.55 < crossed < 0.75, left < 15) == (True, True)
    crossed, _, left = serve([1.5, 0.01], [0, 3], is_stage)
    assert (crossed > 0.95, left < 5) == (True, True)


@kinds
def test_a_canary_gets_its_share_however_idle_it_is_and_wherever(is_stage):
    _, served, _ = serve([3, 0.01], [3, 1], is_stage, shares=[0.9, 0.9, 0.9, 0.1])
    assert 0.06 < served[3] / served.total() < 0.14


@pytest.mark.parametrize("seed", range(12))
def test_every_offer_comes_once_across_zones_under_faults(seed):
    rng = random.Random(seed)
    world = World(2, 3, budget=64 << 20)
    world.place({pod: Location(rng.randint(1, 2)) for pod in world.pods})
    numbers = itertools.count()

    def offer():
        if (number := next(numbers)) < 60:
            world.put(rng.choice(world.senders), str(number), bytes(100), offered=True)

    def take():
        if not (pod := rng.choice(world.receivers)).clients:
            world.get(pod, None, rng.choice([0, 0.1]))

    def cut():
        world.cut(rng.choice(world.links))
        world.connect()

    actions = [offer, take, take, lambda: world.tick(rng.choice([0.002, 0.06]))] * 10 + [cut]
    havoc.run_until(world, rng, lambda: len(world.received) == 60, actions)
    assert sorted(world.received) == sorted(world.sent)


def test_a_canary_that_takes_nothing_leaves_room_for_the_stable_revisions_offers():
    world = World(1, 2, budget=1 << 20)
    world.place(dict.fromkeys(world.pods, Location()), [0.7, 0.3])
    for number in range(40):
        world.put(world.senders[0], str(number), bytes(200_000), offered=True, timeout=0)
        world.settle()
        world.get(world.receivers[0], None, 0.1)
        world.settle()
        world.tick(0.2)
        world.settle()
    assert (len(world.sent), len(world.received)) == (40, 38)
