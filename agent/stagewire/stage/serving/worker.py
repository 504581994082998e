"""One run of a Stage: its requests from their arrival to their end.

All of it runs on the progress thread, but `stop`, `abort`, and the end of an execution. That last
starts the next one itself, so that a busy handler waits for no other thread.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from stagewire import core
from stagewire.core import Driver
from stagewire.protocol.local import Capacity, Events, Load, Notify, Relay, differ_twofold
from stagewire.protocol.notices import JoinedElsewhere, LateWork, RequestCancel
from stagewire.stage.serving.acceptors import Acceptors
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.execution import Execution
from stagewire.stage.serving.hangs import exit_hung, gil_timer
from stagewire.stage.serving.job import Job
from stagewire.stage.serving.joins import Joins
from stagewire.stage.serving.reports import Reporter
from stagewire.stage.serving.runners import Runner
from stagewire.stage.serving.scheduler import Scheduler
from stagewire.stage.serving.watchdog import Watchdog

_TICK_SECONDS = 0.25
_STOPPING_TICK_SECONDS = 0.02
_MOST_REMEMBERED = 16384  # cancellations


class Worker(core.Listener):
    def __init__(self, config: WorkerConfig, runner: Runner) -> None:
        self.fatal: BaseException | None = None  # for `Stage.run` to raise
        self._config, self._runner, self._client = config, runner, config.wire.client
        self._token = core.new_token()
        self._lock = threading.Lock()  # for the next five
        self._scheduler = Scheduler[Job](
            config.concurrency,
            config.batch_size or 1,
            config.batch_wait,
            config.prefetch,
            bool(config.quorum),
        )
        self._executions: set[Execution] = set()
        self._announced: dict[str, Capacity] = {}  # by source, while a call waits for its offers
        self._timer_due = math.inf
        self._is_update_due = self._is_stopping = False
        self._passing: set[Job] = set()  # empty messages, which take no slot
        self._cancelled: OrderedDict[int, str] = OrderedDict()  # by token, why
        self._joins = Joins()
        self._tasks: set[asyncio.Task[None]] = set()
        self._accepting: list[asyncio.Task[None]] = []
        self._watchdog = Watchdog(config.hang_timeout, time.monotonic())
        self._time_left = 0.0  # the most of any of its requests, as of the last tick
        self._reporter = Reporter(config)
        self._loop: asyncio.AbstractEventLoop | None = None

    async def serve(self, io: Driver) -> None:
        """Until it has been stopped, and what was executing has ended."""
        self._io, self._loop = io, asyncio.get_running_loop()
        self._acceptors = Acceptors(io, self._config, self)
        try:
            self._client.events.subscribe(self)
            await self._client.events.wait_until_ready(io, core.DEFAULT_TIMEOUT)
            reporting = self._spawn(self._keep_reporting())
            await self._accept_until_stopped()
            while len(self._scheduler) or self._passing:
                self._tick()
                await io.sleep(_STOPPING_TICK_SECONDS)
            reporting.cancel()
            await self._reporter.send(io, self._reporter.load((), 0, 0))
        finally:
            for task in self._tasks:
                task.cancel()
            self._client.events.unsubscribe(self)
            gil_timer.release(self)
            self._runner.close()

    def stop(self) -> None:
        """Safe in a signal handler, and on any thread."""
        self._is_stopping = True
        if self._loop:
            self._loop.call_soon_threadsafe(self._stop_accepting)

    def abort(self) -> None:
        """The same, and async handlers are cancelled, for other replicas to run their requests."""
        self.stop()
        with self._lock:
            executions = list(self._executions) if self._config.is_async else []
        for execution in executions:
            for job in execution.jobs:
                job.is_withdrawn = True
            execution.interrupt_if_unwanted()

    async def on_events(self, io: Driver, events: Events) -> None:
        for notice in events.notices:
            if isinstance(notice, RequestCancel):
                self._cancel(notice)
            elif isinstance(notice, LateWork):
                self._drop_late(notice)
            elif isinstance(notice, JoinedElsewhere):
                self._joins.give_way(notice)

    # For the acceptors

    @property
    def free_slots(self) -> int:
        with self._lock:
            return self._scheduler.free_slots(time.monotonic())

    def capacity_for(self, source: str) -> Capacity:
        with self._lock:
            self._announced[source] = found = self._scheduler.capacity(
                time.monotonic(), self._token
            )
        return found

    def admit(self, jobs: list[Job], source: str = "") -> None:
        """`source` is the one whose call has been answered."""
        now, displaced = time.monotonic(), []
        for job in jobs:
            job.request.reason = self._cancelled.get(job.origin.token)
        jobs = list(filter(self._joins.arrived, jobs))
        self._time_left = max([self._time_left, *(job.origin.time_left for job in jobs)])
        self._renew_gil_timer(now)
        with self._lock:
            self._announced.pop(source, None)
            for job in jobs:
                if other := self._scheduler.add(job, is_plain := job.is_plain, now):
                    displaced.append(other)
                if not is_plain:
                    self._spawn(self._prepare(job))
        for job in displaced:
            job.finish()
        self._advance()

    def pass_on(self, job: Job) -> asyncio.Task[None]:
        """An empty message."""
        job.request.reason = self._cancelled.get(job.origin.token)
        self._joins.arrived(job)
        self._passing.add(job)
        return self._spawn(self._prepare(job))

    # A request's steps

    async def _prepare(self, job: Job) -> None:
        is_ready = False
        try:
            is_ready = await job.prepare(self._io, partial(self._went_on, job))
        except Exception as error:
            await job.fail(self._io, error)
            raise
        finally:
            self._joins.prepared(job)
            if not is_ready:
                job.finish()
                self._reporter.count([job])
            self._passing.discard(job)
            with self._lock:
                self._scheduler.fetching.discard(job)
                if is_ready:
                    self._scheduler.make_ready(job)
        self._advance()

    def _went_on(self, job: Job, notice: LateWork) -> None:
        self._joins.went_on(notice, job)
        if notice.request:
            self._client.events.tell(Relay(notice))

    def _drop_late(self, notice: LateWork) -> None:
        self._joins.went_on(notice)
        with self._lock:
            jobs = [job for job in self._scheduler if job.origin.token == notice.request]
        for job in jobs:
            job.heed(notice)
        if cancelled := [job for job in jobs if job.request.cancelled]:
            self._withdraw(cancelled.__contains__)

    def _advance(self) -> None:
        """Start what can start, and see to it that senders hear of free slots."""
        scheduler, started = self._scheduler, []
        with self._lock:
            now = time.monotonic()
            while not self._is_stopping and (jobs := scheduler.next_batch(now)):
                started.append(
                    Execution(self._config, jobs, scheduler.pace.is_quick, self._watchdog)
                )
            self._executions.update(started)
            must_update = not self._is_update_due and (
                scheduler.due < self._timer_due or bool(self._outdated(now, exactly=False))
            )
            self._is_update_due |= must_update
        for execution in started:
            self._runner.submit(execution, self._executed)
        if must_update and self._loop:
            self._loop.call_soon_threadsafe(self._guarded, self._update)

    def _executed(self, execution: Execution, error: BaseException | None) -> None:
        """On the handler's thread. With an `error`, it is ending the process, as if it had died."""
        try:
            if error:
                self._fail(error)
            for job in execution.jobs:
                if error and not job.was_completed:
                    job.abandon()
                job.finish()
            self._reporter.count(execution.jobs)
        except Exception as unexpected:  # noqa: BLE001  (`run` raises it)
            self._fail(unexpected)
        finally:
            with self._lock:
                self._executions.discard(execution)
                self._scheduler.finished(execution.jobs, time.monotonic() - execution.began)
        self._advance()

    def _withdraw(self, is_chosen: Callable[[Job], bool]) -> None:
        """End the chosen ones that are not executing. Those still wanted go to other replicas."""
        with self._lock:
            for job in filter(is_chosen, self._scheduler.fetching):
                job.is_withdrawn = True
            self._scheduler.remove_ready(ready := list(filter(is_chosen, self._scheduler.ready)))
            executions = list(self._executions)
        for job in ready:
            job.finish()
        for execution in executions:
            execution.interrupt_if_unwanted()
        self._advance()

    def _cancel(self, notice: RequestCancel) -> None:
        is_news = notice.request not in self._cancelled
        self._cancelled[notice.request] = notice.reason
        if len(self._cancelled) > _MOST_REMEMBERED:
            self._cancelled.popitem(last=False)
        with self._lock:
            jobs = [job for job in self._scheduler if job.origin.token == notice.request]
        for job in jobs:
            job.cancel(notice.reason, notice.is_late)
        if jobs:
            self._withdraw(jobs.__contains__)
        # From every replica, as the one that passed the request on may be gone.
        for stage in self._config.outbound if is_news else ():
            self._client.events.tell(Notify(stage, notice))

    # Telling the agent

    def _outdated(self, now: float, exactly: bool) -> dict[str, Capacity]:
        """By source, the capacity to announce. A small change can wait for the next tick."""
        if not self._announced:
            return {}
        new = self._scheduler.capacity(now, self._token)
        receivers = self._acceptors.receivers
        return {
            source: new
            for source, old in self._announced.items()
            if _differ(receivers[source].capacity or old if exactly else old, new, exactly)
        }

    def _update(self, exactly: bool = False) -> None:
        with self._lock:
            self._is_update_due = False
            self._announced |= (outdated := self._outdated(now := time.monotonic(), exactly))
            if self._scheduler.due < self._timer_due and self._loop:
                self._timer_due = self._scheduler.due
                self._loop.call_later(self._timer_due - now, self._guarded, self._timer_fired)
        for source, capacity in outdated.items():
            self._acceptors.receivers[source].adjust(capacity)

    def _timer_fired(self) -> None:
        with self._lock:
            self._timer_due = math.inf
        self._advance()

    async def _keep_reporting(self) -> None:
        while True:
            await self._reporter.send(self._io, self._load())
            await self._io.sleep(_TICK_SECONDS)

    def _load(self) -> Load:
        with self._lock:
            jobs, scheduler = list(self._scheduler), self._scheduler
            load = self._reporter.load(jobs, len(scheduler.executing), len(scheduler.fetching))
        load.parts = tuple(part for job in (*jobs, *self._passing) for part in job.parts())
        return load

    # Time, and the end

    async def _accept_until_stopped(self) -> None:
        self._accepting += (accepting := [self._spawn(each) for each in self._acceptors.loops()])
        while not self._is_stopping:
            self._guarded(self._tick)
            await asyncio.wait(accepting[:1], timeout=_TICK_SECONDS)
        self._stop_accepting()
        await asyncio.wait(accepting)
        with self._lock:
            self._announced.clear()

    def _stop_accepting(self) -> None:
        while self._accepting:
            self._accepting.pop().cancel()

    def _tick(self) -> None:
        now = time.monotonic()
        with self._lock:
            surplus = self._scheduler.surplus(now, len(self._config.claimed_from))
            surplus += self._scheduler.spill(now)
            jobs = list(self._scheduler)
            executing, executions = list(self._scheduler.executing), list(self._executions)
        self._withdraw(lambda job: self._is_stopping or job.request.cancelled or job in surplus)
        self._update(exactly=True)
        for job in executing:
            job.report_start()
        self._watchdog.tick(now, time.process_time())
        self._time_left = max((job.origin.time_left for job in jobs), default=0.0)
        self._renew_gil_timer(now) if jobs else gil_timer.release(self)
        if message := self._hang(executions, now):
            exit_hung(self._io, self._reporter.name, core.brief(message))

    def _hang(self, executions: list[Execution], now: float) -> str:
        for each in executions:
            if self._watchdog.is_hung(since := each.silent_since, each.deadline):
                where = f"for {now - since:.0f}s, on request {each.jobs[0].request.id!r}"
                return f"the handler has not returned or yielded {where}"
        if self._watchdog.has_only_timeouts(min((each.began for each in executions), default=now)):
            return "the handler gives no results: each request passes its deadline in it"
        return ""

    def _renew_gil_timer(self, now: float) -> None:
        if self._config.hang_timeout != math.inf:
            gil_timer.renew(self, self._watchdog.gil_limit(self._time_left), now)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001  (`run` raises it)
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.fatal = self.fatal or error
        self.stop()


def _differ(old: Capacity, new: Capacity, exactly: bool) -> bool:
    if old.above != new.above:
        return True
    if exactly:
        return (old.slots, old.idle) != (new.slots, new.idle) or differ_twofold(
            old.interval, new.interval
        )
    return differ_twofold(old.slots, new.slots) or differ_twofold(old.idle, new.idle)
