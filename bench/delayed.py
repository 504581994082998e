"""The part that runs on a link with a long round trip."""

import time
from collections.abc import Iterator
from functools import partial

from bench import report
from bench.network import ROUND_TRIP_MS
from bench.pairs import Pair, Site
from bench.payloads import Case
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS, Target
from stagewire.units import KiB, MiB

_PEERS = "One socket", "Mooncake, tuned", "NIXL, tuned", "Query-read-cleanup"
_CHUNK = Case("100 KiB", 100 * KiB, 12)
_CASES = Case("4 KiB", 4 * KiB, 5), _CHUNK, Case("2 MiB", 2 * MiB, 12)
_BACKLOG, _COLD = 60, ", on idle connections"
_GET, _STREAM, _TAKE = "`get`", "a stream's chunk", "`take` from a backlog"


def measure(site: Site, count: int, samples: Samples) -> None:
    pairs = [Pair(site, name) for name in (OURS, *_PEERS)]
    turns: Turns = {f"{p.name} {c.name}": p.turn(_gets, c) for p in pairs for c in _CASES}
    turns |= {what: pairs[0].turn(_backlog, what) for what in (_STREAM, _TAKE)}
    take_turns([turns], count, samples)


def targets() -> Iterator[Target]:
    for what, bound in (_GET, 1.2), (_STREAM, 0.3):
        figure = partial(_round_trips, (what, OURS, _CHUNK.name))
        yield Target(f"Round trips for {what}, {_CHUNK.name}", "≤", bound, figure)


def markdown(samples: Samples) -> str:
    def cell(*name: str) -> str:
        return f"{_round_trips(name, samples):.2f}" if name in samples.values else ""

    kinds = [(_GET, method) for method in (OURS, *_PEERS)]
    kinds += [(what + when, OURS) for what in (_STREAM, _TAKE) for when in ("", _COLD)]
    rows = ([f"{m}: {what}", *(cell(what, m, c.name) for c in _CASES)] for what, m in kinds)
    title = f"Round trips of {ROUND_TRIP_MS:g} ms"
    return report.section(title, ["", *(case.name for case in _CASES)], rows)


def _round_trips(name: tuple[str, ...], samples: Samples) -> float:
    return 1000 * samples.median(*name) / ROUND_TRIP_MS


def _gets(pair: Pair, case: Case, samples: Samples) -> None:
    samples.add((_GET, pair.name, case.name), pair.gets(case))


def _backlog(pair: Pair, what: str, samples: Samples) -> None:
    """Twice, as TCP starts slowly on a connection that has been idle."""
    for label in what + _COLD, what:
        samples.add((label, pair.name, _CHUNK.name), [_seconds_each(pair, what)])


def _seconds_each(pair: Pair, what: str) -> float:
    """From the receiver's first call to its last, with all of them sent before."""
    numbers, is_stream = pair.numbers(_BACKLOG), what == _STREAM
    streams = (1,) if is_stream else ()
    pair.sender.call("stream" if is_stream else "offer", _CHUNK, numbers, *streams)
    pair.sender.call("starts")
    time.sleep(ROUND_TRIP_MS / 1000)  # for the receiver to hear of the offers
    started = time.monotonic()
    ended: float = pair.receiver.call("read_streams" if is_stream else "take", numbers, *streams)
    pair.receiver.call("check", _CHUNK)
    return (ended - started) / _BACKLOG
