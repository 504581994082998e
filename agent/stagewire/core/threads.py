"""The few threads that all of a process's wires share. Each starts when it is first needed."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_COPYING_THREADS = 4
_ENGINE_THREADS = 8  # each may wait for a silent peer


class Workers:
    """A thread pool. Unlike ThreadPoolExecutor, it goes on after the main thread has ended."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._idle = threading.Condition()
        self._started = self._unfinished = 0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        with self._idle:
            if self._started < min(self._unfinished + 1, self._most):
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._started += 1
            self._unfinished += 1
        self._jobs.put((future := Future[T](), work))
        return future

    def wait_until_idle(self, timeout: float) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._unfinished, timeout)

    def _work(self) -> None:
        while True:
            _run(*self._jobs.get())
            with self._idle:
                self._unfinished -= 1
                if not self._unfinished:
                    self._idle.notify_all()


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001  (the future raises it)
            future.set_exception(error)
            del future  # or the error would keep this frame, and so the work, in a cycle


class Threads:
    def __init__(self) -> None:
        self.copying = Workers(_COPYING_THREADS, "stagewire-copy")
        self.engines = Workers(_ENGINE_THREADS, "stagewire-engine")
        self.callbacks = Workers(1, "stagewire-callback")
        self.progress_thread: threading.Thread | None = None
        self._progress: asyncio.AbstractEventLoop | None = None
        self._starting = threading.RLock()

    @property
    def progress(self) -> asyncio.AbstractEventLoop:
        """The loop of the progress thread, which runs transfers, events and Callers' replies."""
        with self._starting:
            if self._progress is None:
                import asyncio  # only a program that needs it loads it

                loop = self._progress = asyncio.SelectorEventLoop()
                self.progress_thread = threading.Thread(
                    target=loop.run_forever, name="stagewire", daemon=True
                )
                self.progress_thread.start()
            return self._progress


# A forked child keeps its parent's, as closing that loop would disturb the parent's use of it.
_lineage = [Threads()]
os.register_at_fork(after_in_child=lambda: _lineage.append(Threads()))


def threads() -> Threads:
    return _lineage[-1]
