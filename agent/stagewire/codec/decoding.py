"""From a payload back to a value. Nothing in the header is trusted."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from operator import index
from typing import Any, TypeVar

import msgspec

from stagewire.codec import destinations, libraries
from stagewire.codec.buffers import to_bytearray, to_bytes
from stagewire.codec.extensions import REGISTERED, built_in_named
from stagewire.codec.format import ARRAY_TAGS, PREFIX, Tag
from stagewire.errors import UnsupportedValue
from stagewire.pool.layout import ALIGNMENT
from stagewire.units import KiB, round_up

D = TypeVar("D")

# A smaller tensor is always copied, so that keeping it does not keep a whole payload's memory.
_SMALLEST_VIEW = 4 * KiB
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_LIST = int(Tag.LIST)
_unpack = msgspec.msgpack.Decoder().decode


Placing = Callable[[Any], Any]  # moves a tensor to where it is wanted
Written = dict[destinations.Path, int]  # of each place in `into`, so many parts

_FAULTS = (
    ImportError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RuntimeError,
    SyntaxError,  # numpy's answer to some dtype strings
    msgspec.DecodeError,
)
_REMOTE = msgspec.msgpack.encode((Tag.REMOTE, None, None))[:2]  # how such a header begins


def decode(
    payload: memoryview,
    share: Callable[[], memoryview] | bool = False,
    rest: Sequence[memoryview] = (),
    place: Placing | None = None,
    into: object = None,
    written: Written | None = None,
) -> Any:
    """Rebuild a value.

    - `share`: if False, its tensors are copies. If True, large ones are views of `payload`. If a
      function, they are views of what it returns: the same bytes, in memory that they may keep.
      It is called at most once, and only if there is such a tensor.
    - `rest`: the buffers that were sent in place, if they have not been joined to `payload`.
    - `place`: applied to each tensor that `into` does not name.
    - `into`: the places to fill, which then stand in the value. They keep no view of `payload`.
      If this raises UnsupportedValue, it has written to none of them.
    - `written`: what a `Filling` has written to them already.
    """
    try:
        header = header_of(payload)
        header_end = PREFIX.size + len(header)
        plain = share is True and place is None and into is None and header_end <= ALIGNMENT
        if plain and len(payload) == ALIGNMENT and type(token := _unpack(header)) in (int, str):
            return token
        if plain and (lone := _lone_array(bytes(header))):
            view, dtype, shape, size = lone
            if len(payload) >= ALIGNMENT + size:
                return view(payload[ALIGNMENT : ALIGNMENT + size], dtype, shape)
        builder = _Builder(payload, round_up(header_end, ALIGNMENT), share, rest, place)
        if into is None:
            return builder.value(_unpack(header))
    except _FAULTS as error:
        raise _undecodable(error) from error
    return _decode_into(builder, header, into, written or {})


def decode_remote(payload: memoryview, descriptor: type[D]) -> tuple[D, bytes] | None:
    """The descriptor and the value's header, if `encode_remote` made this payload. Else None."""
    if payload[PREFIX.size : PREFIX.size + len(_REMOTE)] != _REMOTE:
        return None
    try:
        _, where, header = _unpack(header_of(payload))
        return msgspec.convert(where, descriptor), msgspec.convert(header, bytes)
    except _FAULTS as error:
        raise _undecodable(error) from error


def decode_apart(header: bytes, buffers: Any, place: Placing | None, into: object = None) -> Any:
    """Like `decode`, with the buffers apart from the header: a memoryview, or a tensor of bytes.

    Large tensors that `into` does not name are views of `buffers`.
    """
    kind = _Builder if isinstance(buffers, memoryview) else _DeviceBuilder
    builder = kind(buffers, 0, True, (), place)
    if into is not None:
        return _decode_into(builder, header, into, {})
    try:
        return builder.value(_unpack(header))
    except _FAULTS as error:
        raise _undecodable(error) from error


def check_into(into: object) -> list[Any]:
    """Its tensors on devices. Raises UnsupportedValue if it could not be filled by any value."""
    return [each.array for each in destinations.all_in(into) if each.layout.device != "cpu"]


def check_fits(header: bytes, into: object) -> None:
    """Raise UnsupportedValue if the value with this header does not fit `into`."""
    if (places := destinations.parse(into)) is None:
        return
    try:
        destinations.match(places, _unpack(header), _value_without_buffers)
    except _FAULTS as error:
        raise _undecodable(error) from error


