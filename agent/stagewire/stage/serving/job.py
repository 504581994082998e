"""One request's passage through one stage.

prepare ─► start ─► emit, any number of times ─► conclude ─► finish
                    fail, cancel or withdraw, at any point ─► finish
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

from stagewire import core
from stagewire.core import Delivery, Driver, brief
from stagewire.errors import RequestFailed, StagewireError, StreamAborted
from stagewire.protocol import reasons
from stagewire.protocol.local import Notify
from stagewire.protocol.notices import LateWork, OfferStarted
from stagewire.protocol.parts import Part
from stagewire.stage import tracing
from stagewire.stage.branches import Branch
from stagewire.stage.forks import Fork
from stagewire.stage.graph import graph_of, meetings_after
from stagewire.stage.notes import Origin, StageFailure
from stagewire.stage.outputs import Outputs
from stagewire.stage.serving.addressing import Addresser
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.forwarding import Forwarder, OfferForwarder, RequestForwarder
from stagewire.stage.serving.gathering import Inputs
from stagewire.stage.serving.request import Request
from stagewire.stage.serving.visit import Visit
from stagewire.stage.to import To

log = logging.getLogger("stagewire")


class Job:
    def __init__(self, config: WorkerConfig, stage: str, delivery: Delivery) -> None:
        """Raises UnsupportedValue."""
        wire, topology = config.wire, config.wire.client.events.topology
        self.inputs = inputs = Inputs(config, stage, delivery)
        self.origin, self.note = origin, note = inputs.first.origin, inputs.first.note
        self.visit = visit = Visit(wire, topology.revision, inputs)
        self.request = Request[Any](config, origin, inputs, visit)
        self.priority, self.sent, self.size = origin.priority, note.sent, delivery.size
        self.ready_at = time.monotonic()
        self.came_by_affinity = bool(origin.affinity) and not delivery.redelivered
        self.is_kept = True  # by its sender
        self.is_withdrawn = False  # from this worker, for another to run
        self.has_started = self.has_output = False
        self.error = ""  # if it has failed in this stage
        self.span: tracing.Span | None = None
        self._config, self._stage, self._topology = config, stage, topology
        self._here = wire.stage
        self._deaths = delivery.attempts + (note.context.deaths or {}).get(wire.stage, 0)
        self._has_ended = self._is_start_reported = False
        self._outputs: Outputs | None = None
        self._planned: tuple[Addresser, Forwarder] | None = None
        if not (delivery.header and delivery.header.note):  # other programs may offer its key too
            note.branch = Branch(share=0, others=meetings_after(topology, wire.stage, stage))
        visit.transfer = delivery.seconds
        visit.queued = max(0.0, self.ready_at - note.sent - delivery.seconds)

    @property
    def is_spare_copy(self) -> bool:
        """Only a join reads an empty message's offer."""
        is_offer = self.inputs.first.delivery.address.kind == "offer"
        return self.note.is_sent_twice and is_offer and not self.inputs.join

    @property
    def is_plain(self) -> bool:
        """Whether it can go straight to the handler, with no `prepare`."""
        note = self.note
        return not (note.stream or note.failure or note.empty or self.inputs.join or self._refusal)

    @property
    def is_suspect(self) -> bool:
        """Whether workers have died on it, and one more death would fail it."""
        return 0 < self._deaths == self._config.attempts - 1

    @property
    def can_be_handed_back(self) -> bool:
        return all(each.can_be_handed_back for each in self.inputs)

    @property
    def is_open(self) -> bool:
        """Whether it wants more from its handler."""
        return not (self._has_ended or self.is_withdrawn or self.request.cancelled)

    def parts(self) -> list[Part]:
        """What this pod has of its request. Any thread may call it."""
        outputs = self._outputs.parts() if self._outputs else []
        if cut := self.inputs.cut:
            outputs.append(Part(self.origin.token, cut.absorbed))
        return [*(each.part() for each in self.inputs), *outputs] if self.origin.token else []

    def heed(self, notice: LateWork) -> None:
        """Cancel it if it is work that a join has gone on without."""
        inputs, is_that_join = self.inputs, notice.cutoff.join == self._here
        branches = [each.note.branch for each in inputs.received.values()]
        if inputs.cut and inputs.cut.cutoff.id == notice.cutoff.id:
            return
        if branches and all(each.is_late_for(notice.cutoff) for each in branches):
            self.cancel(reasons.LATE_WORK, is_late=False)
        elif is_that_join and {*self.note.branch.lineage} & {*notice.passed_over}:
            inputs.pass_over()

    # Before the handler

    async def prepare(self, io: Driver, went_on: Callable[[LateWork], None]) -> bool:
        """Wait for its data. False if it has been dealt with, or is not for this worker now.

        `went_on` is called if it is a join's, and does not wait for all its inputs.
        """
        inputs = self.inputs
        try:
            if refusal := self._refusal:
                await self._send_failure(io, refusal)
                return False
            if not await inputs.gather(io, self._is_wanted):
                return False
            if notice := inputs.join and inputs.join.late_work:
                went_on(notice)
            if inputs.has_failed:
                await self._send_failure(io, None)
            elif inputs.is_empty:
                self.visit.gathered()
                await self.conclude(io, None)
            elif not self._config.needs_whole_inputs or await inputs.read_to_end(
                io, self._is_wanted
            ):
                self.visit.gathered()
                self.visit.transfer += (now := time.monotonic()) - self.ready_at
                self.ready_at = now
                return True
        except StagewireError as error:
            await self._send_failure(io, StageFailure.of(self._here, error))
        return False

    def start(self, is_quick: bool) -> bool:
        """False if it is not to run. A quick handler will have ended before word of this came."""
        if not self.is_open:
            return False
        self.has_started = True
        self.visit.queued += time.monotonic() - self.ready_at
        for each in self.inputs:  # any of a join's can be the first on its next attempt
            each.delivery.start()
        if self.inputs.first.delivery.redelivered or not is_quick:
            self.report_start()
        if tracing.is_active():
            self._start_span()
        return True

    def report_start(self) -> None:
        """Tell its sender, which then counts the loss of this pod against it."""
        delivery = self.inputs.first.delivery
        if self.has_started and self.is_kept and not self._is_start_reported:
            self._is_start_reported = True
            notice = Notify(self._stage, OfferStarted(delivery.address), True, delivery.sender)
            self._config.wire.client.events.tell(notice)

    def save(self) -> list[Callable[[], None]] | None:
        """What undoes a handler's changes to it. None if its input is still coming."""
        inputs = self.inputs.received.values()
        if any(each.is_open for each in inputs):
            return None
        return [self.visit.save(), *(each.save() for each in inputs)]

    # The handler's results. An error in sending one fails this request, and is not raised.

    async def emit(self, io: Driver, result: object) -> None:
        try:
            for output in self._route[0].address(result):
                await self._send_chunk(io, output)
        except Exception as error:  # noqa: BLE001
            await self.fail(io, error)

    async def conclude(self, io: Driver, result: object) -> None:
        try:
            addresser, forwarder = self._route
            outputs = [] if result is None else addresser.address(result)
            last = {output.stage: output for output in outputs}
            for index, output in enumerate(outputs if len(last) < len(outputs) else ()):
                if any(later.stage == output.stage for later in outputs[index + 1 :]):
                    await self._send_chunk(io, output)
            for each in self.inputs.received.values():
                await each.await_share(io)
                if (failure := each.note.failure) and failure.is_lost:  # the handler hid that
                    raise failure.error(self.request.id)
            await forwarder.finish(io, last, self.inputs.branch)
            self._has_ended = True
        except Exception as error:  # noqa: BLE001
            await self.fail(io, error)

    async def fail(self, io: Driver, error: BaseException) -> None:
        is_passed_on = isinstance(error, RequestFailed) and self.inputs.failure is not None
        is_aborted = isinstance(error, StreamAborted) and not isinstance(error, RequestFailed)
        if self.is_open and not is_passed_on:
            trace = None if isinstance(error, StreamAborted) else error
            log.error("request %r failed: %s", self.request.id, brief(error), exc_info=trace)
        failure = StageFailure.of(self._here, error)
        await self._send_failure(io, failure, is_logged=not is_passed_on)
        if is_aborted and self.has_output:  # its reader has had enough, or is gone
            self.error = ""

    # Its end

    def cancel(self, reason: str, is_late: bool) -> None:
        """Abort its inputs and outputs. Any thread may call it."""
        if is_late and self.has_started and not (self.has_output or self._has_ended):
            self.error = "no result by the request's deadline"
        self.request.reason = reason
        self._abort_outputs(reason)
        self.inputs.abort(reason)

    def dismiss(self, consumed: bool = True) -> None:
        """End it unrun, as it is not for this worker."""
        self._settle(consumed)

    def abandon(self) -> None:
        """End it as the death of this process would."""
        for each in self.inputs:
            each.delivery.abandon()
        self.is_withdrawn, self._has_ended = True, False

    def finish(self) -> None:
        request, here = self.request, self._here
        if request.cancelled and not self._has_ended:
            if request.reason is None and self._is_unawaited:
                log.error("request %r passed its deadline here; raise `timeout`", request.id)
            self.cancel(request.reason or "its deadline has passed", request.reason is None)
        if not (self._has_ended or request.cancelled):
            self._abort_outputs(f"its worker in stage {here} has stopped")
            self._settle(consumed=False)
        else:
            self._settle(consumed=True)
            self.inputs.abort(f"stage {here} needs no more of it")
        self.inputs.unlink()
        self.visit.end()
        if self.span:
            self.span.end(self.error)

    @property
    def was_completed(self) -> bool:
        """Whether its result or its failure has been sent."""
        return self._has_ended

    @property
    def _refusal(self) -> StageFailure | None:
        """Why it may not run here at all."""
        here, pins, revision = self._here, self.note.context.pins, self._topology.revision
        if self._deaths >= self._config.attempts:
            message = f"a worker died on it each of the {self._deaths} times that it was tried"
            return StageFailure(here, message, type="WorkerDied")
        if pins and pins.get(here, revision) != revision:
            message = (
                "it cannot be resumed, as the revision that began its answer has been replaced"
            )
            return StageFailure(here, message, type="RevisionReplaced")
        return None

    @property
    def _is_unawaited(self) -> bool:
        """Whether it is on a branch with no way to the caller, whose call ends without it."""
        graph = graph_of(self._topology, self.origin.caller, self.origin.unread)
        way_back = graph.distance(self._here, self.note.caller)
        return way_back is None and not self.inputs.branch.is_skip

    @property
    def _route(self) -> tuple[Addresser, Forwarder]:
        """Planned at the first output, from the inputs that have come."""
        if self._planned is None:
            self._planned = self._plan()
        return self._planned

    def _plan(self) -> tuple[Addresser, Forwarder]:
        config, wire, origin = self._config, self._config.wire, self.origin
        graph = graph_of(self._topology, origin.caller, origin.unread)
        fork = Fork(graph, wire.stage, config.outbound, self.inputs.branch, bool(self.inputs.join))
        if not origin.token:
            unknown = [to for to in config.outbound if not graph.is_served(wire.stage, to)]
            self._outputs = Outputs(wire, self._origin_of_offers(), self.visit, only_values=unknown)
            whole = RequestForwarder(wire.client, self._outputs, fork, ())
            return Addresser(fork, config.to), OfferForwarder(whole)
        self._outputs = Outputs(wire, origin, self.visit)
        spooled = set(config.outbound) - {origin.caller} if (config.batch_size or 1) > 1 else ()
        return Addresser(fork, config.to), RequestForwarder(
            wire.client, self._outputs, fork, spooled
        )

    def _origin_of_offers(self) -> Origin:
        forks = dict(fork for each in self.inputs.received.values() for fork in each.origin.forks)
        if not self.inputs.branch.copy:  # each replica's would differ
            forks.setdefault(self._here, core.new_token())
        return self.origin._replace(forks=tuple(forks.items()))

    def _is_wanted(self) -> bool:
        if self._config.wire.client.is_closed:
            self.is_withdrawn = True
        return self.is_open

    def _start_span(self) -> None:
        request, visit = self.request, self.visit
        attributes: dict[str, str | int | float] = {
            "request.id": request.id,
            "attempt": request.attempt,
            "priority": request.priority,
            "queued_seconds": visit.queued,
            "transfer_seconds": visit.transfer,
        }
        self.span = tracing.Span(request.wire.stage, "SERVER", attributes, visit.trace or {})
        visit.trace = self.span.carrier

    async def _send_chunk(self, io: Driver, output: To) -> None:
        self.has_output = True
        await (forwarder := self._route[1]).chunk(io, output)
        if self.is_kept and forwarder.has_sent:
            self._settle(consumed=True)

    async def _send_failure(
        self, io: Driver, own: StageFailure | None, is_logged: bool = False
    ) -> None:
        """Send one onward: an input's own if one has failed, and else this one."""
        if not self.is_open or (failure := self.inputs.failure or own) is None:
            return
        here, self._has_ended = self._here, True
        if failure.stage == here:
            self.error = "" if failure.is_lost else failure.message
            if not is_logged:  # it may have no way to a caller
                log.error("request %r failed: %s", self.request.id, failure.message)
        self.visit.metadata = None  # which may be what could not be sent
        await self._route[1].fail(io, failure, self.inputs.branch)

    def _abort_outputs(self, reason: str) -> None:
        if self._outputs:
            self._outputs.abort(reason)

    def _settle(self, consumed: bool) -> None:
        self.is_kept = False
        self.inputs.settle(consumed)
