"""What a handler is given."""

from __future__ import annotations

from typing import Any

from stagewire.stage.notes import Origin
from stagewire.stage.serving.gathering import Inputs
from stagewire.stage.serving.inputs import Chunks, Input
from stagewire.stage.serving.visit import Visit
from stagewire.wire import Wire


class Request:
    def __init__(self, wire: Wire, origin: Origin, inputs: Inputs, visit: Visit) -> None:
        self.id = origin.id
        self.wire = wire
        self.inputs: dict[str, Input] = inputs.by_stage  # by the stage that sent each
        # 1, unless a worker has died on it, or its caller has replayed it
        self.attempt = 1 + inputs.first.delivery.attempts + visit.context.replays
        self.priority = origin.priority
        self.reason: str | None = None  # why it was cancelled
        self._joined = bool(inputs.joined)
        self._origin, self._visit = origin, visit

    @property
    def _first(self) -> Input:
        return next(iter(self.inputs.values()))

    @property
    def payload(self) -> Any:
        """Its input, whole. In a join, a dict of them by stage."""
        if self._joined:
            return {stage: each.payload for stage, each in self.inputs.items()}
        return self._first.payload

    async def read(self) -> Any:
        """The same, without blocking the event loop while a streamed input comes."""
        if self._joined:
            return {stage: await each.read() for stage, each in self.inputs.items()}
        return await self._first.read()

    @property
    def chunks(self) -> Chunks:
        """Its input as it comes, for `for` or `async for`."""
        if self._joined:
            raise ValueError(
                f"a join has an input from each of {list(self.inputs)};"
                " read request.inputs[stage].chunks"
            )
        return self._first.chunks

    @property
    def metadata(self) -> dict[str, Any]:
        """As submitted. Later stages see the changes that are made before the first output."""
        return self._visit.read_metadata()

    @property
    def delivered(self) -> list[Any]:
        """The results that its caller already has. A handler that reads this must continue them."""
        return [value for _, value in self._visit.read_delivered()]

    def delivered_by(self, stage: str) -> list[Any]:
        """The same for a request with several answers: those results that `stage` sent."""
        return [value for sender, value in self._visit.read_delivered() if sender == stage]

    @property
    def caller(self) -> str:
        """The stage that submitted it; for a plain offer, the stage that offered it."""
        return self._origin.caller

    @property
    def time_left(self) -> float:
        """The seconds until its deadline, to pass as a `timeout` or a `ttl`."""
        return self._origin.time_left

    @property
    def cancelled(self) -> bool:
        """Whether nobody wants the result any more. A generator is closed at its next yield."""
        return self.reason is not None or not self.time_left
