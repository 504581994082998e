"""`Pages`, `into`, payloads in several parts, and the codec's estimates of cost."""

import contextlib
import copy
import dataclasses
import itertools
import math
import sys
import tracemalloc
import weakref
from fractions import Fraction

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewire import Merger, Pages, UnsupportedValue, codec
from stagewire.codec import numpy_pages, torch_pages
from stagewire.codec.buffers import slices_of
from stagewire.codec.format import PREFIX, Tag
from stagewire.devices.memory import open_memory

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
unhurried = settings(deadline=None)

SHARED = ["uint8", "int16", "float16", "float32", "int64", "float64", "complex64", "complex128"]
TORCH_ONLY = ["bfloat16", "float8_e4m3fn", "uint16"]


def payload_of(value):
    return memoryview(codec.encode(value).snapshot())


def receive(value, into=None):
    return codec.decode(payload_of(value), into=into)


def raw(array):
    """Its bytes in a new array with one more axis, so that NaNs compare too."""
    if isinstance(array, torch.Tensor):
        return array.detach().unsqueeze(-1).view(torch.uint8).cpu().numpy().copy()
    return array[..., None].view(np.uint8).copy()


@st.composite
def caches(draw, dtype, shape):
    """Random bytes of this dtype and shape, in either library and with any strides."""
    size = getattr(torch, dtype).itemsize
    order = draw(st.permutations(range(len(shape))) | st.just(range(len(shape))))
    cuts = [draw(st.sampled_from([(0, 1), (0, 1), (1, 1), (0, 2)])) for _ in shape]
    outer = [cuts[axis][0] + cuts[axis][1] * shape[axis] for axis in order]
    data = np.random.default_rng(draw(st.integers(0, 99))).bytes(size * math.prod(outer) + size)
    whole = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))[1:].view(outer)
    cache = whole.permute(*np.argsort(order))[tuple(slice(a, None, step) for a, step in cuts)]
    if dtype in TORCH_ONLY or draw(st.booleans()):
        return cache
    return cache.numpy()[::-1] if draw(st.booleans()) else cache.numpy()


layer_kinds = st.tuples(
    st.sampled_from(SHARED + TORCH_ONLY), st.lists(st.sampled_from([0, 1, 2, 3, 4, 8]), max_size=3)
)


@st.composite
def sent_pages(draw):
    kinds = draw(st.lists(layer_kinds, min_size=1, max_size=3))
    layers = [draw(caches(dtype, [6, *page])) for dtype, page in kinds]
    return kinds, layers, draw(st.lists(st.integers(0, 5), max_size=8))


@unhurried
@given(sent_pages(), st.sampled_from([list, tuple]))
def test_pages_come_back_dense(sent, container):
    _, layers, indices = sent
    value = receive({"all": Pages(container(layers), indices), "one": [Pages(layers[0], indices)]})
    assert type(value["all"]) is container
    for found, cache in zip([*value["all"], *value["one"]], [*layers, layers[0]], strict=True):
        assert (type(found), found.dtype) == (type(cache), cache.dtype)
        assert np.array_equal(raw(found), raw(cache)[indices])


@unhurried
@given(sent_pages(), st.data(), st.sampled_from([1, 40, 1 << 20]))
def test_only_the_named_pages_are_written(sent, data, batch):
    kinds, layers, indices = sent
    targets = [data.draw(caches(dtype, [9, *page])) for dtype, page in kinds]
    places = data.draw(st.permutations([*range(9), *[-1] * data.draw(st.sampled_from([0, 9]))]))
    places, expected = places[: len(indices)], list(map(raw, targets))
    for index, place in zip(indices, places, strict=True):
        for wanted, cache in zip(expected, layers, strict=True):
            if place != -1:
                wanted[place] = raw(cache)[index]
    into = Pages(targets, places)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_pages, "_HOST_BATCH", batch)
        patch.setattr(numpy_pages, "_BATCH", batch)
        value = receive({"kv": Pages(layers, indices), "pos": 17}, {"kv": into})
    assert value == {"kv": into, "pos": 17}
    assert all(map(np.array_equal, map(raw, targets), expected))


