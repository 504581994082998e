"""What each shortcut on a payload's path saves, on the row that it exists for."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench import delayed, pages, report, scale, small, transfers
from bench.compare import Group, Row, alternate
from bench.payloads import DICT, LARGE, SMALL, pattern_file
from bench.samples import Name
from bench.targets import OURS
from dev.shell import step


@dataclass(frozen=True)
class Shortcut:
    group: Group
    row: Name
    # Each is `module:attribute=value`, and names the module that reads the attribute.
    # startup/sitecustomize.py applies them in every agent and worker.
    off: Sequence[str]
    turn: str = ""  # that measures the row, if it is not named after the row's case

    @property
    def env(self) -> dict[str, str]:
        startup = Path(__file__).with_name("startup")
        return {"PYTHONPATH": str(startup), "STAGEWIRE_BENCH_SET": "\n".join(self.off)}


_LINKS = {
    "25gbit": ", at 25 Gbit/s",
    "delayed": ", on a delayed link",
    "capped": ", on a capped link",
}
_SAME_NODE = "Stagewire, same node"
_PAIR = Group(partial(transfers.turns, method=OURS), restart_after=5)
_SMALL = Group(small.turns, restart_after=5)
_DELAYED = Group(delayed.turns, "delayed", restart_after=None)
_FLOOD = "payloads/s", OURS, "flood"

SHORTCUTS = {
    "Credits for small puts": Shortcut(
        _SMALL,
        ("put to get", OURS, "busy producer"),
        ["stagewire.core.sending:LARGEST_CREDIT=0"],
    ),
    "Inline delivery": Shortcut(
        _PAIR,
        ("get", OURS, SMALL.name),
        [f"stagewire.ledger.sending.{each}:LARGEST_INLINE=0" for each in ("outbox", "dispatch")],
    ),
    "Pushing": Shortcut(
        _DELAYED,
        (delayed.GET, OURS, delayed.CHUNK.name),
        ["stagewire.engines.stream.pushing:_MOST_QUEUED=0"],
    ),
    "Fetching batches ahead": Shortcut(
        _DELAYED,
        (delayed.STREAM, OURS, delayed.CHUNK.name),
        ["stagewire.streams.reader:_AHEAD_SECONDS=0"],
        turn=delayed.STREAM,
    ),
    "Scattering as pages arrive": Shortcut(
        Group(pages.turns, "capped", restart_after=None),
        (pages.MEASURE, OURS, pages.USUAL),
        ["stagewire.core.receiving:_FOLLOWING_TIMEOUT=1e9"],
    ),
    "Prefetching offers": Shortcut(_SMALL, _FLOOD, ["stagewire.core.opening:QUICK_TAKE=0"]),
    "Collecting acknowledgements": Shortcut(
        _SMALL, _FLOOD, ["stagewire.ledger.receiving.acks:MOST_COLLECTED=0"]
    ),
    "Counters for polled keys": Shortcut(
        Group(small.polling, restart_after=None),
        ("miss", OURS, "64 keys"),
        ["stagewire.core.receiving:MISS_SECONDS=0"],
    ),
    "Announcing keys": Shortcut(
        Group(partial(scale.among_peers, peers=32, end="senders"), restart_after=None),
        ("send and get", OURS, "32 senders"),
        ["stagewire.ledger.sending.subscriptions:MAX_ANNOUNCED=0"],
    ),
    "Telling receivers in turn": Shortcut(
        Group(partial(scale.among_peers, peers=32, end="receivers"), restart_after=None),
        ("send and take", OURS, "32 receivers"),
        ["stagewire.ledger.sending.dispatch:TOLD_AT_ONCE=1 << 30"],
    ),
    "Fetching during the put": Shortcut(
        Group(_PAIR.start, "25gbit", restart_after=5),
        ("put to get", OURS, DICT.name),
        ["stagewire.ledger.sending.previews:SMALLEST_PREVIEWED=1 << 62"],
    ),
    "Mapping on one node": Shortcut(
        Group(partial(transfers.turns, method=_SAME_NODE), restart_after=None),
        ("put to get + first read", _SAME_NODE, LARGE.name),
        ["stagewire.ledger.sending.sharing:MAX_SHARED=0"],
    ),
    "Codec path for one array": Shortcut(
        _PAIR,
        ("put + get", OURS, SMALL.name),
        [
            "stagewire.codec.encoding:_lone_array=lambda *_: None",
            "stagewire.codec.decoding:_lone_array=lambda *_: None",
        ],
    ),
}


def check(shortcut: Shortcut) -> None:
    """Raises ValueError if a setting cannot be applied."""
    argv, env = [sys.executable, "-c", ""], os.environ | shortcut.env
    if (result := subprocess.run(argv, env=env, capture_output=True, text=True)).returncode:
        raise ValueError(result.stderr.strip())


def measure(names: Sequence[str], rounds: int) -> Iterator[Row]:
    for name in names:
        check(SHORTCUTS[name])
    with pattern_file() as pattern:
        for name in names:
            shortcut = SHORTCUTS[name]
            group, row = shortcut.group, shortcut.row
            with step(f"Measuring a shortcut: {name}"):
                on, off = alternate(
                    group, [{}, shortcut.env], pattern, rounds, only=shortcut.turn or row[2]
                )
            label = name + _LINKS.get(group.part, "")
            yield Row(label, row, on.median(*row), off.median(*row))


def markdown(rows: Sequence[Row]) -> str:
    header = ["Shortcut", "Row", "On", "Off", "Times worse when off"]
    return report.section("Shortcuts: p50", header, (row.cells for row in rows))
