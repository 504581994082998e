"""One request's passage through one stage."""

from __future__ import annotations

import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

from stagewire.client.receiving import Delivery
from stagewire.client.wording import brief
from stagewire.errors import RequestFailed, StagewireError, StreamAborted, Timeout, UnknownEdge
from stagewire.protocol.keys import offer_key
from stagewire.protocol.local import Receive
from stagewire.stage import queues
from stagewire.stage.addressing import Addresser, To
from stagewire.stage.branches import Branch, Fork, joined
from stagewire.stage.dispatch import Dispatch, OfferDispatch, RequestDispatch
from stagewire.stage.graph import graph_of
from stagewire.stage.inputs import Input
from stagewire.stage.notes import Failure, Note, Timing
from stagewire.stage.outputs import Outputs
from stagewire.stage.request import Request
from stagewire.wire import Wire

log = logging.getLogger("stagewire")

Handler = Callable[[Request], Any]

_LOOK_SECONDS = 0.25  # how often a wait for data looks at whether it is still wanted
_TURN_SECONDS = 0.02  # the wait for one of several missing inputs, as another may bring its skip
_REPLAY_SECONDS = 5.0
_JOIN_SECONDS = 300.0  # how long a plain offer, which has no deadline, waits for the others
EDGES_SECONDS = 5.0  # the first request can come just before the agent has told us of them
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class Setting:
    """What all jobs of a worker share."""

    wire: Wire
    handler: Handler
    budgets: Mapping[str, int]  # of the inbound edges
    joined: tuple[str, ...]  # a join's sources; it takes requests from the first
    outbound: tuple[str, ...]
    to: str | None
    attempts: int
    unserved: tuple[str, ...]  # the inbound edges that are not among its sources

    def joins(self, stage: str, note: Note) -> bool:
        """Whether a join here will ask `stage` for this empty message, by its offer."""
        brings_skips = not note.branch.skipped(self.wire.stage).isdisjoint(self.joined)
        return note.is_sent_twice and (stage in self.joined or brings_skips)


def fetch_by_name(wire: Wire, stage: str, key: str, timeout: float) -> Delivery:
    """Claim a request's offer out of turn."""
    return wire.ends.inlet(stage).fetch(Receive(stage, offer_key(key), 0, hold=True), timeout)


