"""A request's metadata, as it travels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stagewire import codec
from stagewire.errors import UnsupportedValue
from stagewire.units import KiB, format_size

_LARGEST = 64 * KiB


def encode_metadata(metadata: Mapping[str, Any]) -> bytes:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is a dict, not a {type(metadata).__name__}")
    try:
        encoded: codec.Encoded[None] = codec.encode(dict(metadata))
    except UnsupportedValue as error:
        raise UnsupportedValue(f"cannot send the request's metadata: {error}") from None
    if encoded.size > _LARGEST:
        raise UnsupportedValue(
            f"the request's metadata is {format_size(encoded.size)}, and may be"
            f" {format_size(_LARGEST)}; put the rest in the payload"
        )
    return bytes(encoded.snapshot()) if metadata else b""


def decode_metadata(data: bytes) -> dict[str, Any]:
    return dict(codec.decode(memoryview(bytearray(data)))) if data else {}
