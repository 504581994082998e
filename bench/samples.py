"""What was measured, and the rounds in which that is done."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

Name = tuple[str, str, str]  # what was measured, by which method, in which case


class Samples:
    def __init__(self) -> None:
        self.values: dict[Name, list[float]] = defaultdict(list)
        self.recording = True  # not while warming up

    def add(self, name: Name, values: Iterable[float]) -> None:
        if self.recording:
            self.values[name] += values

    def median(self, *name: str) -> float:
        """Raises KeyError for what this run left out."""
        return statistics.median(self._get(name))

    def p99(self, *name: str) -> float:
        """The largest, of fewer than a hundred."""
        values = sorted(self._get(name))
        return values[len(values) * 99 // 100]

    def _get(self, name: tuple[str, ...]) -> list[float]:
        measure, method, case = name
        if (measure, method, case) not in self.values:
            raise KeyError(name)
        return self.values[measure, method, case]


Turn = Callable[[Samples], None]  # measures one case once
Turns = dict[str, Turn]  # by case


def rounds(count: int, samples: Samples) -> Iterator[int]:
    """`count` rounds, after one to warm up."""
    for number in range(1 + count):
        samples.recording = number > 0
        yield number


def take_turns(groups: Iterable[Turns], count: int, samples: Samples) -> None:
    """Run every turn in each round, in shuffled order."""
    turns = [turn for group in groups for turn in group.values()]
    for _ in rounds(count, samples):
        for turn in random.sample(turns, len(turns)):
            turn(samples)
