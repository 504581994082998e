"""Streams between real agents."""

import asyncio
import contextlib
import gc
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import StreamAborted
from stagewire.engines.stream.client import FETCHES_AT_ONCE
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


@pytest.mark.parametrize(
    "transport", [{}, {"checksum": True, "tls": True, "sameNode": "SharedMemory"}]
)
def test_chunks_of_any_size_come_in_order_and_each_ticket_is_delivered(edge, background, transport):
    _, _, a, b = edge(senders=2, spec={"transport": transport})
    sizes = [8, 4 * KiB, 0, 65 * KiB, 100, 2 * MiB, 4 * KiB, 9 * MiB] * 5 + [4 * KiB] * 500
    reading = background(
        lambda: [
            is_payload(c, str(n), sizes[n]) for n, c in enumerate(b.wire.read_stream("a", "k"))
        ]
    )
    with a.wire.open_stream("b", "k") as stream:
        tickets = [stream.send(payload(str(number), size)) for number, size in enumerate(sizes)]
    assert reading.result() == [True] * len(sizes)
    assert {ticket.wait() for ticket in tickets} == {"delivered"}
    wait_empty(a, b)


def test_a_stream_waits_in_the_pool_for_a_late_reader_in_few_payloads_and_apart_from_puts(edge):
    _, a, b = edge()
    a.wire.put("b", "k", "plain")
    source = """
        with wire.open_stream("b", "k") as stream:
            [stream.send(number) for number in range(1000)]
        with wire.open_stream("b", "empty"):
            pass
    """
    with program(a, source) as writer:
        assert writer.wait() == 0
    assert outbound(a).backlog < 25
    assert list(b.wire.read_stream("a", "k")) == [*range(1000)]
    assert (list(b.wire.read_stream("a", "empty")), b.wire.get("a", "k")) == ([], "plain")


def test_each_chunk_reaches_a_waiting_reader_without_a_later_one_and_is_a_copy(edge):
    _, a, b = edge()
    stream, reader, chunk = a.wire.open_stream("b", "k"), b.wire.read_stream("a", "k"), np.zeros(1)
    for number in range(0, 40, 2):
        first = stream.send(chunk)
        chunk += 1
        stream.send(chunk)
        chunk += 1
        assert not first.done()
        assert [next(reader)[0], next(reader)[0], first.wait()] == [number, number + 1, "delivered"]


def test_thousands_of_streams_run_at_once(edge):
    _, a, b = edge()
    streams = [a.wire.open_stream("b", f"k{number}") for number in range(2000)]

    async def read(wire, number):
        return [chunk async for chunk in wire.read_stream("a", f"k{number}", timeout=90)]

    def write():
        for turn in range(3):
            for number, stream in enumerate(streams):
                stream.send((number, turn), last=turn == 2)

    async def both():
        async with stagewire.connect_async(socket=b.socket) as wire:
            return await asyncio.gather(
                *(read(wire, n) for n in range(2000)), asyncio.to_thread(write)
            )

    assert asyncio.run(both())[:-1] == [[(n, 0), (n, 1), (n, 2)] for n in range(2000)]
    wait_empty(a, b)


def test_readers_that_stall_hold_up_only_their_own_streams(edge, background):
    _, a, b = edge(payloadSize="2Mi")

    def write(key, count):
        with a.wire.open_stream("b", key, timeout=100) as stream:
            for _ in range(count):
                stream.send(payload(key, MiB))

    def count(key):
        return sum(is_payload(chunk, key, MiB) for chunk in b.wire.read_stream("a", key))

    stalled = [background(write, f"slow{number}", 10) for number in range(12)]
    wait_until(lambda: outbound(a).used >= 3 * MiB)
    background(write, "quick", 50)
    assert (count("quick"), any(each.done() for each in stalled)) == (50, False)
    assert outbound(a).used <= 4 * MiB + 64 * KiB
    assert [count(f"slow{number}") for number in range(12)] == [10] * 12


def test_the_end_follows_places_that_are_filled_later_on_other_threads(edge, background):
    _, a, b = edge()
    reading = background(lambda: list(b.wire.read_stream("a", "k")))
    with a.wire.open_stream("b", "k") as stream:
        stream.send(0)
        first, dropped, second = stream.reserve(), stream.reserve(), stream.reserve()
        last = stream.send(bytes(MiB))
    background(second.send, 2).result()
    dropped.cancel()
    assert (reading.done(), last.state) == (False, "pending")
    background(first.send, 1)
    assert reading.result() == [0, 1, 2, bytes(MiB)]
    assert [each.wait() for each in (first.ticket, dropped.ticket, last)] == [
        "delivered",
        "cancelled",
        "delivered",
    ]
    with pytest.raises(ValueError, match="has been ended"):
        stream.send(3)


