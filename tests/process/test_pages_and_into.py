"""`Pages` and `into`, by each way that a payload can travel."""

import contextlib

import numpy as np
import pytest
import torch

import stagewire
from dev.rig import wait_until
from stagewire import Pages
from stagewire.codec.encoding import Encoded
from stagewire.core import receiving
from tests.process.helpers import KiB, MiB, inbound, outbound
from tests.process.shared_rigs import Styled, running_rig, wait_freed

EDGES = [("a", "b", "2Mi")]
each_style = pytest.mark.parametrize("style", Styled.STYLES)


@pytest.fixture(scope="module")
def apart():
    with running_rig(EDGES, "ab") as (_, a, b):
        yield a, b


@pytest.fixture(scope="module")
def sharing():
    with running_rig(EDGES, "ab", transport={"sameNode": "SharedMemory"}) as (_, a, b):
        yield a, b


@contextlib.contextmanager
def plainly(a, b, monkeypatch):
    yield


@contextlib.contextmanager
def in_pieces(a, b, monkeypatch):
    a.wire.put("b", "kept", np.zeros(7 * MiB, "u1"))
    kept, calls = b.wire.get("a", "kept"), count_calls(monkeypatch, receiving, "_gather_pieces")
    yield
    assert calls
    del kept


@contextlib.contextmanager
def scattered(a, b, monkeypatch):
    for key in range(8):
        a.wire.put("b", str(key), bytes(MiB))
    for key in "0246":
        a.wire.discard("b", key)
    calls = count_calls(monkeypatch, Encoded, "write_parts")
    yield
    assert calls
    for key in "1357":
        a.wire.discard("b", key)


@contextlib.contextmanager
def by_shared_memory(a, b, monkeypatch):
    before = outbound(a).shared
    yield
    assert outbound(a).shared > before


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or real(*args))
    return calls


@each_style
@pytest.mark.parametrize("way", [plainly, in_pieces, scattered, by_shared_memory])
def test_200_000_pages_are_refused_by_a_wrong_destination_and_fill_a_right_one(
    request, monkeypatch, way, style
):
    a, b = request.getfixturevalue("sharing" if way is by_shared_memory else "apart")
    sender, receiver, rng = Styled(a, style), Styled(b, style), np.random.default_rng(0)
    sources = [rng.integers(1, 99, (210_000, 4), "i2"), torch.rand(210_000, 2, 2)[:, 0]]
    sent, filled = (rng.permutation(210_000)[:200_000] for _ in range(2))
    filled[::7] = -1
    caches = [np.zeros((210_000, 4), "i2"), torch.zeros(210_000, 2)]
    wrong = [caches[0], torch.zeros(210_000, 2, dtype=torch.int32)]
    with way(a, b, monkeypatch):
        sender.put("b", "k", {"kv": Pages(sources, sent), "pos": 17})
        with pytest.raises(stagewire.UnsupportedValue, match=r"into\['kv'\]\[1\] is Pages of"):
            receiver.get("a", "k", into={"kv": Pages(wrong, filled)})
        assert not any(cache.any() for cache in wrong)
        value = receiver.get("a", "k", into={"kv": (pages := Pages(caches, filled))})
    assert value == {"kv": pages, "pos": 17}
    for source, cache in zip(map(np.asarray, sources), map(np.asarray, caches), strict=True):
        expected = np.zeros_like(cache)
        expected[filled[filled >= 0]] = source[sent[filled >= 0]]
        assert np.array_equal(cache, expected)
    wait_freed(a, b)


@each_style
@pytest.mark.parametrize("page_size", [8, 32 * KiB, 256 * KiB])
def test_each_side_chooses_between_pages_and_a_dense_tensor(apart, style, page_size):
    a, b = apart
    sender, receiver = Styled(a, style), Styled(b, style)
    cache = torch.arange(4, dtype=torch.uint8).repeat_interleave(page_size).view(4, -1)
    sender.put("b", "dense", Pages(cache, [3, 1, 3]))
    sender.put("b", "paged", [cache[1:], "rest"])
    assert receiver.get("a", "dense").equal(cache[[3, 1, 3]])
    target = np.full((4, page_size), 9, "u1")
    _, rest = receiver.get("a", "paged", into=[Pages(target, [2, -1, 0]), None])
    assert rest == "rest"
    assert target.min(axis=1).tolist() == target.max(axis=1).tolist() == [3, 9, 1, 9]
    wait_freed(a, b)


@each_style
@pytest.mark.parametrize(
    ("into", "message"),
    [
        (Pages(np.zeros(4), [4]), "out of range"),
        (Pages(np.zeros(4), [1, 1]), "more than once"),
        (np.frombuffer(bytes(8)), "read-only"),
        ({"kv": bytearray(8)}, r"into\['kv'\] is of type bytearray"),
    ],
)
def test_a_destination_that_nothing_could_fill_is_refused_with_no_wait(apart, style, into, message):
    with pytest.raises(stagewire.UnsupportedValue, match=f"get 'absent' on edge .*{message}"):
        Styled(apart[1], style).get("a", "absent", None, into=into)


def test_a_poll_fills_its_destination_and_keeps_no_room(apart):
    (a, b), target = apart, np.zeros(MiB, "u1")
    a.wire.put("b", "k", np.ones(MiB, "u1"))

    def poll():
        with contextlib.suppress(stagewire.Timeout):
            return b.wire.get("a", "k", 0, into=target) is target

    wait_until(poll)
    assert target.all()
    wait_until(lambda: not inbound(b).used)


@each_style
@pytest.mark.parametrize(
    "value",
    [np.broadcast_to(np.uint8(1), 1 << 44), Pages(np.broadcast_to(1, (2, 1 << 38)), [0] * 8)],
    ids=["array", "pages"],
)
def test_a_value_that_no_memory_could_hold_is_refused_before_any_copy(apart, style, value):
    with pytest.raises(stagewire.PoolFull, match="more than the edge's whole budget"):
        Styled(apart[0], style).put("b", "k", value)


BY_ENGINE = """
import numpy as np
source = np.arange(200_000 * 2, dtype="i4").reshape(-1, 2)
order, cache = np.arange(200_000)[::-1], np.zeros_like(source)
def fill(get, key, dtype):
    get("a", key, into=stagewire.Pages(cache.view(dtype), order))
    return np.array_equal(cache, source)
def started(*args, **options):
    return wire.start_get(*args, **options).result()
def awaited(*args, **options):
    return asyncio.run(stagewire.AsyncWire(wire).get(*args, **options))
"""


def test_through_an_engine(rank, edge):
    _, a, b = edge(engine="Mooncake", payloadSize="1Mi")
    sender, receiver = rank(a, BY_ENGINE), rank(b, BY_ENGINE)
    assert (
        sender("wire.start_put('b', 'k', stagewire.Pages(source, order), readers=4).result()")
        is None
    )
    receiver("around_reads((reads := []).append)")
    for get in "wire.get", "started", "awaited":
        receiver("cache.fill(0), reads.clear()")
        assert "into is Pages of dtype float32" in receiver(f"fill({get}, 'k', 'f4')")
        assert receiver("bool(cache.any()), len(reads)") == (False, 0)
        assert receiver(f"fill({get}, 'k', 'i4')") is True
    receiver("wire.decline('a', 'k')")
    wait_freed(a, b)

    assert sender("wire.put('b', 'old', payload('old', 3 * MiB), evictable=True)") is None
    assert sender("put('new', 3 * MiB)") is None
    assert "evicted" in receiver("wire.get('a', 'old', None)")
    assert receiver("got('new', 3 * MiB)") is True
