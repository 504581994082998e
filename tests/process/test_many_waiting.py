"""A live call is neither slowed nor starved by however many others are waiting or held."""

import contextlib
import sys
import threading
from concurrent import futures

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import codec
from stagewire.core import sending
from stagewire.core.mapping import Mapping
from stagewire.ledger.receiving.matching import LAPSE_SECONDS
from tests.process.helpers import KiB, MiB, inbound, is_payload, outbound, payload, poll
from tests.process.shared_rigs import running_rig, stopped, wait_freed

# An agent that counts its function calls, and reports the count as its `strangers`.
COUNTING = """
import itertools, runpy, sys
from msgspec.structs import replace
from stagewire.agent.service import Agent
calls, figures = itertools.count(), Agent._figures
Agent._figures = lambda self: replace(figures(self), strangers=next(calls))
sys.setprofile(lambda *_: next(calls))
del sys.argv[1:]
runpy.run_module("stagewire.agent", run_name="__main__")
"""


@pytest.fixture(scope="module")
def counted():
    with running_rig([("a", "b", "2Mi")], "ab", prefix=[sys.executable, "-c", COUNTING]) as site:
        yield site[1:]


@pytest.fixture(scope="module")
def site():
    with running_rig([("a", "b", "1Mi")], "ab") as site:
        yield site[1:]


@pytest.fixture
def pods(site):
    yield site
    wait_freed(*site)


def waiting_puts(a, b, count):
    a.put("b", "filler", bytes(7 * MiB))
    large = np.zeros(2 * MiB, "u1")
    puts = [a.start_put("b", f"w{n}", large, None) for n in range(count)]
    wait_until(lambda: a.figures().outbound["b"].waiting == count)
    yield
    assert all(put.cancel() for put in puts)
    a.discard("b", "filler")


def waiting_gets(a, b, count):
    gets = [b.start_get("a", f"g{n}", None) for n in range(count)]
    wait_until(lambda: a.figures().outbound["b"].subscriptions == count)
    yield
    assert all(get.cancel() for get in gets)


def held_payloads(a, b, count):
    for n in range(count):
        a.put("b", f"h{n}", n, evictable=n % 2)
    yield
    for n in range(count):
        a.discard("b", f"h{n}")


def open_streams(a, b, count):
    writers = [a.open_stream("b", f"s{count}-{n}", None) for n in range(count)]
    for writer in writers:
        writer.send(1)
    yield
    for writer in writers:
        writer.abort()


@pytest.mark.parametrize("crowd", [waiting_puts, waiting_gets, held_payloads, open_streams])
def test_the_agents_steps_for_a_payload_do_not_depend_on_a_crowd(counted, crowd):
    a, b = (pod.wire for pod in counted)

    def steps():
        before = a.figures().strangers + b.figures().strangers
        a.put("b", "live", bytes(100 * KiB))
        b.get("a", "live")
        return a.figures().strangers + b.figures().strangers - before

    least = {}  # as a tick can fall within any one try
    for count in 10, 500:
        with contextlib.contextmanager(crowd)(a, b, count):
            least[count] = min(steps() for _ in range(10))
    assert least[500] < least[10] + 490, "that is a step for each"


def test_copies_that_are_queued_hold_few_locks(pods, monkeypatch):
    (a, b), resume, locked, encoded = pods, threading.Event(), [], []
    write, lock, encode = sending._write, Mapping.lock, codec.encode
    monkeypatch.setattr(codec, "encode", lambda *args: encoded.append(None) or encode(*args))
    monkeypatch.setattr(Mapping, "lock", lambda *args: locked.append(None) or lock(*args))
    monkeypatch.setattr(sending, "_write", lambda *args: resume.wait() and write(*args))
    try:
        with stopped(a):  # or the first copies could take the threads that encode the others
            puts = [a.wire.start_put("b", str(n), [n] * 300) for n in range(500)]
            wait_until(lambda: len(encoded) == 500)
        wait_until(lambda: len(locked) >= 64)
        wait_until(lambda: outbound(a).records > 64)
        a.wire.start_get("b", "a round trip on their connection", 0).exception()
        assert len(locked) == 64
    finally:
        resume.set()
    assert [put.result() for put in puts] == [None] * 500
    gets = [b.wire.start_get("a", str(n), device="cpu") for n in range(500)]
    for get in gets[::2]:
        get.cancel()
    for n, get in enumerate(gets):
        assert (b.wire.get("a", str(n)) if get.cancelled() else get.result()) == [n] * 300