@pytest.mark.parametrize("read_first", [0, 1])
def test_a_writers_abort_frees_all_at_once_and_reaches_the_reader_with_its_reason(edge, read_first):
    _, a, b = edge()
    reader, stream = b.wire.read_stream("a", "k"), a.wire.open_stream("b", "k")
    tickets = [stream.send(bytes(MiB)) for _ in range(3)]
    for _ in range(read_first):
        next(reader)
        tickets[0].wait()
    with pytest.raises(KeyError), stream:
        raise KeyError("no such voice")

    wait_empty(a)
    assert [t.state for t in tickets] == ["delivered"] * read_first + ["cancelled"] * (
        3 - read_first
    )
    for _ in range(2):
        with pytest.raises(
            StreamAborted, match=r"stream 'k' on edge a -> b: KeyError: 'no such voice'"
        ):
            next(reader)
    with a.wire.open_stream("b", "k") as again:
        again.send("fresh")
    assert list(b.wire.read_stream("a", "k")) == ["fresh"]


@pytest.mark.parametrize("read_first", [0, 1])
def test_a_readers_abort_reaches_even_a_blocked_writer_and_ends_no_other_stream(
    edge, background, read_first
):
    _, a, b = edge()
    other, stream = a.wire.open_stream("b", "other"), a.wire.open_stream("b", "k")
    other.send(1)
    ticket = stream.send(bytes(3 * MiB))
    writing = background(lambda: [stream.send(bytes(3 * MiB)) for _ in range(5)])
    reader = b.wire.read_stream("a", "k")
    for _ in range(read_first):
        next(reader)
    reader.abort("the user hung up")

    with pytest.raises(StreamAborted, match="the user hung up"):
        writing.result()
    assert ticket.wait() == ("delivered" if read_first else "failed")
    other.send(2, last=True)
    assert list(b.wire.read_stream("a", "other")) == [1, 2]
    wait_empty(a, b)


def test_a_writer_that_dies_or_is_dropped_or_loses_its_pod_is_never_a_clean_end(edge):
    rig, a, b = edge()
    source = (
        "s = wire.open_stream('b', 'dies'); s.send(1); import os, signal; os.fork(); signal.pause()"
    )
    readers = {key: b.wire.read_stream("a", key) for key in ("dies", "dropped", "destroyed")}
    with program(a, source, start_new_session=True) as writer:
        try:
            assert next(readers["dies"]) == 1
            writer.kill()
            with pytest.raises(StreamAborted, match="has died"):
                next(readers["dies"])
        finally:
            os.killpg(writer.pid, 9)

    streams = {key: a.wire.open_stream("b", key) for key in ("dropped", "destroyed")}
    assert [streams[key].send(1) and next(readers[key]) for key in streams] == [1, 1]
    del streams["dropped"]
    with pytest.raises(StreamAborted, match="was dropped"):
        next(readers["dropped"])
    rig.remove(a)
    with pytest.raises(StreamAborted, match="pod that was sending it is gone"):
        next(readers["destroyed"])


def test_a_stream_goes_on_through_a_restart_of_either_agent(edge, background):
    _, a, b = edge()
    reader, tickets = b.wire.read_stream("a", "k"), []
    with a.wire.open_stream("b", "k") as stream:
        for number, victim in enumerate([a, b, a]):
            tickets += [stream.send(payload(f"{number}", size)) for size in (KiB, MiB, KiB)]
            assert is_payload(next(reader), f"{number}", KiB)
            victim.restart()
            assert [len(next(reader)), len(next(reader))] == [MiB, KiB]
    assert (list(reader), {ticket.wait() for ticket in tickets}) == ([], {"delivered"})


def test_a_chunk_that_nobody_reads_fails_in_time_and_close_names_what_is_stuck(edge):
    _, a, b = edge()
    ticket = a.wire.open_stream("b", "late", timeout=0.1).send(1)
    assert (ticket.wait(), str(ticket.error)[-25:]) == ("failed", "not delivered within 0.1s")

    stream = a.wire.open_stream("b", "unfilled")
    stream.reserve()
    with pytest.raises(stagewire.Timeout, match="place reserved for chunk 0 is not filled"):
        stream.close(timeout=0.1)

    wire = stagewire.connect(socket=a.socket)
    unended, unread = (
        wire.open_stream("b", "unended").send(1),
        wire.open_stream("b", "unread").send(2, last=True),
    )
    assert wire.close(timeout=0.1) == [
        "stream 'unended' on edge a -> b: it was not ended",
        "stream 'unread' on edge a -> b: no reader has had it from chunk 0 on",
    ]
    assert (unended.state, unread.state) == ("cancelled", "failed")
    assert list(b.wire.read_stream("a", "unread")) == [2]
    wait_empty(a, b)


