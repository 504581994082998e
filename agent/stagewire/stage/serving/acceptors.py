"""Receiving a worker's requests, and the empty messages of `queues`, on the progress thread."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from stagewire import core
from stagewire.core import Delivery, Driver
from stagewire.errors import EngineUnavailable, StagewireError, UnknownEdge, UnsupportedValue
from stagewire.protocol.address import Address
from stagewire.stage import queues
from stagewire.stage.notes import Origin, read_header
from stagewire.stage.serving import loops
from stagewire.stage.serving.claims import address_of
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.job import Job

if TYPE_CHECKING:
    from stagewire.stage.serving.worker import Worker

log = logging.getLogger("stagewire")

_POLL_SECONDS = 0.05
_RECEIVE_SECONDS = 1.0  # then it looks again at whether the queue is for this worker
_RETRY_SECONDS = 1.0
_COPY_SECONDS = 5.0  # how long an empty message's offer may come after it


class Acceptors:
    def __init__(self, io: Driver, config: WorkerConfig, worker: Worker) -> None:
        self.receivers = {
            stage: core.BatchReceiver(io, stage, None, hold=True) for stage in config.claimed_from
        }
        self._io, self._config, self._worker = io, config, worker
        self._here, self._client = config.wire.stage, config.wire.client

    def loops(self) -> Iterator[Coroutine[Any, Any, None]]:
        """Each runs until it is cancelled."""
        yield from map(self._accept, self.receivers)
        for stage in (inbound := self._config.budgets):
            yield self._pass_on_empties(stage)
            if len(inbound) > 1:
                yield self._accept_leads(stage)

    async def _accept(self, stage: str) -> None:
        until = time.monotonic() + loops.WAIT_SECONDS
        while await self._may_mistake_a_loop() and time.monotonic() < until:
            await self._io.sleep(_POLL_SECONDS)
        while True:
            try:
                await self._accept_some(stage)
            except StagewireError as error:
                await self._note_miss(error)

    async def _accept_some(self, stage: str) -> None:
        found = await self.receivers[stage].receive(self._worker.capacity_for(stage))
        errors = [each for each in found if isinstance(each, StagewireError)]
        jobs = []
        for each in found:
            if isinstance(each, Delivery) and (job := await self._job_for(stage, each)):
                job.dismiss() if job.is_spare_copy else jobs.append(job)
        self._worker.admit(jobs, stage)
        if errors:
            raise errors[0]

    async def _job_for(self, stage: str, delivery: Delivery) -> Job | None:
        try:
            await self._client.events.current_topology(self._io)
            return Job(self._config, stage, delivery)
        except UnsupportedValue as error:
            log.error("skipped %r from %s: %s", delivery.address.key, stage, error)
            delivery.ack()
            return None
        except BaseException:
            delivery.nack()
            raise

    async def _may_mistake_a_loop(self) -> bool:
        topology = await self._client.events.current_topology(self._io)
        return self._config.to is None and loops.may_mistake_a_loop(topology, self._here)

    async def _accept_leads(self, stage: str) -> None:
        """Take the requests of a join whose first source was skipped, or with a quorum all.

        One that finds no slot is left to other replicas once, and then taken beyond the slots.
        """
        config = self._config
        async for job in self._read(stage, queues.LEADS):
            skipped = job.note.branch.skipped(self._here)
            is_any = queues.ANY_SOURCE in skipped and not (
                config.quorum and stage in config.sources
            )
            if not (config.joined and (is_any or skipped.issuperset(config.claimed_from))):
                job.dismiss()
            elif self._worker.free_slots + job.inputs.first.delivery.redelivered > 0:
                self._worker.admit([job])
            else:
                job.dismiss(consumed=False)
                await self._io.sleep(_POLL_SECONDS)
            del job

    async def _pass_on_empties(self, stage: str) -> None:
        async for job in self._read(stage, queues.EMPTY):
            if self._config.joins(stage, job.note):
                job.dismiss()
                continue
            if job.note.is_sent_twice and stage in self._config.unserved:
                await self._io.spawn(self._drop_copy(stage, job.origin))
            await asyncio.wait([self._worker.pass_on(job)])  # which goes on if this is cancelled

    async def _drop_copy(self, stage: str, origin: Origin) -> None:
        """Nothing else takes an empty message's offer from an edge that is not served."""
        with contextlib.suppress(StagewireError):
            found = await core.receive(
                self._io, stage, address_of(origin), _COPY_SECONDS, hold=True
            )
            _, note = read_header(found, stage, self._here)
            found.ack() if note.is_sent_twice else found.nack()

    async def _read(self, stage: str, queue: Address) -> AsyncIterator[Job]:
        """For each message in one of `queues`."""
        await self._client.events.current_topology(self._io)
        while True:
            if self._is_for_another_worker(stage):
                await self._io.sleep(5 * _POLL_SECONDS)
                continue
            try:
                delivery = await core.receive(self._io, stage, queue, _RECEIVE_SECONDS, hold=True)
            except StagewireError as error:
                await self._note_miss(error)
            else:
                if job := await self._job_for(stage, delivery):
                    yield job
                del job

    def _is_for_another_worker(self, stage: str) -> bool:
        """Whether the edge from `stage` is served, but by a Stage with other `sources`."""
        served = self._client.events.topology.roles.requests
        return stage in self._config.unserved and (stage, self._here) in served

    async def _note_miss(self, error: StagewireError) -> None:
        if is_closed := self._client.is_closed:
            self._worker.stop()
        elif not isinstance(error, (TimeoutError, UnknownEdge)):  # a removed edge's pods follow
            log.warning("%s", error)
        is_lasting = is_closed or isinstance(error, (UnknownEdge, EngineUnavailable))
        await self._io.sleep(_RETRY_SECONDS if is_lasting else 0.0)
