"""Values to bytes and back, without pickle.

    payload = header size (8 bytes) | header (msgpack) | buffers, each aligned

The header is the value's tree. Scalars and string-keyed dicts stand as themselves; every other
node is a list that starts with a `Tag`. Tensors, arrays and long byte strings are buffers, which
the header locates by offset and size. Decoding builds only the types named by the tags, and by
the tables of `extensions`. Records travel as dicts (see `records`), and `conversion` rebuilds them
for a receiver that names their type.

`Pages` have no tag: they are gathered into the payload, and described as dense tensors. The
receiver's `into` decides where those bytes go (see `destinations`).
"""

from stagewire.codec.conversion import Converter, convert, converter
from stagewire.codec.costs import is_light, is_light_payload, may_need_import, needs_import
from stagewire.codec.decoding import (
    Placing,
    Written,
    check_fits,
    check_into,
    decode,
    decode_apart,
    decode_remote,
)
from stagewire.codec.encoding import Encoded, encode, encode_remote
from stagewire.codec.extensions import register_type
from stagewire.codec.filling import Filling
from stagewire.codec.pages import Pages
from stagewire.codec.records import as_received

__all__ = [
    "Converter",
    "Encoded",
    "Filling",
    "Pages",
    "Placing",
    "Written",
    "as_received",
    "check_fits",
    "check_into",
    "convert",
    "converter",
    "decode",
    "decode_apart",
    "decode_remote",
    "encode",
    "encode_remote",
    "is_light",
    "is_light_payload",
    "may_need_import",
    "needs_import",
    "register_type",
    "snapshot",
]


def snapshot(value: object) -> object:
    """A copy of `value` as a receiver would get it, to send later. Its `Pages` become dense."""
    return decode(memoryview(encode(value).snapshot()), share=True)
