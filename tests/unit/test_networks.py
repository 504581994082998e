"""Host networking and network policies: what is planned, and the objects made from it."""

import asyncio
from types import SimpleNamespace

import pytest

from stagewire_operator.cluster import owned
from stagewire_operator.cluster.hostports import HostPorts
from stagewire_operator.cluster.kinds import BUDGET, POLICY, SERVICE
from stagewire_operator.cluster.settings import AgentImage, OperatorSettings
from stagewire_operator.plan.world import Phase, SharedHost
from tests.specs import NEW, ON_HOST, edge, manifest, stage
from tests.unit.planning import OWNER, Site, pod_of, settled

SETTINGS = OperatorSettings(
    AgentImage("agent", "Never"), namespace="system", labels={"app": "operator"}
)
HTTP = [{"name": "http", "port": 8000}]


def ports_of(pods):
    return [port for pod in pods for _, port in pod.plan.all_ports]


def built(site, pod):
    return pod_of(site, pod.plan, SETTINGS)


def fitted(site, kind):
    plans = [pod.plan for pod in site.pods]
    where = owned.Context(OWNER, site.pipeline, site.plan().sets, site.pods, plans, SETTINGS)
    return [
        x.body for s in site.pipeline.spec.stages for x in owned.BUILDERS[kind](where, s, OWNER)
    ]


def test_host_ports_differ_across_ranks_pods_replicas_surges_and_other_pipelines():
    def document(template):
        fields = {"replicas": 3, "ranks": 4, "podsPerReplica": 2, "ports": HTTP}
        return manifest([stage("a", template=template, **fields)], [], rollout={"maxSurge": 3})

    others = set(range(20000, 20200, 2))
    host = SharedHost(others, ports=range(20000, 20202), by_all=False)
    site = settled(document({"spec": ON_HOST["spec"]}), shared_host=host)
    site.apply(document({"spec": NEW["spec"] | {"hostNetwork": True}}))
    site.world_fields["shared_host"] = SharedHost(others, ports=range(20000, 20204), by_all=False)
    site.step()
    assert len(set(ports_of(site.pods)) - others) == len(ports_of(site.pods)) == 12 * 8 + 6


def test_a_range_that_is_used_up_is_named_until_there_is_room():
    document = manifest([stage("a", replicas=3, template=ON_HOST), stage("b")])
    site = settled(document, shared_host=SharedHost(ports=range(20000, 20008), by_all=False))
    assert [pod.plan.stage for pod in site.pods] == ["a", "a", "b"]
    degraded = site.status().conditions[2]
    assert degraded.reason == "PortsExhausted"
    assert "stage a: too few of the ports from 20000 to 20007 are free" in degraded.message
    site.world_fields.clear()
    assert site.settle() == [["+a2"]]


def test_a_pod_that_failed_passes_its_ports_to_no_successor():
    site = settled(manifest([stage("a", template=ON_HOST)], []))
    tried = []
    for _ in range(5):
        tried += ports_of(site.pods)
        site.change(site.pods[0], phase=Phase.FAILED)
        site.settle()
    assert len(set(tried)) == 15


def test_passes_that_overlap_see_each_others_promises():
    planned = Site(manifest([stage("a", template=ON_HOST)], [])).plan().create

    async def scenario():
        answer = asyncio.Event()

        async def listing(*_, **__):
            await answer.wait()
            return {"items": None}

        ports = HostPorts([SimpleNamespace(listing=listing)])
        began_before = asyncio.create_task(ports.busy())
        await asyncio.sleep(0)
        with ports.reserve(planned):
            began_during = asyncio.create_task(ports.busy())
            await asyncio.sleep(0)
        answer.set()
        return await began_before, await began_during, await ports.busy()

    promised = {port for _, port in planned[0].all_ports}
    assert asyncio.run(scenario()) == (promised, promised, set())


