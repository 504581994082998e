"""What real code returns: how it comes back, with no type named and with one."""

import array
import collections
import dataclasses
import datetime as dt
import enum
import io
import ipaddress
import itertools
import pathlib
import sys
import types
import uuid
import zoneinfo
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    LiteralString,
    NamedTuple,
    NewType,
    TypedDict,
    TypeVar,
)

import attrs
import msgspec
import numpy as np
import numpy.typing as npt
import pydantic
import pytest
import torch
import typing_extensions
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import BatchEncoding, BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPooling, CausalLMOutputWithPast

import stagewire
from stagewire import UnsupportedValue, codec
from stagewire.codec import extensions
from stagewire.codec.format import PREFIX, Tag

T = TypeVar("T")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def sent(value, kind=Any):
    return stagewire.convert(codec.snapshot(value), kind)


def decoded(tree):
    header = msgspec.msgpack.encode(tree)
    return codec.decode(memoryview(bytearray(PREFIX.pack(len(header)) + header + bytes(200))))


@pytest.fixture(autouse=True)
def _no_registered_types():
    yield
    extensions.REGISTERED.clear()
    extensions._BY_CLASS.clear()


class Colour(enum.Enum):
    RED = "red"
    BOX = (1, 2)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    y: float = 0.0


# With no type named

named_zones = st.sampled_from(sorted(zoneinfo.available_timezones())).map(zoneinfo.ZoneInfo)
zones = st.none() | named_zones | st.just(dt.timezone(dt.timedelta(minutes=-210)))


@given(
    st.datetimes(timezones=zones)
    | st.times(timezones=zones)
    | st.dates()
    | st.timedeltas()
    | st.uuids()
    | st.ip_addresses()
    | st.slices(10)
)
def test_values_of_the_standard_library_come_back_as_themselves(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {1, "a", (2, frozenset({3}))},
        frozenset(),
        pathlib.Path("/a/\udcff b"),
        pathlib.PurePosixPath("a"),
        pathlib.PureWindowsPath("C:/a"),
        range(1, 1 << 70, 3),
        collections.deque([1, {2}], maxlen=5),
        array.array("f", range(100)),
        types.SimpleNamespace(a=1),
        ipaddress.ip_interface("10.0.0.1/24"),
        ipaddress.ip_network("::/64"),
        zoneinfo.ZoneInfo("Asia/Tokyo"),
        {uuid.UUID(int=1): 1, dt.date.min: 2},
        torch.bfloat16,
        torch.qint8,
        torch.device("cuda", 1),
        np.dtype(">f2"),
        np.float32,
        np.bool_,
        np.dtype([("a", "i4")]),
        np.dtypes.StringDType(na_object=None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_come_back_as_themselves(value):
    assert (type(back := sent(value)), back) == (type(value), value)


def test_a_time_keeps_its_instant_where_its_zone_is_unknown_or_differs():
    def noon_in(zone):
        offset = [Tag.NAMED, "timedelta", [Tag.LIST, 0, 3600, 0]]
        parts = [Tag.LIST, [Tag.LIST, 2020, 1, 1, 12, 0, 0, 0], 0, offset, zone]
        return decoded([Tag.NAMED, "datetime", parts])

    for zone in "Mars/Olympus", "Asia/Tokyo", "../../etc/passwd":
        assert noon_in(zone).isoformat() == "2020-01-01T12:00:00+01:00"


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I", "F", "I;16", "LA"])
@pytest.mark.parametrize("size", [(33, 21), (0, 0)])
def test_images_keep_their_pixels(mode, size):
    noise = Image.frombytes("RGB", size, np.random.default_rng(0).bytes(3 * size[0] * size[1]))
    image = noise.convert("L").convert(mode) if mode == "I;16" else noise.convert(mode)
    assert sent(image) == image


def test_an_image_from_a_file_keeps_its_palette_and_transparency():
    file = io.BytesIO()
    Image.radial_gradient("L").convert("RGB").quantize(7).save(file, "PNG", transparency=3)
    back = sent(Image.open(file))
    assert type(back) is Image.Image
    assert back.convert("RGBA").tobytes() == Image.open(file).convert("RGBA").tobytes()
    with pytest.raises(UnsupportedValue, match=r"value\[0\] is an image that cannot be read"):
        sent([Image.open(io.BytesIO(file.getvalue()[:200]))])


@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda dense: dense.to_sparse_bsr((2, 2)),
        lambda dense: dense.to_sparse(1),
        lambda dense: torch.zeros(3, 0).to_sparse(),
        lambda dense: torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], check_invariants=True),
    ],
)
def test_sparse_tensors_keep_their_layout(make):
    back = sent(sparse := make(torch.eye(4, 6)))
    assert (back.layout, back.to_dense().tolist()) == (sparse.layout, sparse.to_dense().tolist())


