"""Several processes in a pod, and what they do: fork, close, die."""

import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

import stagewire
from dev.rig import wait_until
from tests.process.helpers import (
    KiB,
    MiB,
    inbound,
    is_payload,
    outbound,
    payload,
    program,
    wait_empty,
)


def test_processes_of_one_pod_share_its_agent(edge):
    _, a, b = edge()
    send = "[wire.put('b', f'{N}-{i}', bytes([N, i]) * 50_000) for i in range(100)]"
    with program(a, f"N = 1; {send}") as one, program(a, f"N = 2; {send}") as two:
        for index in range(100):
            for n in (1, 2):
                assert b.wire.get("a", f"{n}-{index}") == bytes([n, index]) * 50_000
        assert (one.wait(), two.wait()) == (0, 0)


def test_the_client_and_the_agent_load_only_what_they_need(edge):
    _, a, _ = edge()
    source = (
        "wire.put('b', 'k', [1]); print({'torch', 'numpy', 'zmq', 'asyncio'} & set(sys.modules))"
    )
    with program(a, source) as process:
        assert process.stdout.read() == "set()\n"
    maps = Path(f"/proc/{a.process.pid}/maps").read_text()
    assert "/torch/" not in maps
    assert "/numpy/" not in maps


def test_room_comes_back_from_a_program_killed_while_writing(edge):
    _, a, b = edge()
    source = """
        from stagewire.codec import Encoded
        Encoded.write = lambda *_: (print("writing"), sys.stdin.read())
        wire.put("b", "k", bytes(1 << 20))
    """
    with program(a, source) as process:
        assert process.stdout.readline() == "writing\n"
        assert outbound(a).used >= MiB
    wait_empty(a)
    with pytest.raises(stagewire.Timeout):
        b.wire.get("a", "k", timeout=0.2)


def test_room_comes_back_from_a_program_killed_while_holding_views(edge):
    _, a, b = edge()
    a.wire.put("b", "k", payload("k", MiB))
    with program(b, "held = wire.get('a', 'k'); print('held'); sys.stdin.read()") as process:
        assert process.stdout.readline() == "held\n"
        assert inbound(b).used >= MiB
    wait_empty(a, b)


def test_another_replica_gets_what_a_killed_program_had_claimed(edge):
    _, a, doomed, other = edge(receivers=2)
    a.wire.offer("b", "k", "job")
    source = """
        stagewire.codec.decode = lambda *_: (print("reading"), sys.stdin.read())
        wire.take("a")
    """
    with program(doomed, source) as process:
        assert process.stdout.readline() == "reading\n"
        with pytest.raises(stagewire.Timeout):
            other.wire.take("a", timeout=0.3)
    assert other.wire.take("a") == ("k", "job")


def test_a_payload_that_a_program_cannot_rebuild_is_not_lost(edge):
    _, a, b = edge()
    a.wire.offer("b", "k", torch.ones(3))
    source = """
        sys.modules["torch"] = None
        try:
            wire.take("a")
        except stagewire.UnsupportedValue as error:
            print(error)
    """
    with program(b, source) as process:
        assert "install torch in this stage; 'k' stays with its sender" in process.stdout.read()
    assert b.wire.take("a")[1].tolist() == [1, 1, 1]


def test_an_offer_that_a_program_cannot_rebuild_does_not_block_those_behind_it(edge):
    _, a, b = edge()
    a.wire.offer("b", "tensor", torch.ones(3))
    a.wire.offer("b", "plain", 1)
    source = """
        sys.modules["torch"] = None
        try:
            wire.take("a")
        except stagewire.UnsupportedValue:
            print(wire.take("a"))
    """
    with program(b, source) as process:
        assert process.stdout.read() == "('plain', 1)\n"


def test_a_forked_child_and_its_parent_each_keep_an_inherited_view(edge):
    _, a, b = edge(payloadSize="512Ki")
    for key in ("parent's", "child's"):
        a.wire.put("b", key, payload(key, 512 * KiB))
    source = """
        import os, zlib
        views = {key: wire.get("a", key) for key in ("parent's", "child's")}
        child = os.fork()
        kept = views.pop("parent's" if child else "child's")
        views.clear()
        os.write(1, b"dropped\\n")
        if child:
            os.wait()
        else:
            for _ in range(20):
                wire.get("a", "churn")[:] = 0
        print(zlib.crc32(kept))
    """
    with program(b, source) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["dropped\n"] * 2
        for delivered in range(3, 23):
            a.wire.put("b", "churn", payload("churn", 512 * KiB))
            wait_until(lambda n=delivered: outbound(a).delivered == n)
        sums = [int(line) for line in process.stdout]
    assert sums == [zlib.crc32(payload(key, 512 * KiB)) for key in ("child's", "parent's")]
    wait_empty(a, b)


def test_close_ends_the_calls_of_other_threads_and_spares_tensors(edge, background):
    _, a, b = edge(inFlight=1)
    sender, receiver = stagewire.connect(socket=a.socket), stagewire.connect(socket=b.socket)
    sender.put("b", "held", payload("held", MiB))
    held = receiver.get("a", "held")
    sender.put("b", "fills", payload("fills", 4 * MiB))
    calls = [
        background(sender.put, "b", "blocked", payload("blocked", MiB), timeout=None),
        background(receiver.get, "a", "never", timeout=None),
    ]
    wait_until(lambda: outbound(a).waiting and inbound(b).waiting)
    sender.close()
    receiver.close()
    for call in [*calls, background(receiver.take, "a")]:
        with pytest.raises(stagewire.AgentUnavailable, match="closed"):
            call.result()
    assert is_payload(b.wire.get("a", "fills"), "fills", 4 * MiB)
    assert is_payload(held, "held", MiB)


def test_walking_away_leaks_nothing(edge):
    _, a, b = edge(ttl="1s")

    def descriptors():
        pids = "self", a.process.pid, b.process.pid
        return [len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids]

    before = descriptors()
    for request in range(300):
        with stagewire.connect(socket=a.socket) as out, stagewire.connect(socket=b.socket) as into:
            for chunk in range(5):
                out.put("b", f"{request}-{chunk}", chunk)
            assert [into.get("a", f"{request}-{chunk}") for chunk in range(2)] == [0, 1]
            with pytest.raises(stagewire.Timeout):
                into.get("a", f"{request}-9", timeout=0)
    wait_empty(a, b)
    wait_until(lambda: all(map(int.__le__, descriptors(), before)), "descriptors to close")


def test_no_agent_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.delenv("STAGEWIRE_SOCKET", raising=False)
    with pytest.raises(stagewire.AgentUnavailable, match="STAGEWIRE_SOCKET is not set"):
        stagewire.connect()
    with pytest.raises(stagewire.AgentUnavailable, match=r"no agent at .*nothing"):
        stagewire.connect(socket=tmp_path / "nothing", timeout=0.05)


def test_rank_defaults_to_local_rank(edge, monkeypatch):
    _, a = edge(receivers=0)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [stagewire.connect(socket=a.socket, rank=rank).rank for rank in (None, 0)] == [3, 0]


def test_a_second_agent_leaves_the_pool_alone(edge):
    _, a, b = edge()
    a.wire.put("b", "k", "kept")
    argv = [sys.executable, "-m", "stagewire.agent"]
    assert "another agent" in subprocess.run(argv, env=a.env, capture_output=True, text=True).stderr
    assert b.wire.get("a", "k") == "kept"