@unhurried
@given(sent_pages(), st.data())
def test_pages_go_into_dense_arrays_and_those_into_pages(sent, data):
    kinds, layers, indices = sent
    dense = [data.draw(caches(dtype, [len(indices), *page])) for dtype, page in kinds]
    again = [data.draw(caches(dtype, [len(indices), *page])) for dtype, page in kinds]
    assert list(map(id, receive(Pages(layers, indices), tuple(dense)))) == list(map(id, dense))
    receive(dense, Pages(again, range(len(indices))[::-1]))
    for cache, first, second in zip(layers, dense, again, strict=True):
        assert np.array_equal(raw(first), raw(cache)[indices])
        assert np.array_equal(raw(second)[::-1], raw(first))


@unhurried
@given(sent_pages(), st.data())
def test_every_way_of_writing_gives_the_same_bytes(sent, data):
    _, layers, indices = sent
    fields = np.ones((30, 2), np.dtype("u1,f8", align=True))
    value = [
        Pages([*layers, fields], indices),
        layers,
        bytes(range(256)) * 2,
        fields[::2],
        "x" * 99,
    ]
    encoded = codec.encode(value)
    whole = encoded.snapshot()

    cuts = sorted(data.draw(st.lists(st.integers(0, encoded.size // 64), max_size=12)))
    bounds = [0, *(64 * cut for cut in cuts), encoded.size]
    parts = [bytearray(b"\xff" * (end - start)) for start, end in itertools.pairwise(bounds)]
    encoded.write_parts(list(map(memoryview, parts)))
    assert b"".join(parts) == whole

    target, step = bytearray(b"\xff" * encoded.size), data.draw(st.integers(50, 500))
    ends = itertools.count(step, step)

    def passed():
        end = next(ends)
        assert target[:end] == whole[:end]

    encoded.write_in_steps(memoryview(target), itertools.count(step, step), passed)
    assert target == whole


@pytest.mark.parametrize("sizes", [[64, 64], [100, 1000]])
def test_parts_that_are_too_small_or_unaligned_are_refused(sizes):
    parts = [bytearray(size) for size in sizes]
    with pytest.raises(ValueError, match="the parts must hold"):
        codec.encode(bytes([1] * 300)).write_parts(list(map(memoryview, parts)))
    assert not any(b"".join(parts))


def test_strided_pages_need_no_dense_temporary():
    cache = np.ones((1024, 2, 4096), np.uint8)
    encoded = codec.encode([Pages(cache[:, 0], range(1024)), Pages(cache, range(512))])
    payload = memoryview(bytearray(encoded.size))
    into = [Pages(cache[:, 1], [-1, *range(1023)]), None]
    tracemalloc.start()
    try:
        encoded.write_parts([payload[:6400], payload[6400:]])
        codec.decode(payload, True, into=into)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("library", [torch, np])
@pytest.mark.parametrize("layers", [1, 100])
def test_200_000_pages(library, layers):
    count = 200_000 // layers
    source = library.arange(4 * 200_000).reshape(layers, count, 4)
    target, order = library.zeros_like(source), np.random.default_rng(0).permutation(count)
    receive(Pages(list(source), order), Pages(list(target), torch.from_numpy(order)))
    assert (source == target).all()


def test_tensors_in_any_mode_are_sent_and_filled():
    def variants():
        with torch.inference_mode():
            frozen = torch.randn(4, 3)
        lazy = torch.randn(4, 3, dtype=torch.complex64).conj()
        graded = torch.randn(4, 3, requires_grad=True)
        return [frozen, graded, graded * 2, lazy, lazy.clone().conj().imag, torch.rand(4, 3) > 0.5]

    sources, paged, dense = variants(), variants(), variants()
    receive([Pages(sources, [3, 1, 0]), sources], [Pages(paged, [0, -1, 2]), dense])
    for source, pages, whole in zip(sources, paged, dense, strict=True):
        assert pages.tolist()[::2] == source.tolist()[::-3]
        assert whole.tolist() == source.tolist()


@pytest.mark.parametrize("dtype", ["?", ">i4", "U3", "M8[s]", np.dtype("u1,f8", align=True)])
def test_numpys_own_dtypes(dtype):
    source, target = np.arange(8).reshape(4, 2).astype(dtype), np.zeros((4, 2), dtype)
    receive(Pages(source, [3, 0, 1]), Pages(target, [0, -1, 2]))
    assert target[::2].tolist() == source[::-2].tolist()


def test_indices_and_the_list_of_caches_are_copied():
    for indices in ([2, 0], np.array([2, 0], np.uint8), torch.tensor([2, 0]), bytearray([2, 0])):
        layers = [np.arange(3)]
        pages = Pages(layers, indices)
        indices[0] = 1
        layers.clear()
        assert codec.snapshot(pages)[0].tolist() == [2, 0]


@pytest.mark.parametrize(
    "indices",
    [3, None, [0.0], [True], [[0]], {0, 1}, "0", [1 << 70], torch.ones(2) > 0, np.ones(2)],
)
def test_indices_must_be_integers_in_order(indices):
    with pytest.raises(UnsupportedValue, match="indices must be"):
        Pages(np.ones(3), indices)


@pytest.mark.parametrize("given", [None, b"12", [[np.ones(2)]], torch.tensor(1)])
def test_caches_must_have_pages(given):
    with pytest.raises(UnsupportedValue, match="Pages: caches"):
        Pages(given, [0])


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        (Pages(np.ones(3), [0, -1]), r"value\['kv'\] has the page index -1.*only in `into`"),
        (Pages(torch.ones(3), [-2]), r"value\['kv'\] has the page index -2, which is out of range"),
        (Pages([np.ones(4), np.ones(3)], [3]), r"value\['kv'\]\[1\] .* 3, .* a cache of 3 pages"),
        (Pages(torch.ones(3, device="meta"), [0]), "is a meta tensor"),
        (Pages(np.array([None]), [0]), "Python objects"),
    ],
)
def test_bad_pages_are_refused_when_they_are_encoded(pages, message):
    with pytest.raises(UnsupportedValue, match=message):
        codec.encode({"kv": pages})


CACHE = torch.zeros(4, 2)
LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (bytearray(8), "is of type bytearray"),
        (LOOP, "contains itself"),
        (Pages(CACHE, [1, -1, -1, 1]), "names page 1 more than once"),
        (Pages(CACHE, [4]), "index 4, which is out of range for a cache of 4 pages"),
        (Pages(CACHE, [-2]), "index -2, which is out of range"),
        (np.frombuffer(bytes(8)), "is read-only"),
        (np.ma.ones(2), "is a masked array"),
        (np.array([None]), "Python objects"),
        (torch.ones(2).expand(3, 2), "overlapping elements"),
        (Pages(torch.ones(5).unfold(0, 2, 1), [0]), "overlapping elements"),
        (torch.ones(2, device="meta"), "is a meta tensor"),
        (torch.ones(2).to_sparse(), "sparse"),
        (Pages([CACHE, CACHE], [0]), r"\[1\] overlaps into\['kv'\]\[0\]"),
        ([Pages(CACHE, [0, 1]), Pages(CACHE.numpy(), [1, 2])], "overlaps"),
        ([CACHE, Pages(CACHE, [3])], "overlaps"),
        ([CACHE[1:3], CACHE[:2]], "overlaps"),
    ],
)
def test_a_destination_that_nothing_fits_is_refused_without_a_payload(place, message):
    with pytest.raises(UnsupportedValue, match=rf"^into\['kv'\].*{message}"):
        codec.check_into({"kv": place})


