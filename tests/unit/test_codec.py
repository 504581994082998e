import collections
import dataclasses
import enum
import itertools
import warnings

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from stagewire import UnsupportedValue, codec
from stagewire.codec.format import PREFIX, Tag


def encoded(value):
    plan = codec.encode(value)
    payload = memoryview(bytearray(plan.size))
    plan.write(payload)
    return payload


def round_trip(value):
    return codec.decode(encoded(value))


def bits(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    return dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(min_value=1 << 62).map(lambda n: -n * n),
    st.floats(),
    st.complex_numbers(),
    st.fractions(),
    st.decimals(allow_nan=False),
    st.text(st.characters()),
    st.binary(),
    st.binary(min_size=256, max_size=300),
)
values = st.recursive(
    scalars | st.binary().map(bytearray),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers() | st.tuples(st.none(), st.binary()), inner)
    ),
    max_leaves=20,
)


@given(values)
def test_plain_values_come_back_with_the_same_types(value):
    assert repr(round_trip(value)) == repr(value)


@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes() | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_arrays_of_any_dtype_shape_and_stride(array):
    for variant in (array, array.T, array[::-2] if array.ndim else array):
        back = round_trip(variant)
        assert (type(back), back.dtype, back.shape) == (np.ndarray, variant.dtype, variant.shape)
        assert back.tobytes() == variant.tobytes()
        assert back.flags.writeable


@pytest.mark.parametrize(
    "scalar",
    [
        np.float64(1.5),
        np.int8(-3),
        np.bool_(True),
        np.str_("é"),
        np.str_(""),
        np.bytes_(b"x"),
        np.datetime64("2020-01-02"),
        np.complex64(1j),
    ],
)
def test_numpy_scalars_keep_their_type(scalar):
    back = round_trip(scalar)
    assert (type(back), back) == (type(scalar), scalar)


DTYPES = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_tensors_of_any_dtype_shape_and_stride(dtype):
    raw = torch.randint(
        0, 2 if dtype is torch.bool else 256, (4, 6, dtype.itemsize), dtype=torch.uint8
    )
    tensor = raw.view(dtype).squeeze(-1)
    for pick in (
        lambda t: t,
        lambda t: t.transpose(0, 1),
        lambda t: t[1:, ::2],
        lambda t: t[2, 3],
        lambda t: t[:0],
    ):
        back = round_trip(pick(tensor))
        assert (type(back), back.dtype, back.shape) == (torch.Tensor, dtype, pick(tensor).shape)
        assert back.reshape(-1).view(torch.uint8).tolist() == pick(raw).flatten().tolist()


def test_lazy_and_learning_tensors_are_sent_as_their_values():
    z = torch.tensor([1 + 2j, 3 - 4j])
    for tensor in (
        z.conj(),
        z.conj().imag,
        torch.ones(1).expand(3, 2),
        torch.nn.Parameter(torch.ones(2, 2)).T * 2,
    ):
        assert bits(round_trip(tensor)) == bits(tensor)


def test_records_become_dicts_and_subclasses_their_base():
    @dataclasses.dataclass
    class Job:
        size: int
        step: object

    class Step(msgspec.Struct):
        name: str = "a"

    level = enum.IntEnum("Level", "LOW")
    pair = collections.namedtuple("Pair", "x y")
    value = collections.OrderedDict(job=Job(level.LOW, Step()), pair=pair(1, memoryview(b"y")))
    assert repr(round_trip(value)) == repr(
        {"job": {"size": 1, "step": {"name": "a"}}, "pair": (1, b"y")}
    )


def test_only_large_tensors_share_the_payloads_memory():
    payload = encoded({"large": np.zeros(5000, np.uint8), "small": np.zeros(10, np.uint8)})
    shared, copied = codec.decode(payload, lambda: payload), codec.decode(payload)
    payload[:] = b"\7" * len(payload)
    assert [shared["large"][0], shared["small"][0], copied["large"][0]] == [7, 0, 0]


def unsupported():
    loop = []
    loop.append(loop)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8), "quantized"
        yield torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"
    yield {"a": [1, object()]}, r"value\['a'\]\[1\] is of type object"
    yield {10**5000: object()}, "is of type object"
    yield loop, "contains itself"
    yield np.array([object()]), "Python objects"
    yield np.ma.array([1], mask=[True]), "masked"
    yield torch.ones(2, device="meta"), "no data"
    yield {dataclasses.make_dataclass("Key", [], frozen=True)(): 1}, "come back as a dict"


@pytest.mark.parametrize(("value", "message"), list(unsupported()))
def test_what_would_not_come_back_is_refused_by_place(value, message):
    with pytest.raises(UnsupportedValue, match=message):
        codec.encode(value)


@pytest.mark.parametrize(
    "tree",
    [
        [Tag.BYTES, [0, 1000]],
        [Tag.BYTES, [-64, 8]],
        [Tag.ARRAY, [0, 8], "|O", [1]],
        [Tag.ARRAY, [0, 8], [Tag.LIST, [Tag.TUPLE, "field", "|O"]], [1]],
        [Tag.ARRAY, [0, 8], "<f8", [1000]],
        [Tag.TENSOR, [0, 8], "load", [2]],
        [Tag.TENSOR, [0, 8], "float32", [-1, -2]],
        [Tag.LIST, *[[Tag.BYTES, [0, 128]]] * 50],
        [Tag.DICT, [Tag.LIST], 1],
        [99],
        [],
    ],
)
def test_a_header_cannot_reach_outside_its_payload_or_name_other_types(tree):
    header = msgspec.msgpack.encode(tree)
    with pytest.raises(UnsupportedValue, match="cannot be decoded"):
        codec.decode(memoryview(PREFIX.pack(len(header)) + header + bytes(200)))


def test_a_field_named_mask_does_not_make_a_masked_array():
    records = np.rec.array([(1, True)], dtype=[("id", "i4"), ("mask", "?")])
    assert round_trip(records).tolist() == [(1, True)]


@given(st.lists(st.integers(0, 3000), max_size=5), st.integers(1, 2000))
def test_a_mark_is_passed_only_when_all_before_it_is_written(sizes, step):
    value = [np.full(size, 7, "u2")[:: 1 + size % 2] for size in sizes] + [b"x" * 500]
    plan, whole = codec.encode(value), encoded(value)
    target, marks = memoryview(bytearray(plan.size)), itertools.count(step, step)

    def passed():
        mark = next(marks)
        assert target[:mark] == whole[:mark]

    plan.write_in_steps(target, itertools.count(step, step), passed)
    assert target == whole
    assert next(marks) > plan.size - 64


@pytest.mark.parametrize("value", [torch.ones(3, 5).t(), np.arange(7.0), torch.tensor(2j).conj()])
def test_a_lone_array_is_the_same_by_the_short_way(value):
    general = codec.encode(value, lambda *_: None)
    payload = encoded(value)
    assert (codec.encode(value).header, len(payload)) == (general.header, general.size)
    assert codec.decode(payload, True).tolist() == value.tolist()


@pytest.mark.parametrize("dtype", ["S", "U", "V"])
def test_a_vast_array_of_empty_items_is_refused(dtype):
    header = msgspec.msgpack.encode([Tag.ARRAY, [0, 0], dtype, [1 << 40]])
    with pytest.raises(UnsupportedValue, match="items of no bytes"):
        codec.decode(memoryview(PREFIX.pack(len(header)) + header + bytes(64)))
