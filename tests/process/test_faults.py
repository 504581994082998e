"""Agents that die, pods that vanish, and links that stall."""

import contextlib
import mmap
import random
import shutil
import signal
import socket
from pathlib import Path

import pytest
import torch

import stagewire
from dev.rig import wait_until
from dev.shell import run
from tests.process.helpers import (
    KiB,
    MiB,
    Proxy,
    fetch_offer_ahead,
    inbound,
    is_payload,
    outbound,
    payload,
    reroute,
    wait_empty,
)

SIZE = 16 * MiB


@pytest.fixture
def halfway(edge, background):
    """A get of the key "k", with its transfer held up part of the way through."""
    rig, a, b = edge(inFlight=8)
    with Proxy(rig, a) as proxy:
        a.wire.put("b", "k", payload("k", SIZE))
        proxy.stall_after(2 * MiB)
        getting = background(b.wire.get, "a", "k", timeout=60)
        proxy.wait_stalled()
        yield rig, a, b, proxy, getting


@pytest.mark.parametrize("victim", ["sender", "receiver", "link"])
def test_a_transfer_that_is_broken_off_arrives_once(halfway, victim):
    _, a, b, proxy, getting = halfway
    {"sender": a.restart, "receiver": b.restart, "link": proxy.cut}[victim]()
    proxy.resume()
    assert is_payload(getting.result(), "k", SIZE)
    wait_until(lambda: not outbound(a).records)
    with pytest.raises(stagewire.Timeout):
        b.wire.get("a", "k", timeout=0.3)


def test_a_transfer_finishes_after_a_partition_that_outlasts_the_link(halfway):
    _, a, b, proxy, getting = halfway
    wait_until(lambda: not inbound(b).peers and not outbound(a).peers, "both to notice")
    assert (getting.done(), outbound(a).backlog) == (False, 1)
    proxy.resume()
    assert is_payload(getting.result(), "k", SIZE)


@pytest.mark.parametrize("change", ["discard", "overwrite", "expire"])
def test_a_slow_reader_gets_the_whole_old_value(halfway, change):
    rig, a, _, proxy, getting = halfway
    if change == "discard":
        a.wire.discard("b", "k")
    elif change == "overwrite":
        a.wire.put("b", "k", "new")
    else:
        rig.set_edges([{"from": "a", "to": "b", "ttl": "1ms"}])
        wait_until(lambda: outbound(a).expired)
    a.wire.put("b", "next", payload("next", SIZE - MiB))  # would land on it, had it been freed
    proxy.resume()
    assert is_payload(getting.result(), "k", SIZE)


def test_a_destroyed_sender_is_an_error_and_its_address_can_be_reused(halfway):
    rig, a, b, proxy, getting = halfway
    rig.remove(a)
    proxy.resume()
    successor = rig.add("a", like=a)
    with pytest.raises(stagewire.PayloadLost, match=r"get 'k' on edge a -> b: .* is gone"):
        getting.result()
    successor.wire.put("b", "new", payload("new", MiB))
    assert is_payload(b.wire.get("a", "new"), "new", MiB)
    wait_empty(successor, b)


def test_a_claim_passes_on_only_when_its_pod_is_gone(halfway):
    rig, a, b, proxy, _ = halfway
    b.kill()
    proxy.resume()
    other = rig.add("b")
    wait_until(lambda: inbound(other).peers)
    with pytest.raises(stagewire.Timeout):
        other.wire.get("a", "k", timeout=1)
    rig.remove(b)
    assert is_payload(other.wire.get("a", "k"), "k", SIZE)
    assert outbound(a).repeated == 1


def test_a_delivery_whose_acknowledgement_is_lost_is_not_repeated(edge):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        a.wire.offer("b", "k", "once")
        fetch_offer_ahead(b)
        proxy.stall_after(0)
        assert b.wire.take("a") == ("k", "once")
        a.restart()
        b.restart()
        assert outbound(a).records == 1
        proxy.cut()
        proxy.resume()
        wait_empty(a, b)
        assert outbound(a).delivered == 1