def test_keys_that_are_polled_too_seldom_to_be_kept_still_arrive(pods):
    (a, b), sizes = pods, {"small": 10, "medium": 100 * KiB, "large": MiB}
    for key, size in sizes.items():
        a.wire.put("b", key, payload(key, size))
        assert not poll(b.wire.get, "a", key)
    wait_until(lambda: outbound(a).claimed == len(sizes))
    wait_until(lambda: not outbound(a).claimed, "the polls to lapse", 10 * LAPSE_SECONDS)
    for key, size in sizes.items():
        assert is_payload(b.wire.get("a", key, 0), key, size)


def test_paused_streams_leave_room_for_a_live_one_and_for_a_put(pods):
    (a, b), writers, readers = pods, [], []
    for n in range(100):
        writers.append(a.wire.open_stream("b", f"paused-{n}", None))
        ticket = writers[-1].send("first")
        readers.append(b.wire.read_stream("a", f"paused-{n}"))
        next(readers[-1])
        ticket.wait()

    def send(writer):
        with contextlib.suppress(stagewire.StreamAborted):
            writer.send(bytes(48 * KiB))

    for thread in (threads := [threading.Thread(target=send, args=[each]) for each in writers]):
        thread.start()
    try:
        wait_until(lambda: outbound(a).used > 2 * MiB - 50 * KiB)
        a.wire.put("b", "k", bytes(MiB))
        assert len(b.wire.get("a", "k")) == MiB
        live = threading.Thread(
            target=a.wire.open_stream("b", "live").send, args=[bytes(MiB)], kwargs={"last": True}
        )
        live.start()
        assert list(b.wire.read_stream("a", "live")) == [bytes(MiB)]
    finally:
        for each in readers:
            each.abort()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("how", ["put", "start_put", "stream", "empty"])
def test_scattered_orphans_refuse_nothing_that_the_budget_has_room_for(pods, how):
    (a, b), size = pods, 3 * MiB
    for n in range(16):
        a.wire.put("b", f"gap-{n}", bytes(180 * KiB))
        a.wire.put("b", f"orphan-{n}", bytes(69 * KiB if n % 2 else 1))
    for n in range(16):
        a.wire.discard("b", f"gap-{n}")
    value = payload("k", size)
    if how == "empty":
        (value := a.wire.empty("b", size, "u1"))[:] = payload("k", size)
    if how == "stream":
        writer = a.wire.open_stream("b", "k")
        threading.Thread(target=writer.send, args=[value], kwargs={"last": True}).start()
        assert is_payload(b.wire.read_stream("a", "k").merged(), "k", size)
    else:
        getattr(a.wire, "put" if how == "empty" else how)("b", "k", value)
        assert is_payload(b.wire.get("a", "k"), "k", size)
    for n in range(16):
        a.wire.discard("b", f"orphan-{n}")


def test_what_an_idle_poller_had_fetched_makes_way_for_a_live_get(pods):
    a, b = pods
    a.wire.put("b", "kept", np.zeros(2 * MiB, "u1"))
    kept = b.wire.get("a", "kept")
    a.wire.put("b", "polled", bytes(2 * MiB))
    assert not poll(b.wire.get, "a", "polled")
    wait_until(lambda: inbound(b).used > 4 * MiB)
    a.wire.put("b", "live", payload("live", MiB))
    assert is_payload(b.wire.get("a", "live"), "live", MiB)
    assert len(b.wire.get("a", "polled")) == len(kept)


def test_idle_polls_of_more_keys_than_it_has_records_leave_a_receiver_some():
    with running_rig([("a", "b", "1Mi")], "aab") as (_, *senders, b):
        keys = [(pod, f"{pod.uid}-{n}") for pod in senders for n in range(2100)]
        for pod, key in keys:
            pod.wire.put("b", key, 1)
        futures.wait([b.wire.start_get("a", key, 0) for _, key in keys])
        wait_until(lambda: inbound(b).records)
        senders[0].wire.put("b", "live", 2)
        assert b.wire.get("a", "live") == 2  # behind the others, on the link
        assert inbound(b).records < 2100
