"""What the stage runtime adds to a hop, and the rank queue beside `multiprocessing.managers`."""

import itertools
import time
from typing import Any

from bench.pairs import Site
from bench.programs import RANKS, RUNTIME, STAGES, Hop, Rank, serve_queues
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS
from dev.remote import Remote
from dev.rig import RigPod

BARE, MANAGERS = "offer and take", "multiprocessing.managers"
_REQUESTS = 300


def measure(site: Site, count: int, samples: Samples) -> None:
    groups = [ring(site, RUNTIME), ring(site, BARE), ranks(site, OURS), ranks(site, MANAGERS)]
    take_turns(groups, count, samples)


def ring(site: Site, method: str) -> Turns:
    names = [f"s{index}" for index in range(STAGES + 1)]
    edges = [
        {"from": x, "to": y, "payloadSize": "1Mi"} for x, y in itertools.pairwise([*names, "s0"])
    ]
    pods = site.agents(names, edges)
    caller, *_ = (_worker(site, pod, Hop, method, n) for n, pod in enumerate(pods))
    case = "4 KiB request"

    def turn(samples: Samples) -> None:
        seconds = caller.call("ask", site.length(_REQUESTS))
        samples.add(("send round a ring, for each hop", method, case), seconds)

    return {case: turn}


def ranks(site: Site, method: str) -> Turns:
    edge = {"from": "a", "to": "b", "payloadSize": "64Ki"}
    (pod,) = site.agents(["a"], [edge], stages={"a": {"ranks": RANKS}})
    address = str(pod.folder / "manager") if method == MANAGERS else None
    if address:
        _worker(site, pod, serve_queues, address)
    first, *others = (_worker(site, pod, Rank, rank, address) for rank in range(RANKS))
    case, batches = f"{RANKS} ranks", site.length(1000 if address else 20_000)

    def turn(samples: Samples) -> None:
        for rank in others:
            rank.start("follow", batches)
        began = time.monotonic()
        ended = max([first.call("lead", batches), *(rank.result() for rank in others)])
        samples.add(("batches/s", method, case), [batches / (ended - began)])

    return {case: turn}


def _worker(site: Site, pod: RigPod, make: Any, *arguments: object) -> Remote:
    worker = site.worker({"STAGEWIRE_SOCKET": str(pod.socket)})
    worker.create(make, *arguments)
    return worker
