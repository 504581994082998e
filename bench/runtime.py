"""What the stage runtime adds to a hop, and the rank queue beside `multiprocessing.managers`."""

import contextlib
import itertools
import queue
import random
import threading
import time
from multiprocessing.managers import BaseManager
from typing import Any

import stagewire
from bench.pairs import Site
from bench.samples import Samples
from bench.transfers import rounds
from dev.remote import Remote
from dev.rig import Rig, RigPod

STAGES = 3
RANKS = 4
RUNTIME, BARE, MANAGERS = "Stage", "offer and take", "multiprocessing.managers"
_REQUESTS, _DEPTH = 300, 64
_PAYLOAD = bytes(4096)
_BATCH = {"requests": [f"request-{n}" for n in range(8)], "tokens": bytes(1024), "step": 0}


def measure(site: Site, count: int, samples: Samples) -> None:
    fronts = {method: _chain(site, method) for method in (RUNTIME, BARE)}
    groups = {method: _ranks(site, method) for method in ("Stagewire", MANAGERS)}
    for _ in rounds(count, samples):
        for method, front in random.sample(list(fronts.items()), 2):
            samples.add(
                ("send round a ring, for each hop", method, "4 KiB request"), front.call("ask")
            )
        for method, (first, *others) in random.sample(list(groups.items()), 2):
            batches = 20_000 if method == "Stagewire" else 1000
            for rank in others:
                rank.start("follow", batches)
            began = time.monotonic()
            ended = max([first.call("lead", batches), *(rank.result() for rank in others)])
            samples.add(("batches/s", method, f"{RANKS} ranks"), [batches / (ended - began)])


def _remote(site: Site, pod: RigPod, make: Any, *arguments: object) -> Remote:
    remote = Remote([], {"STAGEWIRE_SOCKET": str(pod.socket)})
    site.stack.callback(remote.close)
    remote.create(make, *arguments)
    return remote


def _chain(site: Site, method: str) -> Remote:
    names = [f"s{index}" for index in range(STAGES + 1)]
    edges = [
        {"from": x, "to": y, "payloadSize": "1Mi"} for x, y in itertools.pairwise([*names, "s0"])
    ]
    rig = site.stack.enter_context(contextlib.closing(Rig(edges)))
    pods = list(map(rig.add, names))
    rig.wait_connected()
    front, *_ = (_remote(site, pod, _Link, method, n) for n, pod in enumerate(pods))
    return front


class _Link:
    """One stage of the ring. The first asks, and the others pass on what they get."""

    def __init__(self, method: str, index: int) -> None:
        self._wire = stagewire.connect()
        self._before, self._after = (f"s{(index + step) % (STAGES + 1)}" for step in (-1, 1))
        self._caller = stagewire.Caller() if method == RUNTIME and not index else None
        if index:
            work = stagewire.Stage(lambda r: r.payload).run if method == RUNTIME else self._pass_on
            threading.Thread(target=work, daemon=True).start()

    def ask(self) -> list[float]:
        seconds = []
        for number in range(_REQUESTS):
            began = time.monotonic()
            if self._caller:
                answer = self._caller.submit(_PAYLOAD).result().value
            else:
                self._wire.offer(self._after, str(number), _PAYLOAD)
                answer = self._wire.take(self._before)[1]
            seconds.append((time.monotonic() - began) / (STAGES + 1))
            if answer != _PAYLOAD:
                raise AssertionError("a request came back changed")
        return seconds

    def _pass_on(self) -> None:
        while True:
            self._wire.offer(self._after, *self._wire.take(self._before, timeout=None))


def _ranks(site: Site, method: str) -> list[Remote]:
    edge = {"from": "a", "to": "b", "payloadSize": "64Ki"}
    rig = site.stack.enter_context(contextlib.closing(Rig([edge], {"a": {"ranks": RANKS}})))
    pod = rig.add("a")
    address = str(pod.folder / "manager") if method == MANAGERS else None
    if address:
        _remote(site, pod, _serve_queues, address)
    return [_remote(site, pod, _Rank, rank, address) for rank in range(RANKS)]


class _Manager(BaseManager):
    pass


def _serve_queues(address: str) -> None:
    queues: list[queue.Queue[Any]] = [queue.Queue(_DEPTH) for _ in range(RANKS)]
    _Manager.register("queue", queues.__getitem__)
    server = _Manager(address, b"bench").get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()


class _Rank:
    def __init__(self, rank: int, manager_address: str | None) -> None:
        if manager_address:  # the least that gives every rank every batch: a queue for each
            _Manager.register("queue")
            manager: Any = _Manager(manager_address, b"bench")
            manager.connect()
            self._all = [manager.queue(each) for each in range(RANKS)]
            self._own = self._all[rank]
        else:
            self._own = stagewire.connect(rank=rank).rank_queue(depth=_DEPTH)
            self._all = [self._own]

    def lead(self, batches: int) -> float:
        for step in range(batches):
            for each in self._all:
                each.put(_BATCH | {"step": step})
            self._check(step)
        return time.monotonic()

    def follow(self, batches: int) -> float:
        for step in range(batches):
            self._check(step)
        return time.monotonic()

    def _check(self, step: int) -> None:
        if self._own.get()["step"] != step:
            raise AssertionError("batches came out of order")
