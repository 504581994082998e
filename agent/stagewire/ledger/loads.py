"""What a pod's programs report of their requests."""

from collections.abc import Callable

from msgspec.structs import replace

from stagewire.protocol.control import HandlerFault
from stagewire.protocol.figures import RequestFigures
from stagewire.protocol.local import Load
from stagewire.protocol.parts import Part

_STALE_SECONDS = 1.0  # a Stage reports four times as often, unless it is held up


class Loads:
    def __init__(self, is_alive: Callable[[int], bool], now: Callable[[], float]) -> None:
        self.totals = RequestFigures()  # since the agent's process started
        self.latest_fault: HandlerFault | None = None
        self._is_alive, self._now = is_alive, now
        self._latest: dict[tuple[int, str], tuple[float, Load]] = {}  # by wire and reporter

    def report(self, wire: int, load: Load) -> None:
        if load.parts is None and not (load.queued or load.executing):
            self._latest.pop((wire, load.reporter), None)
        else:
            self._latest[wire, load.reporter] = self._now(), load
        if load.counts:
            self.totals += load.counts
        if load.error:
            self.latest_fault = HandlerFault(load.error, load.is_hung)

    def current(self) -> list[Load]:
        self._latest = {key: each for key, each in self._latest.items() if self._is_alive(key[0])}
        return [load for _, load in self._latest.values()]

    def parts(self) -> tuple[list[Part], bool]:
        """What its Stages have of requests, and whether all have reported lately."""
        self.current()
        parts, is_current = list[Part](), True
        for reported_at, load in self._latest.values():
            if load.parts is not None and self._now() > reported_at + _STALE_SECONDS:
                parts += (replace(part, needs_other_end=False) for part in load.parts)
                is_current = False
            else:
                parts += load.parts or ()
        return parts, is_current
