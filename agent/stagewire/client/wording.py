"""How calls and their failures are named in errors."""

from __future__ import annotations

from stagewire.errors import StagewireError
from stagewire.protocol.local import MAX_REASON


def context_of(verb: str, key: object, sender: object, receiver: object) -> str:
    """How errors name this call."""
    what = verb if verb in ("take", "empty") else f"{verb} {key!r:.200}"
    return f"{what} on edge {sender!s:.80} -> {receiver!s:.80}"


def named(context: str, error: StagewireError) -> StagewireError:
    return type(error)(f"{context}: {error}")


def brief(reason: object, limit: int = MAX_REASON) -> str:
    """Any text or exception, in a form that can be sent."""
    text = (
        f"{type(reason).__name__}: {reason}" if isinstance(reason, BaseException) else str(reason)
    )
    return text[:limit].encode(errors="replace").decode().removesuffix(": ")
