"""Values to bytes and back, without pickle.

    payload = header size (8 bytes) | header (msgpack) | buffers, each aligned

The header is the value's tree. Scalars and string-keyed dicts stand as themselves; every other
node is a list that starts with a `Tag`. Tensors, arrays and long byte strings are buffers, which
the header locates by offset and size. Decoding builds only the types named by the tags.
"""

from stagewire.codec.decoding import Placing, decode, decode_apart, decode_remote, label
from stagewire.codec.encoding import Encoded, encode, encode_remote

__all__ = [
    "Encoded",
    "Placing",
    "decode",
    "decode_apart",
    "decode_remote",
    "encode",
    "encode_remote",
    "label",
    "snapshot",
]


def snapshot(value: object) -> object:
    """A copy that encodes as `value` does now, for a send that comes later."""
    return decode(memoryview(encode(value).snapshot()), share=True)
