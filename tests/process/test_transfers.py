"""`start_get`, `start_put`, `Transfer` and `CompletionQueue`."""

import asyncio
import contextlib
import gc
import queue
import random
import threading
import time
import weakref
from concurrent import futures

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire.codec import destinations
from stagewire.core import event_loop
from tests.process.helpers import KiB, MiB, inbound, outbound, program
from tests.process.shared_rigs import (
    Styled,
    running_rig,
    stopped,
    threads_and_descriptors,
    wait_freed,
)

BUDGET = 4 * MiB


@pytest.fixture(scope="module")
def site():
    with running_rig([("a", "b", "1Mi")], "ab") as site:
        yield site


@pytest.fixture
def pods(site):
    yield site[1:]
    wait_freed(*site[1:])


@pytest.fixture
def paused_write(monkeypatch):
    """Holds up each copy into a destination. The events are `began` and `resume`."""
    began, resume, write = threading.Event(), threading.Event(), destinations.write
    monkeypatch.setattr(destinations, "write", lambda c: (began.set(), resume.wait(), write(c)))
    yield began, resume
    resume.set()


def test_a_transfer_is_a_future(pods):
    a, b = pods
    get = b.wire.start_get("a", "k", None)
    with pytest.raises(stagewire.Timeout, match="still in flight"):
        get.result(0.01)
    assert not get.done()
    put = a.wire.start_put("b", "k", {"n": 1})
    assert not futures.wait([get, put], 30).not_done
    assert put.result() is None
    assert get.result() == get.result() == {"n": 1}
    assert not get.cancel()
    assert (get.stage, get.key) == ("a", "k")


def test_a_transfer_raises_what_the_call_would(pods):
    a, b = pods
    for transfer, kind in [
        (b.wire.start_get("a", "absent", 0.01), stagewire.Timeout),
        (b.wire.start_get("c", "k"), stagewire.UnknownEdge),
        (a.wire.start_put("b", "k", object()), stagewire.UnsupportedValue),
        (a.wire.start_put("b", "k", bytes(2 * BUDGET)), stagewire.PoolFull),
    ]:
        assert isinstance(transfer.exception(), kind)
        with pytest.raises(kind, match=" on edge "):
            transfer.result()
    with pytest.raises(stagewire.UnsupportedValue, match="a key is a str"):
        b.wire.start_get("a", 7)
    with pytest.raises(TypeError, match="what start_get or start_put returns"):
        stagewire.CompletionQueue().add(None)


def test_a_failed_put_lets_go_of_its_value_and_is_logged_if_nobody_asks(pods, caplog):
    gc.disable()
    try:
        source = weakref.ref(value := np.zeros(2 * BUDGET, "u1"))
        transfer = pods[0].wire.start_put("b", "k", value)
        del value
        wait_until(lambda: source() is None)
        del transfer
        wait_until(lambda: "its result was never read: put 'k'" in caplog.text)
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [100, 300 * KiB])
def test_either_a_get_or_its_cancel_wins(pods, size):
    a, b = pods
    for n in range(60):
        target, key = np.zeros(size, "u1"), f"get-{n}"
        get = b.wire.start_get("a", key, into=target)
        a.wire.put("b", key, np.ones(size, "u1"))
        futures.wait([get], n * 50e-6)
        if get.cancel():
            assert b.wire.get("a", key).all()
            assert not target.any()
        else:
            assert get.result().all()


@pytest.mark.parametrize("size", [100, 300 * KiB])
def test_either_a_put_or_its_cancel_wins(pods, size):
    a, _ = pods
    for n in range(60):
        put = a.wire.start_put("b", "k", bytes(size))
        futures.wait([put], n * 20e-6)
        if not (was_cancelled := put.cancel()):
            put.result()
        assert a.wire.discard("b", "k") is not was_cancelled


def test_a_get_that_has_begun_to_write_cannot_be_cancelled(pods, paused_write):
    (a, b), (began, resume) = pods, paused_write
    a.wire.put("b", "k", np.ones(MiB, "u1"))
    get = b.wire.start_get("a", "k", into=np.zeros(MiB, "u1"))

    async def cancel_its_task():
        task = asyncio.ensure_future(get)
        await asyncio.to_thread(began.wait)
        task.cancel()
        assert not (await asyncio.wait([task], timeout=0.05))[0], "it is still being written to"
        resume.set()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_its_task())
    assert get.result(0).all()


