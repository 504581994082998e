"""What an agent tells of itself: metrics, traces, load and heartbeats."""

import asyncio
import os
import socket
import subprocess
import sys
import time
import urllib.request

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

import stagewire
from dev.rig import wait_until
from stagewire.protocol.figures import Figures, Sightings
from tests.process.helpers import MiB, inbound, outbound, payload, program


def scrape(pod):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = direct.open(f"http://{pod.host}:{pod.ports.metrics}/metrics").read().decode()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return text, {each.name.removeprefix("stagewire_"): each.value for each in samples}


def trace(pod, key):
    argv = [sys.executable, "-m", "stagewire.agent", "--", "trace", key]
    found = msgspec.json.decode(subprocess.check_output(argv, env=pod.env), type=Sightings)
    return found.outbound + found.inbound


def test_metrics_count_each_edge_and_name_no_key(edge):
    _, a, b = edge(payloadSize="1Mi", inFlight=2)
    for key in ("secret-1", "secret-2"):
        a.wire.put("b", key, payload(key, MiB))
    with pytest.raises(stagewire.PoolFull):
        a.wire.put("b", "secret-3", payload("", MiB), timeout=0)
    b.wire.get("a", "secret-1")
    wait_until(lambda: outbound(a).delivered and outbound(a).used < 2 * MiB)

    text, found = scrape(a)
    ones = "delivered_payloads_total backlog_payloads refused_puts_total delivery_seconds_count"
    assert [found[name] for name in ones.split()] == [1] * 4
    assert MiB < found["delivered_bytes_total"] == scrape(b)[1]["delivered_bytes_total"] < MiB + 999
    assert MiB < found["pool_used_bytes"] < found["pool_budget_bytes"] == 2 * MiB
    assert '{pipeline="rig",receiver="b",role="sender",sender="a",stage="a"}' in text
    assert "secret" not in text


def test_an_eviction_is_counted_apart_from_expiries(edge):
    _, a, _ = edge(payloadSize="1Mi", inFlight=1)
    a.wire.put("b", "old", payload("old", MiB), evictable=True)
    assert scrape(a)[1]["evicted_payloads_total"] == 0
    a.wire.put("b", "new", payload("new", MiB))
    _, found = scrape(a)
    assert found["evicted_payloads_total"] == 1
    assert found["expired_payloads_total"] == 0


def test_the_metrics_port_answers_while_other_clients_are_silent_slow_or_wrong(edge):
    _, a, _ = edge()

    def send(request):
        connection = socket.create_connection((a.host, a.ports.metrics), timeout=30)
        connection.sendall(request)
        return connection

    def answer(connection):
        with connection, connection.makefile("rb") as file:
            head, _, body = file.read().partition(b"\r\n\r\n")
        return head.partition(b"\r\n")[0], body

    send(b"").close()
    with send(b""), send(b"GET /hea") as slow:
        assert answer(send(b"no request\r\n\r\n")) == (b"", b"")
        assert answer(send(b"HEAD / HTTP/1.0\r\n\r\n")) == (b"HTTP/1.1 404 Not Found", b"")
        _, figures = answer(send(b"GET /figures?x=1 HTTP/1.1\r\nHost: a\r\n\r\n"))
        assert list(msgspec.json.decode(figures, type=Figures).outbound) == ["b"]
        slow.sendall(b"lthz HTTP/1.0\r\n\r\n")
        assert answer(slow) == (b"HTTP/1.1 200 OK", b"ok\n")


def test_a_trace_follows_a_key_from_its_waiter_to_its_delivery(edge, background):
    _, a, b = edge()
    began, key = time.time(), "--odd key\n"
    assert trace(a, key) == trace(b, key) == []
    waiting = background(b.wire.get, "a", key)
    wait_until(lambda: inbound(b).waiting)
    assert [(seen.stage, seen.state) for seen in trace(b, key)] == [("a", "awaited")]

    a.wire.put("b", key, 1)
    waiting.result()
    wait_until(lambda: outbound(a).delivered)
    a.wire.offer("b", key, 2)
    a.wire.offer("b", key, 3)
    story = sorted(trace(a, key), key=lambda seen: seen.state)
    assert [(s.state, s.peer) for s in story] == [
        ("delivered", b.uid),
        ("offered", ""),
        ("offered", ""),
    ]
    assert all(began <= seen.since <= time.time() for seen in story)


def test_an_expiry_is_traced_and_reported_as_back_pressure(edge):
    rig, a, _ = edge(ttl="100ms")
    a.wire.put("b", "k", 1)
    wait_until(lambda: rig.reports[a.uid].back_pressure == {"b": "expiry"})
    assert [seen.state for seen in trace(a, "k")] == ["expired"]
    assert rig.reports[a.uid].version == stagewire.__version__


def test_load_adds_up_over_programs_and_ends_with_each(edge):
    rig, a, b = edge()
    b.wire.report_load(queued=5)
    b.wire.report_load(queued=2, executing=1)
    with program(b, "wire.report_load(executing=10); import signal; signal.pause()"):
        wait_until(lambda: (heartbeat := rig.pulses.get(b.uid)) and heartbeat.figures.load == 13)
    wait_until(lambda: b.wire.figures().load == 3)
    with pytest.raises(ValueError, match="negative"):
        a.wire.report_load(queued=-1)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (
            {"transport": {"interface": "nic7"}},
            1,
            "transport.interface names nic7, and this pod has",
        ),
        ({"stage_ports": "its data port"}, 98, "another process on this host holds port"),
    ],
)
def test_an_agent_that_cannot_listen_says_why(edge, tmp_path, change, status, words):
    _, a, b = edge()
    b.kill()
    if "stage_ports" in change:
        change = {"stage_ports": [a.ports.data]}
    config = msgspec.json.encode(msgspec.json.decode(b.env["STAGEWIRE_AGENT_CONFIG"]) | change)
    env = b.env | {"STAGEWIRE_AGENT_CONFIG": config, "STAGEWIRE_SOCKET": os.fspath(tmp_path / "s")}
    done = subprocess.run([sys.executable, "-m", "stagewire.agent"], env=env, capture_output=True)
    assert (done.returncode, words in done.stderr.decode()) == (status, True)


def test_a_load_outlasts_a_cancelled_call(edge):
    _, _, b = edge()

    async def scenario():
        async with stagewire.connect_async(socket=b.socket) as wire:
            await wire.report_load(executing=7)
            getting = asyncio.create_task(wire.get("a", "never"))
            await asyncio.to_thread(wait_until, lambda: inbound(b).waiting)
            getting.cancel()
            await asyncio.to_thread(wait_until, lambda: not inbound(b).waiting)
            return b.wire.figures().executing

    assert asyncio.run(scenario()) == 7


def test_the_operator_hears_from_an_agent_after_each_restart(edge):
    rig, a, _ = edge()
    for load in (1, 2):
        a.restart()
        a.wire.report_load(executing=load)
        wait_until(lambda load=load: (p := rig.pulses.get(a.uid)) and p.figures.executing == load)
