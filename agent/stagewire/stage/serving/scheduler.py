"""Which of a worker's requests run next, and for how many more it has room. It does no I/O.

A request is fetching its data, then ready, and then executing. Ready ones go by priority, and then
in turn. A suspect runs alone, so that the request that kills its workers takes no other with it.

One that has long been fetching gives up its slot while the handler has nothing to do. What it waits
for may be stuck behind another request, which this worker would otherwise never claim. In a join
with a quorum that is at once: while a source is down, every request waits out `join_timeout`.
"""

from __future__ import annotations

import itertools
import math
from bisect import insort
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from stagewire.protocol.address import MAX_PRIORITY
from stagewire.protocol.local import MAX_AHEAD, Capacity
from stagewire.stage.serving.pace import LARGEST_AHEAD, Pace

# How long a suspect waits for the others to end, and they for it. Two suspects never overlap.
ISOLATION_SECONDS = 10.0
_NEGLIGIBLE_WAIT = 0.002
_SURPLUS_SECONDS = 0.05
_FETCHING_SECONDS = 1.0
_MOST_FETCHING = 1024  # beyond the slots
AFFINITY_SECONDS = 1.0  # how long a request that came by affinity waits here for the handler
_YIELD_SECONDS = 0.5  # how long its slot then stays shut, so that another replica can claim it


class Schedulable(Protocol):
    priority: int
    size: int
    sent: float
    ready_at: float
    came_by_affinity: bool

    @property
    def is_suspect(self) -> bool: ...

    @property
    def can_be_handed_back(self) -> bool: ...


J = TypeVar("J", bound=Schedulable)


class Scheduler(Generic[J]):
    def __init__(
        self,
        concurrency: int,
        batch_size: int,
        batch_wait: float,
        prefetch: int | None,
        has_quorum: bool = False,
    ) -> None:
        self.fetching: set[J] = set()
        self.executing: set[J] = set()
        self.pace = Pace(concurrency * batch_size)
        self.due = math.inf  # when a batch that is not full is to start
        self._concurrency, self._batch_size, self._batch_wait = concurrency, batch_size, batch_wait
        self._prefetch = prefetch
        self._fetching_seconds = 0.0 if has_quorum else _FETCHING_SECONDS
        self._ready: list[tuple[int, int, J]] = []  # in order
        self._turns = itertools.count()
        self._running = 0  # batches
        self._started_at = 0.0  # the latest of them
        self._suspect: J | None = None  # that is executing
        self._suspect_since = 0.0
        self._was_full, self._freed_at = False, 0.0
        self._shut_slots, self._shut_until = 0, 0.0

    def __len__(self) -> int:
        return len(self.fetching) + len(self._ready) + len(self.executing)

    def __iter__(self) -> Iterator[J]:
        return iter([*self.fetching, *self.ready, *self.executing])

    @property
    def ready(self) -> list[J]:
        return [job for _, _, job in self._ready]

    def free_slots(self, now: float) -> int:
        return self._free(self._interval(now), now)

    def capacity(self, now: float, worker: int) -> Capacity:
        interval = self._interval(now)
        if (free := min(self._free(interval, now), MAX_AHEAD)) <= 0:
            self._was_full, last = True, self._displaceable()
            return Capacity(1, 0, last.priority if last else MAX_PRIORITY, interval, worker)
        if self._was_full:
            self._was_full, self._freed_at = False, now
        at_once = self._concurrency * self._batch_size + int(_NEGLIGIBLE_WAIT / interval)
        return Capacity(free, min(max(at_once - len(self), 0), free), None, interval, worker)

    def add(self, job: J, is_ready: bool, now: float) -> J | None:
        """It is taken even with no free slot. Returns one of a lower priority that has made way."""
        if job.sent < self._freed_at:
            self.pace.waited(now - self._freed_at)
        self._freed_at = 0.0
        last = self._displaceable() if self._ready and job.priority > -self._ready[-1][0] else None
        displaced = self._ready.pop()[2] if last and self.free_slots(now) <= 0 else None
        self.pace.received(job.size)
        self.make_ready(job) if is_ready else self.fetching.add(job)
        return displaced

    def make_ready(self, job: J) -> None:
        self.fetching.discard(job)
        insort(self._ready, (-job.priority, next(self._turns), job))

    def remove_ready(self, jobs: list[J]) -> None:
        if chosen := set(jobs):
            self._ready = [entry for entry in self._ready if entry[2] not in chosen]

    def surplus(self, now: float, sources: int) -> list[J]:
        """Those that were claimed ahead for a handler that has turned out slower.

        Each further source may have filled the last slot too, and those stay.
        """
        count = -self.free_slots(now) - (sources - 1) if self._prefetch is None else 0
        return [
            job
            for job in (self.ready[-count:] if count > 0 else ())
            if job.size <= LARGEST_AHEAD
            and job.can_be_handed_back
            and now - job.ready_at > _SURPLUS_SECONDS
        ]

    def spill(self, now: float) -> list[J]:
        """Those that have waited long enough for their session's replica. They must be removed."""
        waiting = self.ready if self._running == self._concurrency else ()
        overdue = [
            job
            for job in waiting
            if job.came_by_affinity and job.can_be_handed_back
            if now - job.ready_at > AFFINITY_SECONDS
        ]
        if overdue:
            self._shut_slots, self._shut_until = len(overdue), now + _YIELD_SECONDS
        return overdue

    def next_batch(self, now: float) -> list[J]:
        """To start now, if any is."""
        self.due = math.inf
        if not self._ready or self._running == self._concurrency:
            return []
        first = self._ready[0][2]
        if self._suspect and now < self._suspect_since + ISOLATION_SECONDS:
            return []
        if first.is_suspect and not self._suspect:
            if self._running and now < first.ready_at + ISOLATION_SECONDS:
                return []
            self._suspect, self._suspect_since = first, now
            return self._start([first], now)
        others = (job for _, _, job in self._ready if not job.is_suspect)
        batch = list(itertools.islice(others, self._batch_size))
        if 0 < len(batch) < self._batch_size:
            due = min(job.ready_at for job in batch) + self._batch_wait
            if now < due:
                self.due = due
                return []
        return self._start(batch, now) if batch else []

    def finished(self, batch: list[J], seconds: float) -> None:
        self._running, self._shut_until = self._running - 1, 0.0
        self.executing.difference_update(batch)
        self.pace.executed(seconds)
        if batch[0] is self._suspect:
            self._suspect = None

    def _start(self, batch: list[J], now: float) -> list[J]:
        if self._ready[len(batch) - 1][2] is batch[-1]:
            del self._ready[: len(batch)]
        else:
            self.remove_ready(batch)
        self.executing.update(batch)
        self._running, self._started_at = self._running + 1, now
        return batch

    def _displaceable(self) -> J | None:
        last = self._ready[-1][2] if self._ready else None
        return last if last and last.can_be_handed_back else None

    def _interval(self, now: float) -> float:
        is_stalled = self._running == self._concurrency
        return self.pace.interval(now - self._started_at if is_stalled else 0.0)

    def _free(self, interval: float, now: float) -> int:
        ahead = self._prefetch
        if ahead is None:
            ahead = max(self._batch_size, self.pace.ahead(interval))
        free = self._concurrency * self._batch_size + ahead - len(self)
        if self.fetching and not self._ready and self._running < self._concurrency:
            stalled = sum(now - job.ready_at >= self._fetching_seconds for job in self.fetching)
            free += min(stalled, _MOST_FETCHING)
        return free - self._shut_slots * (now < self._shut_until)