def test_transfers_are_awaited_and_cancelled_with_their_tasks(pods):
    a, b = pods

    async def main():
        async with stagewire.connect_async(socket=b.socket) as wire:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(get := wire.start_get("a", "k"), 0.01)
            assert get.cancelled()
            with pytest.raises(asyncio.CancelledError):
                await get
            with pytest.raises(stagewire.Timeout):
                await wire.start_get("a", "absent", 0.01)
            return await asyncio.gather(wire.start_get("a", "k"), a.wire.start_put("b", "k", 7))

    assert asyncio.run(main()) == [7, None]


def test_a_done_callback_may_wait_for_other_transfers_and_may_raise(pods):
    (a, b), heard = pods, queue.SimpleQueue()
    first = b.wire.start_get("a", "first")
    first.add_done_callback(lambda _: 1 / 0)
    first.add_done_callback(lambda _: heard.put(b.wire.start_get("a", "second").result()))
    a.wire.put("b", "first", 1)
    first.result()
    a.wire.start_put("b", "second", 2).result()
    assert heard.get(timeout=30) == 2


def test_puts_of_a_key_take_effect_in_the_order_that_they_were_started(pods):
    a, b = pods
    a.wire.put("b", "full", bytes(BUDGET))
    puts = [a.wire.start_put("b", "k", [n, bytes(MiB if n < 2 else 0)]) for n in range(500)]
    with pytest.raises(stagewire.PoolFull, match="an earlier put of this key"):
        a.wire.put("b", "k", "overtaker", 0.01)
    assert puts.pop(0).cancel()
    assert puts.pop().cancel()
    a.wire.discard("b", "full")
    assert [put.result() for put in puts] == [None] * 498
    assert b.wire.get("a", "k")[0] == 498
    a.wire.start_put("b", "k", bytes(MiB))
    a.wire.put("b", "k", "last")
    assert b.wire.get("a", "k") == "last"


def test_awaited_puts_of_a_key_keep_their_order_with_each_other_and_with_discard(pods):
    a, b = pods

    async def main():
        wire = stagewire.AsyncWire(a.wire)
        for _ in range(5):
            await asyncio.gather(wire.put("b", "k", bytes(MiB)), wire.put("b", "k", "second"))
            assert b.wire.get("a", "k") == "second"
            await asyncio.gather(wire.discard("b", "k"), wire.put("b", "k", "after"))
            assert b.wire.get("a", "k") == "after"

    asyncio.run(main())


@pytest.mark.parametrize("verb", ["discard", "fail"])
@pytest.mark.parametrize("style", ["blocking", "asyncio"])
def test_a_put_that_waits_for_room_is_withdrawn_with_its_key(pods, background, verb, style):
    (a, b), key = pods, f"{verb} {style}"
    a.wire.put("b", "full", bytes(BUDGET))
    waits = outbound(a).waits
    put = background(Styled(a, style).put, "b", key, bytes(MiB), None)
    wait_until(lambda: outbound(a).waits > waits)
    assert getattr(a.wire, verb)("b", key) is not False
    a.wire.discard("b", "full")
    assert put.result(30) is None
    with pytest.raises(stagewire.PayloadLost if verb == "fail" else stagewire.Timeout):
        b.wire.get("a", key, 30 if verb == "fail" else 0.2)


@pytest.mark.parametrize("sizes", [[10], [100 * KiB], [10, 10, 100 * KiB]])
def test_cancelled_takes_leave_the_offers_in_order(pods, sizes):
    (a, b), rng = pods, random.Random(1)
    for n in range(count := 30):
        a.wire.offer("b", "k", (n, bytes(sizes[n % len(sizes)])))

    async def main():
        wire, got = stagewire.AsyncWire(b.wire), []
        while len(got) < count:
            take = asyncio.create_task(wire.take("a"))
            await asyncio.sleep(0)
            time.sleep(rng.choice([0, 0.002]))  # so that its answer is unread, if it has come
            if rng.random() < 0.7:
                take.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                got.append((await take)[1][0])
        return got

    assert asyncio.run(main()) == list(range(count))