def test_places_may_share_a_cache():
    kv = torch.zeros(3, 2)
    halves, rest = Pages([kv[:, 0], kv[:, 1]], [0]), [Pages(kv, [1]), kv[2]]
    sent = [[torch.ones(1), torch.full([1], 2.0)], [torch.full([1, 2], 3.0), torch.full([2], 4.0)]]
    receive(sent, [halves, rest])
    assert kv.tolist() == [[1, 2], [3, 3], [4, 4]]


@pytest.mark.parametrize(
    ("into", "message"),
    [
        ({"x": torch.zeros(3, 2)}, r"\['x'\] is a tensor .* \(3, 2\), but .* shape \(2, 3\)"),
        ({"x": torch.zeros(2, 3).int()}, "dtype int32 .*, but .* dtype float32"),
        ({"x": np.zeros((2, 3))}, "is an array of dtype float64"),
        ({"x": np.zeros((2, 3), ">f4")}, "is an array of dtype >f4"),
        ({"x": Pages(torch.zeros(5, 3), [0, 1, -1])}, r"is Pages .* \(3, 3\)"),
        ({"x": Pages([torch.zeros(5, 3)], [0, 1])}, "is a list of 1, but .* is a tensor"),
        ({"x": {}}, "is a dict, but"),
        ({"list": Pages(np.zeros(5), [0, 1])}, "but what was sent is a list of 2"),
        ({"list": [None]}, "is a list of 1, but what was sent is a list of 2"),
        ({"list": [None, torch.zeros(2)]}, r"\['list'\]\[1\] .* is an array of dtype <f8"),
        ({"n": torch.zeros(())}, "but what was sent is 17"),
        ({"y": None}, r"\['y'\] was not sent; the keys there are \['first', 'x', 'list', 'n'\]"),
    ],
)
def test_a_destination_that_does_not_fit_is_refused_before_any_write(into, message):
    first = torch.zeros(2)
    value = {"first": torch.ones(2), "x": torch.ones(2, 3), "list": [np.ones(2)] * 2, "n": 17}
    into = {"first": first} | into
    codec.check_into(into)
    with pytest.raises(UnsupportedValue, match=f"^into.*{message}"):
        codec.check_fits(codec.encode(value).header, into)
    with pytest.raises(UnsupportedValue, match=f"^into.*{message}"):
        receive(value, into)
    assert not first.any()


