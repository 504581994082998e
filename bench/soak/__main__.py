"""`make soak`."""

import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import click

import stagewire
from bench import network
from bench.soak import requests
from bench.soak.programs import LARGEST, Program
from bench.soak.reckoning import Reckoning
from bench.soak.site import PAYLOADS, REQUESTS, Place, Site
from dev.rig import wait_until
from stagewire.units import KiB, MiB

_PAYLOADS_A_MINUTE, _GB_A_MINUTE = 50_000, 10
_CAPPED_SHARE = 0.2  # of that traffic: a connection is over a hundred times slower
_ESTABLISHED = "01"
_KEPT_OPEN = 3  # to each sender: the link, and two bulk connections
_MOST_GROWTH = {"MiB": 16, "descriptors": 16}
_Sample = dict[tuple[str, str], float]  # by process and measure
_PARTS = ["payloads", "requests"]
_LONGEST_MINUTES = 60.0  # for the requests


@click.command()
@click.option("--part", "parts", multiple=True, type=click.Choice(_PARTS), help="Only this part.")
@click.option(
    "--minutes", default=10.0, type=click.FloatRange(0.5), show_default=True, help="Of payloads."
)
@click.option("--requests", "count", default=200_000, type=click.IntRange(1), show_default=True)
@click.option("--seed", default=1, type=click.IntRange(0), show_default=True)
@click.option("--capped", is_flag=True, help="Cap each connection, as a cloud does.")
def main(parts: list[str], minutes: float, count: int, seed: int, capped: bool) -> None:
    """Run traffic under kills, suspensions and partitions. Exits with 1 if a promise fails."""
    network.enter_namespace()
    failures = []
    for part in parts or _PARTS:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            (pattern := folder / "pattern").write_bytes(os.urandom(LARGEST + 16 * MiB))
            site = Site(stack, PAYLOADS if part == "payloads" else REQUESTS, folder, pattern, seed)
            for place in site.places if capped else ():
                network.cap_connections(place.prefix, "eth0")
            rng = random.Random(seed)
            failures += (
                _payloads(site, rng, minutes, capped)
                if part == "payloads"
                else _requests(site, rng, count)
            )
    sys.exit(f"The soak failed: {', '.join(failures)}" if failures else 0)


def _payloads(site: Site, rng: random.Random, minutes: float, capped: bool) -> list[str]:
    until = time.monotonic() + 60 * minutes
    faults, samples = _wreak(site, rng, lambda: time.monotonic() > until)
    _wind_down(site)
    figures = _reckon(site).figures()
    failures = _judge(
        site, figures | faults, samples, "wrong", "hangs", "stalls", "doubled", "lost"
    )
    due = minutes * (_CAPPED_SHARE if capped else 1)
    if figures["payloads"] < due * _PAYLOADS_A_MINUTE or figures["GB"] < due * _GB_A_MINUTE:
        failures.append("too little traffic")
    return failures


def _requests(site: Site, rng: random.Random, count: int) -> list[str]:
    def figures() -> dict[str, float]:
        return requests.reckon(log.lines for log in site.logs())

    until = time.monotonic() + 60 * _LONGEST_MINUTES
    faults, samples = _wreak(
        site, rng, lambda: figures()["requests"] >= count or time.monotonic() > until
    )
    site.rig.wait_connected(120)
    for place in site.places:  # the fronts come first, and end their requests
        site.stop(place, requests.DEADLINE + 10)
    failures = _judge(site, figures() | faults, samples, *requests.FAILURES)
    return failures + ["too few requests"] * (figures()["requests"] < count)


def _judge(site: Site, figures: dict[str, float], samples: list[_Sample], *zero: str) -> list[str]:
    """Print the figures. Returns the names of those that fail, of which `zero` must be 0."""
    own = {
        "bytes left in pools": _left_in_pools(site),
        "idle connections left open": _left_open(site),
        "agents' tracebacks": sum(pod.log.count("Traceback") for pod in site.rig.started),
    }
    growth = dict(_growth(samples))
    for name, figure in {**figures, **own, **growth}.items():
        print(f"| {name.replace('_', ' ')} | {figure:,} |")
    failures = [name for name in (*zero, *own) if (figures | own)[name]]
    return failures + [name for name, by in growth.items() if by > _MOST_GROWTH[name.split()[0]]]


