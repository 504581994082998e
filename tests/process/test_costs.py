"""What a call costs, in things that can be counted: round trips, bytes on the link, and copies."""

import signal
import tracemalloc

import numpy as np
import pytest
import torch

from dev.rig import wait_until
from stagewire.core.blocking import BlockingDriver
from tests.process.helpers import (
    KiB,
    MiB,
    Proxy,
    in_pool,
    inbound,
    is_payload,
    outbound,
    payload,
    poll,
    program,
    wait_empty,
)


@pytest.fixture
def requests(monkeypatch):
    """The names of all that this process asks of any agent."""
    names, ask = [], BlockingDriver.exchange

    def counted(driver, request, deadline):
        names.append(type(request).__name__)
        return ask(driver, request, deadline)

    monkeypatch.setattr(BlockingDriver, "exchange", counted)
    return names


def test_small_puts_rarely_wait_for_the_agent(edge, requests):
    _, a, b = edge(payloadSize="64Mi")
    requests.clear()
    for index in range(1000):
        a.wire.put("b", f"{index:04}", payload(f"{index:04}", 4 * KiB))
    assert (requests.count("Reserve"), len(requests) < 20) == (1, True)
    assert all(is_payload(b.wire.get("a", f"{i:04}"), f"{i:04}", 4 * KiB) for i in range(1000))
    wait_empty(a, b)


def test_a_put_made_while_the_agent_is_dead_is_delivered_by_its_successor(edge):
    _, a, b = edge()
    a.wire.put("b", "k", "first")
    a.kill()
    a.wire.put("b", "k", "last", timeout=0)
    a.start()
    wait_until(lambda: outbound(a).records == 1)
    assert b.wire.get("a", "k") == "last"


def test_credits_yield_to_a_payload_that_needs_the_whole_budget(edge):
    _, a, b = edge(payloadSize="256Ki")
    for index in range(6):  # more than the lane holds
        a.wire.offer("b", str(index), bytes(30 * KiB))
    for _ in range(6):
        b.wire.take("a")
    a.wire.put("b", "whole", payload("whole", MiB))
    assert is_payload(b.wire.get("a", "whole"), "whole", MiB)


def test_a_forked_child_spends_none_of_its_parents_credits_or_offers(edge):
    _, a, b = edge()
    source = """
        import os
        wire.offer("b", "first---", 0)
        child = os.fork()
        for index in range(300):
            wire.offer("b", f"{bool(child):1} {index:06}", index)
        child and os.wait()
    """
    with program(a, source) as process:
        assert process.wait() == 0
    source = """
        import os
        keys = [wire.take("a")[0] for _ in range(41)]
        child = os.fork()
        keys = keys * bool(child) + [wire.take("a")[0] for _ in range(280)]
        child and os.wait()
        print(*keys, sep="\\n")
    """
    with program(b, source) as process:
        keys = process.stdout.read().splitlines()
    assert len(set(keys)) == len(keys) == 601


def test_a_quick_taker_gets_offers_in_order_and_in_batches(edge, requests):
    _, a, other, b = edge(senders=2, payloadSize="64Mi")
    for index in range(2000):
        (a, other)[index % 2].wire.offer("b", str(index), index)
    wait_until(lambda: outbound(a).records == outbound(other).records == 1000)
    requests.clear()
    taken = [b.wire.take("a")[1] for _ in range(2000)]
    assert [[n for n in taken if n % 2 == half] for half in (0, 1)] == [
        list(range(half, 2000, 2)) for half in (0, 1)
    ]
    assert len(requests) < 500


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_offers_fetched_ahead_of_a_taker_that_stops_go_to_another_replica(edge, fate):
    _, a, b, other = edge(receivers=2)
    for index in range(200):
        a.wire.offer("b", str(index), index)
    source = f"""
        import os
        print(*[wire.take("a")[1] for _ in range(40)])
        os.kill(os.getpid(), {int(fate)})
    """
    with program(b, source) as process:
        taken = list(map(int, process.stdout.readline().split()))
        taken += [other.wire.take("a", timeout=5)[1] for _ in range(160)]
    assert sorted(taken) == list(range(200))


