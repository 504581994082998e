"""Small values that travel in a request's notes: its metadata, progress and error details."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stagewire import codec
from stagewire.errors import UnsupportedValue
from stagewire.units import KiB, format_size


def encode_small(value: object, what: str, largest: int = 64 * KiB) -> bytes:
    try:
        encoded: codec.Encoded[None] = codec.encode(value)
    except UnsupportedValue as error:
        raise UnsupportedValue(f"cannot send {what}: {error}") from None
    if encoded.size > largest:
        raise UnsupportedValue(
            f"cannot send {what}: that is {format_size(encoded.size)}, and may be"
            f" {format_size(largest)}; put the rest in the payload"
        )
    return bytes(encoded.snapshot())


def decode_small(data: bytes) -> Any:
    return codec.decode(memoryview(bytearray(data)))


def encode_metadata(metadata: Mapping[str, Any]) -> bytes:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is a dict, not a {type(metadata).__name__}")
    return encode_small(dict(metadata), "the request's metadata") if metadata else b""


def decode_metadata(data: bytes) -> dict[str, Any]:
    return dict(decode_small(data)) if data else {}
