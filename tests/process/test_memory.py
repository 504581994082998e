"""Budgets, back-pressure, and the memory behind received tensors."""

import numpy as np
import pytest
import torch

import stagewire
from dev.rig import wait_until
from tests.process.helpers import (
    KiB,
    MiB,
    in_pool,
    inbound,
    is_payload,
    outbound,
    payload,
    poll,
    wait_empty,
)


def test_a_full_budget_slows_the_sender_then_fails_only_that_call(make_rig, background):
    rig = make_rig([{"from": "a", "to": to, "payloadSize": "256Ki"} for to in "bc"])
    a, b, c = (rig.add(stage) for stage in "abc")
    for index in range(4):
        a.wire.put("b", f"k{index}", payload("k", 256 * KiB), timeout=0)
    with pytest.raises(stagewire.PoolFull, match=r"'k4' on edge a -> b: .*inFlight or payloadSize"):
        a.wire.put("b", "k4", payload("k", 256 * KiB), timeout=0.1)

    blocked = background(a.wire.put, "b", "k5", payload("k5", 256 * KiB))
    wait_until(lambda: outbound(a).waiting)
    a.wire.put("b", "small", "uses the lane", timeout=0)
    a.wire.put("c", "other", payload("other", MiB), timeout=0)
    assert is_payload(c.wire.get("a", "other"), "other", MiB)
    assert not blocked.done()
    b.wire.get("a", "k0")
    blocked.result()
    assert is_payload(b.wire.get("a", "k5"), "k5", 256 * KiB)


def test_one_payload_may_use_the_whole_budget_and_no_more(edge):
    _, a, b = edge(payloadSize="1Mi", inFlight=2)
    a.wire.put("b", "k", {f"layer {i}": payload("k", 32 * KiB) for i in range(64)}, timeout=0)
    assert all(in_pool(part.ctypes.data, b) for part in b.wire.get("a", "k").values())
    with pytest.raises(stagewire.PoolFull, match="needs payloadSize: 1025Ki"):
        a.wire.put("b", "k", payload("k", 2 * MiB + 1), timeout=None)


def test_pool_size_overrides_the_budgets(make_rig):
    rig = make_rig(
        [{"from": "a", "to": "b"}],
        stages={s: {"pool": {"size": n}} for s, n in (("a", "8Mi"), ("b", "1Mi"))},
    )
    a, b = rig.add("a").wire, rig.add("b").wire
    a.put("b", "k", payload("k", 8 * MiB))
    assert is_payload(b.get("a", "k"), "k", 8 * MiB)  # more than the receiver's whole budget
    with pytest.raises(stagewire.PoolFull, match=r"pool\.size"):
        a.put("b", "k", payload("k", 9 * MiB))


@pytest.mark.parametrize("make", [np.copy, torch.tensor])
def test_a_slice_keeps_its_memory_until_it_goes(edge, make):
    _, a, b = edge(payloadSize="512Ki")
    a.wire.put("b", "kept", make(payload("kept", 512 * KiB)))
    kept = np.asarray(b.wire.get("a", "kept")[1000:2000])
    assert in_pool(kept.ctypes.data, b)
    other = make(payload("other", 512 * KiB))
    for _ in range(1000):
        a.wire.put("b", "other", other)
        b.wire.get("a", "other")[:] = 0
    assert np.array_equal(kept, payload("kept", 512 * KiB)[1000:2000])
    del kept
    wait_empty(a, b)


@pytest.mark.parametrize("size", [4 * KiB, 100 * KiB, 3 * MiB])
@pytest.mark.parametrize("polling", [False, True])
def test_a_program_that_keeps_everything_does_not_wedge_its_edge(edge, size, polling):
    _, a, b = edge(payloadSize="2Mi")

    def get(key):
        return (
            wait_until(lambda: poll(b.wire.get, "a", key))[0] if polling else b.wire.get("a", key)
        )

    kept = {}
    for key in map(str, range(30)):
        a.wire.put("b", key, payload(key, size))
        kept[key] = get(key)
    assert all(
        is_payload(value, key, size) and value.flags.writeable for key, value in kept.items()
    )
    kept.clear()
    wait_empty(a, b)


def test_what_was_fetched_ahead_yields_its_room_to_a_waiting_call(edge):
    _, one, two, b = edge(senders=2, inFlight=1)
    one.wire.put("b", "ahead", payload("ahead", 4 * MiB))
    two.wire.put("b", "wanted", payload("wanted", 4 * MiB))
    poll(b.wire.get, "a", "ahead")
    wait_until(lambda: inbound(b).used)
    assert is_payload(b.wire.get("a", "wanted"), "wanted", 4 * MiB)
    assert is_payload(b.wire.get("a", "ahead"), "ahead", 4 * MiB)
    wait_empty(one, two, b)


@pytest.mark.parametrize("dtype", [torch.float32, np.float32])
def test_putting_a_tensor_from_empty_copies_nothing(edge, dtype):
    _, a, b = edge(inFlight=1)
    out = a.wire.empty("b", (1024, 1024), dtype)  # the whole budget, so there is no room for a copy
    out[:] = 1.5
    out[7] = 7
    assert in_pool(np.asarray(out).ctypes.data, a)
    a.wire.put("b", "whole", {"out": out, "position": 3}, timeout=0)
    a.wire.put("b", "parts", [out[7, 1:4], np.arange(3), out[512:]], timeout=0)
    expected, kind = np.asarray(out).copy(), type(out)
    del out
    whole = b.wire.get("a", "whole")
    assert type(whole["out"]) is kind
    assert np.array_equal(whole.pop("out"), expected)
    for got, part in zip(
        b.wire.get("a", "parts"), [[7] * 3, [0, 1, 2], expected[512:]], strict=True
    ):
        assert np.array_equal(np.asarray(got), part)
    del got
    wait_empty(a, b)


def test_empty_counts_against_the_budget_while_it_lives(edge):
    _, a, _ = edge(inFlight=1)
    held = a.wire.empty("b", 3 * MiB, "uint8")
    with pytest.raises(stagewire.PoolFull):
        a.wire.empty("b", 3 * MiB, "uint8", timeout=0)
    del held
    assert a.wire.empty("b", 3 * MiB, "uint8", timeout=0).shape == (3 * MiB,)
    assert a.wire.empty("b", (0, 3), torch.bfloat16).shape == (0, 3)
    for shape, dtype in [((-1,), "uint8"), ((2,), object), ((1.5,), "uint8"), ((2,), "nothing")]:
        with pytest.raises(stagewire.UnsupportedValue, match="empty on edge a -> b"):
            a.wire.empty("b", shape, dtype)
