"""A stage that is just a function."""

from __future__ import annotations

import asyncio
import contextlib
import math
import operator
import signal
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from stagewire import core
from stagewire.codec import converter
from stagewire.errors import UnknownEdge
from stagewire.stage.edges import edges_of
from stagewire.stage.serving import signals
from stagewire.stage.serving.config import Handler, WorkerConfig
from stagewire.stage.serving.runners import LoopRunner, Runner, ThreadRunner
from stagewire.stage.serving.signature import payload_type
from stagewire.stage.serving.worker import Worker
from stagewire.wire import Wire, connect

_SIGNALS = signal.SIGTERM, signal.SIGINT


class Stage:
    """Runs `handler` for each request on the stage's inbound edges.

    The handler returns one output, or yields chunks, for the next stage; wrapped in `To`, for a
    named one. `concurrency` calls of it run at once: on threads, or on one event loop if it is
    async. Meanwhile `prefetch` more requests get their data.

    With `batch_size`, it gets a list of up to that many requests, and gives a list with a result or
    an exception for each. A batch that is not full waits up to `batch_wait` seconds for more.

    With `join`, a request runs once its input from every edge is here. Once it has `quorum`
    answers, it waits for the rest only until `join_timeout` seconds after the first came.

    A request on which `attempts` workers have died fails. If the handler neither returns, yields
    nor reports progress for `hang_timeout` seconds, or by default until well after its request's
    deadline, the process exits.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        concurrency: int = 1,
        batch_size: int | None = None,
        batch_wait: float = 0.0,
        prefetch: int | None = None,
        sources: Sequence[str] | None = None,
        join: bool = False,
        quorum: int | None = None,
        join_timeout: float | None = None,
        to: str | None = None,
        attempts: int = 3,
        hang_timeout: float | None = None,
        wire: Wire | None = None,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"the handler must be a function, not {handler!r}")
        _check_counts(
            1, concurrency=concurrency, batch_size=batch_size, attempts=attempts, quorum=quorum
        )
        _check_counts(0, prefetch=prefetch)
        if not 0 <= batch_wait < math.inf or (batch_wait and batch_size is None):
            raise ValueError(f"batch_wait is in seconds, and needs batch_size; got {batch_wait!r}")
        if hang_timeout is not None and not hang_timeout > 0:
            raise ValueError(f"hang_timeout is in seconds, or math.inf; got {hang_timeout!r}")
        if not join and (quorum, join_timeout) != (None, None):
            raise ValueError("quorum and join_timeout are for a join; pass join=True as well")
        if join_timeout is not None and not join_timeout >= 0:
            raise ValueError(f"join_timeout is in seconds; got {join_timeout!r}")
        kind = payload_type(handler)
        convert = None if kind is Any else converter(kind, "payload")
        self._owns_wire, wire = wire is None, wire or connect()
        budgets = edges_of(wire.client.welcome, "receiver")
        outbound = tuple(edges_of(wire.client.welcome, "sender"))
        sources = [sources] if isinstance(sources, str) else list(sources or budgets)
        if not sources or set(sources) - budgets.keys() or to not in (None, *outbound):
            raise UnknownEdge(
                f"stage {wire.stage} receives from {list(budgets)} and sends to {list(outbound)};"
                f" it cannot serve sources={sources}, to={to!r} until the pipeline has those edges"
            )
        self._config = WorkerConfig(
            wire=wire,
            handler=handler,
            budgets=budgets,
            sources=tuple(sources),
            is_join=join,
            quorum=quorum if join_timeout is None else quorum or 1,
            join_timeout=join_timeout or 0.0,
            convert=convert,
            outbound=outbound,
            to=to,
            concurrency=concurrency,
            batch_size=batch_size,
            batch_wait=batch_wait,
            prefetch=prefetch,
            attempts=attempts,
            hang_timeout=hang_timeout,
        )
        self._worker: Worker | None = None
        self._is_stopped = False

    def run(self) -> None:
        """Until SIGTERM, Ctrl-C or `stop`.

        Then it finishes what executes, and hands back the rest.
        """
        config = self._config
        if config.is_async:
            if core.is_on_event_loop():
                raise RuntimeError("an event loop is running already; use `await stage.serve()`")
            asyncio.run(self._serve(_SIGNALS))
            return
        runner = ThreadRunner(config.wire.client, config.concurrency)
        with self._working(runner, _SIGNALS) as (_, ended):
            runner.start(config.concurrency - 1)
            runner.work()
            ended.result()
        if self._owns_wire:
            config.wire.close(timeout=0)  # the agent delivers what is left

    async def serve(self) -> None:
        """The same on the running event loop. It leaves alone the program's own signal handlers.

        If it is cancelled, so are async handlers, and other replicas run their requests.
        """
        is_taken = core.is_own_handler(signal.getsignal(signal.SIGTERM))
        await self._serve([] if is_taken else [signal.SIGTERM])

    def stop(self) -> None:
        """Safe in a signal handler, and on any thread."""
        self._is_stopped = True
        if worker := self._worker:
            worker.stop()

    async def _serve(self, signums: Iterable[int]) -> None:
        config, client = self._config, self._config.wire.client
        runner: Runner
        if config.is_async:
            runner = LoopRunner(client)
        else:
            runner = threads = ThreadRunner(client, config.concurrency, asyncio.get_running_loop())
            threads.start(config.concurrency)
        try:
            with self._working(runner, signums) as (worker, ended):
                try:
                    await client.on_loop().wait(ended, math.inf)
                except asyncio.CancelledError:
                    worker.abort()
                    await client.on_loop().wait(ended, math.inf)
                    raise
                ended.result()
        finally:
            if self._owns_wire:
                await config.wire.operations.close(client.on_loop(), 0)

    @contextlib.contextmanager
    def _working(
        self, runner: Runner, signums: Iterable[int]
    ) -> Iterator[tuple[Worker, Future[None]]]:
        self._worker = worker = Worker(self._config, runner)
        if self._is_stopped:
            worker.stop()
        with signals.stopped_by(signums, self.stop):
            try:
                yield worker, self._config.wire.client.spawn(worker.serve)
            finally:
                worker.stop()
        if worker.fatal:
            raise worker.fatal


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not hasattr(count, "__index__"):
            raise TypeError(f"{name} is a whole number, not {count!r}")
        if count is not None and operator.index(count) < least:
            raise ValueError(f"{name} must be {least} or more, not {count}")