class Job:
    def __init__(
        self, setting: Setting, stage: str, delivery: Delivery, asked: float, queue: str = ""
    ) -> None:
        """`asked` is when the worker began to wait for it. Raises UnsupportedValue.

        `queue` is the one of `queues` that it came by, unless it is an offer.
        """
        wire, self.key = setting.wire, delivery.key
        first = Input(wire, stage, self.key, delivery, setting.budgets[stage])
        self._joined = () if queue == queues.EMPTY else setting.joined
        self.request = Request(
            wire, self.key, first.note, delivery.attempts + 1, bool(self._joined)
        )
        self._lead = first if queue == queues.LEADS else None
        self._inputs = {} if self._lead else {stage: first}  # by sender; none for a skipped one
        self.request.inputs |= self._inputs
        self._first, self._first_stage = first, stage
        # Only a join reads this copy of an empty message.
        self.is_spare_copy = first.note.is_sent_twice and not (queue or self._joined)
        self.is_kept = True  # by its sender
        self.is_wanted_here = True
        self._setting = setting
        self._note = note = first.note
        self._is_plain_offer = first.is_plain_offer
        self._graph = graph_of(wire.post.topology(EDGES_SECONDS), note.caller, note.unread)
        self._plan_outputs()
        self._ready_at = time.time()
        began = min(max(note.sent, asked), self._ready_at)
        self._queued, self._transfer = max(0.0, began - note.sent), self._ready_at - began
        self._computing = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether it can go straight to the handler."""
        note = self._note
        unusual = note.stream or note.failure or note.empty or self._joined
        return not unusual and self.request.attempt <= self._setting.attempts

    def prepare(self) -> bool:
        """Wait for its data. False if it has been dealt with, or is not for this worker now."""
        try:
            if (died := self.request.attempt - 1) >= self._setting.attempts:
                return self._fail(f"a worker died on it each of the {died} times that it was tried")
            if not self._fetch():
                return False
        except StagewireError as error:
            return self._fail(brief(error))
        if self._has_failed_input():
            return self._fail("")
        if all(each.note.empty for each in self._inputs.values()):
            self._guarded(lambda: self._dispatch.finish({}, self._came()))
            return False
        self._transfer += time.time() - self._ready_at
        self._ready_at = time.time()
        return True

    def run(self) -> None:
        if not self.request.cancelled:
            self._queued += time.time() - self._ready_at
            self._first.start()
            self._guarded(self._handle)

    def cancel(self, reason: str) -> None:
        """Any thread may call it."""
        self.request.reason = reason
        self._dispatch.abort(reason)
        for each in list(self.request.inputs.values()):
            each.abort(reason)

    def finish(self) -> None:
        if self.request.cancelled:
            if self.request.reason is None and self._is_unawaited:
                log.error("request %r passed its deadline here; raise `timeout`", self.request.id)
            self.cancel(self.request.reason or "its deadline has passed")
        elif not self.is_wanted_here:
            self._settle(consumed=False)
            return
        self._settle(consumed=True)
        for each in self.request.inputs.values():
            each.abort(f"stage {self._setting.wire.stage} needs no more of it")

    @property
    def _is_unawaited(self) -> bool:
        """Whether it is on a branch with no way to the caller, whose call ends without it."""
        way_back = self._graph.distance(self._setting.wire.stage, self._note.caller)
        return way_back is None and not self._came().is_skip

    def _came(self) -> Branch:
        branches = [each.note.branch for each in self._inputs.values()]
        return joined(branches or [self._note.branch], self._setting.wire.stage)

    def _plan_outputs(self) -> None:
        """From the inputs that have come. Nothing may have been sent yet."""
        setting, wire = self._setting, self._setting.wire
        is_join, readiness = bool(self._joined), self._readiness
        fork = Fork(self._graph, wire.stage, setting.outbound, self._came(), is_join, readiness)
        self._addresser = Addresser(fork, setting.to)
        self._dispatch: Dispatch = (
            OfferDispatch(wire, self.key)
            if self._is_plain_offer
            else RequestDispatch(Outputs(wire, self.key, self._note, self._timings), fork)
        )

    def _readiness(self) -> dict[str, int]:
        """By next stage: 2 if it has a pod and is known to run a Stage, and 1 for only the pod."""
        wire = self._setting.wire
        return {
            stage: 1 + self._graph.is_served(wire.stage, stage)
            for stage, edge in wire.figures().outbound.items()
            if edge.peers
        }

    def _check_is_joinable(self, missing: list[str], waited: float) -> None:
        """Raises if waiting for the `missing` inputs is of no use."""
        for each in self._inputs.values():
            if stage := each.note.branch.unjoined_at:
                raise UnknownEdge(
                    f"two of its branches can meet in stage {stage}, and this join takes one input"
                    f" from each edge; run {stage} with Stage(join=True) as well"
                )
            failure = each.note.failure
            if failure and missing and self._setting.wire.stage in each.note.branch.undecided:
                raise failure.error(self.request.id)  # the skips that it carried are lost
        if self._is_plain_offer and missing and waited > _JOIN_SECONDS:
            raise Timeout(
                f"{', '.join(missing)} offered nothing under its key in {_JOIN_SECONDS:g}s; offer"
                " something on each edge of a join, or submit requests with a Caller"
            )

    def _fetch(self) -> bool:
        request, began = self.request, time.monotonic()
        # An empty message can bring skips on an edge that the join does not serve.
        unserved = list(self._setting.unserved if self._note.reader else ())
        while self.is_wanted_here and not request.cancelled:
            if self._has_failed_input():
                return True
            for stage in (asked := [*missing, *unserved] if (missing := self._missing()) else []):
                if stage in (missing := self._missing()) or (missing and stage in unserved):
                    self._ask(stage, _LOOK_SECONDS if len(asked) == 1 else _TURN_SECONDS, unserved)
            for each in self._inputs.values() if self._joined else ():
                each.peers = list(self._inputs.values())
                if self._missing():  # what has not come may be waiting for this to be read
                    each.read_ahead()
            missing = self._missing()
            if self._joined:
                self._check_is_joinable(missing, time.monotonic() - began)
            if not missing and all(each.has_data(_LOOK_SECONDS) for each in self._inputs.values()):
                self._fill_in_skipped()
                return True
            if request.attempt > 1 and not missing and time.monotonic() > began + _REPLAY_SECONDS:
                raise StreamAborted("a worker died after reading more chunks than could be kept")
        return False

    def _missing(self) -> list[str]:
        """The sources of a join that have sent nothing so far, and are not known to be skipped."""
        here, notes = self._setting.wire.stage, [each.note for each in self._inputs.values()]
        if self._first_stage in self._joined:  # else a lead's own message must still be fetched
            notes.append(self._note)
        skipped = [note.branch.skipped(here) for note in notes]
        known = set(self._inputs).union(*skipped)
        return [stage for stage in self._joined if stage not in known]

    def _ask(self, stage: str, timeout: float, unserved: list[str]) -> None:
        """Take the request's input from `stage`, if it comes in time."""
        wire = self._setting.wire
        try:
            found = fetch_by_name(wire, stage, self.key, timeout)
        except Timeout:
            return
        came = Input(wire, stage, self.key, found, self._setting.budgets[stage])
        if stage not in unserved:
            self.request.inputs[stage] = came
        else:
            unserved.remove(stage)
            if not self._setting.joins(stage, came.note):
                came.settle(consumed=False)
                return
        self._inputs[stage] = came
        self._plan_outputs()

    def _fill_in_skipped(self) -> None:
        wire, inputs = self._setting.wire, self.request.inputs
        if self._joined:
            self.request.inputs = {
                stage: inputs.get(stage) or Input.skipped(wire, stage, self.key, self._note)
                for stage in self._joined
            }

    def _has_failed_input(self) -> bool:
        """With no chunk before the failure, for the handler to pass on first."""
        return any(each.is_only_failure for each in self._inputs.values())

    def _handle(self) -> None:
        began = time.monotonic()
        result = self._setting.handler(self.request)
        self._computing += time.monotonic() - began
        if inspect.isgenerator(result):
            with contextlib.closing(result):
                result = self._stream(result)
        elif inspect.iscoroutine(result) or inspect.isasyncgen(result):
            raise TypeError("a handler is a plain function or a generator, and this one is async")
        if self.request.cancelled:
            return
        outputs = [] if result is None else self._addresser.address(result)
        last = {output.stage: index for index, output in enumerate(outputs)}
        for index, output in enumerate(outputs):
            if index != last[output.stage]:
                self._send_chunk(output)
        for each in self.request.inputs.values():
            each.await_share()
        values = {output.stage: output.value for output in outputs}
        self._dispatch.finish(values, self._came())

    def _stream(self, results: Generator[Any, Any, Any]) -> Any:
        """Send what it yields, and return what it returns."""
        while True:
            began = time.monotonic()
            try:
                result = next(results)
            except StopIteration as end:
                return end.value
            finally:
                self._computing += time.monotonic() - began
            if self.request.cancelled:
                return None
            for output in self._addresser.address(result):
                self._send_chunk(output)

    def _send_chunk(self, output: To) -> None:
        self._dispatch.chunk(output.stage, output.value)
        if self.is_kept and not self._is_plain_offer:  # whose chunks are sent only at the end
            self._settle(consumed=True)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            inputs = self.request.inputs.values()
            passed_on = isinstance(error, RequestFailed) and any(
                each.note.failure for each in inputs
            )
            trace = not isinstance(error, StreamAborted)
            if is_logged := not (passed_on or self.request.cancelled):
                log.error("request %r failed: %s", self.request.id, brief(error), exc_info=trace)
            self._fail(brief(error, _LONGEST_MESSAGE), is_logged)

    def _fail(self, message: str, is_logged: bool = False) -> bool:
        """With an input's own failure, if it has one."""
        if not self.request.cancelled:
            here = self._setting.wire.stage
            earlier = filter(None, (each.note.failure for each in self._inputs.values()))
            failure = next(earlier, Failure(here, message))
            if failure.stage == here and not is_logged:  # it may have no way to a caller
                log.error("request %r failed: %s", self.request.id, failure.message)
            self._dispatch.fail(failure, self._came())
        self.is_wanted_here = True
        return False

    def _settle(self, consumed: bool) -> None:
        self.is_kept = False
        for each in filter(None, (*self._inputs.values(), self._lead)):
            each.settle(consumed)

    def _timings(self) -> tuple[Timing, ...]:
        inputs = self.request.inputs.values()
        earlier = dict.fromkeys(timing for each in inputs for timing in each.note.timings)
        computing = max(0.0, self._computing - sum(each.waited for each in inputs))
        return *earlier, Timing(self._setting.wire.stage, self._queued, self._transfer, computing)
