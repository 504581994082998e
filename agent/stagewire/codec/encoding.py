"""From a value to a header and a list of buffers, without copying any buffer."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, Generic, TypeVar

import msgspec

from stagewire.codec import libraries
from stagewire.codec.buffers import Buffer, address_of, bytes_buffer, move, slices_of
from stagewire.codec.extensions import REGISTERED, Extension, built_in_for, registered_for
from stagewire.codec.format import (
    MAX_BUFFERS,
    MAX_DEPTH,
    MAX_INLINE,
    MAX_ITEMS,
    PREFIX,
    Tag,
    show_key,
    show_path,
)
from stagewire.codec.pages import SKIP, Pages, Selection
from stagewire.codec.records import READERS, as_dict, as_received, unwrapped
from stagewire.errors import UnsupportedValue
from stagewire.pool.layout import ALIGNMENT
from stagewire.units import round_up

P = TypeVar("P")

_LONG_BYTES = 256
_TOKEN_LIMIT = 1 << 32
_LONE_TYPES: dict[type, tuple[int, Callable[[Any], tuple[Buffer, Any, Any]]]] = {}  # once met
_STAY = frozenset({str, int, float, bytes, bool, type(None)})
_ZEROS = bytes(ALIGNMENT)
_pack = msgspec.msgpack.Encoder().encode


@dataclasses.dataclass(slots=True)
class Encoded(Generic[P]):
    """A value that is ready to be written. Its buffers still refer to the value's memory.

    The payload is the `size` bytes that `write` writes, followed by the `in_place` buffers, each
    aligned.
    """

    header: bytes
    copies: list[tuple[int, Buffer]]  # by offset from the first buffer
    size: int
    in_place: list[P]
    content: int  # the bytes of all its buffers

    def write(self, target: memoryview, address: int = 0) -> None:
        """Write the payload to `target`. Passing the target's `address` saves looking it up."""
        first = self._write_all_but_buffers(target)
        address = (address or address_of(target)) + first
        for offset, buffer in self.copies:
            if buffer.address:
                move(address + offset, buffer.address, buffer.size)
            else:
                buffer.copy_to(target[first + offset : first + offset + buffer.size])

    def write_parts(self, targets: Sequence[memoryview]) -> None:
        """Like `write`, with the payload's bytes spread over `targets` in order.

        The length of each but the last must be a multiple of 64.
        """
        if sum(map(len, targets)) < self.size or any(len(x) % ALIGNMENT for x in targets[:-1]):
            raise ValueError(f"the parts must hold {self.size} bytes, in multiples of {ALIGNMENT}")
        parts, room = iter(targets), memoryview(b"")
        for buffer in self._in_order():
            done = 0
            while done < buffer.size:
                while not room:
                    room = next(parts)
                length = min(len(room), buffer.size - done)
                _write_range(buffer, done, room[:length])
                room, done = room[length:], done + length

    def _in_order(self) -> Iterator[Buffer]:
        """Every byte of the payload: the header, the buffers, and the zeros that align them."""
        head = bytes_buffer(PREFIX.pack(len(self.header)) + self.header)
        for buffer in (head, *(buffer for _, buffer in self.copies)):
            yield buffer
            if gap := -buffer.size % ALIGNMENT:
                yield bytes_buffer(_ZEROS[:gap])

    def snapshot(self) -> bytearray:
        """The payload in new memory. None of its buffers may be `in_place`."""
        if not self.copies:
            return bytearray(PREFIX.pack(len(self.header)) + self.header).ljust(self.size, b"\0")
        data = bytearray(self.size)
        self.write(memoryview(data))
        return data

    def write_in_steps(
        self, target: memoryview, marks: Iterator[int], passed: Callable[[], None]
    ) -> None:
        """Like `write`, calling `passed` each time that the bytes up to the next mark are written.

        `marks` are offsets in the payload, in rising order.
        """
        first, mark = self._write_all_but_buffers(target), next(marks)
        for offset, buffer in self.copies:
            start, done = first + offset, 0
            while done < buffer.size:
                until = buffer.size
                # Others are copied whole: slices of a transposed tensor take four times as long.
                if buffer.address or (buffer.is_pages and buffer.rows and buffer.on_device is None):
                    until = min(max(mark - start, done), until)
                _write_range(buffer, done, target[start + done : start + until])
                done = until
                while mark <= start + done:
                    passed()
                    mark = next(marks)

    def _write_all_but_buffers(self, target: memoryview) -> int:
        """Write the header, and zero the gaps, which may hold an earlier payload's bytes.

        Returns the offset of the first buffer.
        """
        head = PREFIX.pack(len(self.header)) + self.header
        first = round_up(len(head), ALIGNMENT)
        target[:first] = head.ljust(first, b"\0")
        for offset, buffer in self.copies:
            if gap := -buffer.size % ALIGNMENT:
                end = first + offset + buffer.size
                target[end : end + gap] = _ZEROS[:gap]
        return first


