"""Running work on another thread, with the device and the stream of the call that it is for.

A copy then comes after the caller's queued work, as any torch call does. And a tensor that it
allocates belongs to the caller's stream, so torch does not reuse it while that stream reads it.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

Streams = list[tuple[Any, Any]]  # torch's module for a kind of device, and a stream of that kind


def current_streams() -> Streams:
    """This thread's, on its current device of each kind that the program uses."""
    torch = sys.modules.get("torch")
    backends = [getattr(torch, kind) for kind in ("cuda", "npu") if hasattr(torch, kind)]
    return [(backend, backend.current_stream()) for backend in backends if backend.is_initialized()]


def run_on(streams: Streams, work: Callable[..., T], *arguments: Any) -> T:
    with contextlib.ExitStack() as stack:
        for backend, stream in streams:
            if stream != backend.current_stream():
                # The device first: restoring a stream would make a context on the earlier device.
                stack.enter_context(backend.device(stream.device))
                stack.enter_context(backend.stream(stream))
        return work(*arguments)
