"""The largest pipeline that the CRD admits."""

import asyncio
import dataclasses
import json
import tracemalloc
import uuid
from unittest.mock import Mock

import msgspec
import pytest

from stagewire.protocol.control import MAX_MESSAGE, Assignment, Report, Routes
from stagewire.units import KiB, MiB
from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.manifest import read_pipelines
from stagewire_operator.api.spec import MAX_PODS
from stagewire_operator.control import hub
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.pods import PodPlanner
from stagewire_operator.plan.status import describe
from stagewire_operator.plan.world import Phase, Pod, Problem, Scale
from tests.specs import edge, manifest, stage, with_stage
from tests.unit.planning import Site

ADDRESS = "2001:0db8:85a3:1111:2222:8a2e:0370:7334"


def running(document, **state):
    site = Site(document)
    site.revisions = [site.plan().revision]
    planner = PodPlanner(site.revisions[0], site.world())
    state = {"phase": Phase.READY, "host": ADDRESS, "node": "n" * 63, "created": 0.0} | state
    site.pods = [
        Pod(each, str(uuid.uuid4()), f"uid-{declared.name}", zone=str(number % 3), **state)
        for declared in site.pipeline.spec.stages
        for number in range(declared.replicas)
        for each in planner.replica(declared, f"uid-{declared.name}", number)
    ]
    return site


@pytest.mark.parametrize("problem", [None, Problem("Unschedulable", "<" * 400)])
def test_its_status_can_be_stored_and_counts_every_pod(problem):
    stages = [stage("a", replicas=999, podsPerReplica=10, ranks=64), stage("b", replicas=10)]
    site = running(manifest(stages, []), problem=problem)
    site.pods[-1] = dataclasses.replace(site.pods[-1], problem=Problem("CrashLoop", "the last"))
    world = site.world(heartbeats={})
    status = describe(site.pipeline, world, plan(site.pipeline, world))
    assert len(json.dumps(msgspec.to_builtins(status)).replace("<", "\\u003c")) < 300 * KiB
    counts = (
        part.split()[0] for s in status.stages for part in s.unlisted_pods.split(", ") if part
    )
    assert sum(map(int, counts)) + sum(len(each.pods) for each in status.stages) == MAX_PODS
    assert "the last" in [pod.problem for pod in status.stages[1].pods]


def test_the_routes_of_a_pod_that_has_all_the_others_for_peers_fit_twice():
    """As they must for an entry stage that two sets share."""
    stages = [stage("f"), stage("a", replicas=999, podsPerReplica=10)]
    edges = [edge("f", "a", dispatch="RoundRobin"), edge("a", "f")]
    site = running(manifest(stages, edges, name="p" * 60))
    routes = plan(site.pipeline, site.world(heartbeats={})).routes[site.pods[0].uid]
    assert len(routes.inbound["a"]) == len(routes.outbound["a"].locations) == 9990
    assert 2 * len(msgspec.json.encode(routes)) < MAX_MESSAGE


def test_a_replica_that_the_status_does_not_list_stays_ready_and_is_restarted_whole():
    stages = [stage("a", replicas=800, podsPerReplica=2, readyWhen="AskingForWork")]
    site = running(manifest(stages, []), gate=True)
    asking = {p.uid: Report(p.uid, None, {}, {}, {}, {}, asking_since=1.0) for p in site.pods}
    world = site.world(heartbeats={}, reports=asking)
    site.previous = describe(site.pipeline, world, plan(site.pipeline, world))
    assert site.previous.stages[0].unlisted_pods.endswith(" Ready")
    site.pods.pop()
    steps = plan(site.pipeline, site.world(heartbeats={}))
    assert [pod for pod, _ in steps.delete + steps.gates] == [site.pods[-1]] * 2


def test_scaling_past_the_limit_is_named():
    site = Site(with_stage(podsPerReplica=64))
    site.scales["a"] = Scale("uid-a", 1000)
    assert site.plan().obstacles["a"].reason == "TooManyPods"


def test_the_operators_memory_is_linear_in_pods():
    """With agents that repeat all their routes, as those of 0.1.0 do."""

    async def held(replicas):
        stages = [stage(name, replicas=replicas) for name in "ab"]
        site = running(manifest(stages, [edge(), edge("b", "a")]))
        tracemalloc.start()
        routes, connections = plan(site.pipeline, site.world(heartbeats={})).routes, []
        for pod in site.pods:
            own: Routes = routes[pod.uid]
            senders = {name: tuple(s.uid for s in each) for name, each in own.inbound.items()}
            receivers = {name: each.receivers[::-1] for name, each in own.outbound.items()}
            report = Report(pod.uid, Assignment(pod.uid, 7, own), senders, receivers, {}, {})
            connection = hub._Connection(pod, Mock(), hub.Term(), lambda: None, [])
            connection.close()
            connection._socket = None
            connection._on_report(hub._decode(msgspec.msgpack.encode(report)))
            connections.append(connection)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    assert asyncio.run(held(240)) < 4.5 * asyncio.run(held(60))


def test_a_manifest_that_could_not_be_stored_is_refused():
    def document(size):
        container = {"name": "m", "args": ["x" * size]}
        return json.dumps(with_stage(template={"spec": {"containers": [container]}})).encode()

    assert read_pipelines(document(900 * KiB))
    with pytest.raises(InvalidSpec, match="a cluster could not store"):
        read_pipelines(document(MiB))
    aliased = f"kind: StagePipeline\na: &a {'x' * 100_000}\nb: [{'*a, ' * 50_000}]"
    with pytest.raises(InvalidSpec, match="a cluster could not store"):
        read_pipelines(aliased.encode())
