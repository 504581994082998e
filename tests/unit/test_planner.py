import pytest

from stagewire_operator.plan.world import Phase, Problem, Scale, SharedHost
from tests.specs import NEW, edge, manifest, stage
from tests.unit.planning import Site, settled

RESTART_B = {"restart.stagewire.dev/b": "today"}


def two_senders(edges=None, spec=None, **a):
    return manifest([stage("a", replicas=2) | a, stage("b")], edges, **(spec or {}))


def test_a_new_pipeline_starts_every_pod_at_once():
    assert Site(two_senders()).settle() == [["+a0", "+a1", "+b0"]]


def test_a_template_change_replaces_one_replica_at_a_time_and_only_in_its_stage():
    site = settled(two_senders())
    site.apply(two_senders(template=NEW))
    assert site.settle() == [["+a0"], ["+a1", "-a0"], ["-a1"]]


def test_a_broken_revision_leaves_the_old_pods_and_a_revert_removes_it():
    site = settled(two_senders())
    old = list(site.pods)
    site.apply(two_senders(template=NEW))
    assert [site.step(), site.step()] == [["+a0"], []]
    site.apply(two_senders())
    assert site.step() == ["-a0"]
    assert [pod for pod in site.pods if not pod.terminating] == old


def test_a_revision_that_is_ready_only_between_crashes_replaces_nothing():
    site = settled(two_senders())
    site.apply(two_senders(template=NEW))
    site.step()
    for _ in range(5):
        site.become_ready()
        site.now += 9
        assert site.step() == []
        site.change(site.pods[-1], phase=Phase.STARTING)


def test_a_rollout_goes_no_further_while_a_new_pod_has_a_problem():
    site = settled(two_senders(replicas=3))
    site.apply(two_senders(replicas=3, template=NEW))
    for expected in (["+a0"], ["+a1", "-a0"]):
        assert site.step() == expected
        site.become_ready()
        site.now += 10
    site.change(site.pods[-2], phase=Phase.STARTING, problem=Problem("CrashLoop", ""))
    assert site.step() == ["-a1"]


def test_pods_that_never_became_ready_are_replaced_at_once():
    site = Site(two_senders())
    site.step()
    site.apply(two_senders(template=NEW))
    assert site.step() == ["+a0", "+a1", "-a0", "-a1"]


@pytest.mark.parametrize(
    ("changed", "stages"),
    [
        (two_senders([edge(ttl="1s")]), ""),
        (two_senders([edge(payloadSize=64 << 20)], {"drainTimeout": "5m"}), ""),
        (manifest([stage("b"), stage("a", replicas=2)]), ""),
        (two_senders(ports=[{"name": "http", "port": 80}]), "a"),
        (two_senders(ranks=2), "a"),
        (two_senders(podsPerReplica=2), "a"),
        (two_senders(ranks=1, podsPerReplica=1, autoscale={"max": 2}), ""),
        (two_senders(spec={"networkPolicy": True, "rollout": {"strategy": "Lockstep"}}), ""),
        (two_senders(spec={"transport": {"interface": "eth1"}}), "ab"),
        (two_senders() | {"metadata": {"name": "p", "annotations": RESTART_B}}, "b"),
        (two_senders(pool={"size": "1Gi"}), "a"),
        (two_senders([edge(), edge("b", "b")]), "b"),
        (two_senders([edge(inFlight=8)]), "ab"),
        (two_senders([]), "ab"),
        (two_senders(spec={"drainTimeout": "1s"}), "ab"),
        (two_senders(spec={"transport": {"sameNode": "Network", "tls": False}}), ""),
        (two_senders(spec={"transport": {"tls": True}}), "ab"),
    ],
)
def test_which_edits_replace_pods(changed, stages):
    site = settled(two_senders())
    site.apply(changed)
    assert {action[1] for step in site.settle() for action in step} == set(stages)


def test_revisions_do_not_change_between_releases():
    assert [pod.plan.stage_hash for pod in settled(manifest()).pods] == ["d1b89d4b8b", "7f10126cc9"]


def test_scaling_follows_the_stages_own_count():
    site = settled(two_senders())
    for replicas, expected in [(3, [["+a2"]]), (0, [["-a0", "-a1", "-a2"]]), (1, [["+a0"]])]:
        site.scales["a"] = Scale("uid-a", replicas)
        assert site.settle() == expected


def test_a_terminating_pod_is_replaced_at_once_and_stays_listed_until_gone():
    site = settled(two_senders())
    old, _, receiver = site.pods
    site.change(old, terminating=True)
    assert site.step() == ["+a0"]
    site.become_ready()
    assert len(site.routes[receiver.uid].inbound["a"]) == 3
    site.settle()
    assert old.uid not in [sender.uid for sender in site.routes[receiver.uid].inbound["a"]]


