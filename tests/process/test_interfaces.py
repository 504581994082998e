"""An edge over two interfaces, between two network namespaces."""

import re
import subprocess
from pathlib import Path

import pytest

from bench import network
from dev.rig import wait_until
from tests.process.helpers import KiB, MiB, is_payload, payload, wait_empty

SIZE = 8 * MiB
CARDS = "card0", "card1"


@pytest.fixture
def cards(own_network, make_rig):
    """The pods' own addresses are on a third pair of devices."""
    with network.link_for("cubic") as there:
        pid = re.sub(r"\D", "", there[1])
        for number, card in enumerate(CARDS, 1):
            run(f"ip link add {card} type veth peer name {card} netns {pid}")
            for prefix, host in ((), 1), (there, 2):
                run(f"ip address add 10.201.{number}.{host}/24 dev {card}", prefix)
                run(f"ip link set {card} up", prefix)

        def make(interface="card0,card1"):
            edge = {"from": "a", "to": "b", "payloadSize": "9Mi"}
            rig = make_rig([edge], transport={"interface": interface})
            a, b = rig.add("a", network.SENDER_HOST, there), rig.add("b", network.RECEIVER_HOST)
            rig.wait_reported()
            return a, b, there

        yield make


def run(command, prefix=()):
    return subprocess.run([*prefix, *command.split()], check=True, capture_output=True, text=True)


def received():
    rows = map(str.split, Path("/proc/thread-self/net/dev").read_text().splitlines()[2:])
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def move(a, b, key="k", size=SIZE):
    """Returns the bytes that came by each device."""
    before = received()
    a.wire.put("b", key, payload(key, size))
    assert is_payload(b.wire.get("a", key, timeout=60), key, size)
    return {name: count - before[name] for name, count in received().items()}


def drop_all(there, card):
    """Silently, as a switch's port would."""
    run(f"tc qdisc replace dev {card} root pfifo limit 0", there)


@pytest.mark.parametrize("names", [CARDS, ("bench", "card1")], ids=["others", "with its own"])
def test_large_payloads_are_spread_over_the_named_interfaces(cards, names):
    a, b, _ = cards(", ".join(names))
    wait_until(lambda: min(map(move(a, b).get, names)) > SIZE / 5)
    (other,) = {"bench", *CARDS} - {*names}
    assert move(a, b)[other] < 16 * KiB


@pytest.mark.parametrize(
    ("names", "lost"),
    [(CARDS, "card0"), (CARDS, "card1"), (("bench", "card1"), "bench")],
    ids=["the link's", "the other", "the pod's own"],
)
def test_losing_an_interface_loses_no_payload_and_it_is_used_again(cards, background, names, lost):
    a, b, there = cards(",".join(names))
    wait_until(lambda: move(a, b)[lost] > MiB)
    for card in names:
        run(f"tc qdisc add dev {card} root tbf rate 50mbit burst 64k limit 1m", there)
    a.wire.put("b", "slow", payload("slow", SIZE))
    before, getting = received()[lost], background(b.wire.get, "a", "slow", 60)
    wait_until(lambda: received()[lost] > before + 256 * KiB)
    drop_all(there, lost)
    (other,) = {*names} - {lost}
    run(f"tc qdisc delete dev {other} root", there)
    assert is_payload(getting.result(), "slow", SIZE)
    del getting
    for size in 100 * KiB, SIZE, KiB:
        move(a, b, str(size), size)
    wait_empty(a, b)

    run(f"tc qdisc delete dev {lost} root", there)
    wait_until(lambda: move(a, b)[lost] > MiB, seconds=60)


def test_an_agent_that_restarts_without_one_of_its_interfaces_keeps_its_payloads(cards):
    a, b, _ = cards()
    a.wire.put("b", "kept", payload("kept", SIZE))
    run(f"ip link delete {CARDS[0]}")
    a.restart()
    assert is_payload(b.wire.get("a", "kept", timeout=60), "kept", SIZE)
