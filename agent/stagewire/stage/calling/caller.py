"""Submitting requests, from threads or from asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import math
import operator
import threading
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from stagewire import core
from stagewire.core import DEFAULT_TIMEOUT, Driver, run, seconds
from stagewire.errors import AgentUnavailable, StagewireError, UnknownEdge
from stagewire.protocol.local import CancelById, Done
from stagewire.stage import tracing
from stagewire.stage.branches import Branch
from stagewire.stage.calling.admission import Admission
from stagewire.stage.calling.attempts import InFlightRequest
from stagewire.stage.calling.calls import AsyncCall, Call
from stagewire.stage.calling.feeding import start_feeding
from stagewire.stage.calling.in_flight import InFlight
from stagewire.stage.calling.options import Options
from stagewire.stage.calling.progress import ProgressReceiver
from stagewire.stage.calling.request_input import RequestInput
from stagewire.stage.copies import snapshot_chunks
from stagewire.stage.edges import asked_in, edges_of
from stagewire.stage.forks import first_branches
from stagewire.stage.graph import graph_of
from stagewire.stage.notes import Origin
from stagewire.stage.to import To, named_outputs
from stagewire.wire import Wire

DEFAULT_DEADLINE = 300.0
_CANCEL_SECONDS = 1.0  # for the other replicas to hear of a cancellation over the edges' links
_CANCELLED = "its caller cancelled it"
_ONLY_BRANCH = Branch()


class _BaseCaller:
    """The operations, written once for both."""

    def __init__(
        self,
        *,
        to: str | Sequence[str] | None = None,
        sources: Sequence[str] | None = None,
        gather: bool = True,
        max_requests: int = 256,
        max_waiting: int = 1024,
        replays: int = 5,
        wire: Wire | None = None,
    ) -> None:
        """Requests go `to` the one outbound edge, and results come from the `sources`.

        Without `gather`, a request that is answered by a second branch fails. `max_requests` may be
        in progress, and `max_waiting` more may wait for a place. A request that is lost is sent
        again, up to `replays` times with no result in between.
        """
        if min(map(operator.index, (max_requests - 1, max_waiting, replays))) < 0:
            raise ValueError(
                "max_requests must be 1 or more, and max_waiting and replays 0 or more"
            )
        self._owns_wire, self._wire = wire is None, wire or Wire(None, None)
        self._to, self._gather, self._replays = to, gather, replays
        self._limits = max_requests, max_waiting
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
                admission = Admission(*self._limits)
                self._in_flight = InFlight(wire, self._outbound, sources, admission, self._replays)
            return self._in_flight

    async def _submit(
        self, io: Driver, payload: Any, chunks: Any, options: Options
    ) -> tuple[InFlight, InFlightRequest]:
        _check_input(payload, chunks)
        in_flight = self._in_flight or await self._connect(io)
        outputs = self._outputs(payload, options.to)
        request = self._request(in_flight, outputs, options, is_stream=chunks is not None)
        if options.on_progress is not None:
            request.results.progress = ProgressReceiver(self._wire.client, io, options.on_progress)
        try:
            give_up = request.attempt.began + min(request.timeout, seconds(options.wait))
            if isinstance(chunks, Iterable):
                chunks = await io.offload(snapshot_chunks, chunks)
            await in_flight.admit(io, request, give_up - time.monotonic())
            if chunks is None:
                values = [each.value for each in outputs]
                await request.input.send_whole(io, request.attempt, values, give_up)
            else:
                start_feeding(self._wire.client, in_flight, request, chunks)
        except BaseException as error:
            in_flight.cancel(request, error)
            raise
        return in_flight, request

    async def _cancel(self, io: Driver, id_: str, reason: object) -> None:
        if self._in_flight is None:
            await self._connect(io)
        request = CancelById(core.user_key(id_), core.brief(reason))
        await io.call(request, _CANCEL_SECONDS, Done)

    def _cancel_own(self, id_: str, reason: object) -> None:
        if self._is_closed:
            raise AgentUnavailable("the caller is closed")
        key = core.user_key(id_)
        if self._in_flight:
            self._in_flight.cancel_by_id(key, reason, math.inf)

    async def _close(self, io: Driver, timeout: float | None) -> list[str]:
        with self._starting:
            self._is_closed = True
        stuck = await self._in_flight.close(io, seconds(timeout)) if self._in_flight else []
        if self._owns_wire:
            await self._wire.operations.close(io, 0)
        return stuck

    def _outputs(self, payload: Any, to: str | Sequence[str] | None) -> list[To]:
        first = payload[0] if isinstance(payload, (list, tuple)) and payload else payload
        if (outputs := named_outputs(payload) if isinstance(first, To) else None) is None:
            named = self._to if to is None or to == "" else to
            only = self._outbound if len(self._outbound) == 1 else ()
            stages = only if named in (None, "") else [named] if isinstance(named, str) else named
            outputs = [To(stage, payload) for stage in stages or ()]
        elif to is not None:
            raise ValueError("the payload names its stages with To; leave out `to`")
        stages = [each.stage for each in outputs]
        if not stages or not all(map(self._outbound.__contains__, stages)):
            outbound, asked = list(self._outbound), f", and not to {stages}" * bool(stages)
            raise UnknownEdge(
                f"stage {self._wire.stage} sends to {outbound}{asked}; name one as `to`, or several"
            )
        if len(stages) > 1 and len({*stages}) < len(stages):
            raise ValueError(f"a request goes to a stage once, and this one names {stages}")
        return outputs

    async def _plan(
        self, io: Driver, stages: tuple[str, ...], on_all: tuple[str, ...]
    ) -> Mapping[str, Branch]:
        if len(self._outbound) == 1 and not on_all:
            return {stages[0]: _ONLY_BRANCH}
        topology = await self._wire.client.events.current_topology(io)
        counts = tuple((stage, asked_in(topology, stage).count) for stage in on_all)
        graph = graph_of(topology, self._wire.stage, self._unread)
        return first_branches(graph, self._outbound, stages, counts)

    def _request(
        self, in_flight: InFlight, outputs: list[To], options: Options, is_stream: bool
    ) -> InFlightRequest:
        input_ = RequestInput(outputs, self._plan, is_stream, is_kept=self._replays > 0)
        timeout, context = seconds(options.timeout), options.context(self._wire.client.token)
        origin = Origin(
            id=options.request_id(),
            caller=self._wire.stage,
            token=core.new_token(),
            reply_to=in_flight.reply_to,
            deadline=time.monotonic() + timeout if timeout < math.inf else None,
            unread=self._unread,
            priority=options.checked_priority(),
            affinity=options.affinity_hash(),
        )
        span = None
        if tracing.is_active():
            span = tracing.Span(
                f"call {', '.join(input_.stages)}", "CLIENT", {"request.id": origin.id}
            )
            context = replace(context, trace=span.carrier)
        request = InFlightRequest(
            self._wire, origin, context, input_, timeout, options.merge, self._gather
        )
        request.span = span
        return request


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
        to: str | Sequence[str] | None = None,
        priority: int = 0,
        affinity: str | bytes | int | None = None,
        metadata: Mapping[str, Any] | None = None,
        resume: bool = False,
        on_progress: Callable[[Any], object] | None = None,
    ) -> Call:
        """Send `payload`, or stream `chunks` from a thread. `timeout` bounds the whole request.

        It waits up to `wait` for a place among `max_requests`, and for room. With `merge`, results
        that have gathered since the last was read come as one.

        At every stage, a higher `priority` goes first, requests with the same `affinity` go to the
        same replica while that has room, and the handler can read `metadata`. With `resume`, a
        request that is lost is replayed even after results have come.

        `to` may name several stages. A payload that is a `To`, or a list of them, names its own.
        `on_progress` gets what handlers pass to `request.progress`, on a thread of its own.
        """
        if not (chunks is None or isinstance(chunks, Iterable)):
            raise TypeError(f"`chunks` must be iterable, and a {type(chunks).__name__} is not")
        options = Options(
            id, timeout, wait, merge, to, priority, affinity, metadata, resume, on_progress
        )
        client = self._wire.client
        in_flight, request = run(self._submit(client.blocking, payload, chunks, options))
        return Call(request.id, request.results, partial(in_flight.cancel, request), client)

    def cancel(self, id: str, reason: object = _CANCELLED) -> None:
        """Cancel every request that has this id, whichever replica of this stage submitted it.

        A request that is submitted after it has returned is left alone.
        """
        self._cancel_own(id, reason)
        run(self._cancel(self._wire.client.blocking, id, reason))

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
        to: str | Sequence[str] | None = None,
        priority: int = 0,
        affinity: str | bytes | int | None = None,
        metadata: Mapping[str, Any] | None = None,
        resume: bool = False,
        on_progress: Callable[[Any], object] | None = None,
    ) -> AsyncCall:
        options = Options(
            id, timeout, wait, merge, to, priority, affinity, metadata, resume, on_progress
        )
        client = self._wire.client
        in_flight, request = await self._submit(client.on_loop(), payload, chunks, options)
        return AsyncCall(request.id, request.results, partial(in_flight.cancel, request), client)

    def cancel(self, id: str, reason: object = _CANCELLED) -> Awaitable[None]:
        """It begins at once. Await it to wait until the other replicas have heard."""
        self._cancel_own(id, reason)
        self._cancelling.add(
            task := asyncio.ensure_future(self._cancel(self._wire.client.on_loop(), id, reason))
        )
        task.add_done_callback(self._cancelling.discard)
        return asyncio.shield(task)

    async def close(self, timeout: float | None = 5.0) -> list[str]:
        return await self._close(self._wire.client.on_loop(), timeout)

    async def __aenter__(self) -> AsyncCaller:
        await self._connect(self._wire.client.on_loop())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _connect_at_once(self) -> None:
        self._cancelling: set[asyncio.Task[None]] = set()
        if not core.is_on_event_loop():
            super()._connect_at_once()
        elif self._wire.stage:
            self._start()
        else:
            self._connecting = asyncio.ensure_future(self._try_to_connect())

    async def _try_to_connect(self) -> None:
        with contextlib.suppress(StagewireError):  # `submit` tries again, and raises it
            await self._connect(self._wire.client.on_loop())


def _check_input(payload: Any, chunks: object) -> None:
    if chunks is not None and payload is not None:
        raise ValueError(
            "submit takes a payload or chunks, and not both; to send both, make the payload the"
            " first chunk: chunks=itertools.chain([payload], chunks)"
        )
    if isinstance(chunks, Mapping):
        raise TypeError("a dict as `chunks` would send only its keys; pass it as the payload")