@pytest.mark.parametrize("options", [{}, *({"na_object": na} for na in (None, np.nan, -1, False))])
def test_arrays_of_strings(options):
    texts = [["é", ""], ["x" * 300, options.get("na_object", "b")]]
    for value in np.array(texts, np.dtypes.StringDType(**options)).T, np.array("a", "T"):
        assert repr(sent(value)) == repr(value)


class Query(pydantic.BaseModel, extra="allow"):
    text: str = pydantic.Field(alias="Text", max_length=10)
    colour: Colour = Colour.RED
    link: pydantic.HttpUrl | None = None


@attrs.define
class Private:
    _size: int


def test_a_header_cannot_give_numpy_any_object_as_a_missing_string():
    payload = bytes(codec.encode(np.dtypes.StringDType(na_object="ab")).snapshot())
    spoilt = payload.replace(b"\xa2ab", msgspec.msgpack.encode({"": 1}))
    with pytest.raises(UnsupportedValue, match="na_object that is not a built-in number"):
        codec.decode(memoryview(spoilt), share=False)


@pytest.mark.parametrize(
    "endless", [ipaddress.ip_network("::/8"), range(1 << 40), torch.zeros(1 << 40, 0)], ids=type
)
def test_no_part_of_a_named_value_is_iterated_over_unless_it_is_a_list(endless):
    shapes = [endless, [endless, 0, None, None], [("a", "i4", endless)], [endless] * 4]
    names = "range slice timedelta datetime time deque array UUID numpy.dtype PIL.Image"
    for name, parts in itertools.product(names.split(), shapes):
        if name in ("slice", "deque") and parts is not endless:  # they may hold any value
            continue
        with pytest.raises(ValueError, match="gave"):
            codec.decoding._rebuilt(Tag.NAMED, name, parts)


@pytest.mark.parametrize("number", ["1e9", [Tag.DECIMAL, "1e9"]])
def test_a_fraction_is_made_only_of_integers(number):
    """With a larger exponent, expanding it would take hours."""
    header = msgspec.msgpack.encode([Tag.FRACTION, number, None])
    with pytest.raises(UnsupportedValue, match="cannot be interpreted as an integer"):
        codec.decode_apart(header, memoryview(b""), None)


def test_a_fraction_of_numpys_integers():
    assert sent(Fraction(np.int64(3), np.int64(4))) == Fraction(3, 4)


def test_models_and_mappings_come_back_as_dicts_and_enums_as_their_values():
    query = Query(Text="a", link="https://example.com/", more=1)
    value = [
        query,
        pydantic.RootModel[list[int]]([1]),
        BatchEncoding({"input_ids": [1]}),
        types.MappingProxyType({Colour.BOX: Access.READ | Access.WRITE}),
        Private(3),
    ]
    fields = {"text": "a", "colour": "red", "link": "https://example.com/", "more": 1}
    assert repr(sent(value)) == repr([fields, [1], {"input_ids": [1]}, {(1, 2): 3}, {"_size": 3}])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": {Point(1)}}, r"value\['a'\] has the item Point.*come back as a dict"),
        (collections.deque([1, object()]), r"value\[1\] is of type object"),
        (np.floating, "names no dtype"),
        (np.empty(1 << 30, []), "items of no bytes"),
        (np.dtypes.StringDType(na_object=(1,)), "na_object that is not a built-in number"),
        ({Colour.RED: 1, "red": 2}, "come back as another"),
        (Query(Text="a", more=[object()]), r"value\['more'\]\[0\] is of type object"),
        (type("Stamp", (dt.datetime,), {"nanosecond": 1})(2020, 1, 1), "no exact datetime"),
    ],
)
def test_what_would_not_come_back_is_refused(value, message):
    with pytest.raises(UnsupportedValue, match=message):
        codec.encode(value)


