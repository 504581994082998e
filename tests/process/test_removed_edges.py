"""When an edge is removed, every call that waits on it ends, and what it held is reported."""

import asyncio

import pytest

import stagewire
from dev.rig import wait_until
from tests.process.helpers import KiB, MiB, Proxy, inbound, outbound, payload, poll, wait_empty

EDGE = {"from": "a", "to": "b", "payloadSize": "1Mi", "inFlight": 4}


def assert_refused(**calls):
    errors = {name: type(call.exception(30)) for name, call in calls.items()}
    assert errors == dict.fromkeys(calls, stagewire.UnknownEdge)


def in_asyncio(pod, call):
    async def run():
        async with stagewire.connect_async(socket=pod.socket) as wire:
            return await call(wire)

    return asyncio.run(run())


def test_calls_that_wait_for_room_or_for_a_payload(edge, background):
    rig, a, b = edge(**EDGE)
    for number in range(4):
        a.wire.put("b", str(number), bytes(MiB), ttl=1000 if number else None)
    calls = {
        "put": background(a.wire.put, "b", "k", bytes(MiB), None),
        "offer": background(a.wire.offer, "b", "k", bytes(MiB), None),
        "empty": background(a.wire.empty, "b", MiB, "uint8", None),
        "async_put": background(in_asyncio, a, lambda w: w.put("b", "k", bytes(MiB), None)),
        "get": background(b.wire.get, "a", "k", None),
        "take": background(b.wire.take, "a", None),
        "read": background(list, b.wire.read_stream("a", "k", None)),
        "async_take": background(in_asyncio, b, lambda w: w.take("a", None)),
        "async_read": background(in_asyncio, b, lambda w: anext(w.read_stream("a", "k", None))),
    }
    wait_until(lambda: (outbound(a).waiting, inbound(b).waiting) == (4, 5))
    assert not poll(b.wire.get, "a", "polled")
    rig.set_edges([])

    assert_refused(**calls)
    assert "put 'k' on edge a -> b: the edge was removed" in str(calls["put"].exception())
    with pytest.raises(stagewire.UnknownEdge):
        b.wire.get("a", "polled", timeout=0)
    (event,) = wait_until(lambda: rig.events)
    assert event.reason == "EdgeRemoved"
    assert "4 payloads dropped because the edge was removed" in event.message
    wait_empty(a, b)

    rig.set_edges([EDGE])
    rig.wait_connected()
    a.wire.put("b", "k", "again")
    assert b.wire.get("a", "k") == "again"


def test_streams_at_every_point_of_their_lives(edge, background):
    rig, a, b = edge(**EDGE)
    idle, read, ended, paused = (a.wire.open_stream("b", key, None) for key in "irep")
    read.send(1)
    reader = b.wire.read_stream("a", "r", None)
    assert next(reader) == 1
    ticket = ended.send(1, last=True)
    paused.send(bytes(900 * KiB))
    calls = {
        "read": background(next, reader),
        "close": background(ended.close, None),
        "send": background(paused.send, bytes(900 * KiB)),
    }
    wait_until(lambda: inbound(b).waiting and outbound(a).backlog == 2)
    rig.set_edges([])

    assert_refused(**calls)
    assert_refused(later=background(idle.send, 1), again=background(paused.send, 1))
    assert ticket.wait() == "failed"
    assert isinstance(ticket.error, stagewire.UnknownEdge)
    wait_empty(a, b)
    assert {event.reason for event in wait_until(lambda: rig.events)} == {"EdgeRemoved"}


@pytest.mark.parametrize("size", [2 * MiB, 3 * MiB], ids=["into the pool", "in pieces"])
def test_a_payload_on_its_way_is_not_blamed_on_its_receiver(edge, background, size):
    rig, a, b = edge(**EDGE)
    a.wire.put("b", "kept", payload("kept", 3 * MiB // 2))
    kept = b.wire.get("a", "kept")
    with Proxy(rig, a) as proxy:
        a.wire.put("b", "k", bytes(size))
        proxy.stall_after(256 * KiB)
        getting = background(b.wire.get, "a", "k", None)
        proxy.wait_stalled()
        rig.set_edges([])
        assert_refused(get=getting)
    del kept
    wait_empty(a, b)
    assert [event.reason for event in wait_until(lambda: rig.events)] == ["EdgeRemoved"]


def test_a_request_whose_answer_has_no_way_back(make_rig, background):
    there, back = ({"from": x, "to": y, "payloadSize": "64Ki"} for x, y in ("ab", "ba"))
    rig = make_rig([there, back])
    a, b = rig.add("a"), rig.add("b")
    rig.wait_connected()
    with stagewire.Caller(wire=a.wire) as caller:
        result = background(caller.submit(1).result)
        wait_until(lambda: outbound(a).backlog)
        rig.set_edges([there])
        assert_refused(result=result, later=background(caller.submit(2).result))
    wait_empty(a, b)


def test_a_request_that_is_dropped_with_its_edge(make_rig, background):
    there, back = ({"from": x, "to": y, "payloadSize": "64Ki"} for x, y in ("ab", "ba"))
    rig = make_rig([there, back])
    a = rig.add("a")
    rig.wait_connected()
    with stagewire.Caller(wire=a.wire) as caller:
        whole, streamed = caller.submit(1), caller.submit(chunks=[1])
        wait_until(lambda: outbound(a).backlog >= 3)
        rig.set_edges([back])
        assert_refused(whole=background(whole.result), streamed=background(streamed.result))
    wait_empty(a)
