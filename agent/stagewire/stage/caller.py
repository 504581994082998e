"""Submitting requests, from threads or from asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import threading
import time
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from stagewire import core
from stagewire.core import DEFAULT_TIMEOUT, Driver, brief, run, seconds
from stagewire.errors import AgentUnavailable, StagewireError, StreamAborted, Timeout, UnknownEdge
from stagewire.stage.branches import Branch, first_branch
from stagewire.stage.calls import AsyncCall, Call
from stagewire.stage.edges import edges_of
from stagewire.stage.graph import graph_of
from stagewire.stage.in_flight import InFlight, InFlightRequest
from stagewire.stage.notes import Origin
from stagewire.stage.snapshots import snapshot_chunks
from stagewire.wire import Wire

DEFAULT_DEADLINE = 300.0
_WHOLE = Branch()


class _BaseCaller:
    """The operations, written once for both."""

    def __init__(
        self,
        *,
        to: str | None = None,
        sources: Sequence[str] | None = None,
        gather: bool = True,
        max_requests: int = 256,
        wire: Wire | None = None,
    ) -> None:
        """Requests go `to` the one outbound edge, and results come from the `sources`.

        Without `gather`, a request that is answered by a second branch fails.
        """
        if max_requests < 1:
            raise ValueError("max_requests must be 1 or more")
        self._owns_wire, self._wire = wire is None, wire or Wire(None, None)
        self._to, self._gather, self._max_requests = to, gather, max_requests
        self._sources = [sources] if isinstance(sources, str) else list(sources or ())
        self._outbound: tuple[str, ...] = ()
        self._unread: tuple[str, ...] = ()
        self._is_closed = False
        self._starting = threading.Lock()
        self._in_flight: InFlight | None = None
        core.reset_after_fork(self)
        self._connect_at_once()

    def after_fork(self) -> None:
        if self._in_flight:
            self._in_flight.abandon()
        self._starting, self._in_flight = threading.Lock(), None

    def _connect_at_once(self) -> None:
        run(self._connect(self._wire.client.blocking))

    async def _connect(self, io: Driver) -> InFlight:
        """Connect, and start receiving replies. Each process does so once."""
        if not self._wire.stage:
            await self._wire.operations.connect(io, DEFAULT_TIMEOUT)
        in_flight = self._start()
        await self._wire.client.events.wait_until_ready(io, DEFAULT_TIMEOUT)
        return in_flight

    def _start(self) -> InFlight:
        wire = self._wire
        inbound = list(edges_of(wire.client.welcome, "receiver"))
        sources = self._sources or inbound
        if not sources or set(sources) - set(inbound):
            raise UnknownEdge(
                f"stage {wire.stage} receives from {inbound}; add an edge for results"
                " to come back by"
            )
        with self._starting:
            if self._is_closed:
                raise AgentUnavailable("the caller is closed")
            if self._in_flight is None:
                self._outbound = tuple(edges_of(wire.client.welcome, "sender"))
                self._unread = tuple(stage for stage in inbound if stage not in sources)
                self._in_flight = InFlight(wire, self._outbound, sources, self._max_requests)
            return self._in_flight

    async def _submit(
        self,
        io: Driver,
        payload: Any,
        chunks: Any,
        id_: str | None,
        timeout: float | None,
        wait: float | None,
        merge: bool,
        to: str | None,
    ) -> tuple[InFlight, InFlightRequest]:
        _check_input(payload, chunks)
        in_flight = self._in_flight or await self._connect(io)
        stage, request = (
            self._destination(to),
            self._request(in_flight, id_, seconds(timeout), merge),
        )
        give_up = request.began + min(request.timeout, seconds(wait))
        if isinstance(chunks, Iterable):
            chunks = await io.offload(snapshot_chunks, chunks)
        if not await in_flight.slots.acquire(io, give_up - time.monotonic()):
            raise Timeout(
                f"request {request.origin.id!r} was not admitted, as {self._max_requests} are in"
                " progress; raise max_requests, or add replicas"
            )
        in_flight.add(request)
        try:
            branch = await self._first_branch(io, stage)
            if chunks is None:
                left = max(0.0, give_up - time.monotonic())
                await request.outputs.send_last(io, stage, payload, branch, left)
            else:
                _Feeder(in_flight, request, stage, branch).start(self._wire, chunks)
        except BaseException as error:
            in_flight.cancel(request, error)
            raise
        return in_flight, request

    async def _close(self, io: Driver, timeout: float | None) -> list[str]:
        with self._starting:
            self._is_closed = True
        stuck = await self._in_flight.close(io, seconds(timeout)) if self._in_flight else []
        if self._owns_wire:
            await self._wire.operations.close(io, 0)
        return stuck

    def _destination(self, to: str | None) -> str:
        stages = [named] if (named := to or self._to) else self._outbound
        if len(stages) != 1 or stages[0] not in self._outbound:
            outbound = list(self._outbound)
            raise UnknownEdge(f"stage {self._wire.stage} sends to {outbound}; name one as `to`")
        return stages[0]

    def _request(
        self, in_flight: InFlight, id_: str | None, timeout: float, merge: bool
    ) -> InFlightRequest:
        origin = Origin(
            id=core.user_key(id_) if id_ else os.urandom(8).hex(),
            caller=self._wire.stage,
            token=core.new_token(),
            reply_to=in_flight.reply_to,
            deadline=time.time() + timeout if timeout < math.inf else None,
            unread=self._unread,
        )
        return InFlightRequest(self._wire, origin, timeout, merge, self._gather)

    async def _first_branch(self, io: Driver, stage: str) -> Branch:
        if len(self._outbound) == 1:
            return _WHOLE
        topology = await self._wire.client.events.current_topology(io)
        return first_branch(
            graph_of(topology, self._wire.stage, self._unread), self._outbound, stage
        )


class Caller(_BaseCaller):
    """Threads may share it, and forked children may use it."""

    def submit(
        self,
        payload: Any = None,
        *,
        chunks: Iterable[Any] | None = None,
        id: str | None = None,
        timeout: float | None = DEFAULT_DEADLINE,
        wait: float | None = None,
        merge: bool = False,
        to: str | None = None,
    ) -> Call:
        """Send `payload`, or stream `chunks` from a thread. `timeout` bounds the whole request.

        It waits up to `wait` for a place among `max_requests`, and for room. With `merge`, results
        that have gathered since the last was read come as one.
        """
        if not (chunks is None or isinstance(chunks, Iterable)):
            raise TypeError(f"`chunks` must be iterable, and a {type(chunks).__name__} is not")
        io = self._wire.client.blocking
        in_flight, request = run(self._submit(io, payload, chunks, id, timeout, wait, merge, to))
        return Call(request.origin.id, request.results, partial(in_flight.cancel, request))

    def close(self, timeout: float | None = 5.0) -> list[str]:
        """Wait for the requests in progress, and cancel and name those that do not end in time."""
        return run(self._close(self._wire.client.blocking, timeout))

    def __enter__(self) -> Caller:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncCaller(_BaseCaller):
    """The same for asyncio. One that is made on a running loop connects in the background."""

    async def submit(
        self,
        payload: Any = None,
        *,
        chunks: AsyncIterable[Any] | Iterable[Any] | None = None,
        id: str | None = None,
        timeout: float | None = DEFAULT_DEADLINE,
        wait: float | None = None,
        merge: bool = False,
        to: str | None = None,
    ) -> AsyncCall:
        io = self._wire.client.on_loop()
        in_flight, request = await self._submit(io, payload, chunks, id, timeout, wait, merge, to)
        cancel = partial(in_flight.cancel, request)
        return AsyncCall(request.origin.id, request.results, cancel, self._wire.client)

    async def close(self, timeout: float | None = 5.0) -> list[str]:
        return await self._close(self._wire.client.on_loop(), timeout)

    async def __aenter__(self) -> AsyncCaller:
        await self._connect(self._wire.client.on_loop())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _connect_at_once(self) -> None:
        if not core.is_on_event_loop():
            super()._connect_at_once()
        elif self._wire.stage:
            self._start()
        else:
            self._connecting = asyncio.ensure_future(self._try_to_connect())

    async def _try_to_connect(self) -> None:
        with contextlib.suppress(StagewireError):  # `submit` tries again, and raises it
            await self._connect(self._wire.client.on_loop())


class _Feeder:
    """Sends a request's input as a stream: from a thread, or a task if the chunks are async."""

    _tasks: ClassVar[set[asyncio.Future[None]]] = set()

    def __init__(
        self, in_flight: InFlight, request: InFlightRequest, stage: str, branch: Branch
    ) -> None:
        self._in_flight, self._request, self._stage, self._branch = (
            in_flight,
            request,
            stage,
            branch,
        )

    def start(self, wire: Wire, chunks: Any) -> None:
        if isinstance(chunks, Iterable):
            feeding = self._feed(wire.client.blocking, _as_async(chunks))
            threading.Thread(target=run, args=(feeding,), daemon=True).start()
        else:
            self._tasks.add(
                task := asyncio.ensure_future(self._feed(wire.client.on_loop(), chunks))
            )
            task.add_done_callback(self._tasks.discard)

    async def _feed(self, io: Driver, chunks: AsyncIterable[Any]) -> None:
        request, outputs = self._request, self._request.outputs
        try:
            async for chunk in chunks:
                if request.results.ended or not await self._send(io, chunk):
                    outputs.abort("the request has ended")
                    return
            with contextlib.suppress(StreamAborted):
                if outputs.sent_to:
                    await outputs.end_stream(io, self._stage)
                else:
                    await outputs.send_empty(io, self._stage, self._branch)
        except UnknownEdge as error:
            self._in_flight.end(request, error)
        except Exception as error:  # noqa: BLE001  (the call raises it)
            self._in_flight.cancel(request, f"its input failed with {brief(error)}")

    async def _send(self, io: Driver, chunk: object) -> bool:
        """False if no more are wanted. A stage that stops reading says why in its reply."""
        try:
            await self._request.outputs.send_chunk(io, self._stage, chunk, self._branch)
        except StreamAborted:
            return False
        return True


async def _as_async(chunks: Iterable[Any]) -> AsyncIterable[Any]:
    for chunk in chunks:
        yield chunk


def _check_input(payload: Any, chunks: object) -> None:
    if chunks is not None and payload is not None:
        raise ValueError(
            "submit takes a payload or chunks, and not both; to send both, make the payload the"
            " first chunk: chunks=itertools.chain([payload], chunks)"
        )
    if isinstance(chunks, Mapping):
        raise TypeError("a dict as `chunks` would send only its keys; pass it as the payload")
