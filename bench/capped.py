"""The part that runs on a link as clouds have them, where each connection is capped."""

from collections.abc import Iterator
from functools import partial

from bench import network, report
from bench.network import FLOW_MBITS, LINK_MBITS
from bench.pairs import MANY_SOCKETS, Pair, Site
from bench.payloads import LARGE, MEDIUM, Case
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS, UNCHECKED, Target

_ONE_SLOW = f"{OURS}, one connection ten times slower"
_GET = "get on a capped link"
_CASES = MEDIUM, LARGE
_FIRST_GETS, _FIRST = 8, "the first transfers"


def install() -> None:
    """It has no peer but the kernel's sockets."""


def measure(site: Site, count: int, samples: Samples) -> None:
    network.cap_connections(site.there)
    pairs = {name: Pair(site, name) for name in (OURS, UNCHECKED, "Two sockets", *MANY_SOCKETS)}
    pairs[_ONE_SLOW] = Pair(site, OURS)
    for name, pair in pairs.items():
        with pair.running():
            for _ in range(_FIRST_GETS if pair.pods else 0):
                samples.add((_GET, name, _FIRST), _gets(pair, LARGE))
    turns: Turns = {
        f"{name} {case.name}": pair.turn(_transfer, site, name, case)
        for name, pair in pairs.items()
        for case in _CASES
    }
    take_turns([turns], count, samples)


def targets() -> Iterator[Target]:
    def speed(ours: str, others: list[str], case: Case, samples: Samples) -> float:
        best = min(samples.median(_GET, other, case.name) for other in others)
        return best / samples.median(_GET, ours, case.name)

    for case in _CASES:
        what = f"`get`, {case.name}: speed ÷ the best number of sockets"
        yield Target(what, "≥", 0.9, partial(speed, OURS, list(MANY_SOCKETS), case))
        what = f"`get`, {case.name}: speed with one connection ten times slower ÷ without"
        yield Target(what, "≥", 0.8, partial(speed, _ONE_SLOW, [OURS], case))


def markdown(samples: Samples) -> str:
    def rate(case: Case, seconds: float) -> str:
        return f"{8 * case.size / seconds / 1e9:.2f}"

    methods = dict.fromkeys(sorted(method for _, method, _ in samples.values))
    rows = ([m, *(rate(c, samples.median(_GET, m, c.name)) for c in _CASES)] for m in methods)
    first = [rate(LARGE, each) for each in samples.values[_GET, OURS, _FIRST]]
    link = f"{LINK_MBITS / 1000:g} Gbit/s, and {FLOW_MBITS / 1000:g} for a connection"
    tables = [
        report.targets_section("Targets", ((t, t.figure(samples)) for t in targets())),
        report.section(f"Gbit/s, on a link of {link}", ["", *(c.name for c in _CASES)], rows),
        report.section(
            f"Gbit/s of a new link's first payloads of {LARGE.name}",
            [str(number + 1) for number in range(len(first))],
            [first],
        ),
    ]
    return "\n".join(tables)


def _transfer(pair: Pair, site: Site, name: str, case: Case, samples: Samples) -> None:
    """After one that is not timed, as connections that were idle have been closed."""
    _gets(pair, MEDIUM)
    if name == _ONE_SLOW:
        network.slow_one_connection(site.there, pair.pods[0].ports.data)
    samples.add((_GET, name, case.name), _gets(pair, case))


def _gets(pair: Pair, case: Case) -> list[float]:
    numbers = pair.numbers(case.burst)
    tickets, _ = pair.sender.call("put", case, numbers)
    seconds: list[float] = pair.receiver.call("get", numbers, tickets)
    pair.receiver.call("check", case)
    return seconds
