"""A request in progress, and its attempts: the first, and one for each replay."""

from __future__ import annotations

import time
from collections.abc import Mapping
from concurrent.futures import Future

from msgspec.structs import replace

from stagewire import core
from stagewire.protocol.parts import Part, Place
from stagewire.stage import tracing
from stagewire.stage.branches import Branch
from stagewire.stage.calling.calls import Results
from stagewire.stage.calling.replies import ReplyCollector
from stagewire.stage.calling.request_input import RequestInput
from stagewire.stage.calling.resuming import Resumption
from stagewire.stage.notes import Context, History, Origin
from stagewire.stage.outputs import Outputs
from stagewire.streams.reader import StreamReader
from stagewire.wire import Wire


class Attempt:
    """It has a token of its own, so that what is left of an earlier one is told apart."""

    def __init__(self, origin: Origin, outputs: Outputs, replies: ReplyCollector) -> None:
        self.origin, self.outputs, self.replies = origin, outputs, replies
        self.began = time.monotonic()
        self.readers: dict[int, StreamReader] = {}  # by stream, of replies that are being read
        self.tasks: list[Future[None]] = []
        self.chunks_sent = 0
        self.is_sent = False  # its offer is in the pool
        self.branches: Mapping[str, Branch] = {}  # by stage, once it begins to be sent
        self.streaming_to: list[str] = []  # the stages whose streams are not ended or aborted

    @property
    def wants_no_chunks(self) -> bool:
        return bool(self.branches) and not self.streaming_to

    def parts(self) -> list[Part]:
        """What its Caller has of it."""
        token, readers = self.origin.token, self.readers.items()
        return [
            *self.outputs.parts(),
            *(Part(token, reads=id_, needs_other_end=each.is_open) for id_, each in readers),
            *(Part(token, share) for share in self.replies.waiting_shares),
        ]


class InFlightRequest:
    def __init__(
        self,
        wire: Wire,
        origin: Origin,
        context: Context,
        input_: RequestInput,
        timeout: float,
        merge: bool,
        gather: bool,
    ) -> None:
        self.id, self.key, self.timeout = origin.id, origin.token, timeout
        self.input = input_
        self.results = Results(merge)
        self.span: tracing.Span | None = None
        self.places: list[Place] = []  # where it was last found, near its deadline
        self.submitted_at = time.monotonic()
        self.futile_replays = 0  # since its last result
        self._wire, self._context, self._gather = wire, context, gather
        self._resumption = Resumption(origin.id) if context.is_resumable else None
        self._deaths: dict[str, int] = {}
        self._results_before = 0  # the latest replay
        self.attempt = self._attempt(origin, History(context, []))

    def why_not_replay(self, most: int) -> str:
        count = self.results.count
        if not most:
            return "its Caller has replays=0"
        if count and self._resumption is None:
            return "it was not replayed, as results had come; submit with resume=True to go on"
        if not self.input.is_kept:
            return "it was not replayed, as its chunks were more than a Caller keeps"
        if count == self._results_before and self.futile_replays >= most:
            return f"it was replayed {most} times with no result"
        return ""

    def replay(self, died_in: str) -> Attempt:
        """Begin the next attempt. `died_in` is a stage that lost a worker on the last, if known."""
        if self.results.count != self._results_before:
            self._results_before, self.futile_replays, self._deaths = self.results.count, 0, {}
        self.futile_replays += 1
        if died_in:
            self._deaths = self._deaths | {died_in: self._deaths.get(died_in, 0) + 1}
        context = replace(self._context, replays=self._context.replays + 1, deaths=self._deaths)
        results = []
        if resumption := self._resumption:
            resumption.replayed()
            context, results = replace(context, pins=dict(resumption.revisions)), resumption.results
        origin = self.attempt.origin._replace(token=core.new_token())
        self._context, self.attempt = (
            context,
            self._attempt(origin, History(context, results.copy())),
        )
        return self.attempt

    def forget(self) -> None:
        """It has ended, and the program may keep its call."""
        self.input.forget()
        self._history.delivered = []
        if self._resumption:
            self._resumption.forget()

    def _attempt(self, origin: Origin, history: History) -> Attempt:
        wire, self._history = self._wire, history
        replies = ReplyCollector(
            origin.id, wire.stage, self.results, self._gather, self._resumption
        )
        return Attempt(origin, Outputs(wire, origin, history), replies)
