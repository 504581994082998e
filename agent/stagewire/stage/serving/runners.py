"""Where a handler runs: on threads, or as tasks on one event loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from queue import SimpleQueue
from typing import Protocol

from stagewire.core import Client, Driver, run
from stagewire.stage.serving.execution import Execution

# Called once for each execution, with what it has raised.
Done = Callable[[Execution, BaseException | None], None]


class Runner(Protocol):
    def submit(self, execution: Execution, done: Done) -> None:
        """From any thread. It starts at once, as no more are submitted than may run."""

    def close(self) -> None:
        """None is running, and no more will come."""


class ThreadRunner:
    def __init__(
        self, client: Client, threads: int, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        """A plain function may return a coroutine. Those run on `loop`, or on one of its own."""
        self._client, self._threads, self._loop = client, threads, loop
        self._owns_loop = loop is None
        self._starting = threading.Lock()
        self._queue: SimpleQueue[tuple[Execution, Done] | None] = SimpleQueue()

    def start(self, count: int) -> None:
        """So many of its threads. The caller of `work` is another."""
        for _ in range(count):
            threading.Thread(target=self.work, name="stagewire-stage", daemon=True).start()

    def work(self) -> None:
        """Until it is closed, or KeyboardInterrupt."""
        while self._run_next():
            pass

    def submit(self, execution: Execution, done: Done) -> None:
        self._queue.put((execution, done))

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)
        if self._loop and self._owns_loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_next(self) -> bool:
        if (item := self._queue.get()) is None:
            return False
        execution, done = item
        try:
            run(execution.run(self._client.blocking, self._bridge))
        except BaseException as error:
            done(execution, error)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            done(execution, None)
        return True

    def _bridge(self, operation: Callable[[Driver], Awaitable[None]]) -> None:
        async def on_loop() -> None:
            await operation(self._client.on_loop())

        with self._starting:
            if (loop := self._loop) is None:
                loop = self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_loop, args=(loop,), daemon=True).start()
        asyncio.run_coroutine_threadsafe(on_loop(), loop).result()


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


class LoopRunner:
    """For the loop that is running when it is made."""

    def __init__(self, client: Client) -> None:
        self._io, self._loop = client.on_loop(), asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[BaseException | None]] = set()

    def submit(self, execution: Execution, done: Done) -> None:
        self._loop.call_soon_threadsafe(self._start, execution, done, context=self._context)

    def close(self) -> None:
        pass

    def _start(self, execution: Execution, done: Done) -> None:
        self._tasks.add(task := self._loop.create_task(self._run(execution)))
        task.add_done_callback(partial(self._ended, execution, done))

    async def _run(self, execution: Execution) -> BaseException | None:
        try:
            await execution.run(self._io)
        except (SystemExit, KeyboardInterrupt) as error:  # which would stop the loop at once
            return error
        return None

    def _ended(
        self, execution: Execution, done: Done, task: asyncio.Task[BaseException | None]
    ) -> None:
        self._tasks.discard(task)
        done(execution, None if task.cancelled() else task.exception() or task.result())
