"""The few threads that all of a process's wires share. Each starts when it is first needed."""

from __future__ import annotations

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

_COPYING_THREADS = 2
_ENGINE_THREADS = 8  # each may wait for a silent peer


class Threads:
    def __init__(self) -> None:
        self.copying = ThreadPoolExecutor(_COPYING_THREADS, "stagewire-copy")
        self.engines = ThreadPoolExecutor(_ENGINE_THREADS, "stagewire-engine")
        self._progress: asyncio.AbstractEventLoop | None = None
        self._starting = threading.RLock()

    @property
    def progress(self) -> asyncio.AbstractEventLoop:
        """The loop of the progress thread, which runs transfers, events and Callers' replies."""
        with self._starting:
            if self._progress is None:
                loop = self._progress = asyncio.SelectorEventLoop()
                threading.Thread(target=loop.run_forever, name="stagewire", daemon=True).start()
            return self._progress


# A forked child keeps its parent's entry, as closing that loop would disturb the parent's.
_by_process: dict[int, Threads] = {}


def threads() -> Threads:
    return _by_process.get(pid := os.getpid()) or _by_process.setdefault(pid, Threads())
