"""The requests that a caller has in progress, from their admission to their last result.

Results are drained on a thread of the caller's own, whether or not anyone reads them. So a program
that is stuck in `submit` never holds up the stage that would make room for it.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from functools import partial
from typing import Any

from stagewire.client.arguments import seconds, user_key
from stagewire.client.wording import brief
from stagewire.errors import AgentUnavailable, StagewireError, StreamAborted, Timeout, UnknownEdge
from stagewire.protocol.keys import REPLICA_EDGE, request_key
from stagewire.protocol.local import Load, Notice, Notify
from stagewire.stage.admission import Admission
from stagewire.stage.branches import Branch, first_branch
from stagewire.stage.calls import Results
from stagewire.stage.graph import graph_of
from stagewire.stage.job import EDGES_SECONDS
from stagewire.stage.notes import Note
from stagewire.stage.outputs import Outputs
from stagewire.stage.replies import Replies
from stagewire.wire import Wire, connect


class Flight:
    """One request in progress."""

    def __init__(
        self, wire: Wire, id_: str | None, timeout: float, merge: bool, unread: tuple[str, ...]
    ) -> None:
        self.id = user_key(id_) if id_ else os.urandom(8).hex()
        self.key = request_key(self.id, os.urandom(8).hex())
        self.timeout = timeout
        deadline = time.time() + timeout if timeout < math.inf else None
        origin = Note(wire.stage, wire.post.start(), deadline, 0.0, unread=unread)
        self.outputs = Outputs(wire, self.key, origin, tuple)
        self.began = time.monotonic()
        self.results = Results(merge)
        self.draining: futures.Future[None] | None = None


class Front:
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
        self._owns_wire = wire is None
        self._wire = wire = wire or connect()
        figures = wire.figures()
        self._outbound = [stage for stage in figures.outbound if stage != REPLICA_EDGE]
        inbound = [stage for stage in figures.inbound if stage != REPLICA_EDGE]
        self._sources = [sources] if isinstance(sources, str) else list(sources or inbound)
        if not self._sources or set(self._sources) - set(inbound):
            raise UnknownEdge(
                f"stage {wire.stage} receives from {inbound}; add an edge for results"
                " to come back by"
            )
        self._unread = tuple(stage for stage in inbound if stage not in self._sources)
        self._gather = gather
        self._to = to
        self._max_requests = max_requests
        self._admission = Admission(max_requests)
        self._flights: dict[Flight, futures.Future[None]] = {}  # each done when it has ended
        self._closed = False
        wire.post.start()
        with contextlib.suppress(StagewireError):
            wire.ends.report(Load("caller", 0, 0, results_from=tuple(self._sources)), 0.0)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="stagewire-caller", daemon=True).start()

    def _flight(
        self, payload: Any, chunks: object, id_: str | None, timeout: float | None, merge: bool
    ) -> Flight:
        if chunks is not None and payload is not None:
            raise ValueError(
                "submit takes a payload or chunks, and not both; to send both, make the payload the"
                " first chunk: chunks=itertools.chain([payload], chunks)"
            )
        if isinstance(chunks, Mapping):
            raise TypeError("a dict as `chunks` would send only its keys; pass it as the payload")
        return Flight(self._wire, id_, seconds(timeout), merge, self._unread)

    def _destination(self, to: str | None) -> str:
        stages = [named] if (named := to or self._to) else self._outbound
        if len(stages) != 1 or stages[0] not in self._outbound:
            raise UnknownEdge(
                f"stage {self._wire.stage} sends to {self._outbound}; name one as `to`"
            )
        return stages[0]

    def _branch(self, stage: str) -> Branch:
        if len(self._outbound) == 1:
            return Branch()
        graph = graph_of(self._wire.post.topology(EDGES_SECONDS), self._wire.stage, self._unread)
        return first_branch(graph, tuple(self._outbound), stage)

    def _patience(self, flight: Flight, wait: float | None) -> float:
        left = max(0.0, flight.began + seconds(wait) - time.monotonic())
        return min(flight.outputs.time_left, left, threading.TIMEOUT_MAX)

    def _not_admitted(self, flight: Flight) -> Timeout:
        return Timeout(
            f"request {flight.id!r} was not admitted, as {self._max_requests} are in progress;"
            " raise max_requests, or add replicas"
        )

    def _launch(self, flight: Flight) -> None:
        """It has a place."""
        if self._closed:
            self._admission.leave()
            raise AgentUnavailable("the caller is closed")
        self._flights[flight] = futures.Future()
        self._wire.post.on_dropped[flight.key] = partial(self._dropped, flight)
        flight.draining = asyncio.run_coroutine_threadsafe(self._drain(flight), self._loop)

    def _send(self, flight: Flight, stage: str, payload: Any, wait: float | None) -> None:
        flight.outputs.patience = self._patience(flight, wait)
        try:
            flight.outputs.last(stage, payload, self._branch(stage))
        except BaseException as error:
            self._cancel(flight, error)
            raise

    def _feed(self, flight: Flight, stage: str, chunks: Iterable[Any]) -> None:
        try:
            for chunk in chunks:
                if not self._send_chunk(flight, stage, chunk):
                    return
            self._end_input(flight, stage)
        except Exception as error:  # noqa: BLE001  (the call raises it)
            self._input_failed(flight, error)

    def _send_chunk(self, flight: Flight, stage: str, chunk: object) -> bool:
        """False if no more are wanted. A stage that stops reading says why in its reply."""
        if flight.results.ended:
            return False
        try:
            flight.outputs.chunk(stage, chunk, self._branch(stage))
        except StreamAborted:
            return False
        return True

    def _end_input(self, flight: Flight, stage: str) -> None:
        with contextlib.suppress(StreamAborted):
            if flight.outputs.sent_to:
                flight.outputs.end(stage)
            else:
                flight.outputs.last(stage, None, self._branch(stage), empty=True)

    def _input_failed(self, flight: Flight, error: Exception) -> None:
        if isinstance(error, UnknownEdge):
            self._end(flight, error)
        else:
            self._cancel(flight, f"its input failed with {brief(error)}")

    def _cancel(self, flight: Flight, reason: object) -> None:
        self._end(flight, StreamAborted(f"request {flight.id!r} was cancelled: {brief(reason)}"))

    def _dropped(self, flight: Flight, notice: Notice) -> None:
        edge = f"{self._wire.stage} -> {notice.stage}"
        self._end(flight, UnknownEdge(f"request {flight.id!r} on edge {edge}: {notice.reason}"))

    def _end(self, flight: Flight, error: StagewireError | None) -> None:
        if not flight.results.end(error):
            return
        self._wire.post.on_dropped.pop(flight.key, None)
        flight.outputs.abort("the request has ended")
        if error and flight.draining:
            flight.draining.cancel()
        if error:
            notice = Notice(flight.key, brief(str(error)), request=True)
            for stage in self._outbound:
                self._wire.post.tell(Notify(stage, notice))
            for stage in self._sources:
                self._wire.post.tell(Notify(stage, notice, upstream=True))
        self._admission.leave()
        self._flights.pop(flight).set_result(None)

    async def _drain(self, flight: Flight) -> None:
        late = Timeout(f"request {flight.id!r} did not end within {flight.timeout:g}s")
        left = min(flight.outputs.time_left, threading.TIMEOUT_MAX)
        timer = self._loop.call_later(left, self._end, flight, late)
        try:
            await Replies(self._wire, flight.key, flight.results, self._gather).collect(
                self._sources
            )
        except StagewireError as error:
            self._end(flight, error)
        else:
            self._end(flight, None)
        finally:
            timer.cancel()

    def _close(self, timeout: float | None) -> list[str]:
        self._closed = True
        futures.wait(list(self._flights.values()), min(seconds(timeout), threading.TIMEOUT_MAX))
        for flight in (stuck := list(self._flights)):
            self._cancel(flight, "its caller was closed")
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.stop)
        if self._owns_wire:
            self._wire.close(timeout=0)
        return [flight.id for flight in stuck]

    def _run_loop(self) -> None:
        self._loop.run_forever()
        for task in (left := asyncio.all_tasks(self._loop)):
            task.cancel()
        if left:
            self._loop.run_until_complete(asyncio.wait(left))
        self._loop.close()
