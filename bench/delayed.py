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
CHUNK = Case("100 KiB", 100 * KiB, 12)
_CASES = Case("4 KiB", 4 * KiB, 5), CHUNK, Case("2 MiB", 2 * MiB, 12)
_BACKLOG, _COLD = 60, ", on idle connections"
GET, STREAM, _TAKE = "get", "chunk of a stream", "take from a backlog"


def measure(site: Site, count: int, samples: Samples) -> None:
    peers = [Pair(site, name) for name in _PEERS]
    theirs = {f"{peer.name} {c.name}": peer.turn(_gets, c) for peer in peers for c in _CASES}
    take_turns([turns(site), theirs], count, samples)


def turns(site: Site) -> Turns:
    pair = Pair(site, OURS)
    gets = {case.name: pair.turn(_gets, case) for case in _CASES}
    return gets | {what: pair.turn(_backlog, what) for what in (STREAM, _TAKE)}


def targets() -> Iterator[Target]:
    for what, bound in (GET, 1.2), (STREAM, 0.3):
        figure = partial(_round_trips, (what, OURS, CHUNK.name))
        yield Target(f"Round trips for a {what}, {CHUNK.name}", "≤", bound, figure)


def markdown(samples: Samples) -> str:
    def cell(*name: str) -> str:
        return f"{_round_trips(name, samples):.2f}" if name in samples.values else ""

    kinds = [(GET, method) for method in (OURS, *_PEERS)]
    kinds += [(what + when, OURS) for what in (STREAM, _TAKE) for when in ("", _COLD)]
    rows = ([f"{m}: {what}", *(cell(what, m, c.name) for c in _CASES)] for what, m in kinds)
    title = f"Round trips of {ROUND_TRIP_MS:g} ms"
    return report.section(title, ["", *(case.name for case in _CASES)], rows)


def _round_trips(name: tuple[str, ...], samples: Samples) -> float:
    return 1000 * samples.median(*name) / ROUND_TRIP_MS


def _gets(pair: Pair, case: Case, samples: Samples) -> None:
    samples.add((GET, pair.name, case.name), pair.gets(case))


def _backlog(pair: Pair, what: str, samples: Samples) -> None:
    """Twice, as TCP starts slowly on a connection that has been idle."""
    for label in what + _COLD, what:
        samples.add((label, pair.name, CHUNK.name), [_seconds_each(pair, what)])


def _seconds_each(pair: Pair, what: str) -> float:
    """From the receiver's first call to its last, with all of them sent before."""
    numbers, is_stream = pair.numbers(_BACKLOG), what == STREAM
    streams = (1,) if is_stream else ()
    pair.sender.call("stream" if is_stream else "offer", CHUNK, numbers, *streams)
    pair.sender.call("starts")
    time.sleep(ROUND_TRIP_MS / 1000)  # for the receiver to hear of the offers
    started = time.monotonic()
    ended: float = pair.receiver.call("read_streams" if is_stream else "take", numbers, *streams)
    pair.receiver.call("check", CHUNK)
    return (ended - started) / _BACKLOG