def test_offers_stay_in_order_while_batches_are_taken_back(edge, background):
    _, a, b = edge()
    for index in range(3000):
        a.wire.offer("b", str(index), index)
    taken = [b.wire.take("a")[1]]
    while taken[-1] < 2900:
        if len(taken) % 40 == 0:
            background(a.wire.discard, "b", str(taken[-1] + 15))
        taken.append(b.wire.take("a")[1])
    assert taken == sorted(taken)


def test_a_discarded_offer_is_taken_back_from_a_batch(edge):
    _, a, b = edge()
    for index in range(100):
        a.wire.offer("b", str(index), index)
    assert [b.wire.take("a")[1] for _ in range(40)] == list(range(40))
    assert all(a.wire.discard("b", str(index)) for index in range(40, 99))
    wait_until(lambda: outbound(a).records == 1)
    assert b.wire.take("a") == ("99", 99)


def test_repeated_misses_rarely_reach_the_agent_and_notice_an_arrival(edge, requests):
    _, *senders, b = edge(senders=8, payloadSize="64Ki")
    keys = [str(number) for number in range(64)]
    requests.clear()
    for _ in range(100):
        assert not any(poll(b.wire.get, "a", key) for key in keys)
    assert len(requests) < 6400 / 10
    senders[5].wire.put("b", "7", "here")
    wait_until(lambda: inbound(b).records)
    assert poll(b.wire.get, "a", "7") == ["here"]


def test_a_poller_notices_an_offer_and_a_restart_of_its_agent(edge):
    _, a, b = edge()
    for restart in (False, True):
        assert not poll(b.wire.take, "a")
        if restart:
            b.restart()
            wait_until(lambda: inbound(b).peers)
        a.wire.offer("b", "k", 1)
        assert wait_until(lambda: poll(b.wire.take, "a")) == [("k", 1)]


def test_of_many_senders_only_the_holder_is_asked(edge):
    rig, holder, bystander, *_, b = edge(senders=4, payloadSize="64Ki")
    with Proxy(rig, bystander) as proxy:
        before = proxy.to_sender
        for index in range(300):
            holder.wire.put("b", f"key {index}", index)
            assert b.wire.get("a", f"key {index}") == index
        assert proxy.to_sender - before < 300


@pytest.mark.parametrize(("size", "overhead"), [(4 * KiB, 250), (8 * MiB, 1000)])
def test_a_payload_crosses_the_link_once(edge, size, overhead):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        before = proxy.to_receiver
        for _ in range(10):
            a.wire.put("b", "k", payload("k", size))
            assert is_payload(b.wire.get("a", "k"), "k", size)
        assert 10 * size < proxy.to_receiver - before < 10 * (size + overhead)


def test_a_large_value_is_copied_into_the_pool_and_nowhere_else(edge):
    _, a, b = edge()
    value = {"array": np.ones((2048, 2048), "u1").T, "tensor": torch.ones(MiB)}
    a.wire.put("b", "warm", value)
    b.wire.get("a", "warm")
    tracemalloc.start()
    try:
        a.wire.put("b", "k", value)
        received = b.wire.get("a", "k")
        assert tracemalloc.get_traced_memory()[1] < MiB
    finally:
        tracemalloc.stop()
    assert in_pool(received["array"].ctypes.data, b)
    assert in_pool(received["tensor"].data_ptr(), b)


@pytest.mark.parametrize("finishes", [True, False])
def test_a_waiting_receiver_reads_along_and_gets_only_what_was_committed(
    edge, background, finishes
):
    rig, a, b = edge(payloadSize="32Mi")
    source = """
        import numpy
        from stagewire.codec import Encoded
        write = Encoded.write_in_steps
        Encoded.write_in_steps = lambda self, target, marks, passed: write(
            self, target, marks, lambda: (passed(), sys.stdin.readline())
        )
        wire.put("b", "k", numpy.full(40 << 20, 1, "u1"))
    """
    with Proxy(rig, a) as proxy:
        got = background(b.wire.get, "a", "k")
        wait_until(lambda: outbound(a).subscriptions)
        with program(a, source) as writer:
            wait_until(lambda: proxy.to_receiver > 8 * MiB)
            assert not got.done()
            if finishes:
                writer.stdin.close()
                assert got.result().min() == 1
                assert proxy.to_receiver < 41 * MiB
        if not finishes:
            wait_until(lambda: not outbound(a).used and not inbound(b).used)
            a.wire.put("b", "k", "second try")
            assert got.result() == "second try"
