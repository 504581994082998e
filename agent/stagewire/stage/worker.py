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

from stagewire import core
from stagewire.core import run
from stagewire.errors import EngineUnavailable, StagewireError, UnknownEdge, UnsupportedValue
from stagewire.protocol.address import Address
from stagewire.protocol.local import Events, Load, Notify, RequestCancel, Topology
from stagewire.stage import loops, queues
from stagewire.stage.edges import edges_of
from stagewire.stage.job import Handler, Job, WorkerConfig, claim_offer
from stagewire.stage.notes import Origin, read_header
from stagewire.wire import Wire, connect

log = logging.getLogger("stagewire")

_REPORT_SECONDS = 0.25
_RECEIVE_SECONDS = 1.0  # then a thread looks at whether the worker is stopping
_COPY_SECONDS = 5.0  # how long an empty message's offer may come after it
_MOST_REMEMBERED = 16384


class _Phase(Enum):
    FETCHING = auto()  # it waits for data
    ACCEPTED = auto()  # it waits for the handler
    EXECUTING = auto()


class Stage(core.Listener):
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
        self._client = wire.client
        budgets, outbound = (
            edges_of(wire.client.welcome, "receiver"),
            tuple(edges_of(wire.client.welcome, "sender")),
        )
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
        self._config = WorkerConfig(
            wire, handler, budgets, joined, outbound, to, attempts, unserved
        )
        self._concurrency, self._slots = concurrency, concurrency + prefetch
        self._changed = threading.Condition()
        self._jobs: dict[Job, _Phase] = {}
        self._ready: SimpleQueue[Job | None] = SimpleQueue()
        self._seen: OrderedDict[int, str | None] = OrderedDict()  # with why it was cancelled
        self._passing: set[Job] = set()  # empty messages, which take no slot
        self._stopping = False
        self._fatal: BaseException | None = None

    def run(self) -> None:
        """Until SIGTERM, Ctrl-C or `stop`.

        Then it finishes what executes, and hands back the rest.
        """
        wire = self._wire
        self._client.events.subscribe(self)
        run(self._client.events.wait_until_ready(self._client.blocking, core.DEFAULT_TIMEOUT))
        with self._stopped_by_signals():
            for stage in self._sources:
                self._spawn(self._accept, stage)
            for stage in (inbound := self._config.budgets):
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

    async def on_events(self, io: core.Driver, events: Events) -> None:
        for notice in events.notices:
            if isinstance(notice, RequestCancel):
                self._cancel(notice)

    def _accept(self, stage: str) -> None:
        until = time.monotonic() + loops.WAIT_SECONDS
        while self._may_mistake_a_loop and time.monotonic() < until:
            time.sleep(_REPORT_SECONDS / 5)
        while True:
            self._await_slot()
            if self._stopping:
                return
            if job := self._receive(stage, None):
                job.dismiss() if job.is_spare_copy else self._admit(job)

    def _receive(self, stage: str, queue: Address | None) -> Job | None:
        """For the oldest offer, or the next message in one of `queues`, if one comes soon."""
        asked, io = time.time(), self._client.blocking
        try:
            delivery = run(core.receive(io, stage, queue, _RECEIVE_SECONDS, hold=True))
        except StagewireError as error:
            self._note_miss(error)
            return None
        try:
            return Job(self._config, stage, delivery, asked)
        except UnsupportedValue as error:
            log.error("skipped %r from %s: %s", delivery.address.key, stage, error)
            delivery.ack()
            return None

    @property
    def _topology(self) -> Topology:
        return run(self._client.events.current_topology(self._client.blocking))

    @property
    def _may_mistake_a_loop(self) -> bool:
        return self._config.to is None and loops.may_mistake_a_loop(
            self._topology, self._wire.stage
        )

    def _accept_leads(self, stage: str) -> None:
        """Take the requests of a join whose first source was skipped."""
        first = {*self._config.joined[:1], queues.ANY_SOURCE} if self._config.joined else set()
        for job in self._read(stage, queues.LEADS):
            if first.isdisjoint(job.note.branch.skipped(self._wire.stage)):
                job.dismiss()
            elif not self._admit(job):
                self._await_slot()

    def _pass_on_empties(self, stage: str) -> None:
        for job in self._read(stage, queues.EMPTY):
            if self._config.joins(stage, job.note):
                job.dismiss()
                continue
            if job.note.is_sent_twice and stage in self._config.unserved:
                self._spawn(self._drop_copy, stage, job.origin)
            with self._changed:
                job.request.reason = self._remember(job.origin.token)
                self._passing.add(job)
            try:
                job.prepare()
                job.finish()
            finally:
                with self._changed:
                    self._passing.remove(job)

    def _drop_copy(self, stage: str, origin: Origin) -> None:
        """Nothing else takes an empty message's offer from an edge that is not served."""
        with contextlib.suppress(StagewireError):
            found = claim_offer(self._wire, stage, origin, _COPY_SECONDS)
            _, note = read_header(found, stage, self._wire.stage)
            found.ack() if note.is_sent_twice else found.nack()

    def _read(self, stage: str, queue: Address) -> Iterator[Job]:
        """For each message in one of `queues`, until the worker stops."""
        while not self._stopping:
            if self._is_for_another_worker(stage):
                time.sleep(_REPORT_SECONDS)
            elif (job := self._receive(stage, queue)) and self._stopping:
                job.dismiss(consumed=False)
            elif job:
                yield job

    def _is_for_another_worker(self, stage: str) -> bool:
        """Whether the edge from `stage` is served, but by a Stage with other `sources`."""
        if stage not in self._config.unserved:
            return False
        return (stage, self._wire.stage) in self._topology.roles.requests

    def _await_slot(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or len(self._jobs) < self._slots)

    def _note_miss(self, error: StagewireError) -> None:
        if self._client.is_closed:
            self.stop()
        elif not isinstance(error, (TimeoutError, UnknownEdge)):  # a removed edge's pods follow
            log.warning("%s", error)
        if isinstance(error, (UnknownEdge, EngineUnavailable)):  # the next try would end alike
            with self._changed:
                self._changed.wait_for(lambda: self._stopping, 1.0)

    def _admit(self, job: Job) -> bool:
        """False if it was handed back for want of a slot."""
        with self._changed:
            job.request.reason = self._remember(job.origin.token)
            job.is_wanted_here = is_admitted = not self._stopping and len(self._jobs) < self._slots
            if job.is_wanted_here and job.is_plain:
                self._jobs[job] = _Phase.ACCEPTED
                self._ready.put(job)
                return True
            if job.is_wanted_here:
                self._jobs[job] = _Phase.FETCHING
        if is_admitted:
            self._spawn(self._prepare, job)
        else:
            job.finish()
        return is_admitted

    def _prepare(self, job: Job) -> None:
        is_ready = job.prepare()
        with self._changed:
            if is_ready and not self._stopping:
                self._jobs[job] = _Phase.ACCEPTED
                self._ready.put(job)
                return
        job.is_wanted_here &= not is_ready
        self._finish(job)

    def _execute(self) -> None:
        while (job := self._ready.get()) and not self._stopping:
            with self._changed:
                if self._jobs.get(job) is not _Phase.ACCEPTED:
                    continue
                self._jobs[job] = _Phase.EXECUTING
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
        """Hand back the chosen jobs, unless they are executing."""
        with self._changed:
            waiting = [job for job, phase in self._jobs.items() if phase is not _Phase.EXECUTING]
            accepted = [
                job for job in waiting if chosen(job) and self._jobs[job] is _Phase.ACCEPTED
            ]
            for job in filter(chosen, waiting):
                job.is_wanted_here, self._jobs[job] = False, _Phase.FETCHING
        for job in accepted:
            self._finish(job)

    def _cancel(self, notice: RequestCancel) -> None:
        with self._changed:
            is_news = self._remember(notice.request) is None
            self._seen[notice.request] = notice.reason
            jobs = [job for job in self._jobs if job.origin.token == notice.request]
        for job in jobs:
            job.cancel(notice.reason)
        self._withdraw(jobs.__contains__)
        # From every replica, as the one that passed the request on may be gone.
        for stage in self._config.outbound if is_news else ():
            self._client.events.tell(Notify(stage, notice))

    def _remember(self, token: int) -> str | None:
        """Why the request was cancelled, if it was."""
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.popitem(last=False)
        return self._seen.setdefault(token)

    def _report(self) -> None:
        """Tell the agent the queues' depths; and once stopping, hand back what has not begun."""
        name, finished = os.urandom(8).hex(), False
        sources = self._config.joined or tuple(self._sources)
        while not finished:
            self._withdraw(lambda job: self._stopping or job.request.cancelled)
            with self._changed:
                self._changed.notify_all()
                states, kept = list(self._jobs.values()), sum(job.is_kept for job in self._jobs)
                finished = self._stopping and not (states or self._passing)
            executing = states.count(_Phase.EXECUTING)
            load = Load(
                name,
                len(states) - executing,
                executing,
                states.count(_Phase.FETCHING),
                kept,
                sources,
            )
            with contextlib.suppress(StagewireError):
                self._client.call(load, 0.0)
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