@pytest.mark.parametrize(
    "tree",
    [
        [Tag.NAMED, "antigravity.fly", 1],
        [Tag.REGISTERED, "antigravity", 1],
        [Tag.NAMED, "ZoneInfo", "antigravity/x"],
        [Tag.NAMED, "torch.dtype", "load"],
        [Tag.NAMED, "numpy.dtype", "O"],
        [Tag.NAMED, "numpy.type", "O"],
        [Tag.NAMED, "PIL.Image", [Tag.LIST, "RGB", [Tag.TUPLE, 1 << 20, 1 << 20], b"", None, {}]],
        [Tag.NAMED, "array", [Tag.LIST, "b", [Tag.NAMED, "range", [Tag.LIST, 0, 1 << 50, 1]]]],
        [Tag.SET, [Tag.LIST]],
    ],
)
def test_a_payload_imports_and_allocates_nothing_by_naming_it(tree):
    with pytest.raises(UnsupportedValue, match="cannot be decoded"):
        decoded(tree)
    assert "antigravity" not in sys.modules


def test_a_sparse_tensor_cannot_point_outside_itself():
    wild = torch.sparse_coo_tensor([[1 << 40]], [1.0], (2,), check_invariants=False)
    with pytest.raises(UnsupportedValue, match=r"torch\.sparse"):
        sent(wild)


# With a type


class Renamed(msgspec.Struct, rename="camel"):
    max_tokens: int = 1


class Pair(NamedTuple):
    first: Point
    second: int = 0


class Options(TypedDict, total=False):
    where: Point


@dataclasses.dataclass
class Box(Generic[T]):
    items: list[T]
    either: torch.Tensor | Image.Image | None = None
    count: int = dataclasses.field(init=False, default=0)


class Strict(pydantic.BaseModel, strict=True, arbitrary_types_allowed=True):
    colour: Colour
    where: Point
    query: Query
    tokens: BatchEncoding
    when: dt.datetime


Tree = Point | list["Tree"]


@dataclasses.dataclass
class Forest:
    trees: Tree
    name: LiteralString = "a"
    size: pydantic.PositiveInt = 1
    link: pydantic.HttpUrl | None = None
    more: pydantic.JsonValue = None


class Tagged(msgspec.Struct, tag=True, forbid_unknown_fields=True, rename="camel"):
    max_tokens: int


class Blob(typing_extensions.TypedDict):
    data: pydantic.Base64Bytes


class Parsed(pydantic.BaseModel):
    """Its fields hold something other than what they are validated from."""

    data: pydantic.Base64Bytes
    texts: dict[Colour, pydantic.Base64Str]
    blob: Blob
    where: pydantic.Json[Point]
    words: list[str]
    more: pydantic.JsonValue = None
    child: "Parsed | None" = None

    @pydantic.field_validator("words", mode="before")
    @classmethod
    def split(cls, text):
        return text.split()

    @pydantic.field_serializer("words")
    def join(self, words):
        return " ".join(words)


@pydantic.dataclasses.dataclass
class Upload:
    data: pydantic.Base64Bytes


class Swapped(pydantic.BaseModel):
    a: int = pydantic.Field(alias="b")
    b: int = pydantic.Field(alias="a")


class Checked(pydantic.BaseModel):
    """Its serializers are for display."""

    ratio: Annotated[float, pydantic.BeforeValidator(abs), pydantic.PlainSerializer(round)]
    link: pydantic.HttpUrl | None = pydantic.Field(None, exclude=True)

    @pydantic.model_serializer
    def show(self):
        return "checked"


class Hidden(pydantic.BaseModel):
    data: pydantic.Base64Bytes = pydantic.Field(exclude=True)


class Nested(pydantic.BaseModel, strict=True):
    swapped: Annotated[list[Swapped], pydantic.Field(min_length=1)] | None
    colours: Sequence[Annotated[Colour, pydantic.Field(description="Any")]]


@dataclasses.dataclass
class Unparsed:
    data: Annotated[list[pydantic.Base64Bytes], pydantic.Field(min_length=1)]
    numbers: pydantic.Json[list[int]]
    anything: pydantic.Json


