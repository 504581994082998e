"""The requests that a Caller has in progress, from their admission to their last result."""

from __future__ import annotations

import contextlib
import heapq
import logging
import math
import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial

from stagewire import core
from stagewire.core import Driver, Latch, brief
from stagewire.errors import (
    AgentUnavailable,
    Overloaded,
    PayloadLost,
    StagewireError,
    StreamAborted,
    UnknownEdge,
)
from stagewire.protocol import local, notices
from stagewire.protocol.address import ReplyTo
from stagewire.protocol.figures import RequestFigures
from stagewire.stage.calling.admission import Admission
from stagewire.stage.calling.attempts import Attempt, InFlightRequest
from stagewire.stage.calling.losses import LossDetector
from stagewire.stage.calling.progress import ProgressReceiver
from stagewire.stage.calling.receiving import ReplyReceiver
from stagewire.stage.calling.whereabouts import Whereabouts, lead_time, timeout_of
from stagewire.stage.graph import graph_of
from stagewire.wire import Wire

log = logging.getLogger("stagewire")

_RECEIVES = 2  # at once from each source, so that a large reply does not hold up the others
_REPORT_SECONDS = 1.0
_BACKOFF_SECONDS = 0.25  # for each earlier replay that gave no result


class InFlight(core.Listener):
    """The requests of one Caller, in one process."""

    def __init__(
        self,
        wire: Wire,
        outbound: Sequence[str],
        sources: Sequence[str],
        admission: Admission,
        most_replays: int,
    ) -> None:
        client = self._client = wire.client
        self.reply_to = ReplyTo(client.welcome.uid, client.add_presence())
        self._here, self._outbound, self._sources = wire.stage, outbound, sources
        self._admission, self._most_replays = admission, most_replays
        self._lock = threading.RLock()
        self._requests: dict[int, InFlightRequest] = {}  # by key
        self._waiting: dict[int, InFlightRequest] = {}  # the same, for those not yet admitted
        self._by_token: dict[int, InFlightRequest] = {}  # of its current attempt
        # The same for ended ones, whose last progress may have been overtaken by their result.
        self._ending = weakref.WeakValueDictionary[int, ProgressReceiver]()
        self._deadlines: list[tuple[float, int]] = []  # a heap; each is first there a little early
        self._wakes_at = 0.0
        self._wake = Latch()  # for a deadline before that
        self._emptied: Latch | None = None  # once it is closing
        self._counts = RequestFigures()  # since the last report
        self._is_known = False  # to the agent
        self._losses = LossDetector(self._attempts, self._found_lost)
        self._whereabouts = Whereabouts()
        client.events.subscribe(self)
        receivers = [ReplyReceiver(client, self, each).run for each in sources] * _RECEIVES
        loops = [self._keep_reporting, self._keep_deadlines, self._losses.run, *receivers]
        loops.append(self._whereabouts.run)
        self._tasks = [client.spawn(each) for each in loops]

    @property
    def requests(self) -> list[InFlightRequest]:
        return list(self._requests.values())

    def find(self, token: int) -> InFlightRequest | None:
        return self._by_token.get(token)

    async def admit(self, io: Driver, request: InFlightRequest, timeout: float) -> None:
        """However it ends, `end` must follow at some time."""
        origin = request.attempt.origin
        self._waiting[request.key] = request
        try:
            await self._admission.enter(io, request.key, origin.priority, timeout)
        except Overloaded as error:
            refusal = core.named(f"request {request.id!r} in stage {self._here}", error, self._here)
            raise request.results.error or refusal from None
        with self._lock:
            self._waiting.pop(request.key, None)
            if self._emptied or request.results.error:
                self._admission.leave(request.key)
                raise request.results.error or AgentUnavailable("the caller is closed")
            self._requests[request.key] = self._by_token[origin.token] = request
            request.attempt.began = time.monotonic()
            if origin.deadline is not None:
                self._add_deadline(origin.deadline - lead_time(request.timeout), request.key)

    def cancel(self, request: InFlightRequest, reason: object) -> None:
        if not request.results.ended:
            cancelled = f"request {request.id!r} was cancelled: {brief(reason)}"
            outcome = "withdrawn"
            if isinstance(reason, StagewireError):  # that `submit` raises
                outcome = "refused" if isinstance(reason, Overloaded) else "failed"
            self.end(request, StreamAborted(cancelled), outcome)

    def cancel_by_id(self, id_: str, reason: object, before: float) -> None:
        with self._lock:
            requests = [*self._waiting.copy().values(), *self._requests.values()]
        for request in requests:
            if request.id == id_ and request.submitted_at <= before:
                self.cancel(request, str(reason))

    def end(self, request: InFlightRequest, error: Exception | None, outcome: str = "") -> None:
        """With an error, it is cancelled in every stage. Any thread may call it."""
        if progress := request.results.progress:
            self._ending[request.attempt.origin.token] = progress
        if not request.results.end(error):
            return
        outcome = outcome or ("failed" if error else "answered")
        with self._lock:
            setattr(self._counts, outcome, getattr(self._counts, outcome) + 1)
        self._remove(request, brief(str(error)) if error else None, outcome == "timed_out")
        if request.span:
            request.span.end(brief(error) if error else "")

    def lose(self, token: int, error: StagewireError, died_in: str = "") -> None:
        """That attempt will not be answered. Replay its request, or else end it with `error`."""
        if (request := self.find(token)) is None or not request.attempt.origin.time_left:
            return
        if refusal := request.why_not_replay(self._most_replays):
            error.args = (f"{error}; {refusal}",)
            self.end(request, error)
            return
        with self._lock:
            if request.results.ended:
                return
            lost, attempt = request.attempt, request.replay(died_in)
            self._by_token[attempt.origin.token] = self._by_token.pop(token)
            self._counts.replays += 1
            attempt.tasks.append(self._client.spawn(partial(self._send_again, request, attempt)))
        log.info("replaying request %r: %s", request.id, error)
        if request.span:
            request.span.add_event("replay", str(error))
        self._call_off(lost, "its request is being replayed")

    async def close(self, io: Driver, timeout: float) -> list[str]:
        """Wait for the requests, and cancel and name those that do not end in time."""
        with self._lock:
            emptied = self._emptied = self._emptied or Latch()
            timeout = timeout if self._requests else 0.0
        try:
            await io.wait_until_set(emptied, timeout)
        finally:
            for request in (stuck := self.requests):
                self.cancel(request, "its caller was closed")
            self.stop()
            self._client.events.tell(self._report())
        return [request.id for request in stuck]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._client.end_presence(self.reply_to.caller)

    def abandon(self) -> None:
        """In a forked child. The requests go on in the parent."""
        for request in self.requests:
            reason = f"request {request.id!r} was submitted before a fork, and is the parent's"
            request.results.abandon(AgentUnavailable(reason))

    def _remove(self, request: InFlightRequest, reason: str | None, is_late: bool = False) -> None:
        """Each step can be repeated, as KeyboardInterrupt may come between any two."""
        with self._lock:
            attempt, was_admitted = request.attempt, request.key in self._requests
        if was_admitted:
            self._call_off(attempt, reason, is_late)
        request.forget()
        self._admission.leave(request.key)
        with self._lock:
            self._by_token.pop(attempt.origin.token, None)
            self._requests.pop(request.key, None)
            self._waiting.pop(request.key, None)
            if self._emptied and not self._requests:
                self._emptied.set()

    def _call_off(self, attempt: Attempt, reason: str | None, is_late: bool = False) -> None:
        """With a `reason`, the stages are told."""
        attempt.outputs.abort("the request has ended")
        if reason is not None:
            origin, events = attempt.origin, self._client.events
            notice = notices.RequestCancel(origin.id, origin.token, reason, is_late=is_late)
            for stage in self._outbound:
                events.tell(local.Notify(stage, notice))
            for stage in self._sources:
                events.tell(local.Notify(stage, notice, upstream=True))
        for task in attempt.tasks:
            task.cancel()

    def _add_deadline(self, due: float, key: int) -> None:
        if len(self._deadlines) > 2 * len(self._requests) + 64:
            self._deadlines = sorted(each for each in self._deadlines if each[1] in self._requests)
        heapq.heappush(self._deadlines, (due, key))
        if due < self._wakes_at:
            self._wake.set()
            self._wakes_at = 0.0

    # On the progress thread

    async def on_events(self, io: Driver, events: local.Events) -> None:
        if events.snapshot:  # the agent may be a new one, and events may have been missed
            self._is_known = False
            self._losses.disrupted()
        for notice in events.notices:
            if isinstance(notice, notices.Disruption):
                self._losses.disrupted()
            elif isinstance(notice, notices.RequestProgress):
                if request := self.find(notice.request):
                    request.results.progressed((*notice.earlier, notice.update))
                elif progress := self._ending.get(notice.request):
                    progress.add_if_awaited(notice.update)
            elif isinstance(notice, notices.IdCancel):
                self.cancel_by_id(notice.key, notice.reason, notice.before)
            elif isinstance(notice, notices.EdgeRemoval) and (lost := self.find(notice.request)):
                context = core.context_of("request", lost.id, self._here, notice.stage)
                self.end(lost, core.named(context, UnknownEdge(notice.reason)))

    def _attempts(self) -> list[Attempt]:
        return [request.attempt for request in self.requests]

    def _found_lost(self, token: int) -> None:
        if request := self.find(token):
            self.lose(token, PayloadLost(f"request {request.id!r} was lost with a pod that had it"))

    async def _send_again(self, request: InFlightRequest, attempt: Attempt, io: Driver) -> None:
        try:
            await io.sleep(_BACKOFF_SECONDS * (request.futile_replays - 1))
            await request.input.send_again(io, attempt)
            attempt.began = time.monotonic()
        except Exception as error:  # noqa: BLE001  (the call raises it)
            if attempt.origin.time_left and request.attempt is attempt:
                self.end(request, error)

    def _report(self) -> local.Load:
        """It also tells the operator which edges carry results."""
        with self._lock:
            counts, self._counts = self._counts, RequestFigures()
        return local.Load("caller", 0, 0, results_from=tuple(self._sources), counts=counts)

    async def _keep_reporting(self, io: Driver) -> None:
        while True:
            if not self._is_known or self._counts != RequestFigures():
                self._is_known = True
                with contextlib.suppress(StagewireError):
                    await io.ask(self._report(), math.inf)
            await io.sleep(_REPORT_SECONDS)
            self._remove_ended()

    def _remove_ended(self) -> None:
        """Those whose `end` was interrupted."""
        for request in self.requests:
            if request.results.ended:
                self._remove(request, "its caller was interrupted")

    async def _keep_deadlines(self, io: Driver) -> None:
        while True:
            await io.wait_until_set(*self._end_late_requests())

    def _end_late_requests(self) -> tuple[Latch, float]:
        """Returns what to wait for until the next deadline, and for how long."""
        with self._lock:
            now, due, wake = time.monotonic(), list[InFlightRequest](), Latch()
            while self._deadlines and self._deadlines[0][0] <= now:
                if (request := self._requests.get(heapq.heappop(self._deadlines)[1])) is None:
                    continue
                if (deadline := request.attempt.origin.deadline or now) > now:
                    heapq.heappush(self._deadlines, (deadline, request.key))
                    self._whereabouts.watch(request)
                else:
                    due.append(request)
            wakes_at = self._deadlines[0][0] if self._deadlines else math.inf
            self._wake, self._wakes_at = wake, wakes_at
        for late in due:
            graph = graph_of(self._client.events.topology, self._here, late.attempt.origin.unread)
            self.end(late, timeout_of(late, graph), "timed_out")
        return wake, wakes_at - now
