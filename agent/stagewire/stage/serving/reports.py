"""What a worker tells its agent: its load, its counts, and what it has of each request."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection

from stagewire.core import Driver, brief
from stagewire.errors import StagewireError
from stagewire.protocol.figures import BATCH_BOUNDS, LATENCY_BOUNDS, RequestFigures
from stagewire.protocol.local import Load
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.job import Job


class Reporter:
    def __init__(self, config: WorkerConfig) -> None:
        self.name = os.urandom(8).hex()
        self._config = config
        self._lock = threading.Lock()
        self._counts, self._error = RequestFigures(), ""  # since the last report

    def count(self, batch: list[Job]) -> None:
        """They have finished. Any thread may call it."""
        with self._lock:
            counts, started = self._counts, 0
            for job in batch:
                if not (job.has_started or job.error):
                    continue
                counts.requests += 1
                counts.cancelled += not (job.was_completed or job.error)
                counts.retries += job.request.attempt > 1
                if job.error:
                    counts.errors, self._error = counts.errors + 1, job.error
                if job.has_started:
                    started += 1
                    counts.queue_seconds.observe(job.visit.queued, LATENCY_BOUNDS)
                    counts.handler_seconds.observe(job.visit.handler_seconds, LATENCY_BOUNDS)
            if started:
                counts.batch_sizes.observe(started, BATCH_BOUNDS)

    def load(self, jobs: Collection[Job], executing: int, fetching: int) -> Load:
        """With no parts, it ends the worker's entry at the agent."""
        kept = sum(job.is_kept for job in jobs)
        load = Load(
            self.name, len(jobs) - executing, executing, fetching, kept, self._config.sources
        )
        load.is_join, load.has_quorum = self._config.is_join, bool(self._config.quorum)
        return load

    async def send(self, io: Driver, load: Load) -> None:
        """Counts that the agent does not get go with the next."""
        with self._lock:
            counts, self._counts = self._counts, RequestFigures()
            error, self._error = self._error, ""
        load.counts, load.error = counts if counts.requests else None, brief(error)
        with contextlib.suppress(StagewireError):
            await io.ask(load, 0.0)
            return
        with self._lock:
            self._counts += counts
            self._error = self._error or error