TWICE = b"YUdrPQ=="  # base64 that holds base64, so that decoding it again would not fail
FORM = {"data": TWICE, "texts": {"red": "YUdrPQ=="}, "blob": {"data": TWICE}, "where": '{"x": 1}'}
PARSED = Parsed(**FORM, words="a b", more={"a": [1]}, child=FORM | {"words": "c"})
STRICT = Strict(
    colour=Colour.BOX,
    where=Point(1.0),
    query=Query(Text="a"),
    tokens=BatchEncoding({"a": [1]}),
    when=dt.datetime(2020, 1, 1),
)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (Point(1.0, 2.0), Point),
        (Renamed(7), Renamed),
        (Pair(Point(1.0)), Pair),
        ({"where": Point(1.0)}, Options),
        (Box([Renamed(2)], Image.new("L", (1, 1))), Box[Renamed]),
        (Private(3), Private),
        (Query(Text="a", link="https://example.com/a", more=1), Query),
        (STRICT, Strict),
        (PARSED, Parsed),
        (Upload(TWICE), Upload),
        (pydantic.RootModel[pydantic.Base64Bytes](TWICE), pydantic.RootModel[pydantic.Base64Bytes]),
        (Swapped(a=1, b=2), Swapped),
        (Forest([[[Point(1.0)]]], link=pydantic.HttpUrl("https://a.test/"), more=[{}]), Forest),
        ([Colour.BOX], Annotated[list[Colour], pydantic.Field(min_length=1)]),
        (Checked(ratio=0.25, link="https://a.test/"), Checked),
        (Nested(swapped=[Swapped(a=1, b=2)], colours=(Colour.BOX,)), Nested),
        (Unparsed([TWICE], [1], "1"), Unparsed),
        ({"data": TWICE}, Blob),
        (Tagged(1), Tagged),
        ((), tuple[()]),
        (range(1 << 60), Sequence[int]),
        ([Query(Text="a"), None], list[Query | None]),
        (pydantic.RootModel[list[int]]([1]), pydantic.RootModel[list[int]]),
        (Colour.BOX, Colour),
        (Access.READ | Access.WRITE, Access),
        ({Colour.RED: (Point(1.0), 2)}, dict[Colour, tuple[Point, int]]),
        (collections.deque([Point(1.0)], 3), collections.deque[Point]),
        (collections.OrderedDict(a=Point(1.0)), collections.OrderedDict[str, Point]),
        (collections.Counter("aab"), collections.Counter),
        (BatchFeature({"a": [1]}), BatchFeature),
        (pathlib.Path("a"), str | pathlib.Path),
        ("a", pathlib.Path | str),
        (Renamed(2), Point | Renamed),
        (Point(1.0), Point | Renamed | dict),
        (3, NewType("Id", int)),
        (torch.Size([2]), torch.Size),
        (b"x" * 300, bytes),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_named_type_comes_back_as_it_was_sent(value, kind):
    assert (type(back := sent(value, kind)), back) == (type(value), value)


def test_plain_values_are_made_into_the_type_that_is_named():
    assert repr(sent({"x": np.float32(0.5), "y": 1, "z": 2}, Point)) == repr(Point(0.5, 1.0))
    assert sent({"Text": "a"}, Query) == Query(Text="a")
    assert sent({"type": "Tagged", "max_tokens": 1}, Tagged) == Tagged(1)
    assert sent(np.ones(1), npt.NDArray[np.float32 | np.float64]).tolist() == [1]
    assert sent("a", pathlib.Path) == pathlib.Path("a")


class Embedded(pydantic.BaseModel, arbitrary_types_allowed=True):
    hidden: list[
        Annotated[
            torch.Tensor,
            pydantic.BeforeValidator(torch.as_tensor),
            pydantic.PlainSerializer(torch.Tensor.tolist),
        ]
    ]


def test_a_field_that_would_change_and_cannot_be_serialized_is_refused():
    with pytest.raises(UnsupportedValue, match="field 'data' of Hidden has to be serialized"):
        sent(Hidden(data=TWICE))


def test_a_field_that_is_not_set_is_left_out():
    field = dataclasses.field(init=False)
    assert sent(dataclasses.make_dataclass("Lazy", [("a", int), ("b", int, field)])(1)) == {"a": 1}


class Either(pydantic.BaseModel):
    one: int | list[Swapped]


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda t: BatchEncoding({"input_ids": t}), lambda value: value.input_ids),
        (lambda t: Embedded(hidden=[t]), lambda value: value.hidden[0]),
        (lambda t: Box([], t), lambda value: value.either),
        (lambda t: CausalLMOutputWithPast(logits=t), lambda value: value.logits),
        (
            lambda t: BaseModelOutputWithPooling(torch.ones(1), hidden_states=(t,)),
            lambda value: value[1][0],
        ),
        (
            lambda t: torch.sparse_coo_tensor([range(len(t))], t, check_invariants=True),
            lambda value: value._values(),
        ),
    ],
)
def test_tensors_are_not_copied_at_either_end(make, read):
    value = make(tensor := torch.ones(4096, dtype=torch.bfloat16))
    plan = codec.encode(value)
    assert tensor.data_ptr() in [buffer.address for _, buffer in plan.copies]
    payload = plan.snapshot()
    back = stagewire.convert(codec.decode(memoryview(payload), True), type(value))
    assert (type(back), read(back).sum()) == (type(value), 4096)
    payload[:] = bytes(len(payload))
    assert read(back).sum() == 0


