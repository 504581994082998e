"""What a handler is given."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stagewire.stage.inputs import Input
from stagewire.stage.notes import Origin
from stagewire.wire import Wire


class Request:
    def __init__(self, wire: Wire, origin: Origin, attempt: int, joined: bool) -> None:
        self.id = origin.id
        self.wire = wire
        self.inputs: dict[str, Input] = {}  # by the stage that sent each
        self.attempt = attempt  # 1, unless a worker has died on it
        self.reason: str | None = None  # why it was cancelled
        self._joined = joined
        self._origin = origin

    @property
    def _first(self) -> Input:
        return next(iter(self.inputs.values()))

    @property
    def payload(self) -> Any:
        """Its input, whole. In a join, a dict of them by stage."""
        if self._joined:
            return {stage: each.payload for stage, each in self.inputs.items()}
        return self._first.payload

    @property
    def chunks(self) -> Iterator[Any]:
        """Its input, as it comes."""
        if self._joined:
            raise ValueError(
                f"a join has an input from each of {list(self.inputs)};"
                " read request.inputs[stage].chunks"
            )
        return self._first.chunks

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
