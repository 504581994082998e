"""From a payload back to a value. Nothing in the header is trusted."""

from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import msgspec

from stagewire.codec.format import HEADER_SIZE, Tag
from stagewire.errors import UnsupportedValue
from stagewire.pool.layout import ALIGNMENT
from stagewire.units import KiB, round_up

# A smaller tensor is always copied, so that keeping it does not keep a whole payload's memory.
_SMALLEST_VIEW = 4 * KiB
_unpack = msgspec.msgpack.Decoder().decode


def decode(payload: memoryview, share: Callable[[], memoryview] | None = None) -> Any:
    """Rebuild a value.

    Its tensors are copies, unless `share` is given. That is called at most once, for the same
    bytes as `payload` in a form that large tensors may keep.
    """
    try:
        if len(payload) < HEADER_SIZE.size:
            raise ValueError("it has no header")
        header_end = HEADER_SIZE.size + HEADER_SIZE.unpack_from(payload)[0]
        if header_end > len(payload):
            raise ValueError("its header runs past its end")
        tree = _unpack(payload[HEADER_SIZE.size : header_end])
        return _Builder(payload, round_up(header_end, ALIGNMENT), share).value(tree)
    except ImportError as error:
        raise UnsupportedValue(
            f"the payload holds {error.name} values; install {error.name} in this stage"
        ) from error
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        RuntimeError,
        SyntaxError,  # numpy's answer to some dtype strings
        msgspec.DecodeError,
    ) as error:
        raise UnsupportedValue(f"the payload cannot be decoded: {error}") from error


class _Builder:
    def __init__(
        self, payload: memoryview, first_buffer: int, share: Callable[[], memoryview] | None
    ) -> None:
        self._payload = payload
        self._first_buffer = first_buffer
        self._share = share
        self._shared: memoryview | None = None
        self._unclaimed = len(payload)

    def value(self, node: Any) -> Any:
        kind = type(node)
        if kind is dict:
            return {key: self.value(item) for key, item in node.items()}
        if kind is list:
            return self._tagged(Tag(node[0]), node[1:])
        if node is None or kind in (bool, int, float, str, bytes):
            return node
        raise ValueError(f"its header holds a {kind.__name__}")

    def _tagged(self, tag: Tag, parts: list[Any]) -> Any:
        match tag, parts:
            case Tag.LIST, _:
                return [self.value(part) for part in parts]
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
                return Fraction(self.value(numerator), self.value(denominator))
            case Tag.TEXT, [bytes(data)]:
                return data.decode(errors="surrogatepass")
            case Tag.BYTES, [extent]:
                return bytes(self._payload[self._locate(extent)])
            case Tag.BYTEARRAY, [extent]:
                return bytearray(self._payload[self._locate(extent)])
            case ((Tag.ARRAY | Tag.SCALAR | Tag.TENSOR), [extent, dtype, list(shape)]):
                return self._array(tag, extent, dtype, shape)
        raise ValueError(f"its header holds a malformed {tag.name}")

    def _array(self, tag: Tag, extent: Any, dtype: Any, shape: list[Any]) -> Any:
        if not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"{shape} is not a shape")
        if tag is Tag.TENSOR:
            from stagewire.codec import torch_values

            dtype = torch_values.parse_dtype(dtype)
            memory = self._memory(extent, torch_values.size_of(dtype, shape))
            return torch_values.view(memory, dtype, shape)

        from stagewire.codec import numpy_values

        dtype = numpy_values.parse_dtype(self.value(dtype))
        memory = self._memory(extent, numpy_values.size_of(dtype, shape))
        array = numpy_values.view(memory, dtype, shape)
        return array[()] if tag is Tag.SCALAR else array

    def _memory(self, extent: Any, size: int) -> memoryview:
        where = self._locate(extent)
        if where.stop - where.start != size:
            raise ValueError("a tensor's shape does not match its size")
        if self._share is None or size < _SMALLEST_VIEW:
            return memoryview(bytearray(self._payload[where]))
        if self._shared is None:
            self._shared = self._share()
        return self._shared[where]

    def _locate(self, extent: Any) -> slice:
        match extent:
            case [int(offset), int(size)] if offset >= 0 and size >= 0 and offset % ALIGNMENT == 0:
                start = self._first_buffer + offset
                self._unclaimed -= size  # or a small payload could name the same bytes endlessly
                if start + size <= len(self._payload) and self._unclaimed >= 0:
                    return slice(start, start + size)
        raise ValueError("a buffer lies outside it")
