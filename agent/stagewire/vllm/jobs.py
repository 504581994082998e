"""What a scheduler tells its workers with each step, and why a KV cache may not arrive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stagewire.errors import Timeout
from stagewire.protocol import reasons
from stagewire.vllm.params import Params


@dataclass
class Job:
    """One request's blocks, to send or to receive."""

    request_id: str
    params: Params
    blocks: dict[int, list[int]]  # by the chunk's index; -1 for a block that decode has already


@dataclass
class Send(Job):
    tokens: int = 0  # how many of the request's slots it has written


class Miss(NamedTuple):
    """Why decode computes a prompt itself."""

    reason: str  # a key of EVENTS, and a label's value
    detail: str

    @classmethod
    def of(cls, error: BaseException) -> Miss:
        found = (reason for text, reason in _BY_TEXT.items() if text in str(error))
        return cls(next(found, "timeout" if isinstance(error, Timeout) else "failed"), str(error))


_BY_TEXT = {
    reasons.EVICTED: "evicted",
    reasons.EXPIRED: "expired",
    reasons.ALREADY_READ: "already_read",
    reasons.WIRE_GONE: "sender_gone",
    reasons.POD_GONE: "sender_gone",
    reasons.POD_UNREACHABLE: "sender_gone",
}

# By reason, the event's own, and what to change.
EVENTS = {
    "evicted": ("KVCacheEvicted", "raise the edge's inFlight, or add replicas of decode"),
    "expired": ("KVCacheExpired", "raise the edge's ttl, or add replicas of decode"),
    "too_large": ("KVCacheTooLarge", "raise the edge's payloadSize"),
    "sender_gone": ("KVCacheSenderGone", "see why the pod of prefill stopped"),
    "mismatch": ("KVCacheMismatch", "give both stages the same model, image and flags"),
    "already_read": (
        "KVCacheAlreadyRead",
        "retry a request from its prefill; for n > 1, leave prefix caching on in decode",
    ),
    "other_prompt": (
        "KVCacheOtherPrompt",
        "send one prompt in each request, and give both stages the same chat template and adapters",
    ),
    "bad_params": ("KVCacheBadParams", "pass prefill's kv_transfer_params on unchanged"),
    "timeout": ("KVCacheTimeout", "see whether prefill is stuck"),
    "failed": ("KVCacheFailed", "see the logs of both stages"),
}
