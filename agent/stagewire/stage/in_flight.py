"""The requests that a Caller has in progress, from their admission to their last result.

Replies are received on the progress thread, whether or not the program reads them. So a program
that is stuck in `submit` never holds up the stage that would make room for it.
"""

from __future__ import annotations

import contextlib
import heapq
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from stagewire import core
from stagewire.core import Delivery, Driver, brief
from stagewire.errors import AgentUnavailable, StagewireError, StreamAborted, Timeout, UnknownEdge
from stagewire.protocol import local
from stagewire.protocol.address import ReplyTo
from stagewire.stage.calls import Results
from stagewire.stage.notes import Origin, decode_note
from stagewire.stage.outputs import Outputs
from stagewire.stage.replies import ReplyCollector
from stagewire.streams.reader import StreamReader
from stagewire.wire import Wire

_RECEIVES = 4  # at once from each source, so that a large reply does not hold up the others
_RETRY_SECONDS = 0.25


class InFlightRequest:
    def __init__(
        self, wire: Wire, origin: Origin, timeout: float, merge: bool, gather: bool
    ) -> None:
        self.origin, self.timeout = origin, timeout
        self.began = time.monotonic()
        self.outputs = Outputs(wire, origin)
        self.results = Results(merge)
        self.replies = ReplyCollector(origin.id, wire.stage, self.results, gather)
        self.readers: list[Future[None]] = []  # of the replies that are streams


