"""Random edits, crashes and lost operators: no request can ever meet two manifests."""

import random

import pytest
from msgspec.structs import replace

from stagewire_operator.plan.world import Image, Phase, Problem, Secret
from tests.specs import NEW, ON_HOST, edge, manifest, stage
from tests.unit.planning import Site, image, mixed_paths, settled

ROLLOUTS = [{}, {"maxSurge": 0}, {"maxSurge": "50%", "maxUnavailable": 1}]
ROLLOUTS += [each | {"strategy": "Lockstep"} for each in ROLLOUTS[:2]]
GANGS = [None, None, {"gang": "Replica"}, {"gang": "Pipeline", "timeout": "15s"}]
GANGS += [{"gang": "Pipeline", "provider": "Kueue"}]
HTTP = [{"name": "http", "port": 80}]
# Requests enter at `f`.
GRAPHS = ["fa ab bc cf", "fa ab bc", "fa fb ac bc cf", "fa ab ba bc cf", "fa aa ab bc cf"]


def any_graph(rng):
    variants = [{}, {"template": NEW}, {"template": ON_HOST}, {"podsPerReplica": 2}]
    names = rng.sample("abc", rng.randint(1, 3))
    stages = [stage(n, replicas=rng.randint(0, 3), **rng.choice(variants)) for n in names]
    edges = [edge(x, y) for x in names for y in names if rng.random() < 0.4]
    return manifest(stages, edges, rollout=rng.choice(ROLLOUTS), scheduling=rng.choice(GANGS))


def held(document, rng):
    """Perhaps as a canary, paused or suspended."""
    spec = document["spec"]
    rollout = spec["rollout"] | ({"paused": True} if rng.random() < 0.2 else {})
    if rollout.get("maxSurge") != 0 and rng.random() < 0.4:
        rollout["canary"] = "30%"
    return document | {"spec": spec | {"rollout": rollout, "suspend": rng.random() < 0.1}}


def disturb(site, rng):
    """One thing that happens to a pod, or one pass of an operator that may die in it."""
    roll = rng.random()
    if roll < 0.1 and site.pods:
        crash = {"phase": Phase.STARTING, "problem": Problem("CrashLoop", "")}
        fault = rng.choice([{"phase": Phase.FAILED}, {"terminating": True}, crash])
        if (pod := rng.choice(site.pods)).running:
            site.change(pod, **fault)
    elif roll < 0.14 and site.pods:
        site.pods.remove(rng.choice(site.pods))
    elif roll < 0.24:
        site.step_halfway(rng)
    else:
        rng.choice([site.step, site.step, site.become_ready, site.finish_draining])()


def assert_ends_as_a_fresh_apply_does(site, document):
    def outcome(site):
        """Replicas keep their numbers, so those may differ."""
        pods = [(p.plan.stage, p.plan.index, p.plan.stage_hash, p.phase.name) for p in site.pods]
        status = site.status()
        return sorted(pods), status.edges, [condition.reason for condition in status.conditions]

    site.apply(document)
    site.settle()
    assert outcome(site) == outcome(settled(document))
    assert outcome(site)[2] == ["Connected", "Settled", "Healthy"]
    assert not any(routes.paused for routes in site.routes.values())


@pytest.mark.parametrize("seed", range(50))
def test_any_edits_and_failures_end_as_a_fresh_apply_does(seed):
    rng = random.Random(seed)
    site = Site(last := any_graph(rng))
    for _ in range(80):
        site.now += rng.choice([0, 1, 20])
        if rng.random() < 0.12:
            site.apply(held(last := any_graph(rng), rng))
        else:
            disturb(site, rng)
        ports = [port for p in site.pods if p.plan.host_network for _, port in p.plan.all_ports]
        assert len(set(ports)) == len(ports)
    assert_ends_as_a_fresh_apply_does(site, last)


@pytest.mark.parametrize("seed", range(50))
def test_every_path_of_a_request_is_one_applied_manifests(seed):
    rng = random.Random(seed)
    edges = [edge(*pair) for pair in GRAPHS[seed % len(GRAPHS)].split()]
    versions, counts = dict.fromkeys("fabc", 0), {name: rng.randint(1, 3) for name in "fabc"}
    spec = {"rollout": rng.choice(ROLLOUTS), "scheduling": rng.choice(GANGS)}

    def document():
        stages = [
            stage(
                name,
                replicas=counts[name],
                template=image(versions[name]),
                ports=HTTP * (name == "f"),
            )
            for name in versions
        ]
        return manifest(stages, edges, **spec)

    site = settled(last := document(), image=Image("agent:0"))
    for _ in range(120):
        site.now += rng.choice([0, 1, 11])
        if (roll := rng.random()) < 0.1:
            versions |= {
                name: rng.randint(0, 2) for name in rng.sample("fabc", rng.choice([1, 1, 2]))
            }
            spec["rollout"] = rng.choice([spec["rollout"]] * 9 + ROLLOUTS)
            if rng.random() < 0.1:
                spec["agent"] = {"image": f"agent:{rng.randint(0, 1)}"}
            site.apply(held(last := document(), rng))
        elif roll < 0.11:
            known = {each.secret.fingerprint for each in site.revisions}
            site.world_fields |= {"secret": Secret(fingerprint=str(site.now)), "old_secrets": known}
        else:
            disturb(site, rng)
        assert not mixed_paths(site, entry="f")
    assert_ends_as_a_fresh_apply_does(site, last)


def test_the_check_finds_a_path_that_no_manifest_had():
    def document(a, c):
        stages = [stage("a", template=image(a)), stage("b"), stage("c", template=image(c))]
        return manifest(stages, [edge(), edge("b", "c")])

    site = settled(document(0, 0))
    site.apply(document(1, 1))
    site.step()
    site.become_ready()
    site.step()
    assert not mixed_paths(site, entry="a")
    for pod in site.pods:
        site.change(pod, plan=replace(pod.plan, pod_set=site.revisions[-1].pod_set))
    site.step()
    assert mixed_paths(site, entry="a")
