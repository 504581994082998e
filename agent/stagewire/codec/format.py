"""The constants of the payload format, and how errors name a place in a value."""

import reprlib
import struct
from collections.abc import Sequence
from enum import IntEnum

PREFIX = struct.Struct("<Q")  # the size of the header
MAX_DEPTH = 128
MAX_ITEMS = 1 << 22  # in all of a value's dicts, lists and tuples, each time that they appear
MAX_BUFFERS = 1 << 16
MAX_INLINE = 1 << 27  # characters and bytes of the strings and numbers that go in the header


class Tag(IntEnum):
    LIST = 0  # items...
    TUPLE = 1  # items...
    DICT = 2  # key, value, key, value...
    BIG_INT = 3  # signed little-endian bytes
    COMPLEX = 4  # real, imaginary
    DECIMAL = 5  # text
    FRACTION = 6  # numerator, denominator
    TEXT = 7  # UTF-8 with lone surrogates, which msgpack cannot hold
    BYTES = 8  # buffer
    BYTEARRAY = 9  # buffer
    ARRAY = 10  # buffer, dtype, shape
    SCALAR = 11  # buffer, dtype, shape
    TENSOR = 12  # buffer, dtype, shape
    REMOTE = 13  # only at the top: a descriptor of where the buffers lie, and the real header
    SET = 14  # items...
    FROZENSET = 15  # items...
    NAMED = 16  # the name of one of `extensions`' types, and the value that it is sent as
    REGISTERED = 17  # the same for a user's type


ARRAY_TAGS = frozenset({Tag.TENSOR, Tag.ARRAY, Tag.SCALAR})


def show_path(root: str, path: Sequence[object]) -> str:
    """Such as `value['kv'][0]`. A long path is cut short."""
    return root + "".join(f"[{show_key(step)}]" for step in path[:8])


def show_key(key: object) -> str:
    try:
        return reprlib.repr(key)
    except ValueError:  # Python will not print an integer of thousands of digits
        return "..."
