"""Offers and streams that share a key are a queue. Only a put replaces."""

import asyncio

import pytest

import stagewire
from dev.rig import wait_until
from tests.process.helpers import KiB, is_payload, outbound, payload, program, wait_empty


@pytest.mark.parametrize("dispatch", ["Pull", "RoundRobin"])
def test_every_offer_of_a_key_is_taken_in_order_across_restarts(edge, dispatch):
    _, a, b = edge(dispatch=dispatch)
    sizes = [100, 100, 300 * KiB, 4 * KiB] * 5
    for number, size in enumerate(sizes):
        a.wire.offer("b", "job", payload(str(number), size))
    for number, size in enumerate(sizes):
        if number in (3, 9):
            (a if number == 3 else b).restart()
        key, value = b.wire.take("a")
        assert key == "job"
        assert is_payload(value, str(number), size), number
    wait_empty(a, b)


@pytest.mark.parametrize("dispatch", ["Pull", "RoundRobin"])
def test_equal_offers_of_several_senders_each_reach_one_of_several_receivers(edge, dispatch):
    _, *pods = edge(senders=2, receivers=2, dispatch=dispatch)

    async def offer(pod):
        async with stagewire.connect_async(socket=pod.socket) as wire:
            for _ in range(10):
                await wire.offer("b", "job", "same")

    async def take(pod):
        async with stagewire.connect_async(socket=pod.socket) as wire:
            return [await wire.take("a") for _ in range(10)]

    async def run():
        return await asyncio.gather(*map(offer, pods[:2]), *map(take, pods[2:]))

    assert asyncio.run(run())[2:] == [[("job", "same")] * 10] * 2
    wait_empty(*pods)


def test_a_put_replaces_only_a_put_and_discard_withdraws_all_of_a_key(edge):
    _, a, b = edge()
    for key in ("kept", "withdrawn"):
        for number in (1, 2):
            a.wire.offer("b", key, number)
            a.wire.put("b", key, -number)
    assert a.wire.discard("b", "withdrawn")
    assert not a.wire.discard("b", "withdrawn")
    assert b.wire.get("a", "kept") == -2
    assert [b.wire.take("a") for _ in range(2)] == [("kept", 1), ("kept", 2)]
    wait_empty(a, b)


def test_streams_under_one_key_are_each_read_whole_and_oldest_first(edge):
    _, a, b = edge()
    streams = [a.wire.open_stream("b", "k") for _ in range(3)]
    for chunk in range(3):
        tickets = [stream.send((number, chunk)) for number, stream in enumerate(streams)]
    for stream in streams:
        stream.end()
    a.restart()
    for number in range(3):
        assert list(b.wire.read_stream("a", "k")) == [(number, chunk) for chunk in range(3)]
    assert [ticket.wait() for ticket in tickets] == ["delivered"] * 3
    wait_empty(a, b)


def test_of_a_dead_writers_streams_only_the_unfinished_gives_way_to_a_new_one(edge):
    _, a, b = edge()
    source = """
        wire.open_stream("b", "k").send("whole", last=True)
        (stream := wire.open_stream("b", "k")).send("cut short")
        input()
    """
    with program(a, source):
        wait_until(lambda: outbound(a).backlog == 2)
    a.wire.open_stream("b", "k").send("again", last=True)
    assert [list(b.wire.read_stream("a", "k")) for _ in range(2)] == [["whole"], ["again"]]
    wait_empty(a, b)