@dataclasses.dataclass
class Twin:
    x: float
    y: float

    def __post_init__(self):
        assert self.x >= 0, "x is negative"


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        ({"a": [{"x": "1"}]}, dict[str, list[Point]], r"value\['a'\]\[0\]\['x'\] should be float"),
        ({}, Point, "value lacks the field 'x' of Point"),
        ([{"text": "a" * 11}], list[Query], r"value\[0\]\['text'\] is not valid: .* at most 10"),
        ({"items": [], "either": 1}, Box, r"value\['either'\] should be Tensor or Image or None"),
        ({"max_tokens": None}, Renamed, r"value\['max_tokens'\] should be int, and is None"),
        ("green", Colour, "'green' is not a valid Colour"),
        ("c", Literal["a", "b"], "should be one of"),
        (True, int, "should be int, and is bool"),
        ("YQ==", bytes, "should be bytes, and is str"),
        (-1, Annotated[int, msgspec.Meta(ge=0)], "out of bounds"),
        ({"trees": [], "size": 0}, Forest, r"value\['size'\] is not valid: .* greater than 0"),
        ({"trees": [[1]]}, Forest, r"value\['trees'\]\[0\]\[0\] should be Point or list"),
        ({"one": [{"a": 1, "b": "x"}]}, Either, r"value\['one'\]\[0\]\['.'\] is not valid"),
        ({"type": "Other", "max_tokens": 1}, Tagged, r"value\['type'\] should be 'Tagged'"),
        ("ab", Sequence[str], "and is str"),
        (b"ab", Sequence[int], "and is bytes"),
        (range(2), Sequence[str], r"value\[0\] should be str"),
        ({"a": 1}, Iterable[int], r"value\[0\] should be int"),
        ((1,), tuple[()], "should have 0 items"),
        ((1, 2, 3), tuple[int, int], "should have 2 items"),
        (np.ones(1), torch.Tensor, "should be Tensor, and is ndarray"),
        (np.ones(1), npt.NDArray[np.int32], "array of int32, and is one of float64"),
        (Point(1.0), Point | Twin, "could be Point or Twin"),
        (Point(-1.0), Twin, "x is negative"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_its_place(value, kind, message):
    with pytest.raises(UnsupportedValue, match=message):
        sent(value, kind)


@pytest.mark.parametrize("kind", ["Point", 3, list["Point"], Point(1.0)])
def test_what_is_no_type_is_refused_before_any_value_is_read(kind):
    with pytest.raises(TypeError, match="is not a type"):
        codec.converter(kind)


# Registered types


@dataclasses.dataclass
class Mesh:
    points: np.ndarray


def test_a_registered_type_comes_back_as_itself():
    stagewire.register_type(Mesh, "mesh", lambda mesh: [mesh.points], lambda parts: Mesh(*parts))
    value = {"a": Mesh(np.arange(3))}
    for back in sent(value), sent(value, dict[str, Mesh]):
        assert (type(back["a"]), back["a"].points.tolist()) == (Mesh, [0, 1, 2])
    assert not codec.is_light(value)


def test_a_registered_types_errors_name_it():
    stagewire.register_type(Mesh, "mesh", lambda mesh: 1 / mesh.points, lambda parts: parts[0])
    with pytest.raises(UnsupportedValue, match=r"value\[0\] could not be .* 'mesh': ZeroDivision"):
        sent([Mesh(0)])
    with pytest.raises(UnsupportedValue, match="its 'mesh' gave TypeError"):
        sent(Mesh(1))
    payload = codec.encode(Mesh(1)).snapshot()
    extensions.REGISTERED.clear()
    with pytest.raises(UnsupportedValue, match=r"'mesh', which is unknown here; .*register_type"):
        codec.decode(memoryview(payload))


def test_what_cannot_be_registered():
    stagewire.register_type(Mesh, "mesh", vars, dict)
    with pytest.raises(ValueError, match="registered for Mesh already"):
        stagewire.register_type(Point, "mesh", vars, dict)
    for cls in dict, torch.Tensor:
        with pytest.raises(ValueError, match="is sent as it is"):
            stagewire.register_type(cls, "other", vars, dict)