def copies_for(front: memoryview, into: object) -> list[tuple[destinations.Destination, int]]:
    """Each place that is to be written, with where its bytes begin in the payload, in that order.

    Raises UnsupportedValue unless all the rest of the value can be built from `front`.
    """
    places = destinations.parse(into)
    try:
        first = round_up(PREFIX.size + len(header := header_of(front)), ALIGNMENT)
        builder = _Builder(front, first, False, (), None)
        tree, extents = destinations.match(places, _unpack(header), builder.value)
        builder.value(tree)
        found = [(each, first + index(start)) for each, (start, _) in extents if each.is_written]
    except _FAULTS as error:
        raise _undecodable(error) from error
    return sorted((each for each in found if each[1] >= first), key=lambda each: each[1])


def _value_without_buffers(node: Any) -> Any:
    try:
        return _Builder(memoryview(b""), 0, False, (), None).value(node)
    except _MissingBuffer:
        return destinations.UNKNOWN


def _decode_into(
    builder: "_Builder", header: bytes | memoryview, into: object, written: Written
) -> Any:
    places = destinations.parse(into)
    try:
        tree, extents = destinations.match(places, _unpack(header), builder.value)
        copies = [(each, builder.source(extent, each.array)) for each, extent in extents]
        value = builder.value(tree)
    except _FAULTS as error:
        raise _undecodable(error) from error
    left = (each.some(source, written.get(each.path, 0), each.parts) for each, source in copies)
    destinations.write(filter(None, left))
    return value


def header_of(payload: memoryview) -> memoryview:
    if len(payload) < PREFIX.size:
        raise ValueError("it has no header")
    end = PREFIX.size + PREFIX.unpack_from(payload)[0]
    if end > len(payload):
        raise ValueError("its header runs past its end")
    return payload[PREFIX.size : end]


def _undecodable(error: Exception) -> UnsupportedValue:
    if isinstance(error, ImportError):
        name, package = error.name, "pillow" if error.name == "PIL" else error.name
        return UnsupportedValue(f"the payload holds {name} values; install {package} in this stage")
    return UnsupportedValue(f"the payload cannot be decoded: {error}")


@lru_cache(maxsize=256)
def _lone_array(header: bytes) -> tuple[Callable[..., Any], Any, tuple[int, ...], int] | None:
    """The view function, dtype, shape and size, if the value is just one tensor or array.

    It is cached because a stream repeats the same few headers.
    """
    match _unpack(header):
        case [Tag.TENSOR | Tag.ARRAY as tag, [0, int(size)], str(name), list(shape)]:
            library, dtype = _library_and_dtype(tag, name, shape, size)
            return library.view, dtype, tuple(shape), size
    return None


def _library_and_dtype(tag: int, description: Any, shape: Any, size: int) -> tuple[Any, Any]:
    if not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"{shape} is not a shape")
    library = libraries.torch() if tag == Tag.TENSOR else libraries.numpy()
    dtype = library.parse_dtype(description)
    if library.size_of(dtype, shape) != size:
        raise ValueError("a tensor's shape does not match its size")
    return library, dtype


def _rebuilt(tag: int, name: str, parts: Any) -> Any:
    extension = built_in_named(name) if tag == Tag.NAMED else REGISTERED.get(name)
    if extension is None:
        fix = "upgrade Stagewire" if tag == Tag.NAMED else "call stagewire.register_type for it"
        raise ValueError(f"it holds the type {name!r:.140}, which is unknown here; {fix}")
    try:
        return extension.decode(parts)
    except Exception as error:  # a user's function, or a library's with a peer's arguments
        raise ValueError(f"its {name!r} gave {type(error).__name__}: {error}") from error


class _MissingBuffer(ValueError):
    """The header names bytes that the payload does not have."""