def test_nothing_is_written_if_the_rest_cannot_be_built():
    def place(tensor):
        raise ValueError("no such device")

    into = [torch.zeros(2), None]
    with pytest.raises(UnsupportedValue, match="no such device"):
        codec.decode(payload_of([torch.ones(2), torch.ones(2)]), place=place, into=into)
    assert not into[0].any()


def test_keys_of_any_type_name_places():
    keys = [1, (2, "é"), np.int64(3), b"k" * 300]
    value = {key: np.full(2, number) for number, key in enumerate(keys)} | {None: "rest"}
    into = {key: np.full(2, -1) for key in keys}
    codec.check_fits(codec.encode(value).header, into)
    found = receive(value, into)
    assert list(found) == list(value)
    assert [id(found[key]) for key in keys] == list(map(id, into.values()))
    assert [array[0] for array in into.values()] == [0, 1, 2, 3]
    with pytest.raises(UnsupportedValue, match=r"into\[4\] was not sent"):
        receive(value, {4: np.zeros(2)})


@pytest.mark.parametrize("library", [torch, np])
def test_filling_keeps_no_view_of_the_payload(library):
    source, targets = library.ones((4, 4096)), [library.zeros((4, 4096)) for _ in range(3)]
    memory = np.frombuffer(codec.encode([source, source]).snapshot(), np.uint8)
    alive, into = weakref.ref(memory), [targets[0], Pages(targets[1], range(4))]
    value = codec.decode(memory.data, lambda: pytest.fail("it was shared"), into=into)
    del memory
    assert alive() is None
    assert value[0] is targets[0]
    assert codec.decode(payload_of(source), True, into=targets[2]) is targets[2]
    assert all(target.all() for target in targets)


