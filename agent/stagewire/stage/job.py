"""One request's passage through one stage."""

from __future__ import annotations

import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

from stagewire import core
from stagewire.core import Delivery, brief, run
from stagewire.errors import RequestFailed, StagewireError, StreamAborted, Timeout, UnknownEdge
from stagewire.protocol.address import Address
from stagewire.stage import queues
from stagewire.stage.addressing import Addresser, To
from stagewire.stage.branches import Branch, Fork, joined
from stagewire.stage.forwarding import Forwarder, OfferForwarder, RequestForwarder
from stagewire.stage.graph import graph_of, meetings_after
from stagewire.stage.inputs import Input
from stagewire.stage.notes import MOST_TIMINGS, Note, Origin, StageFailure, Timing
from stagewire.stage.outputs import Outputs
from stagewire.stage.request import Request
from stagewire.wire import Wire

log = logging.getLogger("stagewire")

Handler = Callable[[Request], Any]

_LOOK_SECONDS = 0.25  # how often a wait for data looks at whether it is still wanted
_TURN_SECONDS = 0.02  # the wait for one of several missing inputs, as another may bring its skip
_REPLAY_SECONDS = 5.0
_JOIN_SECONDS = 300.0  # how long a plain offer, which has no deadline, waits for the others
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class WorkerConfig:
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


def claim_offer(wire: Wire, stage: str, origin: Origin, timeout: float) -> Delivery:
    """Receive and hold one request's offer, ahead of any older ones."""
    address = Address("offer", origin.id, origin.token)
    return run(core.receive(wire.client.blocking, stage, address, timeout, hold=True))


