"""`into` is filled while a large payload is still arriving."""

import asyncio
import contextlib

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import Pages
from tests.process.helpers import KiB, MiB, Proxy, inbound, program, wait_empty

PAGES, PAGE = 1536, 16 * KiB  # 24 MiB
ORDER = np.random.default_rng(0).permutation(PAGES)


def cache_of(seed):
    return np.random.default_rng(seed).integers(1, 256, (PAGES, PAGE), np.uint8)


@pytest.fixture
def linked(edge):
    rig, a, b = edge(payloadSize="25Mi", inFlight=2)
    with Proxy(rig, a) as proxy:
        proxy.stall_after(20 * MiB)
        yield a, b, proxy


@pytest.mark.parametrize("awaited", [False, True])
def test_pages_are_scattered_before_the_last_has_come(linked, background, awaited):
    a, b, proxy = linked
    sent, target = cache_of(1), np.zeros((PAGES, PAGE), np.uint8)
    into = {"kv": Pages(target, ORDER)}

    async def get():
        async with stagewire.connect_async(socket=b.socket) as wire:
            return await wire.get("a", "k", into=into)

    a.wire.put("b", "k", {"kv": sent, "position": 7})
    call = (lambda: asyncio.run(get())) if awaited else lambda: b.wire.get("a", "k", into=into)
    getting = background(call)
    wait_until(lambda: target[ORDER[0]].all())
    assert not getting.done()
    proxy.resume()
    assert getting.result()["position"] == 7
    assert np.array_equal(target[ORDER], sent)
    wait_empty(a, b)


def test_a_payload_that_replaces_another_halfway_leaves_none_of_its_bytes(linked, background):
    a, b, proxy = linked
    target = np.zeros((PAGES, PAGE), np.uint8)
    a.wire.put("b", "k", cache_of(1))
    getting = background(b.wire.get, "a", "k", into=Pages(target, ORDER))
    wait_until(lambda: target[ORDER[0]].all())
    proxy.wait_stalled()
    proxy.cut()
    a.wire.put("b", "k", second := cache_of(2))
    proxy.resume()
    with contextlib.suppress(stagewire.PayloadLost):
        getting.result()
    if getting.exception():
        b.wire.get("a", "k", into=Pages(target, ORDER))
    assert np.array_equal(target[ORDER], second)


def test_pages_that_were_damaged_on_the_way_are_written_again(linked):
    a, b, proxy = linked
    proxy.resume()
    sent, target, spoil_at = cache_of(1), np.zeros((PAGES, PAGE), np.uint8), [20 * MiB]

    def spoil(data):
        if len(data) > KiB and spoil_at and proxy.to_receiver > spoil_at[0]:
            spoil_at.clear()
            return data[:500] + bytes([data[500] ^ 1]) + data[501:]
        return data

    proxy.alter = spoil
    a.wire.put("b", "k", sent)
    b.wire.get("a", "k", into=Pages(target, ORDER))
    assert np.array_equal(target[ORDER], sent)
    assert inbound(b).mismatches == 1


def test_a_destination_that_does_not_fit_is_left_unchanged(linked):
    a, b, proxy = linked
    proxy.resume()
    first, second = (np.zeros((PAGES // 2, PAGE), np.uint8) for _ in range(2))
    a.wire.put("b", "k", list(cache_of(1).reshape(2, -1, PAGE)))
    with pytest.raises(stagewire.UnsupportedValue, match=r"into\[1\]"):
        b.wire.get("a", "k", into=[Pages(first, range(PAGES // 2)), Pages(second, range(5))])
    assert not first.any()


def test_a_value_that_cannot_be_decoded_leaves_the_destination_unchanged(linked):
    a, b, proxy = linked
    proxy.resume()
    source = f"""
        import numpy
        class Own: pass
        stagewire.register_type(Own, "tests.Own", lambda own: 1, lambda one: Own())
        wire.put("b", "k", {{"kv": numpy.ones(({PAGES}, {PAGE}), "u1"), "own": Own()}})
    """
    target = np.zeros((PAGES, PAGE), np.uint8)
    with program(a, source), pytest.raises(stagewire.UnsupportedValue, match=r"tests\.Own"):
        b.wire.get("a", "k", into={"kv": Pages(target, ORDER)})
    assert not target.any()


def test_a_transfer_that_is_cancelled_halfway_has_written_nothing(linked):
    a, b, proxy = linked
    target = np.zeros((PAGES, PAGE), np.uint8)
    a.wire.put("b", "k", cache_of(1))
    transfer = b.wire.start_get("a", "k", into=Pages(target, ORDER))
    proxy.wait_stalled()
    assert transfer.cancel()
    assert not target.any()
