"""Past a limit: a quick refusal that names it, in bounded memory, and nothing else is disturbed."""

import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire.agent.sending import MAX_BULK
from stagewire.codec.format import MAX_BUFFERS
from stagewire.core.blocking import MOST_CONNECTIONS
from stagewire.errors import ProtocolError
from stagewire.protocol import MAX_CLIENTS, VERSION, local
from stagewire.protocol.framing import frame
from tests.process.helpers import MiB, dial, outbound, poll, program, wait_empty


def works(a, b):
    a.wire.put("b", "well", bytes(MiB))
    return b.wire.get("a", "well") == bytes(MiB)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("'k' * 10**7", "1", "at most 1024 UTF-8 bytes"),
        ("'k'", "functools.reduce(lambda x, _: [x], range(10**5), 1)", "nested more than 128"),
        ("'k'", "functools.reduce(lambda x, _: [x] * 500, range(100), 1)", "past 4,194,304 items"),
        ("'k'", "[bytes(300)] * 10**6", "past 65,536 tensors"),
        ("'k'", "['x' * 2**20] * 1000", "past 134,217,728 characters"),
        ("'k'", "[{'x' * 2**20: 1}] * 1000", "past 134,217,728 characters"),
        ("'k'", "[bytes(255)] * 4_000_000", "past 134,217,728 characters"),
        ("'k'", "{functools.reduce(lambda x, _: (x,), range(3000), 1): 1}", "nested more than"),
    ],
)
def test_a_key_or_a_value(edge, key, value, message):
    _, a, b = edge()
    source = f"""
        import functools, resource
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (256 << 20),) * 2)
        try:
            wire.put("b", {key}, {value})
        except stagewire.UnsupportedValue as error:
            print(error)
    """
    with program(a, source) as process:
        said = process.stdout.read()
    assert (message in said, len(said) < 500, works(a, b)) == (True, True, True)


def test_the_most_tensors_arrive(edge):
    _, a, b = edge(payloadSize="16Mi")
    a.wire.put("b", "k", list(np.arange(MAX_BUFFERS).reshape(-1, 1)))
    assert np.array_equal(np.concatenate(b.wire.get("a", "k")), np.arange(MAX_BUFFERS))


def test_keys_outstanding_at_a_sender(edge):
    _, a, b = edge(payloadSize="2Mi")
    for number in range(4096):
        a.wire.put("b", str(number), number)
    with pytest.raises(stagewire.PoolFull, match="as many as it can hold"):
        a.wire.put("b", "more", 0, timeout=0)
    assert (b.wire.get("a", "7"), works(a, b)) == (7, True)


def test_keys_awaited_at_a_receiver(make_rig):
    """With a lower limit, as polls lapse before so many can be made."""
    lowered = (
        "import sys, runpy; from stagewire.ledger.receiving import matching;"
        " matching.MAX_AWAITED = 50; del sys.argv[1:];"
        " runpy.run_module('stagewire.agent', run_name='__main__')"
    )
    rig = make_rig([{"from": "a", "to": "b", "payloadSize": "1Mi"}])
    a, b = rig.add("a"), rig.add("b", prefix=[sys.executable, "-c", lowered])
    rig.wait_connected()
    with pytest.raises(stagewire.PoolFull, match="already waits or polls for"):
        [poll(b.wire.get, "a", str(number)) for number in range(10_000)]
    wait_until(lambda: not outbound(a).subscriptions)
    assert works(a, b)


def test_connections_from_a_receiver(edge):
    _, a, b = edge()
    held = [dial(a, b, "bulk") for _ in range(MAX_BULK)]
    with pytest.raises(ProtocolError, match=f"has {MAX_BULK} connections from this receiver"):
        held += [dial(a, b, "bulk") for _ in range(3)]
    for connection in held:
        connection.close()
    assert works(a, b)


def test_connections_from_the_pod(edge):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < MAX_CLIENTS + 1000:
        pytest.skip(f"it needs {MAX_CLIENTS + 1000:,} file descriptors; raise `ulimit -Hn`")
    _, a, b = edge()
    held = []
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1],) * 2)
    try:
        while len(held) < MAX_CLIENTS:
            held.append(connection := socket.socket(socket.AF_UNIX))
            connection.connect(str(a.socket))
            connection.sendall(frame(local.Hello(VERSION)))
        held[-1].recv(1)
        with pytest.raises(stagewire.AgentUnavailable, match="has 16,384 connections"):
            stagewire.connect(socket=a.socket)
        assert works(a, b)
        status = Path(f"/proc/{a.process.pid}/status").read_text()
        assert int(status.partition("RssAnon:")[2].split()[0]) < 160 * 1024
    finally:
        for connection in held:
            connection.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_burst_of_calls_leaves_few_connections_open(edge):
    _, a, b = edge()
    keys = [str(number) for number in range(MOST_CONNECTIONS + 50)]
    descriptors = Path(f"/proc/{b.process.pid}/fd")
    before = len([*descriptors.iterdir()])
    with ThreadPoolExecutor(len(keys)) as pool:
        calls = {key: pool.submit(b.wire.get, "a", key, 100) for key in keys}
        wait_until(lambda: outbound(a).subscriptions == len(keys))
        for key, call in calls.items():
            a.wire.put("b", key, key)
            assert call.result() == key
    wait_until(lambda: len([*descriptors.iterdir()]) <= before + MOST_CONNECTIONS + 10)
    assert works(a, b)


@pytest.mark.timeout(300)
def test_a_payload_of_over_4_gib(make_rig):
    available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    if int(available) < 11 << 20:
        pytest.skip("it needs 11 GiB of free memory; close other programs, or use a larger machine")
    rig = make_rig([{"from": "a", "to": "b", "payloadSize": "4100Mi", "inFlight": 1}])
    a, b = rig.add("a"), rig.add("b")
    rig.wait_connected(120)
    sent, marks = np.zeros(4097 * MiB + 5, np.uint8), slice(4, None, 17 * MiB)  # mostly untouched
    sent[marks] = np.arange(1, 1 + len(sent[marks]))
    a.wire.put("b", "k", {"huge": sent, "after": np.arange(9999)}, timeout=120)
    found = b.wire.get("a", "k", timeout=120)
    assert np.array_equal(found["huge"][marks], sent[marks])
    assert (np.count_nonzero(found.pop("huge")), found.pop("after")[-1]) == (242, 9998)
    wait_empty(a, b)