def test_buffers_that_were_sent_in_place_or_are_read_only_fill_too():
    source, targets = torch.arange(32.0), [torch.zeros(32), torch.zeros(32)]
    head = codec.encode([source], lambda address, size: (address, size)).snapshot()
    codec.decode(memoryview(head), True, [source.numpy().data.cast("B")], into=targets[:1])
    codec.decode(payload_of(source).toreadonly(), into=targets[1])
    assert [target.tolist() for target in targets] == [source.tolist()] * 2


def nodes_of(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree:
        yield tree, key
        if isinstance(tree[key], (list, dict)):
            yield from nodes_of(tree[key])


junk = st.recursive(
    st.sampled_from([None, True, -64, -1, 1.0, 32, 64, 128, 1 << 62, "", "O", "<f4", "int8", b""])
    | st.integers(0, 14),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("kv"), inner),
    max_leaves=5,
)


@settings(deadline=None, max_examples=300)
@given(st.data())
def test_a_hostile_header_fills_every_place_or_none(data):
    layers = [torch.ones(2, 4), np.ones((2, 4), "f4")]
    encoded = codec.encode({"kv": layers, "more": {1: np.ones(8, "f4"), 2: (3, "x")}})
    tree = msgspec.msgpack.decode(encoded.header)
    parent, key = data.draw(st.sampled_from(list(nodes_of(tree))))
    parent[key] = copy.deepcopy(data.draw(junk))
    header = msgspec.msgpack.encode(tree)
    head = PREFIX.pack(len(header)) + header
    buffers = np.ones(48, "f4").tobytes()
    payload = memoryview(bytearray(head + bytes(-len(head) % 64) + buffers))

    memory = np.zeros((4, 3, 4), "f4")
    into = {
        "kv": Pages([memory[0], torch.from_numpy(memory[1])], [2, 0]),
        "more": {1: memory[2, :2].reshape(8)},
    }
    with contextlib.suppress(UnsupportedValue):
        codec.check_fits(header, into)
    codec.needs_import(payload)
    try:
        codec.decode(payload, into=into)
    except UnsupportedValue:
        assert not memory.any()
    else:
        assert memory.sum(2).tolist() == [[4, 0, 4], [4, 0, 4], [4, 4, 0], [0, 0, 0]]


@pytest.mark.parametrize("extent", [[0, 4], [64, 8], [-64, 8], [4, 8], [0, 8.0], [0, 8, 0], 0])
def test_a_buffer_of_the_wrong_size_or_place_is_refused(extent):
    header, target = msgspec.msgpack.encode([Tag.TENSOR, extent, "int8", [8]]), np.zeros(8, "i1")
    with pytest.raises(UnsupportedValue, match="cannot be decoded"):
        codec.decode_apart(header, memoryview(bytearray([1] * 64)), None, target)
    assert not target.any()


@devices
def test_pages_on_a_device_cross_a_payload_on_the_host(device, monkeypatch):
    monkeypatch.setattr(torch_pages, "_DEVICE_BATCH", 1000)
    source = torch.randn(8, 2, 8, 16, device=device).bfloat16()[:, 1].transpose(1, 2)
    paged, dense = torch.zeros_like(source), torch.zeros_like(source)
    order = [7, 6, 5, 4, 3, 2, 1, 0]
    receive([Pages(source, order)] * 2, [Pages(paged, [7, -1, *order[2:]]), dense])
    assert torch.equal(dense, source.flip(0))
    source[6] = 0
    assert torch.equal(paged, source)


