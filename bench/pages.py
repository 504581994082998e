"""Scattered pages, from one cache to another."""

from collections.abc import Iterator
from functools import partial

from bench import report
from bench.methods import mooncake, nixl, paged
from bench.network import RECEIVER_HOST, SENDER_HOST
from bench.pairs import METHODS, Method, Site
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS, UNCHECKED, Target, at_least
from dev.remote import Remote
from stagewire.units import KiB

_VECTORED, _NIXL, _MOONCAKE = "Vectored sockets", "NIXL, tuned", "Mooncake, tuned"
_OVER_MOONCAKE = f"{OURS} over Mooncake, unchecked"
_METHODS: dict[str, tuple[type[paged.Cache], Method]] = {
    **{name: (paged.Ours, METHODS[name]) for name in (OURS, UNCHECKED, _OVER_MOONCAKE)},
    _VECTORED: (paged.Vectored, Method(paged)),
    _NIXL: (paged.Nixl, Method(paged, nixl.TUNED)),
    _MOONCAKE: (paged.Mooncake, Method(paged, mooncake.TUNED)),
}
_SIZES = {f"{size} KiB": size * KiB for size in (4, 16, 256)}
MEASURE, USUAL, _MOVES = "put to get, cache to cache", "16 KiB", 3  # in a turn


def measure(site: Site, count: int, samples: Samples) -> None:
    take_turns([turns(site, name) for name in _METHODS], count, samples)


def turns(site: Site, name: str = OURS) -> Turns:
    ends = _start(site, *_METHODS[name])
    return {case: partial(_turn, *ends, name, case) for case in _SIZES}


def targets() -> Iterator[Target]:
    for what, bound, ours, theirs in [
        ("unchecked: speed ÷ vectored sockets", 0.9, UNCHECKED, _VECTORED),
        (f"unchecked: speed ÷ {_NIXL}", 2, UNCHECKED, _NIXL),
        ("speed ÷ unchecked", 0.9, OURS, UNCHECKED),
        (f"over Mooncake, unchecked: speed ÷ {_MOONCAKE}", 0.95, _OVER_MOONCAKE, _MOONCAKE),
    ]:
        above, below = ((MEASURE, method, USUAL) for method in (theirs, ours))
        yield at_least(f"64 MiB in pages of {USUAL}, {what}", bound, above, below)


def markdown(samples: Samples) -> str:
    rows = (
        [name, *(f"{1000 * samples.median(MEASURE, name, case):.3g}" for case in _SIZES)]
        for name in _METHODS
    )
    return report.section("Milliseconds for 64 MiB of pages, by their size", ["", *_SIZES], rows)


def _start(site: Site, kind: type[paged.Cache], method: Method) -> tuple[Remote, Remote]:
    envs = [{**method.env}] * 2
    if kind is paged.Ours:
        pods = site.rig(payload_size="65Mi", transport=method.transport, engine=method.engine)
        envs = [{**method.env, "STAGEWIRE_SOCKET": str(pod.socket)} for pod in pods]
    sender, receiver = site.worker(envs[0], there=True), site.worker(envs[1])
    receiver.start(kind, RECEIVER_HOST, reply=False)
    sender.create(kind, SENDER_HOST)
    receiver.call("connect", sender.call("serve"))
    sender.pause(True)
    receiver.pause(True)
    return sender, receiver


def _turn(sender: Remote, receiver: Remote, name: str, case: str, samples: Samples) -> None:
    for end in sender, receiver:
        end.pause(False)
    for _ in range(_MOVES):
        sent = sender.call("choose", _SIZES[case])
        receiver.call("choose", _SIZES[case])
        receiver.start("timed_get", sent)
        put_at = sender.call("put")
        get_at, ended = receiver.result()
        samples.add((MEASURE, name, case), [ended - (put_at or get_at)])
        receiver.call("check", sent)
    for end in sender, receiver:
        end.pause(True)
