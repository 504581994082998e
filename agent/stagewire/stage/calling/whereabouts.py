"""Which stage has a request that is about to pass its deadline, for its Timeout to name.

At the deadline every stage drops the request. So the pods are asked just before.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Collection

from stagewire.core import Driver
from stagewire.errors import StagewireError, Timeout
from stagewire.protocol.local import Locate, Located
from stagewire.protocol.parts import MAX_LOCATED, Place
from stagewire.stage.calling.attempts import InFlightRequest
from stagewire.stage.graph import Graph

_LONGEST_LEAD = 0.12
_PERIOD = 0.04  # of the searches
_SHORTEST_SEARCH = 0.004
_MOST_NAMED = 8  # replicas


def lead_time(timeout: float) -> float:
    """How long before its deadline the search for a request begins."""
    return min(_LONGEST_LEAD, timeout / 2)


def timeout_of(request: InFlightRequest, graph: Graph) -> Timeout:
    """Its `stage` is one that has the request, and is not just waiting for another of those."""
    replying = (Place(0, stage) for stage in request.attempt.replies.open_sources)
    by_stage: dict[str, list[Place]] = defaultdict(list)
    for place in (*request.places, *replying):
        by_stage[place.stage].append(place)
    late = f"request {request.id!r} did not end within {request.timeout:g}s"
    if not by_stage:
        first = request.input.stages[0]
        unknown = f"it was sent to stage {first}, and no pod says where it is"
        return Timeout(f"{late}; {unknown}").at(first)

    def others_before(stage: str) -> int:
        return sum(graph.distance(other, stage) is not None for other in by_stage)

    stage = min(sorted(by_stage), key=others_before)
    beside = [each for each in sorted(by_stage) if graph.distance(stage, each) is None]
    described = (_describe(each, by_stage[each]) for each in (stage, *beside))
    return Timeout(f"{late}; it was {', and '.join(described)}").at(stage)


def _describe(stage: str, places: Collection[Place]) -> str:
    where = "in" if any(each.is_claimed for each in places) else "waiting for a worker of"
    replicas = sorted({each.replica for each in places if each.replica is not None})
    numbers = ", ".join(map(str, replicas[:_MOST_NAMED])) + ", ..." * (len(replicas) > _MOST_NAMED)
    return f"{where} stage {stage}" + f" (replica {numbers})" * bool(replicas)


class Whereabouts:
    """It runs on the progress thread, and sets the `places` of the requests that it watches."""

    def __init__(self) -> None:
        self._watched: list[InFlightRequest] = []
        self._added = asyncio.Event()

    def watch(self, request: InFlightRequest) -> None:
        self._watched.append(request)
        self._added.set()

    async def run(self, io: Driver) -> None:
        while True:
            self._added.clear()
            self._watched = [each for each in self._watched if not each.results.ended]
            if not self._watched:
                await self._added.wait()
                continue
            began = time.monotonic()
            with contextlib.suppress(StagewireError):
                await self._search(io, self._watched[:MAX_LOCATED])
            await io.sleep(began + _PERIOD - time.monotonic())

    async def _search(self, io: Driver, requests: list[InFlightRequest]) -> None:
        by_token = {each.attempt.origin.token: each for each in requests}
        soonest = min(each.attempt.origin.time_left for each in requests)
        seconds = min(max(soonest / 2, _SHORTEST_SEARCH), _PERIOD)
        found = defaultdict(list)
        for place in (await io.call(Locate([*by_token], True), seconds, Located)).places:
            found[place.request].append(place)
        for token in found.keys() & by_token.keys():
            by_token[token].places = found[token]
