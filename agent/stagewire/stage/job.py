"""One request's passage through one stage."""

from __future__ import annotations

import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stagewire.client.receiving import Delivery
from stagewire.client.wording import brief
from stagewire.errors import RequestFailed, StagewireError, StreamAborted, Timeout, UnknownEdge
from stagewire.protocol.keys import offer_key
from stagewire.protocol.local import Receive
from stagewire.stage.inputs import Input
from stagewire.stage.notes import Failure, Timing
from stagewire.stage.outputs import Outputs, To
from stagewire.stage.request import Request
from stagewire.wire import Wire

log = logging.getLogger("stagewire")

Handler = Callable[[Request], Any]

_LOOK_SECONDS = 0.25  # how often a wait for data looks at whether it is still wanted
_REPLAY_SECONDS = 5.0
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True)
class Setting:
    """What all jobs of a worker share."""

    wire: Wire
    handler: Handler
    budgets: Mapping[str, int]  # of the inbound edges
    joined: tuple[str, ...]  # the edges whose inputs are asked for by name, in a join
    outbound: tuple[str, ...]
    to: str | None
    attempts: int


class Job:
    def __init__(self, setting: Setting, stage: str, delivery: Delivery, asked: float) -> None:
        """`asked` is when the worker began to wait for it. Raises UnsupportedValue."""
        wire, self.key = setting.wire, delivery.key
        first = Input(wire, stage, self.key, delivery, setting.budgets[stage])
        self.request = Request(
            wire, self.key, {stage: first}, delivery.attempts + 1, bool(setting.joined)
        )
        self.is_kept = True  # by its sender
        self.is_wanted_here = True
        self._setting = setting
        self._note = note = first.note
        self._outputs = Outputs(wire, self.key, note, self._timings)
        self._ready_at = time.time()
        began = min(max(note.sent, asked), self._ready_at)
        self._queued, self._transfer = max(0.0, began - note.sent), self._ready_at - began
        self._computing = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether it can go straight to the handler."""
        note = self._note
        unusual = note.stream or note.failure or note.empty or self._setting.joined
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
        if all(each.note.empty for each in self.request.inputs.values()):
            self._guarded(self._send_nothing)
            return False
        self._transfer += time.time() - self._ready_at
        self._ready_at = time.time()
        return True

    def run(self) -> None:
        if not self.request.cancelled:
            self._queued += time.time() - self._ready_at
            next(iter(self.request.inputs.values())).start()
            self._guarded(self._handle)

    def cancel(self, reason: str) -> None:
        """Any thread may call it."""
        self.request.reason = reason
        self._outputs.abort(reason)
        for each in list(self.request.inputs.values()):
            each.abort(reason)

    def finish(self) -> None:
        if self.request.cancelled:
            self.cancel(self.request.reason or "its deadline has passed")
        elif not self.is_wanted_here:
            self._settle(consumed=False)
            return
        self._settle(consumed=True)
        for each in self.request.inputs.values():
            each.abort(f"stage {self._setting.wire.stage} needs no more of it")

    def _fetch(self) -> bool:
        request, wire = self.request, self._setting.wire
        missing, began = list(self._setting.joined), time.monotonic()
        while self.is_wanted_here and not request.cancelled:
            if self._has_failed_input():
                return True
            for stage in list(missing):
                with contextlib.suppress(Timeout):
                    by_name = Receive(stage, offer_key(self.key), 0, hold=True)
                    found = wire.ends.inlet(stage).fetch(by_name, _LOOK_SECONDS)
                    budget = self._setting.budgets[stage]
                    request.inputs[stage] = Input(wire, stage, self.key, found, budget)
                    missing.remove(stage)
            for each in request.inputs.values() if self._setting.joined else ():
                each.peers = list(request.inputs.values())
                if missing:  # what has not come may be waiting for this to be read
                    each.read_ahead()
            if not missing and all(
                each.has_data(_LOOK_SECONDS) for each in request.inputs.values()
            ):
                return True
            if request.attempt > 1 and not missing and time.monotonic() > began + _REPLAY_SECONDS:
                raise StreamAborted("a worker died after reading more chunks than could be kept")
        return False

    def _has_failed_input(self) -> bool:
        """With no chunk before the failure, for the handler to pass on first."""
        return any(each.is_only_failure for each in self.request.inputs.values())

    def _handle(self) -> None:
        began = time.monotonic()
        result = self._setting.handler(self.request)
        self._computing += time.monotonic() - began
        if inspect.isgenerator(result):
            with contextlib.closing(result):
                self._stream(result)
        elif inspect.iscoroutine(result) or inspect.isasyncgen(result):
            raise TypeError("a handler is a plain function or a generator, and this one is async")
        elif result is not None and not self.request.cancelled:
            several = (
                type(result) in (list, tuple) and result and all(type(r) is To for r in result)
            )
            outputs = dict(map(self._addressed, results := result if several else [result]))
            if len(outputs) < len(results) or outputs.keys() - self._setting.outbound:
                raise ValueError(f"return at most one output for each of {self._setting.outbound}")
            for stage, value in outputs.items():
                self._outputs.whole(stage, value)
        if not self.request.cancelled:
            self._outputs.end()
            if not self._outputs.sent_to:
                self._send_nothing()

    def _stream(self, results: Iterator[Any]) -> None:
        began = time.monotonic()
        for result in results:
            self._computing += time.monotonic() - began
            if self.request.cancelled:
                return
            self._outputs.chunk(*self._addressed(result))
            if self.is_kept:
                self._settle(consumed=True)
            began = time.monotonic()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            inputs = self.request.inputs.values()
            passed_on = isinstance(error, RequestFailed) and any(
                each.note.failure for each in inputs
            )
            if not (passed_on or self.request.cancelled):
                trace = not isinstance(error, StreamAborted)
                log.error("request %r failed: %s", self.request.id, brief(error), exc_info=trace)
            self._fail(brief(error, _LONGEST_MESSAGE))

    def _fail(self, message: str) -> bool:
        """With an input's own failure, if it has one."""
        if not self.request.cancelled:
            earlier = filter(None, (each.note.failure for each in self.request.inputs.values()))
            failure = next(earlier, Failure(self._setting.wire.stage, message))
            self._outputs.fail(failure, self._toward_caller(), self._passed())
        self.is_wanted_here = True
        return False

    def _send_nothing(self) -> None:
        for stage in self._setting.outbound:
            if stage not in self._passed():
                self._outputs.whole(stage, None, empty=True, passed=self._passed())

    def _passed(self) -> tuple[str, ...]:
        return *self._note.passed, self._setting.wire.stage

    def _toward_caller(self) -> list[str]:
        """A stage knows only its own edges, so any may be the way."""
        setting = self._setting
        if self._note.caller in setting.outbound:
            return [self._note.caller]
        return [stage for stage in setting.outbound if stage not in self._passed()]

    def _addressed(self, result: Any) -> To:
        if type(result) is To:
            return result
        setting = self._setting
        onward = [stage for stage in setting.outbound if stage != self._note.caller]
        stages = [setting.to] if setting.to else onward or list(setting.outbound)
        if len(stages) != 1:
            edges = (
                f"edges to {', '.join(stages)}; name one with To, or Stage(to=)"
                if stages
                else "no outbound edge"
            )
            raise UnknownEdge(f"the handler gave a result, and the stage has {edges}")
        return To(stages[0], result)

    def _settle(self, consumed: bool) -> None:
        self.is_kept = False
        for each in self.request.inputs.values():
            each.settle(consumed)

    def _timings(self) -> tuple[Timing, ...]:
        inputs = self.request.inputs.values()
        earlier = dict.fromkeys(timing for each in inputs for timing in each.note.timings)
        computing = max(0.0, self._computing - sum(each.waited for each in inputs))
        return *earlier, Timing(self._setting.wire.stage, self._queued, self._transfer, computing)
