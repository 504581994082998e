"""Running the part, and its targets."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from bench import report
from bench.graphs import plain, programs
from bench.pairs import Site
from bench.samples import Name, Samples, Turns, take_turns
from bench.targets import OURS, Target
from dev import ROOT, releases
from dev.remote import Remote
from dev.rig import RigPod

_REPLICAS = 8
_RELEASE = "0.1.0"
_ASKING, _ECHO, _CODEC = "seconds for a query", "seconds for an echo", "seconds for the codec"
_ONE = "one replica"
_JOINS = {"a join": {}, "a join with a quorum": {"quorum": 5, "join_timeout": 10}}
_RESTARTS = 3  # of the processes, as where they land favours one set


def install() -> None:
    releases.source_of(releases.COMMITS[1])


def measure(site: Site, count: int, samples: Samples) -> None:
    for start in (_fan_out, _types, _codecs) * _RESTARTS:
        with contextlib.ExitStack() as stack:
            turns = start(dataclasses.replace(site, stack=stack))
            take_turns([turns], -(-count // _RESTARTS), samples)


def targets() -> Iterator[Target]:
    def ratio(above: Name, below: Name) -> Callable[[Samples], float]:
        return lambda samples: samples.median(*above) / samples.median(*below)

    for join in _JOINS:
        figure = ratio((_ASKING, OURS, f"{_REPLICAS} replicas, {join}"), (_ASKING, OURS, _ONE))
        yield Target(f"Asking {_REPLICAS} replicas, with {join}: time ÷ asking one", "≤", 2, figure)
    for kind in "dataclass", "pydantic":
        figure = ratio((_ECHO, OURS, kind), (_ECHO, OURS, "dict"))
        yield Target(f"A 4 KiB request as a {kind} type: time ÷ as a dict", "≤", 1.1, figure)
    for case in plain.VALUES:
        figure = ratio((_CODEC, OURS, case), (_CODEC, _RELEASE, case))
        yield Target(f"Encoding and decoding {case}: time ÷ {_RELEASE}'s", "≤", 1, figure)


def markdown(samples: Samples) -> str:
    rows = (
        [
            name[0].removeprefix("seconds for "),
            *name[1:],
            report.amount(name[0], samples.median(*name)),
        ]
        for name in sorted(samples.values)
    )
    return report.section("Figures", ["", "With", "Case", "p50"], rows)


def _fan_out(site: Site) -> Turns:
    turns: Turns = {}
    edges = _edges(("front", "shard"), ("shard", "merge"), ("merge", "front"))
    for join, options in _JOINS.items():
        first, last, *shards = site.agents(["front", "merge", *["shard"] * _REPLICAS], edges)
        _worker(site, last, programs.serve_merge, options)
        for pod in shards:
            _worker(site, pod, programs.serve_shard)
        front, case = _worker(site, first, programs.Front), f"{_REPLICAS} replicas, {join}"
        turns[case] = partial(_turn, front, (_ASKING, OURS, case), ("ask_all", _REPLICAS, 40))
        turns.setdefault(_ONE, partial(_turn, front, (_ASKING, OURS, _ONE), ("ask_one", 40)))
    return turns


def _types(site: Site) -> Turns:
    stages = list(programs.TYPES)
    edges = _edges(*(("front", each) for each in stages), *((each, "front") for each in stages))
    first, *others = site.agents(["front", *stages], edges)
    sockets = {stage: str(pod.socket) for stage, pod in zip(stages, others, strict=True)}
    site.worker().create(programs.serve_types, sockets)
    front = _worker(site, first, programs.Front)
    return {
        f"{stage} {n}": partial(_turn, front, (_ECHO, OURS, stage), ("echo", stage, 100))
        for stage in stages
        for n in range(5)
    }


def _codecs(site: Site) -> Turns:
    turns: Turns = {}
    for method, folder in (OURS, ROOT), (_RELEASE, releases.source_of(releases.COMMITS[1])):
        (worker := site.worker({"PYTHONPATH": str(folder / "agent")})).create(plain.Codec)
        for case in plain.VALUES:
            name = _CODEC, method, case
            turns[f"{method} {case}"] = partial(_turn, worker, name, ("seconds", case, 300))
    return turns


def _turn(worker: Remote, name: Name, call: tuple[Any, ...], samples: Samples) -> None:
    samples.add(name, worker.call(*call))


def _edges(*pairs: tuple[str, str]) -> list[dict[str, str]]:
    return [{"from": sender, "to": receiver, "payloadSize": "64Ki"} for sender, receiver in pairs]


def _worker(site: Site, pod: RigPod, make: Any, *arguments: object) -> Remote:
    env = {"STAGEWIRE_SOCKET": str(pod.socket), "STAGEWIRE_REPLICA": str(pod.pod.plan.replica)}
    (worker := site.worker(env)).create(make, *arguments)
    return worker