def test_bad_chunks_and_edges_are_named(edge):
    _, a, b = edge(payloadSize="1Mi")
    with a.wire.open_stream("b", "k") as stream:
        with pytest.raises(
            stagewire.UnsupportedValue, match="stream 'k' on edge a -> b: value is of type object"
        ):
            stream.send(object())
        stream.send(1)
    assert list(b.wire.read_stream("a", "k")) == [1]
    with pytest.raises(stagewire.PoolFull, match="payloadSize"):
        a.wire.open_stream("b", "huge").send(bytes(5 * MiB))
    with pytest.raises(stagewire.UnknownEdge, match="only b"):
        a.wire.open_stream("c", "k").send(1)
    with pytest.raises(stagewire.Timeout, match="stream 'absent' on edge a -> b"):
        next(b.wire.read_stream("a", "absent", timeout=0.05))


@pytest.mark.parametrize("merge", [False, True])
def test_segments_merge_at_either_end_and_at_the_sender_travel_as_one(edge, merge):
    _, a, b = edge()
    row = np.zeros((1, 20_000), np.float32)
    with a.wire.open_stream("b", "k", merge=merge) as stream:
        for number in range(5):
            row[:] = number
            stream.send({"rows": row, "ids": [number]})
            if number == 2:
                stream.end_segment()
    assert outbound(a).backlog <= 4 if merge else outbound(a).backlog >= 5
    reader = b.wire.read_stream("a", "k")
    first, second = reader.merged(), reader.merged()
    assert (first["rows"][:, 0].tolist(), second["ids"], reader.ended) == ([0, 1, 2], [3, 4], True)


def test_walking_away_a_thousand_times_leaks_nothing(edge):
    _, a, b = edge()

    def descriptors():
        return [
            len([*Path(f"/proc/{pid}/fd").iterdir()])
            for pid in (os.getpid(), a.process.pid, b.process.pid)
        ]

    def readers():
        return sum(type(thing) is stagewire.StreamReader for thing in gc.get_objects())

    earlier_readers = readers()
    for number in range(1000):
        with contextlib.suppress(StreamAborted), a.wire.open_stream("b", f"k{number}") as stream:
            for size in (KiB, 70 * KiB, 70 * KiB, KiB, KiB):
                stream.send(bytes(size))
        for index, _ in enumerate(b.wire.read_stream("a", f"k{number}")):
            if index == 1:
                break
        if number == 100:
            before, threads = descriptors(), threading.active_count()
    wait_empty(a, b)
    gc.collect()
    # Bulk connections are dialled as fetches come to overlap, which may first happen at any time.
    grown = [now - then for now, then in zip(descriptors(), before, strict=True)]
    assert max(grown) <= 2 * FETCHES_AT_ONCE + 8
    assert (threading.active_count() <= threads, outbound(a).expired) == (True, 0)
    assert readers() < earlier_readers + 10


def test_the_asyncio_forms_and_a_cancelled_wait_that_consumes_nothing(edge):
    _, a, b = edge()

    async def scenario():
        sender = await stagewire.connect_async(socket=a.socket)
        async with stagewire.connect_async(socket=b.socket) as receiver:
            for number in range(50):
                waiting = asyncio.ensure_future(receiver.take("a"))
                await asyncio.sleep(0)
                await sender.offer("b", "k", number)
                if waiting.cancel():
                    waiting = receiver.take("a")
                assert await waiting == ("k", number)
            await sender.put("b", "k", payload("k", 2 * MiB))
            assert is_payload(await receiver.get("a", "k"), "k", 2 * MiB)
            with pytest.raises(stagewire.Timeout, match="get 'k' on edge a -> b"):
                await receiver.get("a", "k", timeout=0.01)

            async with sender.open_stream("b", "k") as stream:
                ticket = await stream.send([1])
                await stream.send([2])
                await stream.end_segment()
                await stream.send([3])
            reader = receiver.read_stream("a", "k")
            assert (await reader.merged(), [c async for c in reader]) == ([1, 2], [[3]])
            assert await ticket == "delivered"
        assert await sender.close() == []

    asyncio.run(scenario())


def test_aborting_wakes_a_reader_that_waits_for_the_first_chunk(edge, background):
    _, _, b = edge()
    reader = b.wire.read_stream("a", "k", timeout=None)
    reading = background(next, reader)
    wait_until(lambda: inbound(b).waiting)
    reader.abort("never mind")
    with pytest.raises(StreamAborted, match="never mind"):
        reading.result()