@pytest.mark.parametrize("named", ["http", "web", 8000, "$(STAGEWIRE_PORT_HTTP)"])
def test_on_the_host_probes_and_declared_ports_follow_the_assigned_one(named):
    main = {
        "name": "main",
        "ports": [{"name": "web", "containerPort": 8000}],
        "readinessProbe": {"httpGet": {"port": named}},
        "livenessProbe": {"tcpSocket": {"port": 9}},
    }
    template = {"spec": {"hostNetwork": True, "containers": [main]}}
    site = settled(manifest([stage("a", template=template, ports=HTTP)], []))
    spec, port = built(site, site.pods[0])["spec"], site.pods[0].plan.ports["http"]

    (main,) = spec["containers"]
    assert main["ports"] == [{"name": "http", "containerPort": port, "hostPort": port}]
    assert main["readinessProbe"]["httpGet"]["port"] == port != 8000
    assert main["livenessProbe"]["tcpSocket"]["port"] == 9
    assert spec["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert all(p["hostPort"] == p["containerPort"] for p in spec["initContainers"][0]["ports"])


def test_a_service_finds_ports_whose_names_are_too_long_for_a_container():
    ports = [{"name": "x" * 20 + end, "port": 80 + ord(end)} for end in "ab"]
    site = settled(manifest([stage("a", ports=ports)], []))
    declared = built(site, site.pods[0])["spec"]["containers"][0]["ports"]
    (service,) = fitted(site, SERVICE)
    offered = {port["targetPort"]: port["port"] for port in service["spec"]["ports"]}
    assert offered == {port["name"]: port["containerPort"] for port in declared}
    assert len(offered) == 2
    assert max(map(len, offered)) <= 15


def test_under_lockstep_the_service_and_the_disruption_budget_select_the_set_that_serves():
    site = settled(manifest([stage("a", ports=HTTP)], [], rollout={"strategy": "Lockstep"}))
    site.apply(
        manifest([stage("a", ports=HTTP, template=NEW)], [], rollout={"strategy": "Lockstep"})
    )
    site.step()
    (service,), (budget,) = fitted(site, SERVICE), fitted(site, BUDGET)
    for selector in (service["spec"]["selector"], budget["spec"]["selector"]["matchLabels"]):
        labels = [built(site, pod)["metadata"]["labels"] for pod in site.pods]
        assert [selector.items() <= each.items() for each in labels] == [True, False]


def test_a_gang_schedulers_own_label_can_name_the_replica():
    metadata = {"labels": {"gang": "$(STAGEWIRE_REPLICA_ID)"}}
    site = settled(
        manifest(
            [stage("a", replicas=2, podsPerReplica=2, template=NEW | {"metadata": metadata})], []
        )
    )
    gangs = [built(site, pod)["metadata"]["labels"]["gang"] for pod in site.pods]
    assert gangs == [site.pods[index].plan.name for index in (0, 0, 2, 2)]


def admits(policies, target, port, namespace, labels):
    """Ingress as Kubernetes defines it, for selectors by matchLabels."""

    def selects(selector, found):
        return selector.get("matchLabels", {}).items() <= found.items()

    def is_peer(peer):
        home = {"matchLabels": {"kubernetes.io/metadata.name": "n"}}
        spaces = peer.get("namespaceSelector", home)
        inside = selects(spaces, {"kubernetes.io/metadata.name": namespace})
        return inside and selects(peer["podSelector"], labels)

    applying = [p["spec"] for p in policies if selects(p["spec"]["podSelector"], target)]
    return not applying or any(
        ("from" not in rule or any(map(is_peer, rule["from"])))
        and ("ports" not in rule or {"protocol": "TCP", "port": port} in rule["ports"])
        for spec in applying
        for rule in spec["ingress"]
    )


def test_policies_admit_what_the_edges_and_the_stages_own_ports_need_and_no_more():
    declaring = {"spec": {"containers": [{"name": "main", "ports": [{"containerPort": 9090}]}]}}
    stages = [stage("a", template=declaring, ports=HTTP), stage("b", podsPerReplica=2), stage("c")]
    site = settled(manifest(stages, [edge(), edge("b", "c")], networkPolicy=True))
    labels = {pod.plan.stage: built(site, pod)["metadata"]["labels"] for pod in site.pods}
    callers = {name: ("n", found) for name, found in labels.items()}
    callers |= {"operator": ("system", {"app": "operator"}), "twin": ("other", labels["b"])}
    policies = fitted(site, POLICY)

    def admitted(stage, port):
        return {who for who, at in callers.items() if admits(policies, labels[stage], port, *at)}

    control, data, metrics = 20000, 20001, 20002
    assert [admitted("a", control), admitted("a", data)] == [{"operator"}, {"b"}]
    assert admitted("a", metrics) == admitted("a", 8000) == admitted("a", 9090) == set(callers)
    assert [admitted("a", 22), admitted("c", data)] == [set(), set()]
    assert [admitted("b", data), admitted("b", 29500)] == [{"b", "c"}, {"b"}]


def test_a_receiver_on_the_hosts_network_is_not_shut_out():
    site = settled(manifest([stage("a"), stage("b", template=ON_HOST)], networkPolicy=True))
    sender = built(site, site.pods[0])["metadata"]["labels"]
    assert admits(fitted(site, POLICY), sender, 20001, "", {})
    assert fitted(settled(manifest()), POLICY) == []
