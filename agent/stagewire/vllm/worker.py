"""A worker's puts and gets. They run on the wire's progress thread, never on the engine's.

On a device, they run on a stream of their own, once the work that was queued before them is done.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import torch

from stagewire.aio import AsyncWire
from stagewire.codec.pages import Pages
from stagewire.core import Driver, Transfer
from stagewire.errors import StagewireError
from stagewire.vllm.cache import Group
from stagewire.vllm.jobs import Job, Miss, Send
from stagewire.vllm.params import Rank
from stagewire.wire import Wire

log = logging.getLogger("vllm.stagewire")

ROOM_SECONDS = 30.0  # for a put, while the pool is full of what decode is reading
ARRIVAL_SECONDS = 60.0  # for a get; it ends sooner whenever an agent knows that nothing will come


class Worker:
    def __init__(self, wire: Wire, groups: Sequence[Group], rank: Rank) -> None:
        self._wire, self._groups, self._rank = wire, groups, rank
        self._aborted: dict[str, Future[None]] = {}  # for each receive in progress
        self._sent: SimpleQueue[tuple[str, Miss | None]] = SimpleQueue()
        self._received: SimpleQueue[tuple[str, Miss | None]] = SimpleQueue()
        # Eviction takes the oldest puts, so it spoils the fewest requests if theirs lie together.
        self._starting_puts = asyncio.Lock()
        tensor = groups[0].stacks[0]
        self._backend = None if tensor.is_cpu else getattr(torch, tensor.device.type)
        # From torch's other pool than the engine's own, or the two could be one stream.
        self._stream = self._backend and self._backend.Stream(tensor.device, priority=-1)
        wire.client.prepare_for(tensor)

    # On the engine's thread

    def send(self, stage: str, jobs: Sequence[Send]) -> None:
        self._start([partial(self._send, stage, job) for job in jobs])

    def receive(self, stage: str, jobs: Sequence[Job]) -> None:
        self._aborted |= {job.request_id: Future() for job in jobs}
        self._start([partial(self._receive, stage, j, self._aborted[j.request_id]) for j in jobs])

    def abort(self, request_ids: Collection[str]) -> None:
        """Their receives still end in `take_received`, once nothing more can be written."""
        for request_id in self._aborted.keys() & request_ids:
            self._aborted.pop(request_id).set_result(None)

    def take_sent(self) -> dict[str, Miss | None]:
        """The requests whose blocks are no longer read."""
        return dict(self._sent.get() for _ in range(self._sent.qsize()))

    def take_received(self) -> dict[str, Miss | None]:
        ended = dict(self._received.get() for _ in range(self._received.qsize()))
        for request_id in ended:
            self._aborted.pop(request_id, None)
        return ended

    def _start(self, jobs: Sequence[Callable[[Driver], Awaitable[None]]]) -> None:
        if not jobs:
            return
        backend = self._backend
        queued = backend and backend.current_stream().record_event()

        async def run(io: Driver) -> None:
            if queued:
                await io.offload(queued.synchronize)
            await asyncio.gather(*(job(io) for job in jobs))

        with backend.stream(self._stream) if backend else contextlib.nullcontext():
            self._wire.client.spawn(run)

    # On the progress thread

    async def _send(self, stage: str, job: Send, io: Driver) -> None:
        transfers: dict[str, Transfer] = {}
        parts = sorted(self._parts(job), key=lambda part: self._is_partial(job, part[1]))
        uncleared = {number for number in job.blocks if self._is_partial(job, number)}
        try:
            async with self._starting_puts:
                for key, number, pages in parts:
                    if number in uncleared:
                        uncleared.remove(number)
                        group = self._groups[job.params.chunks[number].group]
                        used = job.tokens % group.block_size
                        await io.offload(group.clear, job.blocks[number][-1], used)
                    transfers[key] = self._wire.start_put(
                        stage, key, pages, ROOM_SECONDS, evictable=True
                    )
            error = await _first_error(transfers.values())
        except Exception as raised:  # noqa: BLE001  (decode is told, and the blocks are freed)
            error = raised
        await _end(transfers.values())
        self._sent.put((job.request_id, Miss.of(error) if error else None))
        if error:
            log.warning("the KV cache of %s was not sent: %s", job.request_id, error)
            with contextlib.suppress(StagewireError):
                wire = AsyncWire(self._wire)
                await asyncio.gather(*(wire.fail(stage, key, error) for key, _, _ in parts))

    async def _receive(self, stage: str, job: Job, aborted: Future[None], io: Driver) -> None:
        transfers: dict[str, Transfer] = {}
        try:
            for key, _, pages in self._parts(job):
                transfers[key] = self._wire.start_get(
                    stage, key, ARRIVAL_SECONDS, into=pages, sender=job.params.sender
                )
            aborted.add_done_callback(lambda _: [each.cancel() for each in transfers.values()])
            error = await _first_error(transfers.values())
        except Exception as raised:  # noqa: BLE001  (the prompt is computed here instead)
            error = raised
        await _end(transfers.values())
        self._received.put((job.request_id, Miss.of(error) if error else None))
        if error:
            unread = [
                key for key, each in transfers.items() if each.cancelled() or each.exception()
            ]
            await decline(self._wire, stage, unread)

    def _parts(self, job: Job) -> Iterator[tuple[str, int, Pages]]:
        """This rank's: each one's key, its chunk's index, and its pages."""
        params, rank = job.params, self._rank
        for number, blocks in job.blocks.items():
            group = self._groups[params.chunks[number].group]
            for shard in rank.shards(params.shards):
                pages = group.pages(blocks, rank, shard, params.shards)
                yield params.key(number, shard), number, pages

    def _is_partial(self, job: Send, number: int) -> bool:
        """Whether the chunk ends in a block that the request has not filled."""
        chunk = job.params.chunks[number]
        return chunk.end * self._groups[chunk.group].block_size > job.tokens


async def decline(wire: Wire, stage: str, keys: Collection[str]) -> None:
    """Have prefill free these, now or when it puts them."""
    on_loop = AsyncWire(wire)
    with contextlib.suppress(StagewireError):  # then they are evicted, or expire
        await asyncio.gather(*(on_loop.decline(stage, key, ttl=ARRIVAL_SECONDS) for key in keys))


async def _first_error(transfers: Collection[Transfer]) -> BaseException | None:
    """Wait until all have ended, or one has failed. Raises nothing."""
    try:
        await asyncio.gather(*map(asyncio.wrap_future, transfers))
    except asyncio.CancelledError:
        return StagewireError("its request was aborted")
    except Exception as error:  # noqa: BLE001
        return error
    return None


async def _end(transfers: Collection[Transfer]) -> None:
    """Cancel them, and wait for any that is in the middle of its copy."""
    copying = [each for each in transfers if not each.done() and not each.cancel()]
    await asyncio.gather(*copying, return_exceptions=True)