def test_10_000_in_flight_cost_no_thread_or_descriptor_each(pods):
    (a, b), ended, count = pods, stagewire.CompletionQueue(), 10_000
    before = threads_and_descriptors()
    gets = {ended.add(b.wire.start_get("a", str(n), None)) for n in range(count)}
    wait_until(lambda: inbound(b).waiting == count, seconds=90)
    assert ended.poll() == []
    with stopped(a):
        puts = {ended.add(a.wire.start_put("b", str(n), n, None)) for n in range(count)}
        assert threads_and_descriptors() < before + 16
    reported = []
    while len(reported) < 2 * count:
        reported += ended.poll(None)
    assert (len(reported), set(reported)) == (2 * count, gets | puts)
    assert all(get.result() == int(get.key) for get in gets)
    assert threads_and_descriptors() < before + 16


def test_a_completion_queue_reports_each_once_however_it_ends(pods):
    ended, wire = stagewire.CompletionQueue(), pods[1].wire
    cancelled, late = wire.start_get("a", "x"), wire.start_get("a", "y", 0.01)
    late.exception()
    for transfer in late, cancelled, cancelled:
        ended.add(transfer)
    cancelled.cancel()
    assert ended.poll() == [late, cancelled]
    assert ended.poll(0.01) == []


def test_transfers_outlast_restarts_and_dial_as_one(site, pods, monkeypatch):
    a, b = pods
    a.wire.put("b", "full", bytes(BUDGET))
    gets = [b.wire.start_get("a", str(n), None) for n in range(100)]
    puts = [a.wire.start_put("b", str(n), bytes([n]) * 100 * KiB, None) for n in range(100)]
    wait_until(lambda: (outbound(a).waiting, inbound(b).waiting) == (100, 100))
    dials, dial = [], event_loop.SharedConnection.__init__
    monkeypatch.setattr(
        event_loop.SharedConnection, "__init__", lambda *args: dials.append(None) or dial(*args)
    )
    a.kill()
    b.kill()
    with pytest.raises(stagewire.AgentUnavailable, match="no agent"):
        b.wire.start_get("a", "k", 0.5).result()
    assert len(dials) < 600  # each may try once, but not again and again
    a.start()
    b.start()
    site[0].wait_connected()
    a.wire.discard("b", "full")
    assert [get.result() for get in gets] == [bytes([n]) * 100 * KiB for n in range(100)]
    assert [put.result() for put in puts] == [None] * 100


def test_close_waits_for_puts_and_ends_all_that_is_left(pods):
    a, b = pods
    sender, receiver = (stagewire.connect(socket=pod.socket) for pod in pods)
    sent = sender.start_put("b", "full", bytes(BUDGET))
    assert sender.close(None) == []
    assert sent.result(0) is None

    sender = stagewire.connect(socket=a.socket)
    left = [sender.start_put("b", "stuck", bytes(MiB), None), receiver.start_get("a", "k", None)]
    assert sender.close(0.05) == ["put 'stuck' on edge a -> b: it is still in flight"]
    assert receiver.close() == []
    assert all(transfer.done() for transfer in left)
    for transfer in *left, sender.start_put("b", "late", 1), receiver.start_get("a", "full"):
        with pytest.raises(stagewire.AgentUnavailable, match="the wire is closed"):
            transfer.result()
    assert len(b.wire.get("a", "full")) == BUDGET


AT_EXIT = """
import atexit, multiprocessing, threading
def put(key):
    wire.start_put("b", key, bytes(500_000))
def put_after_main():
    threading.main_thread().join()
    put("thread")
(child := multiprocessing.get_context("fork").Process(target=put, args=["child"])).start()
child.join()
threading.Thread(target=put_after_main).start()
atexit.register(put, "hook")
put("main")
"""


def test_a_program_sends_its_puts_before_it_exits(pods):
    a, b = pods
    with program(a, AT_EXIT) as process:
        assert process.wait() == 0
    for key in "child", "main", "thread", "hook":
        assert b.wire.get("a", key, 5) == bytes(500_000)


def test_a_program_exits_with_transfers_that_cannot_end_and_names_its_puts(pods):
    source = f"""
        import logging
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        stagewire.core.background._EXIT_SECONDS = 0.1
        room = wire.empty("b", {BUDGET}, "u1")
        wire.start_put("b", "k", bytes({MiB}), None)
    """
    with program(pods[0], source) as process:
        assert process.stdout.read() == "exiting with the put of 'k' to b unsent\n"
        assert process.wait() == 0
