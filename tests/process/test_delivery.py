"""put, get, offer, take and discard, between real agents."""

import time

import numpy as np
import pytest
import torch

import stagewire
from dev.rig import wait_until
from tests.process.helpers import (
    KiB,
    MiB,
    Proxy,
    inbound,
    is_payload,
    outbound,
    payload,
    poll,
    wait_empty,
)


def test_payloads_of_every_size_class_arrive_whole(edge):
    _, a, b = edge()
    edges = [0, 64 * KiB - 128, 64 * KiB, 256 * KiB, MiB, 16 * MiB - 1]
    for size in sorted({max(0, size + step) for size in edges for step in (-1, 0, 1)}):
        a.wire.put("b", f"k{size}", payload(f"k{size}", size))
        assert is_payload(b.wire.get("a", f"k{size}"), f"k{size}", size)
    wait_empty(a, b)


def test_a_nested_value_comes_back_equal(edge):
    _, a, b = edge()
    kv = torch.randn(4, 300, 256).to(torch.bfloat16).transpose(0, 1)
    a.wire.put("b", "ключ", {"kv": [(kv, None)], 7: np.float32(1.5), "text": "é", "raw": b"\0"})
    value = b.wire.get("a", "ключ")
    assert torch.equal(value.pop("kv")[0][0], kv)
    assert value == {7: 1.5, "text": "é", "raw": b"\0"}

    layers = [kv, torch.randn(300, 10_000).numpy()]
    for indices in ([7], torch.randperm(300).tolist()):  # the larger is sent as it is gathered
        a.wire.put("b", "pages", {"kv": stagewire.Pages(layers, indices)})
        first, second = b.wire.get("a", "pages")["kv"]
        assert torch.equal(first, kv[indices])
        assert np.array_equal(second, layers[1][indices])


def test_get_waits_for_a_put_from_a_sender_that_joins_later(edge, background):
    rig, _, b = edge()
    waiting = background(b.wire.get, "a", "k")
    wait_until(lambda: inbound(b).waiting)
    rig.add("a").wire.put("b", "k", "late")
    assert waiting.result() == "late"


def test_a_key_is_consumed_once(edge):
    _, a, b = edge()
    a.wire.put("b", "k", 1)
    assert b.wire.get("a", "k") == 1
    with pytest.raises(TimeoutError, match=r"get 'k' on edge a -> b: .*1 of 1 senders"):
        b.wire.get("a", "k", timeout=0.2)


def test_a_second_put_replaces_the_first_even_if_it_was_fetched_ahead(edge):
    _, a, b = edge()
    assert not poll(b.wire.get, "a", "k")
    a.wire.put("b", "k", b"old")
    small = wait_until(lambda: inbound(b).used)
    a.wire.put("b", "k", b"new" * 1000)
    wait_until(lambda: inbound(b).used > small)
    assert b.wire.get("a", "k") == b"new" * 1000
    wait_empty(a, b)


def test_puts_and_offers_never_compete(edge):
    _, a, b = edge()
    a.wire.put("b", "k", "part")
    with pytest.raises(stagewire.Timeout):
        b.wire.take("a", timeout=0.2)
    a.wire.offer("b", "k", "header")
    assert b.wire.get("a", "k") == "part"
    with pytest.raises(stagewire.Timeout):
        b.wire.get("a", "k", timeout=0.2)
    assert b.wire.take("a") == ("k", "header")


def test_take_gives_the_oldest_offer_across_senders(edge):
    rig, *senders = edge(senders=2, receivers=0)
    keys = [f"k{index}" for index in range(20)]
    for index, key in enumerate(keys):
        senders[index % 3 == 0].wire.offer("b", key, index)
    b = rig.add("b")
    rig.wait_connected()
    assert [b.wire.take("a")[0] for _ in keys] == keys


def test_a_busy_replica_holds_no_offer_back_from_an_idle_one(edge):
    _, a, busy, idle = edge(receivers=2)
    with pytest.raises(stagewire.Timeout):
        busy.wire.take("a", timeout=0.05)
    a.wire.offer("b", "k", 1)
    assert idle.wire.take("a", timeout=2) == ("k", 1)
    assert inbound(busy).records == 0


def test_discard_withdraws_puts_and_offers(edge):
    _, a, b = edge()
    assert not poll(b.wire.get, "a", "k")
    a.wire.put("b", "k", 1)
    a.wire.offer("b", "k", 2)
    wait_until(lambda: inbound(b).used)
    assert a.wire.discard("b", "k")
    assert not a.wire.discard("b", "k")
    wait_until(lambda: not outbound(a).records)
    assert not poll(b.wire.get, "a", "k")
    assert not poll(b.wire.take, "a")


@pytest.mark.parametrize("size", [100, 2 * MiB])
def test_polling_alone_receives(edge, size):
    _, a, b = edge()
    a.wire.put("b", "put", payload("put", size))
    a.wire.offer("b", "offer", payload("offer", size))
    assert is_payload(wait_until(lambda: poll(b.wire.get, "a", "put"))[0], "put", size)
    assert is_payload(wait_until(lambda: poll(b.wire.take, "a"))[0][1], "offer", size)


