"""Calling the handler, for one request or a batch, and following what it returns.

A batch whose handler raises before any output is run again in halves, on copies of its inputs, so
that only the requests that cause the error fail.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import math
import time
from collections.abc import Awaitable, Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from stagewire.codec import libraries
from stagewire.core import Driver, brief
from stagewire.errors import UnsupportedValue
from stagewire.stage import tracing
from stagewire.stage.serving import signals
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.job import Job
from stagewire.stage.serving.request import Request
from stagewire.stage.serving.watchdog import Watchdog

log = logging.getLogger("stagewire")

# Runs an operation on an event loop, and blocks until it has ended.
Bridge = Callable[[Callable[[Driver], Awaitable[None]]], None]


class Execution:
    def __init__(
        self, config: WorkerConfig, jobs: list[Job], is_quick: bool, watchdog: Watchdog
    ) -> None:
        self.config, self.jobs, self.watchdog = config, jobs, watchdog
        self.began = time.monotonic()
        self.entries: list[float] = []  # when the handler got control, for as long as it has it
        self._is_quick = is_quick
        self._given: list[Request[Any]] = []  # to the latest call of the handler
        self._task: asyncio.Task[Any] | None = None  # that awaits the handler
        self._bridge: Bridge | None = None

    @property
    def silent_since(self) -> float:
        """When the handler last did anything that we see. Infinite unless it has control."""
        inputs = (each for job in self.jobs for each in job.inputs)
        return max(
            min(self.entries.copy(), default=math.inf),
            *(each.polled_at for each in inputs),
            *(job.visit.progressed_at for job in self.jobs),
        )

    @property
    def deadline(self) -> float:
        return max(
            math.inf if job.origin.deadline is None else job.origin.deadline for job in self.jobs
        )

    async def run(self, io: Driver, bridge: Bridge | None = None) -> None:
        """It raises only what is to end the process, such as SystemExit."""
        self._bridge = bridge
        if not (jobs := [job for job in self.jobs if job.start(self._is_quick)]):
            return
        if spans := [job.span for job in jobs if job.span]:
            with tracing.current_for(self.config.wire.stage, spans):
                await self._call(io, jobs)
        else:
            await self._call(io, jobs)

    def interrupt_if_unwanted(self) -> None:
        """Cancel an async handler that none of its requests has a use for. From any thread."""
        if (task := self._task) and not any(job.is_open for job in self.jobs):
            with contextlib.suppress(RuntimeError):  # its loop has been closed
                task.get_loop().call_soon_threadsafe(self._interrupt)

    def _interrupt(self) -> None:
        """Only once, and not while a generator is being closed, so that its clean-up can finish."""
        if (task := self._task) and self.entries:
            self._task = None
            task.cancel()

    async def _call(self, io: Driver, jobs: list[Job]) -> None:
        is_batch = self.config.batch_size is not None
        saved: list[list[Callable[[], None]] | None] = []
        try:
            saved = [job.save() for job in jobs] if len(jobs) > 1 else []
            if self.config.convert and not (jobs := await _valid(io, jobs)):
                return
            self._given = requests = [job.request for job in jobs]
            with _InHandler(self, jobs):
                result = self.config.handler(requests if is_batch else requests[0])
            await self._follow(io, jobs, result, is_batch)
            return
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001
            if isinstance(error, asyncio.CancelledError):
                await io.sleep(0)  # if the loop is ending, `Stage.serve` now withdraws them
            if not (saved and all(saved)) or any(job.has_output for job in jobs):
                for job in jobs:
                    await job.fail(io, error)
                return
            if any(job.is_open for job in jobs):
                log.warning("a batch of %d failed, so it is split: %s", len(jobs), brief(error))
        # Outside the `except`, so that the handler's frames have let go of their memory.
        for undo in (undo for each in saved for undo in each or ()):
            undo()
        for half in jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]:
            if remaining := [job for job in half if job.is_open]:
                await self._call(io, remaining)

    async def _follow(self, io: Driver, jobs: list[Job], result: Any, is_batch: bool) -> None:
        """Until `result` has given all that it will."""
        if _is_async(result):
            if io.blocks and self._bridge:
                self._bridge(lambda on_loop: self._follow(on_loop, jobs, result, is_batch))
                return
            if self._task is None or self._task.done():
                self._task = asyncio.current_task()
            while inspect.isawaitable(result):
                with _InHandler(self, jobs):
                    result = await result
        if isinstance(result, GeneratorType):
            with contextlib.closing(result):
                result = await self._iterate(io, jobs, result, is_batch)
        elif isinstance(result, AsyncGeneratorType):
            async with contextlib.aclosing(result):
                result = await self._iterate(io, jobs, result, is_batch)
        if is_batch:
            await self._conclude_each(io, jobs, result)
        elif isinstance(result, BaseException):
            await jobs[0].fail(io, result)
        elif jobs[0].is_open:
            self.watchdog.progressed()
            await jobs[0].conclude(io, result)

    async def _iterate(self, io: Driver, jobs: list[Job], results: Any, is_batch: bool) -> Any:
        """Send what a generator yields, and return what it returns."""
        is_async = isinstance(results, AsyncGeneratorType)
        in_handler, first = _InHandler(self, jobs), jobs[0]
        while first.is_open or any(job.is_open for job in jobs):
            try:
                with in_handler:
                    result = await anext(results) if is_async else next(results)
            except (StopIteration, StopAsyncIteration) as end:
                return getattr(end, "value", None)
            self.watchdog.progressed()
            for job, each in self._pair(jobs, result) if is_batch else ((first, result),):
                if isinstance(each, BaseException):
                    await job.fail(io, each)
                elif job.is_open and not (is_batch and each is None):
                    await job.emit(io, each)
            if not io.blocks:
                await io.sleep(0)  # a handler need not await anything itself
        return None

    async def _conclude_each(self, io: Driver, jobs: list[Job], results: Any) -> None:
        """A result that is itself a generator streams to its request."""
        pairs = self._pair(jobs, [None] * len(jobs) if results is None else results)
        deferred = []
        for job, result in pairs:
            if isinstance(result, GeneratorType) or _is_async(result):
                deferred.append((job, result))
            else:
                await self._follow(io, [job], result, is_batch=False)
        if io.blocks:
            for job, result in deferred:
                await self._follow_alone(io, job, result)
        elif deferred:
            await asyncio.gather(*(self._follow_alone(io, *pair) for pair in deferred))

    async def _follow_alone(self, io: Driver, job: Job, result: Any) -> None:
        try:
            await self._follow(io, [job], result, is_batch=False)
        except Exception as error:  # noqa: BLE001  (it fails that request)
            await job.fail(io, error)

    def _pair(self, jobs: list[Job], results: Any) -> list[tuple[Job, Any]]:
        if len(jobs) > 1 and self._given != [job.request for job in jobs]:
            raise ValueError(
                "the handler changed its list of requests, so it is unclear whose each result is;"
                " sort a copy, and give the results in the order of the list that it got"
            )
        return list(zip(jobs, _one_each(results, len(jobs)), strict=True))


class _InHandler:
    """Around each stretch for which the handler has control."""

    __slots__ = ("_began", "_execution", "_jobs", "_process")

    def __init__(self, execution: Execution, jobs: list[Job]) -> None:
        self._execution, self._jobs = execution, jobs

    def __enter__(self) -> None:
        self._began, self._process = time.monotonic(), signals.process()
        self._execution.entries.append(self._began)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if signals.process() is not self._process:
            signals.exit_forked_child(error)
        execution, now = self._execution, time.monotonic()
        execution.entries.remove(self._began)
        for job in self._jobs:
            job.visit.computing += now - self._began
        if not isinstance(error, asyncio.CancelledError):
            execution.watchdog.took(now - self._began)
        elif now >= execution.deadline - 1.0:  # its caller's clock may be a little ahead
            execution.watchdog.timed_out(now - self._began, now)


async def _valid(io: Driver, jobs: list[Job]) -> list[Job]:
    """Those whose input has the type that the handler names. Each of the others fails alone."""
    for job in jobs:
        try:
            job.request.validate()
        except UnsupportedValue as error:
            await job.fail(io, error)
    return [job for job in jobs if not job.was_completed]


def _is_async(result: object) -> bool:
    return isinstance(result, AsyncGeneratorType) or hasattr(type(result), "__await__")


def _one_each(results: Any, count: int) -> list[Any]:
    is_rows = (libraries.is_tensor(results) or libraries.is_array(results)) and results.ndim
    if not (is_rows or isinstance(results, (list, tuple))):
        raise TypeError(
            "with batch_size, the handler must give a list with one result for each request, and"
            f" it gave a {type(results).__name__}"
        )
    if len(results) != count:
        raise ValueError(
            f"the handler gave {len(results)} results for a batch of {count}; give one for each"
            " request, with None for no result and an exception for a failure"
        )
    return list(results)
