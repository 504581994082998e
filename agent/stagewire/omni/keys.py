"""Which request a key of vLLM-Omni's belongs to, and the token by which agents know it."""

from __future__ import annotations

import functools
import hashlib
import re

# What follows the request: its stage and a chunk's number, and for a KV cache's shard two ranks.
_SUFFIX = re.compile(r"(.+?)_[0-9]+_[0-9]+(_[0-9]+_[0-9]+)?", re.DOTALL)


def request_of(key: str, from_stage: str, to_stage: str) -> str:
    """A key of no known form is taken to be the request's id."""
    prefix = _kv_prefix(from_stage, to_stage)
    if key.startswith(prefix):
        return key[len(prefix) :]
    found = _SUFFIX.fullmatch(key)
    return found[1] if found else key


@functools.lru_cache(maxsize=4096)  # it is asked at every poll
def is_kv_cache(key: str, from_stage: str, to_stage: str) -> bool:
    if key.startswith(_kv_prefix(from_stage, to_stage)):
        return True
    return bool((found := _SUFFIX.fullmatch(key)) and found[2])


def is_chunk(key: str, from_stage: str, to_stage: str) -> bool:
    return bool(_SUFFIX.fullmatch(key)) and not is_kv_cache(key, from_stage, to_stage)


def _kv_prefix(from_stage: str, to_stage: str) -> str:
    return f"omni_{from_stage}_to_{to_stage}_kv_cache_"


@functools.lru_cache(maxsize=4096)
def token_of(request: str) -> int:
    digest = hashlib.blake2b(request.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 3 or 1
