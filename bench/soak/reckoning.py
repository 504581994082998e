"""What the senders' and the receivers' logs say together. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

LONGEST_FAULT = 10.0
# A call may be suspended twice over, and then has its timeout and the grace of a stuck agent.
HANG_SECONDS = 2 * LONGEST_FAULT + 2 + 5


@dataclass(frozen=True)
class Log:
    """One run of one program."""

    lines: Iterable[str]
    pod_destroyed: bool = False


@dataclass
class Reckoning:
    digests: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    puts: set[str] = field(default_factory=set)
    sent: dict[str, Log] = field(default_factory=dict)
    got: dict[str, list[Log]] = field(default_factory=lambda: defaultdict(list))
    had: list[tuple[str, str]] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)

    def read(self, log: Log) -> None:
        for line in log.lines:
            match line.split():
                case ["try", key, digest, size, verb]:
                    self.digests[key], self.sizes[key] = digest, int(size)
                    if verb == "put":
                        self.puts.add(key)
                case ["sent", key]:
                    self.sent[key] = log
                case ["got", key]:
                    self.got[key].append(log)
                case ["had", key, digest]:
                    self.had.append((key, digest))
                case ["slow", seconds]:
                    self.waits.append(float(seconds))

    def figures(self) -> dict[str, float]:
        missing = [log for key, log in self.sent.items() if key not in self.got]
        doubled = [logs for logs in self.got.values() if len(logs) > 1]
        crashed = sum(any(log.pod_destroyed for log in logs) for logs in doubled)
        sizes = [self.sizes.get(key, 0) for key in self.got]
        return {
            "payloads": len(sizes),
            "GB": round(sum(sizes) / 1e9, 1),
            "smallest": min(sizes, default=0),
            "largest": max(sizes, default=0),
            "wrong": sum(self.digests.get(key) != digest for key, digest in self.had),
            "hangs": sum(seconds > HANG_SECONDS for seconds in self.waits),
            "longest call in seconds": max(self.waits, default=0),
            "doubled": len(doubled) - crashed,
            "doubled after a receiver's pod was destroyed": crashed,
            "lost": sum(not log.pod_destroyed for log in missing),
            "lost with a destroyed pod": sum(log.pod_destroyed for log in missing),
        }
