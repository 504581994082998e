"""What a handler is given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar, cast

from stagewire.stage.notes import Missing, Origin
from stagewire.stage.serving.config import WorkerConfig
from stagewire.stage.serving.inputs import Chunks, Input
from stagewire.stage.serving.signature import Typed

if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    from stagewire.stage.serving.gathering import Inputs
    from stagewire.stage.serving.visit import Visit

    T = TypeVarWithDefault("T", default=Any)  # so that a bare `Request` is one of any type
else:
    T = TypeVar("T")

_UNREAD: Any = object()


class Request(Typed[T]):
    """A handler that annotates it as `Request[T]` gets a `payload` of that type, validated."""

    def __init__(self, config: WorkerConfig, origin: Origin, inputs: Inputs, visit: Visit) -> None:
        self.id = origin.id
        self.wire = config.wire
        # By the stage that sent each. For one that was asked on all replicas, it is a list.
        self.inputs: dict[str, Any] = inputs.by_stage
        # 1, unless a worker has died on it, or its caller has replayed it
        self.attempt = 1 + inputs.first.delivery.attempts + visit.context.replays
        self.priority = origin.priority
        self.reason: str | None = None  # why it was cancelled
        self._origin, self._inputs, self._visit = origin, inputs, visit
        self._convert = config.convert
        self._converted: T = _UNREAD

    @property
    def payload(self) -> T:
        """Its input, whole. In a join, a dict of them by stage."""
        if self._converted is not _UNREAD:
            return self._converted
        value = _payloads(self.inputs) if self._inputs.join else self._inputs.first.payload
        if self._convert:
            value = self._converted = self._convert(value)
        return cast(T, value)

    async def read(self) -> T:
        """The same, without blocking the event loop while a streamed input comes."""
        for each in self._inputs.received.values():
            await each.read()
        return self.payload

    @property
    def chunks(self) -> Chunks:
        """Its input as it comes, for `for` or `async for`."""
        if self._inputs.join:
            raise ValueError(
                f"a join has an input from each of {list(self.inputs)};"
                " read request.inputs[stage].chunks"
            )
        chunks = self._inputs.first.chunks
        chunks.convert = self._convert
        return chunks

    @property
    def missing(self) -> list[Missing]:
        """The (stage, replica) pairs that this join, or an earlier one, has gone on without.

        The replica is None for a stage that was not asked on all.
        """
        sources, own = self.inputs if self._inputs.join else (), self._inputs.missing
        return [each for each in self._visit.missing if each in own or each[0] not in sources]

    def progress(self, value: object) -> None:
        """Tell the caller's `on_progress`. Any thread may call it, and it never waits.

        Only the latest value is sure to arrive. It is no part of the result.
        """
        self._visit.progress.report(value)

    def validate(self) -> None:
        """Convert an input that is here whole, before the handler runs. Raises UnsupportedValue."""
        self._converted = _UNREAD
        for each in self._inputs.received.values():
            if not each.is_whole:
                return
        self._converted = self.payload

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


def _payloads(inputs: dict[str, Input | list[Input]]) -> dict[str, Any]:
    return {
        stage: [each.payload for each in came] if isinstance(came, list) else came.payload
        for stage, came in inputs.items()
    }
