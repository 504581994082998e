"""Every method at every size, taking turns in shuffled order."""

import random
import time
from collections.abc import Sequence
from pathlib import Path

from bench.pairs import Pair, Site
from bench.payloads import CASES, Case
from bench.samples import Samples, Turns, rounds
from dev.remote import cpu_seconds
from stagewire.units import KiB

_MOST_HANDOVERS = 20
_IDLE_SECONDS = 5.0


def measure(site: Site, methods: Sequence[str], count: int, samples: Samples) -> None:
    pairs = [Pair(site, name) for name in methods]
    for _ in rounds(count, samples):
        for case in CASES:
            for pair in random.sample(pairs, len(pairs)):
                pair.turn(_transfer, case)(samples)
    for pair in pairs:
        if pair.name == "Stagewire":
            _idle(pair, samples)


def turns(site: Site, method: str) -> Turns:
    pair = Pair(site, method)
    return {case.name: pair.turn(_transfer, case) for case in CASES}


def _transfer(pair: Pair, case: Case, samples: Samples) -> None:
    _burst(pair, case, samples)
    if pair.pods:
        _hand_over(pair, case, samples)


def _burst(pair: Pair, case: Case, samples: Samples) -> None:
    numbers = pair.numbers(case.burst)
    tickets, puts = pair.sender.call("put", case, numbers)
    before = cpu_seconds(pair.pids)
    gets = pair.receiver.call("get", numbers, tickets)
    cpu = cpu_seconds(pair.pids) - before
    reads = pair.receiver.call("check", case)
    for measure, values in {
        "get": gets,
        "put + get": list(map(sum, zip(puts, gets, strict=True))),
        "get + first read": list(map(sum, zip(gets, reads, strict=True))),
        "CPU s/GB": [cpu / (case.burst * case.size / 1e9)],
    }.items():
        samples.add((measure, pair.name, case.name), values)


def _hand_over(pair: Pair, case: Case, samples: Samples) -> None:
    seconds = pair.hand_over(case, min(case.burst, _MOST_HANDOVERS))
    reads = pair.receiver.call("check", case)
    samples.add(("put to get", pair.name, case.name), seconds)
    with_reads = map(sum, zip(seconds, reads, strict=True))
    samples.add(("put to get + first read", pair.name, case.name), with_reads)


def _idle(pair: Pair, samples: Samples) -> None:
    """Both agents, after all that traffic."""
    pids = [pod.process.pid for pod in pair.pods]
    before = [cpu_seconds([pid]) for pid in pids]
    time.sleep(_IDLE_SECONDS)
    cores = [
        (cpu_seconds([pid]) - was) / _IDLE_SECONDS for pid, was in zip(pids, before, strict=True)
    ]
    samples.add(("cores", pair.name, "idle"), [max(cores)])
    samples.add(("bytes beyond the pool", pair.name, "idle"), [max(map(_unshared_memory, pids))])


def _unshared_memory(pid: int) -> int:
    """All that is resident, libraries included, but the pool."""
    fields = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return KiB * sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssFile"))
