"""What the senders' and the receivers' logs say together. No I/O."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

LONGEST_FAULT = 10.0
# A call may be suspended twice over, and then has its timeout and the grace of a stuck agent.
HANG_SECONDS = 2 * LONGEST_FAULT + 2 + 5
RUN_OF_FAULTS = 60.0  # no payload is held up for longer by one fault after another


@dataclass(frozen=True)
class Log:
    """One run of one program. Each line begins with a time, on the clock of these two."""

    lines: Iterable[str]
    ended: float | None = None  # None for one whose pauses mean nothing
    pod_destroyed: float = math.inf


class Deed(NamedTuple):
    at: float
    pod_destroyed: float

    @property
    def shortly_before_destruction(self) -> bool:
        return self.pod_destroyed - self.at < RUN_OF_FAULTS


@dataclass
class Reckoning:
    digests: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    puts: set[str] = field(default_factory=set)
    sent: dict[str, Deed] = field(default_factory=dict)
    got: dict[str, list[Deed]] = field(default_factory=lambda: defaultdict(list))
    had: list[tuple[str, str]] = field(default_factory=list)
    silences: list[float] = field(default_factory=list)  # in which no call of a program ended
    stalls: list[float] = field(default_factory=list)  # in which none succeeded

    def read(self, log: Log) -> None:
        times, successes = [], []
        for line in log.lines:
            stamp, *words = line.split()
            times.append(at := float(stamp))
            if words[0] in ("began", "sent", "got"):
                successes.append(at)
            self._note(words, Deed(at, log.pod_destroyed))
        if log.ended is not None:
            self.silences += _long_gaps([*times, log.ended])
            self.stalls += _long_gaps([*successes, log.ended])

    def _note(self, words: list[str], deed: Deed) -> None:
        match words:
            case ["try", key, digest, size, verb]:
                self.digests[key], self.sizes[key] = digest, int(size)
                if verb == "put":
                    self.puts.add(key)
            case ["sent", key]:
                self.sent[key] = deed
            case ["got", key]:
                self.got[key].append(deed)
            case ["had", key, digest]:
                self.had.append((key, digest))

    def may_be_lost(self, key: str) -> bool:
        """An offer is soon taken, but a put waits for as long as nobody asks for it."""
        deed = self.sent[key]
        return (
            deed.pod_destroyed < math.inf if key in self.puts else deed.shortly_before_destruction
        )

    def figures(self) -> dict[str, float]:
        losses = [self.may_be_lost(key) for key in self.sent.keys() - self.got.keys()]
        doubles = [
            first.shortly_before_destruction and second.at > first.pod_destroyed
            for deeds in self.got.values()
            for first, second in itertools.pairwise(sorted(deeds))
        ]
        sizes = [self.sizes.get(key, 0) for key in self.got]
        return {
            "payloads": len(sizes),
            "GB": round(sum(sizes) / 1e9, 1),
            "smallest": min(sizes, default=0),
            "largest": max(sizes, default=0),
            "wrong": sum(self.digests.get(key) != digest for key, digest in self.had),
            "hangs": sum(seconds > HANG_SECONDS for seconds in self.silences),
            "longest call in seconds": round(max(self.silences, default=0), 1),
            "stalls": sum(seconds > RUN_OF_FAULTS for seconds in self.stalls),
            "longest stall in seconds": round(max(self.stalls, default=0), 1),
            "doubled": doubles.count(False),
            "doubled after a receiver's pod was destroyed": doubles.count(True),
            "lost": losses.count(False),
            "lost with a destroyed pod": losses.count(True),
        }


def _long_gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times) if later > earlier + 1]
