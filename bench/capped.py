"""The part that runs on a link as clouds have them, where each connection is capped."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from functools import partial

from bench import network, report, small
from bench.network import FLOW_MBITS, LINK_MBITS
from bench.pairs import MANY_SOCKETS, STRIPED_PEERS, TWO_INTERFACES, Pair, Site
from bench.payloads import LARGE, MEDIUM, Case
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS, UNCHECKED, Target, small_behind_large

_ONE_SLOW = f"{OURS}, one connection ten times slower"
_GET = "get on a capped link"
_CASES = MEDIUM, LARGE
_FIRST_GETS, _FIRST = 5, "the first transfers"
_DRAWS, _LUCKY = 8, 0.7  # of the link's rate
_LARGE_ONES = 5  # with small ones behind them


def measure(site: Site, count: int, samples: Samples) -> None:
    pairs = {name: Pair(site, name) for name in (OURS, UNCHECKED, TWO_INTERFACES)}
    pairs |= {name: _lucky_pair(site, name) for name in (*MANY_SOCKETS, *STRIPED_PEERS)}
    pairs[_ONE_SLOW] = Pair(site, OURS)
    for name, pair in pairs.items():
        with pair.running():
            for _ in range(_FIRST_GETS if pair.pods else 0):
                samples.add((_GET, name, _FIRST), pair.gets(LARGE))
    turns: Turns = {
        f"{name} {case.name}": pair.turn(_transfer, site, name, case)
        for name, pair in pairs.items()
        for case in _CASES
    }
    beside = functools.cache(lambda: Pair(site, OURS, pairs[OURS].pods))
    turns["behind"] = pairs[OURS].turn(small.behind_large, beside, _LARGE_ONES)
    take_turns([turns], count, samples)


def targets() -> Iterator[Target]:
    def speed(ours: str, others: list[str], case: Case, samples: Samples) -> float:
        best = min(samples.median(_GET, other, case.name) for other in others)
        return best / samples.median(_GET, ours, case.name)

    mooncake, nixl = STRIPED_PEERS
    for what, bound, ours, others in [
        ("speed ÷ the best number of sockets", 0.9, OURS, list(MANY_SOCKETS)),
        ("speed ÷ Mooncake, tuned", 1, OURS, [mooncake]),
        ("speed ÷ NIXL, tuned", 1, OURS, [nixl]),
        ("speed with one connection ten times slower ÷ without", 0.8, _ONE_SLOW, [OURS]),
        ("speed with two interfaces ÷ one", 1.8, TWO_INTERFACES, [OURS]),
    ]:
        for case in _CASES:
            figure = partial(speed, ours, others, case)
            yield Target(f"`get`, {case.name}: {what}", "≥", bound, figure)
    yield small_behind_large()


def markdown(samples: Samples) -> str:
    def rate(case: Case, seconds: float) -> str:
        return f"{8 * case.size / seconds / 1e9:.2f}"

    methods = sorted({method for measure, method, _ in samples.values if measure == _GET})
    rows = ([m, *(rate(c, samples.median(_GET, m, c.name)) for c in _CASES)] for m in methods)
    first = [rate(LARGE, each) for each in samples.values[_GET, OURS, _FIRST]]
    link = f"{LINK_MBITS / 1000:g} Gbit/s, and {FLOW_MBITS / 1000:g} for a connection"
    tables = [
        report.section(f"Gbit/s, on a link of {link}", ["", *(c.name for c in _CASES)], rows),
        report.section(
            f"Gbit/s of a new link's first payloads of {LARGE.name}",
            [str(number + 1) for number in range(len(first))],
            [first],
        ),
    ]
    return "\n".join(tables)


def _lucky_pair(site: Site, name: str) -> Pair:
    """A peer's speed is halved if two of its connections share a cap, so it gets several draws."""
    for draws_left in reversed(range(_DRAWS)):
        with contextlib.ExitStack() as stack:
            pair = Pair(dataclasses.replace(site, stack=stack), name)
            with pair.running():
                mbits = 8 * MEDIUM.size / min(pair.gets(MEDIUM)) / 1e6
            if mbits > _LUCKY * LINK_MBITS or not draws_left:
                site.stack.enter_context(stack.pop_all())
                break
    return pair


def _transfer(pair: Pair, site: Site, name: str, case: Case, samples: Samples) -> None:
    """After some that are not timed, as connections that were idle have been closed."""
    pair.gets(MEDIUM)
    if name == _ONE_SLOW:
        network.slow_one_connection(site.there, pair.pods[0].ports.data)
    samples.add((_GET, name, case.name), pair.gets(case))
