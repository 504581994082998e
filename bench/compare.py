"""The same rows on two variants of the package, such as two revisions, taking turns.

A variant is an environment for the agents and workers. This process plays the operator with the
working tree's code, and talks to the agents only over the control channel.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import network, report, runtime, scale, small, transfers
from bench.pairs import METHODS, Site
from bench.payloads import LARGE, pattern_file
from bench.programs import RUNTIME
from bench.samples import Name, Samples, Turns
from bench.targets import IN_PLACE, OURS
from dev import ROOT
from dev.shell import step

LIMIT = 1.10
PARTS = ["cubic", "25gbit", "small", "scale", "runtime"]
DEFAULT_METHODS = [name for name in METHODS if name.startswith(OURS) and "unchecked" not in name]


@dataclass(frozen=True)
class Group:
    """Turns that share their agents and workers.

    Where processes land on the cores and in memory makes one set steadily faster than its twin.
    So each set is replaced after `restart_after` rounds. None keeps one that is slow to start.
    """

    start: Callable[[Site], Turns]
    part: str = "cubic"  # which decides the link
    restart_after: int | None = 3


@dataclass(frozen=True)
class Row:
    """The medians of one figure on two variants."""

    label: str
    name: Name
    first: float
    second: float

    @property
    def ratio(self) -> float:
        """Above 1 if the second is worse."""
        is_rate = self.name[0].endswith("/s")
        return self.first / self.second if is_rate else self.second / self.first

    @property
    def cells(self) -> list[str]:
        measure, method, case = self.name
        amounts = (report.amount(measure, value) for value in (self.first, self.second))
        return [self.label, f"{method}: {measure}, {case}", *amounts, f"{self.ratio:.2f}"]


def measure(
    before: Path, parts: Sequence[str], methods: Sequence[str], rounds: int
) -> Iterator[Row]:
    """The working tree against the checkout `before`."""
    variants = [{"PYTHONPATH": str(folder / "agent")} for folder in (before, ROOT)]
    with pattern_file() as pattern:
        for part in parts:
            with step(f"Comparing: {part}"):
                for group in _groups(part, methods):
                    old, new = alternate(group, variants, pattern, rounds)
                    for name in filter(_is_published, sorted(old.values)):
                        yield Row(part, name, old.median(*name), new.median(*name))


def markdown(rows: Sequence[Row]) -> str:
    marked = [[*row.cells, "**worse**" if row.ratio > LIMIT else ""] for row in rows]
    header = ["Part", "Row", "Before", "Now", "Ratio", f"Over {LIMIT:.2f}"]
    return report.section("Against another revision: p50; above 1 is worse", header, marked)


def alternate(
    group: Group,
    variants: Sequence[Mapping[str, str]],
    pattern: Path,
    rounds: int,
    only: str | None = None,
) -> list[Samples]:
    """Each variant's samples, of all the group's cases or `only` one."""
    found = [Samples() for _ in variants]
    sets = math.ceil(rounds / (group.restart_after or rounds))
    with network.link_for(group.part) as there:
        for number in range(sets):
            with contextlib.ExitStack() as stack:
                order = random.sample(list(zip(variants, found, strict=True)), len(variants))
                sides = [
                    (group.start(Site(there, pattern, stack, env, brief=True)), samples)
                    for env, samples in order
                ]
                cases = [only] if only else list(sides[0][0])
                for recording in [False, *(True for _ in range(number, rounds, sets))]:
                    for case in cases:
                        for turns, samples in random.sample(sides, len(sides)):
                            samples.recording = recording
                            turns[case](samples)
    return found


def _groups(part: str, methods: Sequence[str]) -> Iterator[Group]:
    if part in ("cubic", "25gbit"):
        for method in methods if part == "cubic" else [OURS]:
            yield Group(partial(transfers.turns, method=method), part)
    elif part == "small":
        yield Group(small.turns)
        yield Group(small.polling)
    elif part == "scale":
        for keys, restart_after in zip(scale.KEYS, (3, None), strict=True):
            yield Group(partial(scale.among_keys, keys=keys), restart_after=restart_after)
        for peers, restart_after in zip(scale.PEERS, (3, None), strict=True):
            for end in scale.ENDS:
                start = partial(scale.among_peers, peers=peers, end=end)
                yield Group(start, restart_after=restart_after)
    else:
        yield Group(partial(runtime.ring, method=RUNTIME))
        yield Group(partial(runtime.ring, method=runtime.BARE))
        yield Group(partial(runtime.ranks, method=OURS))


def _is_published(name: Name) -> bool:
    """Whether an ordinary run shows this figure of Stagewire's, or has a target on it."""
    measure, method, case = name
    if measure == "CPU s/GB":
        return case == LARGE.name
    if measure == "put to get + first read":
        return (method, case) == (IN_PLACE, LARGE.name)
    return measure not in ("put + get", "get + first read")
