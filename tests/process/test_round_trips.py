"""What crosses a link, and in how many round trips."""

import contextlib
import time

import pytest

from dev.rig import wait_until
from tests.process.helpers import (
    KiB,
    MiB,
    Proxy,
    inbound,
    is_payload,
    outbound,
    payload,
    wait_empty,
)

SOON = 5  # seconds; the link is dropped after six of silence


@pytest.fixture
def linked(edge):
    """The edge has carried large payloads, so that it has connections."""

    def make(**options):
        rig, a, b = edge(**{"payloadSize": "4Mi", "inFlight": 8} | options)
        proxy = stack.enter_context(Proxy(rig, a))
        for _ in range(2):
            a.wire.put("b", "first", bytes(2 * MiB))
            b.wire.get("a", "first")
        wait_empty(a, b)
        return a, b, proxy

    with contextlib.ExitStack() as stack:
        yield make


@pytest.mark.parametrize("spec", [{}, {"transport": {"tls": True}}], ids=["plain", "tls"])
def test_every_byte_crosses_once_whatever_the_mix_of_sizes(linked, spec):
    a, b, proxy = linked(spec=spec)
    before, sizes = proxy.to_receiver, [100 * KiB, 3 * MiB, KiB, 100 * KiB, MiB] * 4
    for size in sizes:
        a.wire.put("b", "k", payload(str(size), size))
        assert is_payload(b.wire.get("a", "k"), str(size), size)
    assert sum(sizes) < proxy.to_receiver - before < 1.02 * sum(sizes)


@pytest.mark.parametrize("size", [KiB, 100 * KiB, MiB + 8])
def test_a_get_takes_one_round_trip(linked, size):
    a, b, proxy = linked()

    def get():
        a.wire.put("b", "k", payload("k", size))
        wait_until(lambda: outbound(a).backlog)
        proxy.deafen_after(b"Want")
        assert is_payload(b.wire.get("a", "k", SOON), "k", size)
        proxy.resume()
        wait_empty(a, b)

    get(), get()


def test_a_streams_backlog_comes_in_one_round_trip(linked):
    a, b, proxy = linked()
    with a.wire.open_stream("b", "s") as writer:
        for number in range(6):
            writer.send(payload(str(number), 100 * KiB))
        reader = b.wire.read_stream("a", "s", timeout=SOON)
        proxy.deafen_after(b"ahead")
        assert all(is_payload(next(reader), str(number), 100 * KiB) for number in range(6))
        proxy.resume()
        writer.end()
        assert not list(reader)
    wait_empty(a, b)


def test_a_slow_reader_has_nothing_fetched_ahead(linked):
    a, b, proxy = linked()
    with a.wire.open_stream("b", "s") as writer:
        for _ in range(6):
            writer.send(bytes(MiB))
        before, reader = proxy.to_receiver, b.wire.read_stream("a", "s")
        next(reader)
        time.sleep(1.1)  # its work
        next(reader)
        wait_until(lambda: outbound(a).backlog == 4)
        assert proxy.to_receiver - before < 2.1 * MiB
        writer.end()
        assert len(list(reader)) == 4


def test_batches_that_were_fetched_ahead_are_freed_when_their_reader_stops(linked):
    a, b, _ = linked()
    writer = a.wire.open_stream("b", "s")
    for _ in range(6):
        writer.send(bytes(MiB))
    with b.wire.read_stream("a", "s") as reader:
        next(reader), next(reader)
        wait_until(lambda: inbound(b).used > 3 * MiB)
    wait_empty(a, b)


def test_a_quick_takers_backlog_comes_in_one_round_trip(linked):
    a, b, proxy = linked()

    def take_three():
        """False if this process was held up, and so did not seem quick."""
        for number in range(3):
            a.wire.offer("b", str(number), payload(str(number), 100 * KiB))
        wait_until(lambda: outbound(a).backlog == 3)
        proxy.deafen_after(b"room")
        taken = []
        with contextlib.suppress(TimeoutError):
            taken += (b.wire.take("a", timeout=1) for _ in range(3))
        was_one_trip = len(taken) == 3 and proxy.is_deaf
        proxy.resume()
        taken += [b.wire.take("a") for _ in range(3 - len(taken))]
        assert [key for key, value in taken if is_payload(value, key, 100 * KiB)] == list("012")
        wait_empty(a, b)
        return was_one_trip

    wait_until(take_three)


@pytest.mark.parametrize(("batch", "most"), [(32, 2), (2, 1.3)], ids=["all", "in pairs"])
def test_a_backlog_of_offers_crosses_about_once(linked, batch, most):
    a, b, proxy = linked()
    keys, size, before = list(map(str, range(32))), 500 * KiB, proxy.to_receiver
    for key in keys:
        a.wire.offer("b", key, payload(key, size))
    for first in range(0, len(keys), batch):
        taken = [b.wire.take("a") for _ in range(batch)]
        assert [k for k, value in taken if is_payload(value, k, size)] == keys[first:][:batch]
        time.sleep(0.12)  # its work
    assert proxy.to_receiver - before < most * len(keys) * size
    assert "failed" not in b.log


def test_batches_are_not_pushed_to_a_pod_that_has_no_room_for_them(linked):
    a, b, proxy = linked(inFlight=4)
    for key in "xyz":
        a.wire.put("b", key, payload(key, 4 * MiB))
    kept = [b.wire.get("a", key) for key in "xyz"]
    with a.wire.open_stream("b", "s") as writer:
        for _ in range(6):
            writer.send(bytes(500 * KiB))
        before = proxy.to_receiver
        writer.end()
        assert len(list(b.wire.read_stream("a", "s"))) == 6
    assert proxy.to_receiver - before < 6.1 * 500 * KiB
    del kept


def test_offers_that_were_fetched_ahead_go_back_if_the_taker_stops(linked):
    a, b, _ = linked()
    for number in range(8):
        a.wire.offer("b", str(number), payload(str(number), MiB))
    assert [b.wire.take("a")[0] for _ in range(3)] == list("012")
    wait_until(lambda: outbound(a).backlog == 5 and not inbound(b).used)
    rest = [b.wire.take("a") for _ in range(5)]
    assert [key for key, value in rest if is_payload(value, key, MiB)] == list("34567")


def test_a_program_that_keeps_everything_is_not_pushed_what_it_has_no_room_for(linked):
    a, b, proxy = linked(inFlight=1)
    before, kept = proxy.to_receiver, []
    for number in range(8):
        a.wire.put("b", "k", payload(str(number), 3 * MiB))
        kept.append(b.wire.get("a", "k"))
    assert all(is_payload(value, str(number), 3 * MiB) for number, value in enumerate(kept))
    assert proxy.to_receiver - before < 9.1 * 3 * MiB


@pytest.mark.parametrize("spec", [{}, {"transport": {"tls": True}}], ids=["plain", "tls"])
def test_pushes_that_cross_requests_spoil_nothing(linked, background, spec):
    a, b, _ = linked(spec=spec)

    def move(key, size):
        for number in range(40):
            a.wire.put("b", key, payload(f"{key}{number}", size))
            assert is_payload(b.wire.get("a", key), f"{key}{number}", size)

    sizes = {"w": 70 * KiB, "x": 500 * KiB, "y": MiB + 8, "z": 3 * MiB}
    for moving in [background(move, *each) for each in sizes.items()]:
        moving.result()
    wait_empty(a, b)
    assert "failed" not in b.log
    assert not inbound(b).mismatches
