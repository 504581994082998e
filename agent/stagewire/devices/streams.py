"""Finding a thread's device streams, so that work handed to another thread can wait for them."""

import sys
from typing import Any


def current_side_streams() -> list[Any]:
    """This thread's current streams, except the default ones, which every thread starts on."""
    torch = sys.modules.get("torch")
    backends = [getattr(torch, kind) for kind in ("cuda", "npu") if hasattr(torch, kind)]
    return [
        stream
        for backend in backends
        if backend.is_initialized()
        if (stream := backend.current_stream()) != backend.default_stream()
    ]
