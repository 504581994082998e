"""The targets, each a ratio of figures from one run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from bench.payloads import DICT, LARGE, MEDIUM, SMALL
from bench.samples import Name, Samples
from stagewire.units import MiB

OURS, QUERY = "Stagewire", "Query-read-cleanup"
UNCHECKED = "Stagewire, unchecked"  # for ratios to peers, none of which checks anything
IN_PLACE, NIXL_ON_HOST = "Stagewire, same node, empty", "NIXL, one host"


@dataclass(frozen=True)
class Target:
    what: str
    relation: Literal["≥", "≤"]
    bound: float
    figure: Callable[[Samples], float]

    def is_met(self, figure: float) -> bool:
        return figure >= self.bound if self.relation == "≥" else figure <= self.bound


def _ratio(above: Name, below: Name, samples: Samples) -> float:
    return samples.median(*above) / samples.median(*below)


def at_least(what: str, bound: float, above: Name, below: Name) -> Target:
    return Target(what, "≥", bound, partial(_ratio, above, below))


def at_most(what: str, bound: float, above: Name, below: Name) -> Target:
    return Target(what, "≤", bound, partial(_ratio, above, below))


def targets() -> Iterator[Target]:
    yield from _bulk()
    yield from _small()
    yield Target("Idle agent: % of a core", "≤", 1, lambda s: 100 * s.median("cores", OURS, "idle"))
    yield Target(
        "Idle agent: MiB beyond its pool",
        "≤",
        60,
        lambda s: s.median("bytes beyond the pool", OURS, "idle") / MiB,
    )
    for verb, few, many, what in [
        ("get", "10,000", "100,000", "keys"),
        *((verb, "8", "80", what) for what in ("senders", "receivers") for verb in ("get", "take")),
    ]:
        above, below = ((f"send and {verb}", OURS, f"{count} {what}") for count in (many, few))
        yield at_most(f"Send and `{verb}`: time with {many} {what} ÷ {few}", 1.5, above, below)
    for size, peer, bound in ((SMALL.name, QUERY, 2), (LARGE.name, "Mooncake, tuned", 0.95)):
        what = f"`get` over Mooncake, {size}, unchecked: speed ÷ {peer}"
        ours = "get", f"{OURS} over Mooncake, unchecked", size
        yield at_least(what, bound, ("get", peer, size), ours)
    yield from _runtime()
    yield from _control()


def _bulk() -> Iterator[Target]:
    for peer, bound in ("Two sockets", 0.9), ("NIXL, tuned", 1.1):
        what = f"`get`, {MEDIUM.name}, unchecked: speed ÷ {peer}"
        yield at_least(what, bound, ("get", peer, MEDIUM.name), ("get", UNCHECKED, MEDIUM.name))
    peers = {"Two sockets": 0.85, "Mooncake": 2.5, "Mooncake, tuned": 1.7, "NIXL, tuned": 1.3}
    for size, bounds in (MEDIUM.name, ("Mooncake", "Mooncake, tuned")), (LARGE.name, peers):
        for peer in bounds:
            what = f"`get`, {size}, unchecked: speed ÷ {peer}"
            yield at_least(what, peers[peer], ("get", peer, size), ("get", UNCHECKED, size))
    for size in MEDIUM.name, LARGE.name:
        what = f"`get`, {size}: speed ÷ unchecked"
        yield at_least(what, 0.9, ("get", UNCHECKED, size), ("get", OURS, size))
    large = LARGE.name
    yield at_most(
        f"CPU per GB, {large}, unchecked: ÷ Mooncake",
        0.4,
        ("CPU s/GB", UNCHECKED, large),
        ("CPU s/GB", "Mooncake", large),
    )
    yield at_least(
        f"`put` → `get`, {DICT.name}, unchecked: speed ÷ SharedMemoryConnector",
        10,
        ("put + get", "SharedMemoryConnector", DICT.name),
        ("put to get", UNCHECKED, DICT.name),
    )
    for suffix, bound in (("", 20), (" + first read", 1.5)):
        yield at_least(
            f"`empty` + `put` → `get`{suffix}, {large}, same node: speed ÷ {NIXL_ON_HOST}",
            bound,
            (f"get{suffix}", NIXL_ON_HOST, large),
            (f"put to get{suffix}", IN_PLACE, large),
        )


def _small() -> Iterator[Target]:
    size = SMALL.name
    what = f"`get`, {size}, unchecked: speed ÷ {QUERY}"
    yield at_least(what, 3, ("get", QUERY, size), ("get", UNCHECKED, size))
    yield at_most(
        f"`put` → waiting `get`, {size}: time with a busy producer ÷ an idle one",
        1.5,
        ("put to get", OURS, "busy producer"),
        ("put to get", OURS, "idle producer"),
    )
    yield at_least(
        f"`offer` → `take`, {size}, unchecked: payloads per second ÷ {QUERY}",
        15,
        ("payloads/s", UNCHECKED, "flood"),
        ("payloads/s", QUERY, "flood"),
    )
    yield at_least(
        "A repeated miss: speed ÷ one ZMQ query",
        20,
        ("miss", QUERY, "64 keys"),
        ("miss", OURS, "64 keys"),
    )
    yield Target(
        "A repeated miss: packets in 2 s of polling, beyond an idle link's",
        "≤",
        0,
        lambda s: s.median("packets beyond an idle link's", OURS, "64 keys"),
    )
    yield small_behind_large()


def small_behind_large() -> Target:
    return Target(
        f"`put` → `get`, {SMALL.name}, behind {LARGE.name} payloads: p99 ÷ one such `get`",
        "≤",
        0.1,
        lambda s: (
            s.p99("put to get", OURS, "behind large ones") / s.median("get", OURS, "one large")
        ),
    )


def _runtime() -> Iterator[Target]:
    for streams in ("1 stream", "64 streams"):
        what = f"4 KiB chunks per second, {streams}: ÷ `offer` → `take`"
        yield at_least(what, 1, ("payloads/s", OURS, streams), ("payloads/s", OURS, "flood"))
    ours, theirs = (("batches/s", who, "4 ranks") for who in (OURS, "multiprocessing.managers"))
    yield at_least("Rank queue, 4 ranks: speed ÷ `multiprocessing.managers`", 10, ours, theirs)
    ours, bare = (
        ("send round a ring, for each hop", who, "4 KiB request")
        for who in ("Stage", "offer and take")
    )
    yield at_most("A hop with an empty handler: time ÷ a bare `offer` → `take`", 2, ours, bare)


def _slowest(name: Name, samples: Samples) -> float:
    return samples.p99(*name)


def _control() -> Iterator[Target]:
    def plain(what: str, bound: float, measure: str, case: str, unit: float = 1) -> Target:
        return Target(what, "≤", bound, lambda s: s.median(measure, OURS, case) / unit)

    few, many, cpu = "100 simulated pods", "1,000 simulated pods", "operator's CPU seconds"
    known = "A new sender listens and has its address → every receiver knows it: ms"
    yield plain(known, 100, "new sender", "from address and agent", 0.001)
    dead = "A node is cut off → `Degraded` names the edge: seconds"
    yield plain(dead, 15, "seconds to Degraded", "a node is cut off")
    for case, bound in (("leader killed", 20), ("leader stopped", 3)):
        name = "seconds to the next pod", OURS, case
        what = f"{case.capitalize()} → its successor creates a pod: the most seconds"
        yield Target(what, "≤", bound, partial(_slowest, name))
    yield at_most(
        f"{many}: time to create ÷ the Deployment controller's",
        0.5,
        ("seconds to create", OURS, many),
        ("seconds to create", "Deployment controller", many),
    )
    yield plain(f"{many}: links missing", 0, "links missing", many)
    yield plain(f"{many}: operator's peak MiB", 250, "operator's peak MiB", many)
    yield at_most(f"{many}: operator's CPU ÷ that for 100", 12, (cpu, OURS, many), (cpu, OURS, few))
    yield plain(
        f"{many}, settled for 60 s: writes besides the Lease", 0, "other writes in 60 s", many
    )