@devices
def test_pages_cross_an_engines_pool_in_slices(device):
    source = torch.arange(8 * 100, dtype=torch.float32, device=device).view(8, 100)
    encoded, memory = codec.encode(Pages(source, [5, 1, 7, 2])), open_memory(device, 0, 4096)
    ((_, buffer),), offset = encoded.copies, 0
    assert memory.address_of(buffer) is None
    assert buffer.on_device is (None if device == "cpu" else source)
    for piece in slices_of(buffer, 0, 64) + slices_of(buffer, 64, buffer.size):
        memory.write(offset, piece)
        offset += piece.size
    block = memory.block(0, buffer.size)
    for buffers in (
        (block, torch.frombuffer(block, dtype=torch.uint8)) if device == "cpu" else [block]
    ):
        for target in (torch.zeros_like(source), torch.zeros(8, 100), np.zeros((8, 100), "f4")):
            codec.decode_apart(encoded.header, buffers, None, Pages(target, [0, -1, 2, 1]))
            assert target[:4].tolist() == [*source[[5, 2, 7]].tolist(), [0] * 100]


def test_chunks_with_pages_merge_as_they_were_when_added():
    cache, merger = torch.arange(4), Merger(copy=True)
    for start, indices in ((0, [3, 1]), (1, [1, 0])):
        pages = Pages(cache, indices)
        merger.add({"x": pages, "x_start": start, "x_end": start + 2, "in": [({"a": pages},)]})
    cache.zero_()
    merged = merger.take()
    assert merged["x"].tolist() == [3, 1, 0]
    assert [item["a"].tolist() for (item,) in merged["in"]] == [[3, 1], [1, 0]]
    for index in (1, 0):
        merger.add(Pages(np.arange(2), [index]))
    assert merger.take().tolist() == [1, 0]


@dataclasses.dataclass
class Holder:
    item: object


BIG = np.zeros((1024, 1024), np.uint8)


@pytest.mark.parametrize(
    "value",
    [None, {"a": [1, 2.0, "x"], 2: Holder(torch.ones(9))}, BIG[:256], Pages([BIG, BIG], [0, 1])],
)
def test_small_values_are_light(value):
    assert codec.is_light(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [0] * 257,
        lambda: [[0] * 16] * 16,
        lambda: LOOP,
        lambda: [BIG[:200]] * 2,
        lambda: {"x" * 300_000: 0},
        lambda: {"a": Holder(BIG)},
        lambda: BIG.data,
        lambda: Fraction(1 << 3_000_000),
        lambda: torch.ones(1).expand(1 << 20),
        lambda: torch.ones(1, device="meta"),
        lambda: torch.ones(1).to_sparse(),
        lambda: Pages(BIG, range(300)),
        lambda: Pages([BIG] * 300, []),
        lambda: Pages(torch.ones(1, device="meta"), [0]),
        lambda: object.__new__(type("Unreadable", (Holder,), {"item": property(lambda _: 1 / 0)})),
    ],
)
def test_large_values_and_those_on_a_device_are_not_light(make):
    assert not codec.is_light(make())


@pytest.mark.parametrize("missing", [[], ["torch"], ["numpy"], ["torch", "numpy"]])
def test_only_a_payload_with_a_missing_librarys_values_needs_an_import(missing, monkeypatch):
    tensor = codec.encode({"a": [(torch.ones(1),)]})
    payloads = [
        ("torch", memoryview(tensor.snapshot())),
        ("torch", memoryview(codec.encode_remote("there", tensor.header).snapshot())),
        ("numpy", payload_of({1: Pages([BIG], [0])})),
        ("numpy", payload_of(np.float32(1))),
        (None, payload_of([12, [0, 4], "float32", tensor.header])),
        (None, memoryview(tensor.snapshot())[:12]),
        (None, memoryview(b"")),
    ]
    with monkeypatch.context() as patch:
        for name in missing:
            patch.delitem(sys.modules, name)
        found = [codec.needs_import(payload) for _, payload in payloads]
    assert found == [name in missing for name, _ in payloads]