def _write_range(buffer: Buffer, start: int, target: memoryview) -> None:
    """Fill `target` with the buffer's bytes from `start` on."""
    for piece in slices_of(buffer, start, start + len(target)):
        piece.write(target[: piece.size])
        target = target[piece.size :]


def encode(value: object, locate: Callable[[int, int], P | None] | None = None) -> Encoded[P]:
    """Encode `value`. A buffer is left in place if `locate(address, size)` knows where it is."""
    if type(value) is int and 0 <= value < _TOKEN_LIMIT:
        return Encoded(_pack(value), [], ALIGNMENT, [], 0)
    if locate is None and (encoded := _lone_array(value)):
        return encoded
    walk = _Walk()
    try:
        tree = walk.node(value, 0)
    except _Refused as refused:
        raise UnsupportedValue(f"{show_path('value', refused.path[::-1])} {refused}") from None

    copies, in_place, placed, offset, content = [], [], [], 0, 0
    for buffer, extent in walk.buffers:
        content += buffer.size
        if locate and buffer.address and (place := locate(buffer.address, buffer.size)):
            in_place.append(place)
            placed.append(extent)
        else:
            copies.append((offset, buffer))
            extent[0], offset = offset, offset + round_up(buffer.size, ALIGNMENT)
    copied = offset
    for extent in placed:
        extent[0], offset = offset, offset + round_up(extent[1], ALIGNMENT)

    header = _pack(tree)
    size = round_up(PREFIX.size + len(header), ALIGNMENT) + copied
    return Encoded(header, copies, size, in_place, content)


def encode_remote(descriptor: object, header: bytes) -> Encoded[Any]:
    """A payload that holds a value's `header`, and tells an engine where to read its buffers."""
    header = _pack((Tag.REMOTE, descriptor, header))
    return Encoded(header, [], round_up(PREFIX.size + len(header), ALIGNMENT), [], 0)


def _lone_array(value: object) -> Encoded[Any] | None:
    """Encode a value that is one tensor or array without walking it. None for any other value."""
    if (lone := _LONE_TYPES.get(type(value))) is None or (
        REGISTERED and registered_for(type(value))
    ):
        return None
    tag, describe = lone
    try:
        buffer, dtype, shape = describe(value)
    except TypeError:
        return None
    if type(dtype) is not str or not buffer.size:
        return None
    header = _pack((tag, (0, buffer.size), dtype, shape))
    size = round_up(PREFIX.size + len(header), ALIGNMENT) + round_up(buffer.size, ALIGNMENT)
    return Encoded(header, [(0, buffer)], size, [], buffer.size)


