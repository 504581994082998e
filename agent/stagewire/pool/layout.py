"""Where things lie in a pool. The operator sizes pods by this, and the agent lays them out.

    pool    header | one region for each end of an edge
    region  records | lane for small payloads | bulk | bounce buffer (receivers only)

Regions share nothing, so inbound data can never starve an outbound edge.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import msgspec

from stagewire.units import KiB, MiB, round_up

PAGE = 4 * KiB
HEADER_SIZE = PAGE
FUTEX_AT = 48  # on which programs wait for the count of changes
CHANGES_AT, WATCHES_AT = 60, 64  # counters, which fill the rest of the header
RECORD_SIZE = 64
ALIGNMENT = 64
SMALL = 68 * KiB  # 64 KiB and its header: a payload that uses the lane, and travels on the link
SMALLEST_KEPT = 256 * KiB  # less is copied out, so a program that keeps thousands holds no locks
PIECE_SIZE = 1 * MiB
BOUNCE_PIECES = 4
PEERS_EDGE = "~peers"  # in place of a stage's name: between standalone agents
_BESIDE_AN_ENGINE = 32 * MiB


class EdgeEnd(msgspec.Struct, frozen=True, omit_defaults=True):
    """This pod's end of one edge."""

    role: Literal["sender", "receiver"]
    stage: str  # the stage at the other end
    budget: int
    in_flight: int
    share: bool = False  # the budget is a share of the stage's pool.size
    # With a one-sided engine, large payloads lie in the ranks' own pools and have this budget.
    engine: str = ""
    engine_budget: int = 0

    @property
    def stated_budget(self) -> int:
        """The one that follows from the spec."""
        return self.engine_budget or self.budget

    @property
    def setting(self) -> str:
        """What to raise for a larger budget."""
        if self.stage == PEERS_EDGE:
            return "memory_pool_size"
        return "the stage's pool.size" if self.share else "the edge's inFlight or payloadSize"

    @property
    def capacity(self) -> int:
        """The budget, with room on top for each payload's key, header and alignment."""
        allowance = min(KiB + self.budget // self.in_flight // 64, 256 * KiB)
        return round_up(self.budget + self.in_flight * allowance + 16 * KiB, PAGE)

    @property
    def largest_typical(self) -> int:
        """The room for one payload of `payloadSize`, with its share of the allowance."""
        return self.capacity // self.in_flight

    @property
    def lane(self) -> int:
        return round_up(min(max(self.budget // 64, 2 * SMALL), 4 * MiB), PAGE)

    @property
    def records(self) -> int:
        """How many payloads can be outstanding at once, however small they are."""
        by_budget = min(max(self.budget // (2 * KiB), 4096), 262_144)
        return round_up(max(by_budget, 2 * self.in_flight), PAGE // RECORD_SIZE)


def with_engine(end: EdgeEnd, engine: str) -> EdgeEnd:
    """The agent then needs room only for descriptors and small payloads."""
    if engine == "Stream":
        return end
    return msgspec.structs.replace(
        end, budget=min(end.budget, _BESIDE_AN_ENGINE), engine=engine, engine_budget=end.budget
    )


@dataclass(frozen=True)
class RegionLayout:
    """The offsets of one region's parts, each ending where the next begins."""

    edge: EdgeEnd
    records: int
    lane: int
    bulk: int
    bounce: int
    end: int


def lay_out(edges: Iterable[EdgeEnd]) -> list[RegionLayout]:
    regions = []
    start = HEADER_SIZE
    for edge in edges:
        lane = start + edge.records * RECORD_SIZE
        bulk = lane + edge.lane
        bounce = bulk + edge.capacity
        end = bounce + (BOUNCE_PIECES * PIECE_SIZE if edge.role == "receiver" else 0)
        regions.append(RegionLayout(edge, start, lane, bulk, bounce, end))
        start = end
    return regions


def pool_size(edges: Iterable[EdgeEnd]) -> int:
    return max((region.end for region in lay_out(edges)), default=HEADER_SIZE)