def test_restarted_agents_carry_on_with_no_operator_and_spare_held_tensors(edge):
    rig, a, b = edge(payloadSize="1Mi")
    a.wire.put("b", "held", payload("held", MiB))
    held = b.wire.get("a", "held")
    buffer = a.wire.empty("b", MiB, "uint8")
    buffer[:] = payload("buffer", MiB)
    a.wire.offer("b", "waiting", [payload("waiting", 100), buffer])
    rig.stop_operator()
    a.restart()
    b.restart()
    for index in range(10):
        a.wire.put("b", "churn", payload(str(index), MiB))
        assert is_payload(b.wire.get("a", "churn"), str(index), MiB)
    assert is_payload(held, "held", MiB)
    assert is_payload(b.wire.take("a")[1][1], "buffer", MiB)
    del held, buffer
    wait_empty(a, b)


def test_nothing_is_lost_or_doubled_while_agents_are_killed_under_load(edge, background):
    _, *pods = edge(senders=2, receivers=2)
    sizes = [4 * KiB, 4 * KiB, 300 * KiB, 2 * MiB]
    sent, received, stop = [], [], []

    def produce(name, wire):
        for index in range(100_000):
            if stop:
                return
            wire.offer("b", f"{name}-{index}", payload(f"{name}-{index}", sizes[index % 4]))
            sent.append(f"{name}-{index}")

    def consume(wire):
        while (job := wire.take("a"))[1] is not None:
            key, value = job
            assert is_payload(value, key, sizes[int(key.split("-")[1]) % 4])
            received.append(key)

    producers = [background(produce, name, pod.wire) for name, pod in zip("xy", pods, strict=False)]
    consumers = [background(consume, pod.wire) for pod in pods[2:]]
    for victim in random.Random(1).choices(pods, k=20):
        goal = len(received) + 60
        wait_until(lambda goal=goal: len(received) > goal, "progress")
        victim.restart()
    stop.append(True)
    for producer in producers:
        producer.result()
    wait_until(lambda: len(received) >= len(sent), "the rest")
    for index in range(2):
        pods[0].wire.offer("b", f"stop-{index}", None)
    for consumer in consumers:
        consumer.result()
    assert sorted(received) == sorted(sent)
    wait_empty(*pods)


def test_a_suspended_sender_holds_up_no_other(edge):
    _, frozen, live, b = edge(senders=2)
    frozen.wire.offer("b", "stuck", 0)
    wait_until(lambda: outbound(frozen).records)
    frozen.process.send_signal(signal.SIGSTOP)
    for index in range(20):
        live.wire.put("b", "k", index)
        live.wire.offer("b", "k", index)
        assert b.wire.get("a", "k") == b.wire.take("a")[1] == index
    assert inbound(b).peers == 2  # so none of that waited for the link to be given up
    frozen.process.send_signal(signal.SIGCONT)
    assert b.wire.take("a") == ("stuck", 0)


def test_a_sender_that_answers_no_dial_holds_up_no_other(edge):
    rig, silent, *others, b = edge(senders=3)
    # A listener whose queue is full drops what comes next without a word.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as hole,
        socket.create_connection(hole.getsockname()),
    ):
        reroute(rig, silent, hole.getsockname()[1])
        dialling = f":{hole.getsockname()[1]:04X} 02 "  # the state SYN_SENT
        wait_until(lambda: dialling in Path(f"/proc/{b.process.pid}/net/tcp").read_text())
        for index, sender in enumerate(others * 10):
            sender.wire.put("b", "k", index)
            sender.wire.offer("b", "k", index)
            assert b.wire.get("a", "k") == b.wire.take("a")[1] == index
        assert inbound(b).peers == 2