class InFlight(core.Listener):
    """The requests of one Caller, in one process."""

    def __init__(
        self, wire: Wire, outbound: Sequence[str], sources: Sequence[str], max_requests: int
    ) -> None:
        client = self._client = wire.client
        self.reply_to = ReplyTo(client.welcome.uid, client.add_presence())
        self.slots = core.Semaphore(max_requests)
        self._here, self._outbound, self._sources = wire.stage, outbound, sources
        self._lock = threading.RLock()
        self._requests: dict[int, InFlightRequest] = {}  # by token
        self._deadlines: list[tuple[float, int]] = []  # a heap, which may name ended requests
        self._wakes_at = 0.0
        self._wake: Future[None] = Future()  # for a deadline before that
        self._emptied: Future[None] | None = None  # once it is closing
        client.events.subscribe(self)
        self._tasks = [client.spawn(self._report), client.spawn(self._keep_deadlines)]
        for source in [*sources] * _RECEIVES:
            self._tasks.append(client.spawn(partial(self._receive_replies, source=source)))

    def add(self, request: InFlightRequest) -> None:
        """The caller must already hold one of the slots."""
        token, due = request.origin.token, request.began + request.timeout
        with self._lock:
            if self._emptied:
                self.slots.release()
                raise AgentUnavailable("the caller is closed")
            self._requests[token] = request
            if len(self._deadlines) > 2 * len(self._requests) + 64:
                self._deadlines = sorted(
                    each for each in self._deadlines if each[1] in self._requests
                )
            heapq.heappush(self._deadlines, (due, token))
            if due < self._wakes_at:
                self._wakes_at = 0.0
                self._wake.set_result(None)

    def cancel(self, request: InFlightRequest, reason: object) -> None:
        if not request.results.ended:
            cancelled = f"request {request.origin.id!r} was cancelled: {brief(reason)}"
            self.end(request, StreamAborted(cancelled))

    def end(self, request: InFlightRequest, error: StagewireError | None) -> None:
        """With an error, it is cancelled in every stage. Any thread may call it."""
        if not request.results.end(error):
            return
        request.outputs.abort("the request has ended")
        if error:
            notice = local.RequestCancel(request.origin.id, request.origin.token, brief(str(error)))
            for stage in self._outbound:
                self._client.events.tell(local.Notify(stage, notice))
            for stage in self._sources:
                self._client.events.tell(local.Notify(stage, notice, upstream=True))
        for reader in request.readers:
            reader.cancel()
        with self._lock:
            del self._requests[request.origin.token]
            if self._emptied and not self._requests and not self._emptied.done():
                self._emptied.set_result(None)
        self.slots.release()

    async def close(self, io: Driver, timeout: float) -> list[str]:
        """Wait for the requests, and cancel and name those that do not end in time."""
        with self._lock:
            emptied = self._emptied = self._emptied or Future()
            timeout = timeout if self._requests else 0.0
        await io.wait(emptied, timeout)
        for request in (stuck := list(self._requests.values())):
            self.cancel(request, "its caller was closed")
        for task in self._tasks:
            task.cancel()
        self._client.end_presence(self.reply_to.caller)
        return [request.origin.id for request in stuck]

    def abandon(self) -> None:
        """In a forked child. The requests go on in the parent."""
        for request in self._requests.values():
            reason = (
                f"request {request.origin.id!r} was submitted before a fork, and is the parent's"
            )
            request.results.abandon(AgentUnavailable(reason))

    # On the progress thread

    async def on_events(self, io: Driver, events: local.Events) -> None:
        for notice in events.notices:
            if isinstance(notice, local.EdgeRemoval) and (
                lost := self._requests.get(notice.request)
            ):
                self._fail(lost, self._here, notice.stage, UnknownEdge(notice.reason))

    async def _report(self, io: Driver) -> None:
        """Tell the operator which edges carry results."""
        load = local.Load("caller", 0, 0, results_from=tuple(self._sources))
        with contextlib.suppress(StagewireError):
            await io.call(load, math.inf, local.Done)

    async def _keep_deadlines(self, io: Driver) -> None:
        while not self._client.is_closed:
            await io.wait(*self._end_late_requests())

    def _end_late_requests(self) -> tuple[Future[None], float]:
        """Returns what to wait for until the next deadline, and for how long."""
        with self._lock:
            now, due, wake = time.monotonic(), list[int](), Future[None]()
            while self._deadlines and self._deadlines[0][0] <= now:
                due.append(heapq.heappop(self._deadlines)[1])
            wakes_at = self._deadlines[0][0] if self._deadlines else math.inf
            self._wake, self._wakes_at = wake, wakes_at
        for late in filter(None, map(self._requests.get, due)):
            id_ = late.origin.id
            self.end(late, Timeout(f"request {id_!r} did not end within {late.timeout:g}s"))
        return wake, wakes_at - now

    async def _receive_replies(self, io: Driver, source: str) -> None:
        while True:
            try:
                self._accept(source, await core.receive(io, source, self.reply_to.queue, math.inf))
            except StagewireError as error:
                if address := error.address:
                    self._lose_reply(source, address.key, address.request, error)
                    continue
                if isinstance(error, (UnknownEdge, AgentUnavailable)):
                    for request in list(self._requests.values()):
                        self._fail(request, source, self._here, error)
                if self._client.is_closed:
                    for task in self._tasks:
                        task.cancel()
                await io.sleep(_RETRY_SECONDS)

    def _accept(self, source: str, delivery: Delivery) -> None:
        request, header = self._requests.get(delivery.address.request), delivery.header
        if header and header.batch:
            reader = StreamReader(self._client, source, delivery.address, math.inf)
            reader.accept(delivery)
            if request:
                read = partial(self._read_stream, request=request, source=source, reader=reader)
                request.readers.append(self._client.spawn(read))
            if not request or request.results.ended:
                reader.abort("the request has ended")
        elif header and request:
            try:
                note = decode_note(header.note)
                if note.failure:
                    raise note.failure.error(request.origin.id)
                if reply := request.replies.begin(source, note, is_whole=True):
                    request.replies.add(reply, [] if note.empty else [delivery.value], note, True)
            except StagewireError as error:
                self.end(request, error)
            if request.replies.is_complete:
                self.end(request, None)

    async def _read_stream(
        self, io: Driver, request: InFlightRequest, source: str, reader: StreamReader
    ) -> None:
        """A repeat is read too: aborting it would fail its handler's other outputs."""
        try:
            await reader.fetch(io, math.inf)
            reply = request.replies.begin(source, decode_note(reader.note), is_whole=False)
            while True:
                chunks = list(reader.chunks)
                reader.chunks.clear()
                if reply:
                    request.replies.add(reply, chunks, decode_note(reader.note), reader.ended)
                chunks.clear()
                if reader.ended:
                    break
                await reader.fetch(io, math.inf)
        except StagewireError as error:
            self.end(request, error)
        if request.replies.is_complete:
            self.end(request, None)

    def _lose_reply(self, source: str, id_: str, token: int, error: StagewireError) -> None:
        if request := self._requests.get(token):
            self._fail(request, source, self._here, error)
        else:  # or its sender would keep sending it
            notice = local.RequestCancel(id_, token, "the request has ended")
            self._client.events.tell(local.Notify(source, notice, upstream=True))

    def _fail(self, request: InFlightRequest, sender: str, to: str, error: StagewireError) -> None:
        context = core.context_of("request", request.origin.id, sender, to)
        self.end(request, core.named(context, error))
