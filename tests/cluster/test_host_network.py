"""Pods on their nodes' own networks."""

import re

import pytest

from tests.cluster.helpers import edge, eventually, name_of, on_node, stage, template
from tests.cluster.test_lifecycle import transfer
from tests.specs import manifest

FETCH = "import urllib.request as r; print(r.urlopen('http://p-b/', timeout=5).status)"
SLOW = "tbf rate 50mbit burst 64k limit 1m"


def on_host(node, **container):
    return template(pod={"hostNetwork": True, **on_node(node)}, **container)


def host_ports(kubectl):
    pods = kubectl.pods() + kubectl.pods(stopping=True)
    containers = [c for p in pods for c in p["spec"]["containers"] + p["spec"]["initContainers"]]
    return [port["hostPort"] for container in containers for port in container.get("ports", ())]


def test_two_pipelines_share_one_node_through_a_surge_and_a_new_operator(namespaces, system):
    both = namespaces("privileged"), namespaces("privileged")
    node = both[0].nodes()[0]

    def document(mark):
        server = on_host(
            node,
            command=["python", "-m", "http.server", "$(STAGEWIRE_PORT_HTTP)"],
            readinessProbe={"httpGet": {"port": "http"}, "periodSeconds": 1},
            env=[{"name": "MARK", "value": mark}],
        )
        b = stage("b", replicas=2, ranks=2, template=server, ports=[{"name": "http", "port": 80}])
        stages = [stage("a", template=on_host(node)), b]
        return manifest(stages, [edge()], rollout={"maxSurge": 2}, drainTimeout="2s")

    for kubectl in both:
        kubectl.apply(document("old"))
    for kubectl in both:
        kubectl.wait_settled()
    system("delete", "pod", system.leader())
    for kubectl in both:
        kubectl.apply(document("new"))

    eventually(lambda: all(len(kubectl.pods("b")) == 4 for kubectl in both))
    ports = host_ports(both[0]) + host_ports(both[1])
    assert len(set(ports)) == len(ports) == 2 * (3 + 4 * 6)
    assert all(20000 <= port < 30000 for port in ports)
    for kubectl in both:
        kubectl.wait_settled()
        assert transfer(kubectl)
        assert kubectl.run(kubectl.pods("a")[0], FETCH) == "200"


def test_a_port_that_is_held_is_given_up_and_a_range_that_is_full_is_named(namespaces, reinstall):
    kubectl = namespaces("privileged")
    node = kubectl.nodes()[0]
    reinstall("hostPorts.first=31000", "hostPorts.last=31007")
    gated = on_host(node)
    gated["spec"]["schedulingGates"] = [{"name": "test/wait"}]
    own = [{"name": "http", "port": 80}]
    kubectl.apply(manifest([stage("a", template=gated, ports=own)], []))

    (first,) = eventually(kubectl.pods)
    held = first["spec"]["containers"][0]["ports"][0]["hostPort"]
    hold = (
        f"import socket, signal; s = socket.create_server(('', {held})); print(1); signal.pause()"
    )
    foreign = template(hold, pod={"hostNetwork": True, **on_node(node)})
    kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "foreign"}, **foreign})
    kubectl("wait", "--for=condition=Ready", "pod/foreign")
    eventually(lambda: kubectl("logs", "foreign"))

    def admit(pod):
        kubectl(
            "patch", "pod", name_of(pod), "--type=merge", '--patch={"spec":{"schedulingGates":[]}}'
        )

    admit(first)
    admit(eventually(lambda: [p for p in kubectl.pods() if name_of(p) != name_of(first)])[0])
    kubectl.wait_settled()
    assert held not in host_ports(kubectl)
    (event,) = kubectl.events("PodDeleted")
    assert event.endswith(f"another process on this host holds port {held}")

    kubectl("scale", "pipelinestage/p-a", "--replicas=3")
    eventually(lambda: re.match("PortsExhausted: stage a: .*31000 to 31007", kubectl.degraded()))


@pytest.fixture
def cards(machine):
    """Two more links between the nodes, slow enough that a payload is always on its way."""
    names = "card0", "card1"
    for number, card in enumerate(names):
        machine("control", f"ip link add {card} netns node1 type veth peer name {card} netns node2")
        for host in 1, 2:
            machine(f"node{host}", f"ip address add 10.202.{number}.{host}/24 dev {card}")
            machine(f"node{host}", f"ip link set {card} up")
        machine("node1", f"tc qdisc add dev {card} root {SLOW}")
    yield names
    for card in names:
        machine("node1", f"ip link delete {card}")


SEND = """
import random, stagewire
wire = stagewire.connect()
for number in range(5000):
    wire.put("b", str(number), random.Random(number).randbytes(4 << 20), timeout=300)
"""
RECEIVE = """
import random, stagewire
wire = stagewire.connect()
for number in range(5000):
    found = wire.get("a", str(number), timeout=300)
    print(found == random.Random(number).randbytes(4 << 20), flush=True)
"""


def test_payloads_take_two_interfaces_and_none_is_lost_with_one_of_them(namespaces, cards, machine):
    def received(card):
        return int(machine("node2", f"cat /sys/class/net/{card}/statistics/rx_bytes"))

    def carries(*names):
        before = {name: received(name) for name in names}
        eventually(lambda: all(received(name) > before[name] + (16 << 20) for name in names))

    kubectl = namespaces("privileged")
    a, b = on_host("node1", source=SEND), on_host("node2", source=RECEIVE)
    stages = [stage("a", template=a), stage("b", template=b)]
    edges, transport = [edge(payloadSize="5Mi")], {"interface": ",".join(cards)}
    kubectl.apply(manifest(stages, edges, transport=transport, drainTimeout="1s"))
    kubectl.wait_settled()
    assert "Data Host: 10.202.0.1" in " ".join(kubectl("describe", "spl", "p").split())
    carries(*cards)

    first, second = cards
    machine("node1", f"tc qdisc replace dev {first} root pfifo limit 0")  # in silence
    carries(second)
    machine("node1", f"tc qdisc replace dev {first} root {SLOW}")
    carries(*cards)
    machine("node1", f"ip link set {second} down")
    carries(first)

    (receiver,) = kubectl.pods("b")
    assert set(kubectl("logs", name_of(receiver), "--container=main").split()) == {"True"}
    statuses = (pod["status"] for pod in kubectl.pods())
    containers = [c for s in statuses for c in s["containerStatuses"] + s["initContainerStatuses"]]
    assert {each["restartCount"] for each in containers} == {0}