def test_a_failed_pod_is_delisted_and_replaced_with_growing_pauses():
    site = settled(manifest())
    pauses = []
    for _ in range(8):
        (pod,) = [p for p in site.pods if p.plan.stage == "a" and not p.terminating]
        site.change(pod, phase=Phase.FAILED)
        assert pod.uid not in site.routes
        failed_at = site.now
        while not (done := site.step()):
            site.now += 1
        assert done == ["+a0", "-a0"]
        pauses.append(site.now - failed_at)
    assert pauses == [0, 2, 4, 8, 16, 32, 60, 60]


def test_a_completed_pod_is_not_run_again():
    site = settled(manifest())
    site.change(site.pods[0], phase=Phase.COMPLETED)
    assert site.settle() == []


def test_a_removed_stage_hands_on_what_it_has_before_its_receiver_stops():
    site = settled(two_senders())
    site.apply(manifest([stage("b")], []))
    assert site.settle() == [["+b0"], ["-a0", "-a1"], ["-b0"]]
    assert not any(routes.inbound or routes.outbound for routes in site.routes.values())


def test_a_removed_stage_with_no_edge_takes_no_other_with_it():
    site = settled(manifest(edges=[]))
    site.apply(manifest([stage("b")], []))
    assert site.settle() == [["-a0"]]


def test_a_receiver_is_listed_before_it_has_an_address_and_a_sender_only_after():
    site = Site(manifest())
    site.step()
    a, b = site.pods
    assert site.routes[a.uid].outbound["b"].receivers == (b.uid,)
    assert site.routes[b.uid].inbound == {"a": ()}


def test_memory_is_shared_only_within_a_node():
    site = settled(two_senders(spec={"transport": {"sameNode": "SharedMemory"}}))
    for pod in site.pods:
        site.change(pod, node="far" if pod.plan.replica == 1 else "here")
    assert [sender.near for sender in site.routes[site.pods[2].uid].inbound["a"]] == [True, False]


@pytest.mark.parametrize(
    ("senders", "receivers", "limit"), [(3, 1, 0), (8, 8, 0), (8, 1, 32768), (80, 2, 2048)]
)
def test_senders_announce_their_keys_where_they_outnumber_receivers(senders, receivers, limit):
    site = settled(manifest([stage("a", replicas=senders), stage("b", replicas=receivers)]))
    assert site.routes[site.pods[0].uid].outbound["b"].announce == limit


def test_a_malformed_template_stops_only_its_own_stage():
    site = settled(two_senders())
    bad = {"spec": {"containers": [{"name": "main", "env": "X=1"}]}}
    site.apply(manifest([stage("a", replicas=2, template=bad), stage("b", replicas=2)]))
    assert site.settle() == [["+b1"]]
    assert "containers[0].env" in site.status().stages[0].problem


def test_ports_avoid_those_that_the_stage_declares():
    template = {"spec": {"containers": [{"name": "main", "ports": [{"containerPort": 20000}]}]}}
    site = settled(
        manifest([stage("a", template=template, ports=[{"name": "x", "port": 20002}])], [])
    )
    assert dict(site.pods[0].plan.all_ports) == {
        "control": 20001,
        "data": 20003,
        "metrics": 20004,
        "x": 20002,
    }


def test_on_a_shared_host_no_port_is_used_twice_or_busy():
    document = two_senders(ports=[{"name": "http", "port": 8000}])
    site = settled(document, shared_host=SharedHost(busy={29999, 20001}, first_port=29998))
    site.change(site.pods[0], terminating=True)
    site.step()
    ports = [port for pod in site.pods for _, port in pod.plan.all_ports]
    assert len(set(ports) - {29999, 20001}) == len(ports) == 15
    assert site.pods[0].plan.ports == {"http": 8000}


def test_ipv6_addresses_reach_receivers_and_the_status():
    site = settled(manifest())
    a, b = site.pods
    site.change(a, host="fd00::1")
    assert (
        site.routes[b.uid].inbound["a"][0].host == site.status().stages[0].pods[0].host == "fd00::1"
    )


@pytest.mark.parametrize("size", [1, 12])
def test_the_longest_names_stay_apart(size):
    site = settled(
        manifest(
            [stage("s" * 30 + end, replicas=11, podsPerReplica=size) for end in "xy"],
            [],
            name="p" * 31,
        )
    )
    assert max(len(pod.plan.name) for pod in site.pods) == 63
    assert len({pod.plan.name for pod in site.pods}) == 22 * size