class Job:
    def __init__(self, config: WorkerConfig, stage: str, delivery: Delivery, asked: float) -> None:
        """`asked` is when the worker began to wait for it. Raises UnsupportedValue."""
        wire, address = config.wire, delivery.address
        first = Input(wire, stage, delivery, config.budgets[stage])
        self.origin, self.note = origin, note = first.origin, first.note
        self._joined = () if address == queues.EMPTY else config.joined
        self.request = Request(wire, origin, delivery.attempts + 1, bool(self._joined))
        self._lead = first if address == queues.LEADS else None
        self._inputs = {} if self._lead else {stage: first}  # by sender; none for a skipped one
        self.request.inputs |= self._inputs
        self._first, self._first_stage = first, stage
        # Only a join reads this copy of an empty message.
        self.is_spare_copy = note.is_sent_twice and address.kind == "offer" and not self._joined
        self.is_kept = True  # by its sender
        self.is_wanted_here = True
        self._config = config
        self._is_plain_offer = not origin.token
        topology = run(wire.client.events.current_topology(wire.client.blocking))
        self._graph = graph_of(topology, origin.caller, origin.unread)
        if not (delivery.header and delivery.header.note):  # other programs may offer its key too
            note.branch = Branch(share=0, others=meetings_after(topology, wire.stage, stage))
        self._plan_outputs()
        self._ready_at = time.time()
        began = min(max(note.sent, asked), self._ready_at)
        self._queued, self._transfer = max(0.0, began - note.sent), self._ready_at - began
        self._computing = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether it can go straight to the handler."""
        note = self.note
        unusual = note.stream or note.failure or note.empty or self._joined
        return not unusual and self.request.attempt <= self._config.attempts

    def prepare(self) -> bool:
        """Wait for its data. False if it has been dealt with, or is not for this worker now."""
        try:
            if (died := self.request.attempt - 1) >= self._config.attempts:
                return self._fail(f"a worker died on it each of the {died} times that it was tried")
            if not self._fetch():
                return False
        except StagewireError as error:
            return self._fail(brief(error))
        if self._has_failed_input():
            return self._fail("")
        if all(each.note.empty for each in self._inputs.values()):
            self._guarded(lambda: self._forwarder.finish({}, self._came()))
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
        """Abort its inputs and outputs. Any thread may call it."""
        self.request.reason = reason
        self._forwarder.abort(reason)
        for each in list(self.request.inputs.values()):
            each.abort(reason)

    def dismiss(self, consumed: bool = True) -> None:
        """End it unrun, as it is not for this worker."""
        self._settle(consumed)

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
            each.abort(f"stage {self._config.wire.stage} needs no more of it")

    @property
    def _is_unawaited(self) -> bool:
        """Whether it is on a branch with no way to the caller, whose call ends without it."""
        way_back = self._graph.distance(self._config.wire.stage, self.note.caller)
        return way_back is None and not self._came().is_skip

    def _came(self) -> Branch:
        branches = [each.note.branch for each in self._inputs.values()]
        return joined(branches or [self.note.branch], self._config.wire.stage)

    def _plan_outputs(self) -> None:
        """From the inputs that have come. Nothing may have been sent yet."""
        config, wire = self._config, self._config.wire
        is_join, readiness = bool(self._joined), self._readiness
        fork = Fork(self._graph, wire.stage, config.outbound, self._came(), is_join, readiness)
        self._addresser = Addresser(fork, config.to)
        self._forwarder: Forwarder
        if self._is_plain_offer:
            unknown = [to for to in config.outbound if not self._graph.is_served(wire.stage, to)]
            outputs = Outputs(wire, self._origin_of_offers(), self._timings, only_values=unknown)
            self._forwarder = OfferForwarder(RequestForwarder(wire.client.blocking, outputs, fork))
        else:
            outputs = Outputs(wire, self.origin, self._timings)
            self._forwarder = RequestForwarder(wire.client.blocking, outputs, fork)

    def _origin_of_offers(self) -> Origin:
        forks = dict(fork for each in self._inputs.values() for fork in each.origin.forks)
        if len(self._config.outbound) > 1:
            forks.setdefault(self._config.wire.stage, core.new_token())
        return self.origin._replace(forks=tuple(forks.items()))

    def _readiness(self) -> dict[str, int]:
        """By next stage: 2 if it has a pod and is known to run a Stage, and 1 for only the pod."""
        wire = self._config.wire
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
            if failure and missing and self._config.wire.stage in each.note.branch.undecided:
                raise failure.error(self.request.id)  # the skips that it carried are lost
        if self._is_plain_offer and missing and waited > _JOIN_SECONDS:
            raise Timeout(
                f"{', '.join(missing)} offered nothing under its key in {_JOIN_SECONDS:g}s; offer"
                " something on each edge of a join, or submit requests with a Caller"
            )

    def _fetch(self) -> bool:
        request, began = self.request, time.monotonic()
        # An empty message can bring skips on an edge that the join does not serve.
        unserved = list(() if self._is_plain_offer else self._config.unserved)
        while self.is_wanted_here and not request.cancelled:
            # No caller cancels a plain offer's other inputs, so they are fetched all the same.
            if self._has_failed_input() and not self._is_plain_offer:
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
        here, notes = self._config.wire.stage, [each.note for each in self._inputs.values()]
        if self._first_stage in self._joined:  # else a lead's own message must still be fetched
            notes.append(self.note)
        skipped = [note.branch.skipped(here) for note in notes]
        known = set(self._inputs).union(*skipped)
        return [stage for stage in self._joined if stage not in known]

    def _ask(self, stage: str, timeout: float, unserved: list[str]) -> None:
        """Take the request's input from `stage`, if it comes in time."""
        if (came := self._claim_input(stage, timeout)) is None:
            return
        if stage not in unserved:
            self.request.inputs[stage] = came
        else:
            unserved.remove(stage)
            if not self._config.joins(stage, came.note):
                came.settle(consumed=False)
                return
        self._inputs[stage] = came
        self._plan_outputs()

    def _claim_input(self, stage: str, timeout: float) -> Input | None:
        """Plain offers of its key that belong with another are held meanwhile, and handed back."""
        wire, known = self._config.wire, (self._first, *self._inputs.values())
        with contextlib.ExitStack() as others, contextlib.suppress(Timeout):
            while True:
                found = claim_offer(wire, stage, self.origin, timeout)
                came = Input(wire, stage, found, self._config.budgets[stage])
                if all(came.origin.can_join(each.origin) for each in known):
                    return came
                others.callback(came.settle, consumed=False)
        return None

    def _fill_in_skipped(self) -> None:
        wire, inputs = self._config.wire, self.request.inputs
        if self._joined:
            self.request.inputs = {
                stage: inputs.get(stage) or Input.skipped(wire, stage) for stage in self._joined
            }

    def _has_failed_input(self) -> bool:
        """Whether an input has failed, and has no earlier chunks for the handler to read."""
        return any(each.is_only_failure for each in self._inputs.values())

    def _handle(self) -> None:
        began = time.monotonic()
        result = self._config.handler(self.request)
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
        self._forwarder.finish(values, self._came())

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
        self._forwarder.chunk(output.stage, output.value)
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
        """Send a failure onward: an input's own if one has failed, and else this one."""
        if not self.request.cancelled:
            here = self._config.wire.stage
            earlier = filter(None, (each.note.failure for each in self._inputs.values()))
            failure = next(earlier, StageFailure(here, message))
            if failure.stage == here and not is_logged:  # it may have no way to a caller
                log.error("request %r failed: %s", self.request.id, failure.message)
            self._forwarder.fail(failure, self._came())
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
        own = Timing(self._config.wire.stage, self._queued, self._transfer, computing)
        return (*earlier, own)[-MOST_TIMINGS:]