class _Builder:
    """Builds the value of each node of a header's tree, from one payload's buffers."""

    def __init__(
        self,
        payload: memoryview,
        first_buffer: int,
        share: Callable[[], memoryview] | bool,
        rest: Sequence[memoryview],
        place: Placing | None,
    ) -> None:
        self._place = place
        self._payload = payload
        self._first_buffer = first_buffer
        self._share = share
        self._shared: memoryview | None = None
        self._unclaimed = len(payload)
        self._rest: dict[int, memoryview] = {}  # by where each would lie in the joined payload
        start = len(payload)
        for part in rest:
            self._rest[start] = part
            start += round_up(len(part), ALIGNMENT)

    def value(self, node: Any) -> Any:
        kind = type(node)
        if kind in _SCALARS:
            return node
        if kind is dict:
            return {k: v if type(v) in _SCALARS else self.value(v) for k, v in node.items()}
        if kind is list:
            if node[0] == _LIST:
                return [item if type(item) in _SCALARS else self.value(item) for item in node[1:]]
            return self._tagged(node[0], node[1:])
        if kind is destinations.Built:
            return node.value
        raise ValueError(f"its header holds a {kind.__name__}")

    def source(self, extent: Any, destination: Any) -> Any:
        """A buffer's bytes, in a form from which this tensor or array can be filled."""
        return self._memory(extent)

    def _tagged(self, tag: int, parts: list[Any]) -> Any:
        if tag in ARRAY_TAGS:
            return self._array(tag, *parts)
        match tag, parts:
            case Tag.TUPLE, _:
                return tuple(self.value(part) for part in parts)
            case Tag.DICT, _:
                items = [self.value(part) for part in parts]
                return dict(zip(items[::2], items[1::2], strict=True))
            case Tag.BIG_INT, [bytes(data)]:
                return int.from_bytes(data, "little", signed=True)
            case Tag.COMPLEX, [float(real), float(imaginary)]:
                return complex(real, imaginary)
            case Tag.DECIMAL, [str(text)]:
                return Decimal(text)
            case Tag.FRACTION, [numerator, denominator]:
                return Fraction(index(self.value(numerator)), index(self.value(denominator)))
            case Tag.TEXT, [bytes(data)]:
                return data.decode(errors="surrogatepass")
            case Tag.BYTES, [extent]:
                return to_bytes(self._memory(extent))
            case Tag.BYTEARRAY, [extent]:
                return to_bytearray(self._memory(extent))
            case Tag.SET | Tag.FROZENSET, _:
                return (set if tag == Tag.SET else frozenset)(map(self.value, parts))
            case Tag.NAMED | Tag.REGISTERED, [str(name), node]:
                return _rebuilt(tag, name, self.value(node))
            case Tag.REMOTE, _:
                raise ValueError("its sender used an engine that this pod's edge does not have")
        raise ValueError(f"its header holds a malformed {Tag(tag).name}")

    def _array(self, tag: int, extent: Any, dtype: Any, shape: Any) -> Any:
        _, size = extent
        library, dtype = _library_and_dtype(tag, self.value(dtype), shape, size)
        if tag == Tag.TENSOR and self._place:
            return self._placed(self._place, extent, dtype, shape)
        array = self._view(library, extent, dtype, shape)
        return array[()] if tag == Tag.SCALAR else array

    def _placed(self, place: Placing, extent: Any, dtype: Any, shape: Any) -> Any:
        library = libraries.torch()
        if not callable(self._share):
            return place(self._view(library, extent, dtype, shape))
        # A device copies quickest from the payload itself, whose mapping is pinned for it.
        lent = library.view(self._memory(extent), dtype, shape)
        if (placed := place(lent)) is not lent:
            return placed
        self._unclaimed += extent[1]
        return self._view(library, extent, dtype, shape)

    def _view(self, library: Any, extent: Any, dtype: Any, shape: Any) -> Any:
        keep = bool(self._share) and extent[1] >= _SMALLEST_VIEW
        memory = self._memory(extent, keep)
        return library.view(memory if keep else memoryview(bytearray(memory)), dtype, shape)

    def _memory(self, extent: Any, keep: bool = False) -> Any:
        offset, size = extent
        if type(offset) is type(size) is int and min(offset, size) >= 0 and not offset % ALIGNMENT:
            start = self._first_buffer + offset
            if size and len(self._rest.get(start, b"")) == size:
                return self._rest.pop(start)
            self._unclaimed -= size  # or a small payload could name the same bytes endlessly
            if start + size <= len(self._payload) and self._unclaimed >= 0:
                return (self._keepable() if keep else self._payload)[start : start + size]
        raise _MissingBuffer("a buffer lies outside it")

    def _keepable(self) -> memoryview:
        if self._shared is None:
            self._shared = self._share() if callable(self._share) else self._payload
        return self._shared


class _DeviceBuilder(_Builder):
    """A builder whose payload is a tensor of bytes. All but tensors are copied to the host."""

    def source(self, extent: Any, destination: Any) -> Any:
        return super()._memory(extent) if libraries.is_tensor(destination) else self._memory(extent)

    def _view(self, library: Any, extent: Any, dtype: Any, shape: Any) -> Any:
        if library is not libraries.torch():
            return super()._view(library, extent, dtype, shape)
        flat = super()._memory(extent)
        return (flat if len(flat) >= _SMALLEST_VIEW else flat.clone()).view(dtype).view(shape)

    def _memory(self, extent: Any, keep: bool = False) -> memoryview:
        flat = super()._memory(extent)
        copy = memoryview(bytearray(len(flat)))
        libraries.torch().view(copy, flat.dtype, flat.shape).copy_(flat)
        return copy