def _wreak(
    site: Site, rng: random.Random, is_over: Callable[[], bool]
) -> tuple[Counter[str], list[_Sample]]:
    """One fault at a time. In each stage, nothing is killed in the first pod, so that growth would
    show. Only the last is destroyed, so that nothing excuses a payload's loss in the others.
    """
    mild = [site.suspend_agent, site.suspend_program, site.partition, site.cut_connections]
    deadly = mild + [site.kill_agent, site.kill_program] * 4
    replicas = site.layout.replicas
    of_a_stage = [mild, *[deadly] * (replicas - 2), deadly + [site.destroy_pod] * 5]
    choices, spared = of_a_stage * len(site.layout.roles), site.places[::replicas]
    faults, samples = Counter[str](), []
    while not is_over():
        time.sleep(rng.uniform(1, 4))
        samples.append(dict(each for place in spared for each in _sample(place)))
        place, its_faults = rng.choice([*zip(site.places, choices, strict=True)])
        fault = rng.choice(its_faults)
        fault(place, rng)
        faults[fault.__name__] += 1
        if any(each.program.poll() is not None for each in site.places):
            raise click.ClickException("a program has failed")
    return faults, samples


def _sample(place: Place) -> Iterator[tuple[tuple[str, str], float]]:
    role = {"a": "sender", "b": "receiver"}.get(place.stage, f"{place.stage} stage")
    for name, pid in (("agent", place.pod.process.pid), ("program", place.program.pid)):
        status = dict(
            line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        yield (f"{role}'s {name}", "MiB"), int(status["RssAnon"].split()[0]) * KiB / MiB
        connections = _connections(pid).total() if name == "agent" else 0
        others = len([*Path(f"/proc/{pid}/fd").iterdir()]) - connections
        yield (f"{role}'s {name}", "descriptors"), others


def _connections(pid: int) -> Counter[str]:
    """Its namespace's, by peer. They come and go with the width, so are judged when all is idle."""
    rows = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
    return Counter(peer for _, _, peer, state, *_ in rows if state == _ESTABLISHED)


def _left_open(site: Site) -> int:
    def left() -> int:
        agents = (_connections(place.pod.process.pid) for place in site.places)
        return sum(max(count - _KEPT_OPEN, 0) for each in agents for count in each.values())

    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not left())
    return left()


def _growth(samples: list[_Sample]) -> Iterator[tuple[str, float]]:
    """From the median of the second fifth of the run to that of the last."""
    fifth = max(1, len(samples) // 5)
    for who, measure in samples[0]:
        early, late = (
            statistics.median(each[who, measure] for each in part)
            for part in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        yield f"{measure} gained by a {who}, from {early:.0f}", round(late - early, 1)


def _wind_down(site: Site) -> None:
    """Stop the senders, let the receivers finish, and get the parts that nobody did."""
    site.rig.wait_connected(120)
    for place in site.places:
        site.stop(place)
    pod = site.places[-1].pod
    sweeper, so_far = Program(str(site.new_log(pod)), pod.socket), _reckon(site)
    with contextlib.suppress(stagewire.Timeout):
        while True:
            sweeper.note_received(*sweeper.wire.take("a", 12))  # past any loan of a dead program
    for key in so_far.puts - so_far.got.keys():
        if not (key in so_far.sent and so_far.may_be_lost(key)):  # else it went with its pod
            with contextlib.suppress(stagewire.Timeout):
                sweeper.note_received(key, sweeper.wire.get("a", key, 2))


def _reckon(site: Site) -> Reckoning:
    reckoning = Reckoning()
    for log in site.logs():
        reckoning.read(log)
    return reckoning


def _left_in_pools(site: Site) -> int:
    def left() -> int:
        figures = [place.pod.wire.figures() for place in site.places]
        return sum(end.used for f in figures for end in (*f.inbound.values(), *f.outbound.values()))

    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not left())
    return left()


if __name__ == "__main__":
    main()