def test_a_repeated_miss_touches_no_network(edge):
    rig, a, b = edge()
    with Proxy(rig, a) as proxy:
        poll(b.wire.get, "a", "k")
        wait_until(lambda: outbound(a).subscriptions)
        before, started = proxy.to_sender, time.monotonic()
        for _ in range(2000):
            assert not poll(b.wire.get, "a", "k")
            assert not poll(b.wire.take, "a")
        pings = 2 + (time.monotonic() - started) // 2
        assert proxy.to_sender - before <= 12 * pings


def test_what_a_replica_stops_polling_for_goes_to_another(edge):
    _, a, gone, other = edge(receivers=2)
    poll(gone.wire.get, "a", "k")
    wait_until(lambda: outbound(a).subscriptions)
    a.wire.put("b", "k", "value")
    wait_until(lambda: inbound(gone).used)
    assert other.wire.get("a", "k") == "value"
    wait_empty(a, gone, other)


def test_expiry_frees_the_room_and_is_reported(edge):
    rig, a, b = edge(ttl="300ms")
    a.wire.put("b", "old", payload("old", MiB))
    wait_until(lambda: outbound(a).expired == 1)
    assert outbound(a).used == 0
    assert not poll(b.wire.get, "a", "old")
    (event,) = wait_until(lambda: rig.events)
    assert (event.reason, "edge a -> b" in event.message) == ("PayloadsExpired", True)


def test_many_senders_and_receivers_deliver_each_offer_once(edge, background):
    _, *pods = edge(senders=3, receivers=3)
    sizes = [16 * KiB, 100, 3 * MiB, 200 * KiB, 16 * KiB]
    sent = {f"{s}-{t}-{i}": sizes[i % 5] for s in range(3) for t in range(2) for i in range(50)}
    received = []

    def produce(prefix, wire):
        for key, size in sent.items():
            if key.startswith(prefix):
                wire.offer("b", key, payload(key, size))

    def consume(wire):
        while len(received) < len(sent):
            try:
                key, value = wire.take("a", timeout=0.2)
            except stagewire.Timeout:
                continue
            received.append((key, is_payload(value, key, sent[key])))

    work = [background(produce, f"{s}-{t}-", pods[s].wire) for s in range(3) for t in range(2)]
    work += [background(consume, pod.wire) for pod in pods[3:] * 2]
    for each in work:
        each.result()
    assert sorted(received) == sorted((key, True) for key in sent)
    wait_empty(*pods)


def test_stages_in_a_cycle_both_send_and_receive(make_rig):
    rig = make_rig([{"from": x, "to": y, "payloadSize": "1Mi"} for x, y in ("ab", "ba", "aa")])
    a, b = rig.add("a").wire, rig.add("b").wire
    a.offer("b", "k", payload("k", MiB))
    key, value = b.take("a")
    b.put("a", key, value)  # a view of the inbound budget, sent on the outbound one
    del value
    a.put("a", key, a.get("b", key))
    assert is_payload(a.get("a", key), "k", MiB)


def test_ipv6_hosts_work(make_rig):
    rig = make_rig([{"from": "a", "to": "b", "payloadSize": "1Mi"}])
    a, b = rig.add("a", host="::1"), rig.add("b", host="::1")
    a.wire.put("b", "k", payload("k", 2 * MiB))
    assert is_payload(b.wire.get("a", "k"), "k", 2 * MiB)


def test_bad_calls_are_refused_by_name_and_lose_nothing(edge):
    _, a, b = edge()
    a.wire.put("b", "k", "kept")
    with pytest.raises(stagewire.UnknownEdge, match=r"put 'k' on edge a -> c: .* only b"):
        a.wire.put("c", "k", 1)
    with pytest.raises(stagewire.UnknownEdge, match=r"edge b -> a: .* receives from no stage"):
        a.wire.get("b", "k")
    with pytest.raises(stagewire.UnknownEdge):
        a.wire.put(1, "k", 1)
    with pytest.raises(stagewire.UnsupportedValue, match=r"'k' on edge a -> b: value\['x'\]\[0\]"):
        a.wire.put("b", "k", {"x": [object()]})
    for key in (7, None, "k" * 1025, "\ud800"):
        with pytest.raises(stagewire.UnsupportedValue, match="a key is a str"):
            b.wire.get("a", key)
    assert b.wire.get("a", "k") == "kept"


def test_numpy_strings_and_numbers_serve_as_arguments(edge):
    _, a, b = edge()
    a.wire.put(np.str_("b"), np.str_("k"), 1, timeout=np.float32(5))
    assert b.wire.get(np.str_("a"), np.str_("k"), timeout=np.float64(5)) == 1
    assert a.wire.empty("b", np.int64(3), ("f4", (2,))).shape == (3, 2)
    with pytest.raises(stagewire.PoolFull, match="whole budget"):
        a.wire.empty("b", (1 << 40, 1 << 40), "f4")


def test_get_never_returns_a_value_that_a_finished_put_has_replaced(edge):
    _, a, b = edge()
    for index in range(3000):
        for value in ("old", "new"):
            a.wire.put("b", str(index), value)
        assert b.wire.get("a", str(index)) == "new"


def test_an_abandoned_fetch_holds_no_room_at_its_sender(edge):
    _, a, b = edge()
    value = payload("k", 11 * MiB)
    for index in range(300):
        a.wire.put("b", str(index), value, timeout=10)
        poll(b.wire.get, "a", str(index))
        a.wire.discard("b", str(index))
    wait_until(lambda: not outbound(a).used, seconds=10)