class _Refused(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[object] = []  # innermost step first


class _Walk:
    """Builds the header's tree. Each buffer's [offset, size] in it is completed afterwards."""

    def __init__(self) -> None:
        self.buffers: list[tuple[Buffer, list[int]]] = []
        self._items = self._inline = 0

    def node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            return self._integer(value)
        if kind is str:
            return self._text(value)
        if REGISTERED and (extension := registered_for(kind)):
            return self._named(Tag.REGISTERED, extension, value, depth)
        if isinstance(value, dict):
            return self._mapping(value, depth)
        if isinstance(value, (list, tuple)):
            self._enter(len(value), depth)
            tag = Tag.LIST if isinstance(value, list) else Tag.TUPLE
            return [tag, *[self._child(index, item, depth) for index, item in enumerate(value)]]
        if read := READERS.get(kind):
            return self._mapping(read(value), depth)
        if array := self._array(value, depth):
            return array
        if isinstance(value, Pages):
            return self._pages(value, depth)
        if kind is not bytes and (fields := as_dict(value)) is not None:
            return self._mapping(fields, depth)
        return self._other(value, depth) if (node := self._scalar(value)) is None else node

    def _other(self, value: Any, depth: int) -> Any:
        if (inner := unwrapped(value)) is not value:
            self._enter(1, depth)
            return self.node(inner, depth + 1)
        if isinstance(value, (set, frozenset)):
            self._enter(len(value), depth)
            tag = Tag.SET if isinstance(value, set) else Tag.FROZENSET
            node = [tag, *[self._child(item, item, depth) for item in value]]
            _check_keys(value, "item")
            return node
        if extension := built_in_for(type(value)):
            return self._named(Tag.NAMED, extension, value, depth)
        if libraries.is_numpy_scalar_type(value):
            return self._named(Tag.NAMED, libraries.numpy().SCALAR_TYPE, value, depth)
        raise _Refused(
            f"is of type {type(value).__qualname__}; turn it into dicts, lists, strings, numbers"
            " or tensors, or say how with stagewire.register_type"
        )

    def _named(self, tag: Tag, extension: Extension, value: object, depth: int) -> Any:
        self._enter(1, depth)
        try:
            parts = extension.encode(value)
        except Exception as error:  # noqa: BLE001  (a user's function may raise any)
            is_explained = tag is Tag.NAMED and isinstance(error, TypeError)
            failed = f"could not be encoded as {extension.name!r}: {type(error).__name__}: {error}"
            raise _Refused(str(error) if is_explained else failed) from None
        return [tag, extension.name, self.node(parts, depth + 1)]

    def _enter(self, items: int, depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise _Refused(f"is nested more than {MAX_DEPTH} deep, or contains itself")
        self._items += items
        if self._items > MAX_ITEMS:
            raise _Refused(f"takes it past {MAX_ITEMS:,} items; send long lists as arrays")

    def _count_inline(self, size: int) -> None:
        self._inline += size
        if self._inline > MAX_INLINE:
            raise _Refused(f"takes it past {MAX_INLINE:,} characters; send long texts as bytes")

    def _child(self, step: object, value: object, depth: int) -> Any:
        try:
            return self.node(value, depth + 1)
        except _Refused as refused:
            refused.path.append(step)
            raise

    def _mapping(self, mapping: dict[Any, Any], depth: int) -> Any:
        self._enter(len(mapping), depth)
        if all(type(key) is str and key.isascii() for key in mapping):
            self._count_inline(sum(map(len, mapping)))
            return {key: self._child(key, item, depth) for key, item in mapping.items()}
        node: list[Any] = [Tag.DICT]
        for key, item in mapping.items():
            node += self._child(key, key, depth), self._child(key, item, depth)
        _check_keys(mapping, "key")
        return node

    def _array(self, value: Any, depth: int) -> list[Any] | None:
        try:
            if libraries.is_tensor(value):
                _LONE_TYPES[type(value)] = int(Tag.TENSOR), libraries.torch().describe
                buffer, dtype, shape = libraries.torch().describe(value)
                return [Tag.TENSOR, self._buffer(buffer), dtype, shape]
            if (is_array := libraries.is_array(value)) or libraries.is_numpy_scalar(value):
                tag = Tag.ARRAY if is_array else Tag.SCALAR
                if is_array:
                    _LONE_TYPES[type(value)] = int(tag), libraries.numpy().describe
                buffer, dtype, shape = libraries.numpy().describe(value)
                description = dtype if type(dtype) is str else self.node(dtype, 0)
                return [tag, self._buffer(buffer), description, shape]
        except TypeError as error:
            library = libraries.torch() if libraries.is_tensor(value) else libraries.numpy()
            if extension := library.extension_for(value):
                return list(self._named(Tag.NAMED, extension, value, depth))
            raise _Refused(str(error)) from None
        return None

    def _pages(self, pages: Pages, depth: int) -> Any:
        """The same nodes as for the dense tensors, so that a receiver need not know of pages."""
        if pages.selection.lowest == SKIP:
            raise _Refused("has the page index -1, which skips a page only in `into`; leave it out")
        if not pages.is_layered:
            return self._layer(pages.layers[0], pages.selection)
        self._enter(len(pages.layers), depth)
        node: list[Any] = [Tag.TUPLE if pages.is_tuple else Tag.LIST]
        for number, cache in enumerate(pages.layers):
            try:
                node.append(self._layer(cache, pages.selection))
            except _Refused as refused:
                refused.path.append(number)
                raise
        return node

    def _layer(self, cache: Any, selection: Selection) -> list[Any]:
        try:
            buffer, dtype, shape = libraries.pages_for(cache).describe(cache, selection.indices)
            selection.check_range(cache)
        except TypeError as error:
            raise _Refused(str(error)) from None
        tag = Tag.TENSOR if libraries.is_tensor(cache) else Tag.ARRAY
        return [tag, self._buffer(buffer), self.node(dtype, 0), shape]

    def _scalar(self, value: object) -> Any:
        """None if it is none."""
        match value:
            case bytes() if len(value) < _LONG_BYTES:
                self._count_inline(len(value))
                return bytes(value)
            case bytes():
                return [Tag.BYTES, self._buffer(bytes_buffer(value))]
            case bytearray():
                return [Tag.BYTEARRAY, self._buffer(bytes_buffer(value))]
            case memoryview() if value.c_contiguous and value.nbytes >= _LONG_BYTES:
                return [Tag.BYTES, self._buffer(bytes_buffer(value.cast("B")))]
            case memoryview():
                return self._scalar(value.tobytes())
            case int():  # this and the next two are subclasses, such as enums
                return self._integer(int.__int__(value))
            case float():
                return float.__float__(value)
            case str():
                return self._text(str.__str__(value))
            case complex():
                return [Tag.COMPLEX, value.real, value.imag]
            case Decimal():
                return [Tag.DECIMAL, self._text(str(value))]
            case Fraction():
                return [Tag.FRACTION, *(self._integer(int(n)) for n in value.as_integer_ratio())]
        return None

    def _buffer(self, buffer: Buffer) -> list[int]:
        extent = [0, buffer.size]
        if buffer.size:
            self.buffers.append((buffer, extent))
        if len(self.buffers) > MAX_BUFFERS:
            raise _Refused(f"takes it past {MAX_BUFFERS:,} tensors; join some, or send it in parts")
        return extent

    def _integer(self, value: int) -> Any:
        if -(1 << 63) <= value < 1 << 64:
            return value
        self._count_inline(size := value.bit_length() // 8 + 1)
        return [Tag.BIG_INT, value.to_bytes(size, "little", signed=True)]

    def _text(self, value: str) -> Any:
        self._count_inline(len(value))
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            return [Tag.TEXT, value.encode(errors="surrogatepass")]
        return value


def _check_keys(keys: Collection[Any], noun: str) -> None:
    """Those of a dict or a set must still be hashable, and differ, as they come back."""
    if all(type(key) in _STAY for key in keys):
        return
    seen = set()
    for key in keys:
        if isinstance(received := _as_key(key), (dict, list, set)):
            kind = type(received).__name__
            raise _Refused(f"has the {noun} {show_key(key)}, which would come back as a {kind}")
        if received in seen:
            raise _Refused(f"has the {noun} {show_key(key)}, which would come back as another")
        seen.add(received)


def _as_key(key: object) -> Any:
    """As it comes back; or else the part of it that cannot be hashed."""
    if not isinstance(key := as_received(key), (tuple, frozenset)) or registered_for(type(key)):
        return key
    parts = list(map(_as_key, key))
    if unhashable := [part for part in parts if isinstance(part, (dict, list, set))]:
        return unhashable[0]
    return tuple(parts) if isinstance(key, tuple) else frozenset(parts)
