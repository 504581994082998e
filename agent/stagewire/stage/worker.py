"""A stage that is just a function."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from queue import SimpleQueue

from stagewire.client.receiving import Delivery
from stagewire.errors import EngineUnavailable, StagewireError, UnknownEdge, UnsupportedValue
from stagewire.protocol.keys import REPLICA_EDGE, plain
from stagewire.protocol.local import Load, Notice, Notify, Receive
from stagewire.stage import loops, queues
from stagewire.stage.job import EDGES_SECONDS, Handler, Job, Setting, fetch_by_name
from stagewire.stage.notes import Note, unpack
from stagewire.wire import Wire, connect

log = logging.getLogger("stagewire")

_REPORT_SECONDS = 0.25
_COPY_SECONDS = 5.0  # how long an empty message's offer may come after it
_MOST_REMEMBERED = 16384


class _Queue(Enum):
    FETCHING = auto()  # it waits for data
    ACCEPTED = auto()  # it waits for the handler
    EXECUTING = auto()


class Stage:
    """Runs `handler` for each request on the stage's inbound edges.

    The handler returns one output, or yields chunks, for the next stage; wrapped in `To`, for a
    named one. `concurrency` requests execute at once, on threads, while `prefetch` more get their
    data. With `join`, a request runs once its input from every edge is here. A request on which
    `attempts` workers have died fails.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        concurrency: int = 1,
        prefetch: int = 1,
        sources: Sequence[str] | None = None,
        join: bool = False,
        to: str | None = None,
        attempts: int = 3,
        wire: Wire | None = None,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"the handler must be a function, not {handler!r}")
        if min(concurrency, prefetch + 1, attempts) < 1:
            raise ValueError("concurrency and attempts must be 1 or more, and prefetch 0 or more")
        self._owns_wire = wire is None
        self._wire = wire = wire or connect()
        figures = wire.figures()
        budgets = {name: e.budget for name, e in figures.inbound.items() if name != REPLICA_EDGE}
        outbound = tuple(name for name in figures.outbound if name != REPLICA_EDGE)
        sources = [sources] if isinstance(sources, str) else list(sources or budgets)
        if not sources or set(sources) - budgets.keys() or to not in (None, *outbound):
            raise UnknownEdge(
                f"stage {wire.stage} receives from {list(budgets)} and sends to"
                f" {list(outbound)}; it"
                f" cannot serve sources={sources}, to={to!r} until the pipeline has those edges"
            )
        self._sources = sources[:1] if join else sources
        joined = tuple(sources) if join and len(sources) > 1 else ()
        unserved = tuple(name for name in budgets if name not in sources)
        self._setting = Setting(wire, handler, budgets, joined, outbound, to, attempts, unserved)
        self._concurrency, self._slots = concurrency, concurrency + prefetch
        self._changed = threading.Condition()
        self._jobs: dict[Job, _Queue] = {}
        self._ready: SimpleQueue[Job | None] = SimpleQueue()
        self._seen: OrderedDict[str, str | None] = OrderedDict()  # with why it was called off
        self._passing: set[Job] = set()  # empty messages, which take no slot
        self._stopping = False
        self._fatal: BaseException | None = None

    def run(self) -> None:
        """Until SIGTERM, Ctrl-C or `stop`.

        Then it finishes what executes, and hands back the rest.
        """
        wire = self._wire
        wire.post.on_cancel = self._cancel
        wire.post.start()
        with self._stopped_by_signals():
            for stage in self._sources:
                self._spawn(self._accept, stage)
            for stage in (inbound := self._setting.budgets):
                self._spawn(self._pass_on_empties, stage)
                if len(inbound) > 1:
                    self._spawn(self._accept_leads, stage)
            others = [self._spawn(self._execute) for _ in range(self._concurrency - 1)]
            reporter = self._spawn(self._report)
            try:
                self._execute()
            finally:
                self.stop()
                for thread in (*others, reporter):
                    thread.join()
                if self._owns_wire:
                    wire.close(timeout=0)  # the agent delivers what is left
        if self._fatal:
            raise self._fatal

    def stop(self) -> None:
        """Safe in a signal handler, and on any thread."""
        self._stopping = True
        for _ in range(self._concurrency):
            self._ready.put(None)

    def _accept(self, stage: str) -> None:
        inlet, until = self._wire.ends.inlet(stage), time.monotonic() + loops.WAIT_SECONDS
        while self._may_mistake_a_loop and time.monotonic() < until:
            time.sleep(_REPORT_SECONDS / 5)
        while True:
            self._await_slot()
            if self._stopping:
                return
            asked = time.time()
            try:
                delivery = inlet.fetch(Receive(stage, None, 0, hold=True), _REPORT_SECONDS * 4)
            except StagewireError as error:
                self._note_miss(error)
                continue
            assert delivery.held is not None
            try:
                job = Job(self._setting, stage, delivery, asked)
            except UnsupportedValue as error:
                log.error("skipped %r from %s: %s", plain(delivery.key), stage, error)
                delivery.held.settle(consumed=True)
                continue
            if job.is_spare_copy:
                delivery.held.settle(consumed=True)
            else:
                self._admit(job)

    @property
    def _may_mistake_a_loop(self) -> bool:
        topology = self._wire.post.topology(EDGES_SECONDS)
        return self._setting.to is None and loops.may_mistake_a_loop(topology, self._wire.stage)

    def _accept_leads(self, stage: str) -> None:
        """Take the requests of a join whose first source was skipped."""
        first = {*self._setting.joined[:1], queues.ANY_SOURCE} if self._setting.joined else set()
        for note, delivery, asked in self._read(stage, queues.LEADS):
            assert delivery.held is not None
            if first.isdisjoint(note.branch.skipped(self._wire.stage)):
                delivery.held.settle(consumed=True)
            elif not self._admit(Job(self._setting, stage, delivery, asked, queues.LEADS)):
                self._await_slot()

    def _pass_on_empties(self, stage: str) -> None:
        for note, delivery, asked in self._read(stage, queues.EMPTY):
            assert delivery.held is not None
            if self._setting.joins(stage, note):
                delivery.held.settle(consumed=True)
                continue
            if note.is_sent_twice and stage in self._setting.unserved:
                self._spawn(self._drop_copy, stage, note.key)
            job = Job(self._setting, stage, delivery, asked, queues.EMPTY)
            with self._changed:
                job.request.reason = self._remember(job.key)
                self._passing.add(job)
            try:
                job.prepare()
                job.finish()
            finally:
                with self._changed:
                    self._passing.remove(job)

    def _drop_copy(self, stage: str, key: str) -> None:
        """Nothing else takes an empty message's offer from an edge that is not served."""
        with contextlib.suppress(StagewireError):
            found = fetch_by_name(self._wire, stage, key, _COPY_SECONDS)
            assert found.held is not None
            found.held.settle(consumed=unpack(found.value, self._wire.stage)[0].is_sent_twice)

    def _read(self, stage: str, queue: str) -> Iterator[tuple[Note, Delivery, float]]:
        """Each message of one of `queues`, with when it was asked for, until the worker stops."""
        while not self._stopping:
            if self._is_for_another_worker(stage):
                time.sleep(_REPORT_SECONDS)
                continue
            asked = time.time()
            try:
                note, delivery = queues.receive(self._wire, stage, queue, _REPORT_SECONDS * 4)
            except StagewireError as error:
                self._note_miss(error)
                continue
            assert delivery.held is not None
            if self._stopping:
                delivery.held.settle(consumed=False)
            else:
                yield note, delivery, asked

    def _is_for_another_worker(self, stage: str) -> bool:
        """Whether the edge from `stage` is served, but by a Stage with other `sources`."""
        if stage not in self._setting.unserved:
            return False
        return (stage, self._wire.stage) in self._wire.post.topology(EDGES_SECONDS).roles.requests

    def _await_slot(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or len(self._jobs) < self._slots)

    def _note_miss(self, error: StagewireError) -> None:
        if self._wire.ends.connections.closed:
            self.stop()
        elif not isinstance(error, (TimeoutError, UnknownEdge)):  # a removed edge's pods follow
            log.warning("%s", error)
        if isinstance(error, (UnknownEdge, EngineUnavailable)):  # the next try would end alike
            with self._changed:
                self._changed.wait_for(lambda: self._stopping, 1.0)

    def _admit(self, job: Job) -> bool:
        """False if it was handed back for want of a slot."""
        with self._changed:
            job.request.reason = self._remember(job.key)
            job.is_wanted_here = is_admitted = not self._stopping and len(self._jobs) < self._slots
            if job.is_wanted_here and job.is_plain:
                self._jobs[job] = _Queue.ACCEPTED
                self._ready.put(job)
                return True
            if job.is_wanted_here:
                self._jobs[job] = _Queue.FETCHING
        if is_admitted:
            self._spawn(self._prepare, job)
        else:
            job.finish()
        return is_admitted

    def _prepare(self, job: Job) -> None:
        is_ready = job.prepare()
        with self._changed:
            if is_ready and not self._stopping:
                self._jobs[job] = _Queue.ACCEPTED
                self._ready.put(job)
                return
        job.is_wanted_here &= not is_ready
        self._finish(job)

    def _execute(self) -> None:
        while (job := self._ready.get()) and not self._stopping:
            with self._changed:
                if self._jobs.get(job) is not _Queue.ACCEPTED:
                    continue
                self._jobs[job] = _Queue.EXECUTING
            try:
                job.run()
            except BaseException:  # the handler is ending the process, which counts as dying on it
                with self._changed:
                    del self._jobs[job]
                raise
            self._finish(job)

    def _finish(self, job: Job) -> None:
        job.finish()
        with self._changed:
            del self._jobs[job]
            self._changed.notify_all()

    def _withdraw(self, chosen: Callable[[Job], bool]) -> None:
        """Take those that do not execute yet out of their queues."""
        with self._changed:
            waiting = [job for job, queue in self._jobs.items() if queue is not _Queue.EXECUTING]
            accepted = [
                job for job in waiting if chosen(job) and self._jobs[job] is _Queue.ACCEPTED
            ]
            for job in filter(chosen, waiting):
                job.is_wanted_here, self._jobs[job] = False, _Queue.FETCHING
        for job in accepted:
            self._finish(job)

    def _cancel(self, notice: Notice) -> None:
        with self._changed:
            is_news = self._remember(notice.key) is None
            self._seen[notice.key] = notice.reason
            jobs = [job for job in self._jobs if job.key == notice.key]
        for job in jobs:
            job.cancel(notice.reason)
        self._withdraw(jobs.__contains__)
        # From every replica, as the one that passed the request on may be gone.
        for stage in self._setting.outbound if is_news else ():
            self._wire.post.tell(Notify(stage, notice))

    def _remember(self, key: str) -> str | None:
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.popitem(last=False)
        return self._seen.setdefault(key)

    def _report(self) -> None:
        """Tell the agent the queues' depths; and once stopping, hand back what has not begun."""
        name, finished = os.urandom(8).hex(), False
        sources = self._setting.joined or tuple(self._sources)
        while not finished:
            self._withdraw(lambda job: self._stopping or job.request.cancelled)
            with self._changed:
                self._changed.notify_all()
                states, kept = list(self._jobs.values()), sum(job.is_kept for job in self._jobs)
                finished = self._stopping and not (states or self._passing)
            executing = states.count(_Queue.EXECUTING)
            load = Load(
                name,
                len(states) - executing,
                executing,
                states.count(_Queue.FETCHING),
                kept,
                sources,
            )
            with contextlib.suppress(StagewireError):
                self._wire.ends.report(load, 0.0)
            time.sleep(0 if finished else _REPORT_SECONDS)

    def _spawn(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        def guarded() -> None:
            try:
                work(*arguments)
            except BaseException as error:  # noqa: BLE001  (`run` raises it)
                self._fatal = self._fatal or error
                self.stop()

        thread = threading.Thread(target=guarded, name="stagewire-stage", daemon=True)
        thread.start()
        return thread

    @contextlib.contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        signums = signal.SIGTERM, signal.SIGINT
        on_main = threading.current_thread() is threading.main_thread()
        earlier = {n: signal.signal(n, lambda *_: self.stop()) for n in signums if on_main}
        try:
            yield
        finally:
            for signum, handler in earlier.items():
                signal.signal(signum, handler)