def test_a_call_to_a_suspended_agent_does_not_hang(edge):
    _, a = edge(receivers=0)
    wire = a.wire
    a.process.send_signal(signal.SIGSTOP)
    with pytest.raises(stagewire.AgentUnavailable, match="does not answer"):
        wire.put("b", "k", 1, timeout=0)
    a.process.send_signal(signal.SIGCONT)
    wait_empty(a)


def test_a_transfer_to_a_suspended_receiver_finishes_afterwards(edge, background):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        a.wire.put("b", "k", payload("k", SIZE))
        proxy.stall_after(SIZE // 2)
        getting = background(b.wire.get, "a", "k", 90)
        proxy.wait_stalled()
        b.process.send_signal(signal.SIGSTOP)
        proxy.resume()
        wait_until(lambda: not outbound(a).peers, "the sender to notice")
        assert (getting.done(), outbound(a).backlog) == (False, 1)
        b.process.send_signal(signal.SIGCONT)
        assert is_payload(getting.result(), "k", SIZE)
        del getting  # it holds the view
        wait_empty(a, b)


@pytest.fixture
def confine(root):
    """Starts a pod afresh on a volume that its pool all but fills."""
    with contextlib.ExitStack() as stack:

        def confine(pod):
            pod.kill()
            size = (pod.folder / "pool").stat().st_size + MiB
            run("mount", "-t", "tmpfs", "-o", f"size={size}", "pod", pod.folder)
            stack.callback(run, "umount", "--lazy", pod.folder)
            pod.start()

        yield confine


def test_an_agent_restarts_where_there_is_room_for_only_one_pool(edge, confine):
    rig, a, b = edge()
    confine(b)
    rig.wait_connected()
    a.wire.put("b", "held", payload("held", 2 * MiB))
    held, pool = b.wire.get("a", "held"), b.folder / "pool"
    before = pool.stat()
    assert shutil.disk_usage(b.folder).free < before.st_size
    b.restart()
    rig.wait_connected()
    maps = Path(f"/proc/{b.process.pid}/maps").read_text().splitlines()
    shared = {
        line.split()[4] for line in maps if line.split()[1].endswith("s") and " /dev/" in line
    }
    assert (shared, pool.stat().st_blocks) == ({str(before.st_ino)}, before.st_blocks)
    assert is_payload(held, "held", 2 * MiB)


def test_records_that_a_program_has_written_over_are_dropped_and_the_rest_survive(edge):
    rig, a, b = edge()
    for key in ("first", "spoilt", "last"):
        a.wire.put("b", key, payload(key, MiB))
    a.kill()
    with (a.folder / "pool").open("r+b") as file, mmap.mmap(file.fileno(), 0) as pool:
        at = pool.find(b"spoilt")
        pool[at - 2 : at] = b"\xc1\xc1"
    a.start()
    rig.wait_connected()
    assert all(is_payload(b.wire.get("a", key), key, MiB) for key in ("first", "last"))
    assert "dropped 1 records" in a.log
    wait_empty(a, b)


def test_threads_that_mix_sizes_and_odd_tensors_each_get_their_own(edge, background):
    _, a, b = edge()
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64

    def value(key, size):
        flat = torch.from_numpy(payload(key, size) & 1)
        odd = [flat.view(dtype).view(4, -1).t()[::2] for dtype in dtypes]
        return [flat, flat[0], flat[:0], *odd]

    def bits(tensors):
        return [
            (t.dtype, t.shape, t.flatten().contiguous().view(torch.uint8).numpy().tobytes())
            for t in tensors
        ]

    def work(thread):
        for number, size in enumerate([16 * KiB, 16 * KiB, 2 * MiB] * 4):
            a.wire.put("b", key := f"{thread}-{number}", sent := value(key, size))
            assert bits(b.wire.get("a", key)) == bits(sent)

    for done in [background(work, thread) for thread in range(8)]:
        done.result()
    wait_empty(a, b)
