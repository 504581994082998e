"""Noticing that a request has been lost with a pod, without waiting for its deadline.

The operator tells a Caller's agent when a pod comes, goes, restarts or loses a link. The Caller
then asks every pod what it has of the requests in progress. A request is whole if those parts can
make up the share that has not come back, and each unfinished stream has both its ends. A request
that is only slow is always whole, so it is never replayed.

Pods answer at different moments, and a request can move meanwhile. So it counts as lost only after
two searches in a row, each of which every pod has answered.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from stagewire.core import Driver
from stagewire.errors import StagewireError
from stagewire.protocol.local import Locate, Located
from stagewire.protocol.parts import MAX_LOCATED, Part
from stagewire.stage.calling.attempts import Attempt

_LAG_SECONDS = 2.0  # other agents may hear of the change later, and send requests to a lost pod
_PERIODS = 0.25, 0.5, 0.5, 0.5, 1.0, 2.0, 4.0, 8.0  # from one search to the next; the last repeats
_LONGEST_SEARCH = 2.0


def is_whole(missing: int, parts: Collection[Part]) -> bool:
    """`missing` is the share that its caller still awaits."""
    read, written = {part.reads for part in parts}, {part.writes for part in parts}
    for part in (each for each in parts if each.needs_other_end):
        if (part.reads and part.reads not in written) or (part.writes and part.writes not in read):
            return False
    return _is_xor_of_some(missing, (part.share for part in parts))


def _is_xor_of_some(target: int, shares: Iterable[int]) -> bool:
    """By Gaussian elimination. Parts overlap, as a handler's input is kept beside its outputs."""
    basis: list[int] = []

    def reduced(value: int) -> int:
        for each in basis:
            value = min(value, value ^ each)
        return value

    for share in shares:
        if remainder := reduced(share):
            basis.append(remainder)
    return not reduced(target)


class LossDetector:
    """It runs on the progress thread."""

    def __init__(self, attempts: Callable[[], list[Attempt]], lost: Callable[[int], None]) -> None:
        self._attempts, self._lost = attempts, lost
        self._until = 0.0  # attempts that began before this are in doubt
        self._searches = 0  # since the last disruption
        self._disrupted = asyncio.Event()

    def disrupted(self) -> None:
        self._until, self._searches = time.monotonic() + _LAG_SECONDS, 0
        self._disrupted.set()

    async def run(self, io: Driver) -> None:
        incomplete: set[int] = set()  # by the last search
        while True:
            if time.monotonic() > self._until and not self._in_doubt():
                incomplete = set()
                await self._disrupted.wait()
            self._disrupted.clear()
            period = _PERIODS[min(self._searches, len(_PERIODS) - 1)]
            self._searches += 1
            earlier, incomplete = incomplete, await self._search(io, min(period, _LONGEST_SEARCH))
            for token in earlier & incomplete:
                self._lost(token)
            if period > _LONGEST_SEARCH and not incomplete:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._disrupted.wait(), period - _LONGEST_SEARCH)

    def _in_doubt(self) -> list[Attempt]:
        return [each for each in self._attempts() if each.began <= self._until]

    async def _search(self, io: Driver, seconds: float) -> set[int]:
        """The tokens of those that are not whole. It takes `seconds`."""
        began, sent = time.monotonic(), [each for each in self._in_doubt() if each.is_sent]
        groups = [sent[at : at + MAX_LOCATED] for at in range(0, len(sent), MAX_LOCATED)]
        found = await asyncio.gather(*(self._search_for(io, each, seconds) for each in groups))
        await io.sleep(began + seconds - time.monotonic())
        return set().union(*found)

    async def _search_for(self, io: Driver, attempts: list[Attempt], seconds: float) -> set[int]:
        before = {each.origin.token: each.replies.missing for each in attempts}
        parts = defaultdict(list)
        try:
            located = await io.call(Locate(list(before)), seconds, Located)
        except StagewireError:
            return set()
        for part in located.parts:
            parts[part.request].append(part)
        unchanged = (each for each in attempts if each.replies.missing == before[each.origin.token])
        return {
            each.origin.token
            for each in (unchanged if located.is_complete else ())
            if not is_whole(each.replies.missing, parts[each.origin.token] + each.parts())
        }
