"""What the workers of the parts `runtime` and `scale` run.

Like `ends`, this runs on any release of the package, so it makes only documented calls.
"""

import itertools
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Sequence
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

import stagewire

STAGES = 3
RANKS = 4
RUNTIME = "Stage"
_DEPTH = 64
_PAYLOAD = bytes(4096)
_BATCH = {"requests": [f"request-{n}" for n in range(8)], "tokens": bytes(1024), "step": 0}


class Hop:
    """One stage of the ring. The first asks, and the others pass on what they get."""

    def __init__(self, method: str, index: int) -> None:
        self._wire = stagewire.connect()
        self._before, self._after = (f"s{(index + step) % (STAGES + 1)}" for step in (-1, 1))
        self._caller = stagewire.Caller() if method == RUNTIME and not index else None
        if index:
            work = stagewire.Stage(lambda r: r.payload).run if method == RUNTIME else self._pass_on
            threading.Thread(target=work, daemon=True).start()

    def ask(self, requests: int) -> list[float]:
        seconds = []
        for number in range(requests):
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


class _Manager(BaseManager):
    pass


def serve_queues(address: str) -> None:
    queues: list[queue.Queue[Any]] = [queue.Queue(_DEPTH) for _ in range(RANKS)]
    _Manager.register("queue", queues.__getitem__)
    server = _Manager(address, b"bench").get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()


class Rank:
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


class Edge:
    """Drives every pod of an edge a -> b, sending one number at a time."""

    def __init__(self, senders: Sequence[Path], receivers: Sequence[Path], keys: int) -> None:
        """`keys` puts stay outstanding. Where there are several receivers, all wait in `take`."""
        self._senders = [stagewire.connect(socket=path) for path in senders]
        self._receivers = [stagewire.connect(socket=path) for path in receivers]
        self._numbers = itertools.count(keys)
        self._outstanding = deque(random.sample(range(keys), keys))
        for number in range(keys):
            self._senders[0].put("b", str(number), number)
        self._taken: queue.SimpleQueue[int] = queue.SimpleQueue()
        for wire in self._receivers if len(receivers) > 1 else ():
            threading.Thread(target=self._keep_taking, args=(wire,), daemon=True).start()

    def measure(self, verb: str, at_work: int, count: int) -> list[float]:
        """The seconds to send and `get` or `take` each, going round the first `at_work` peers."""
        operation = {"get": self._get, "take": self._take}[verb]
        senders, receivers, seconds = self._senders[:at_work], self._receivers[:at_work], []
        for number in itertools.islice(self._numbers, count):
            sender, receiver = senders[number % len(senders)], receivers[number % len(receivers)]
            started = time.perf_counter()
            sent, received = operation(sender, receiver, number)
            seconds.append(time.perf_counter() - started)
            if received != sent:
                raise AssertionError(f"payload {sent} came as {received!r}")
        return seconds

    def _get(
        self, sender: stagewire.Wire, receiver: stagewire.Wire, number: int
    ) -> tuple[int, Any]:
        sender.put("b", str(number), number)
        self._outstanding.append(number)
        oldest = self._outstanding.popleft()
        return oldest, receiver.get("a", str(oldest))

    def _take(
        self, sender: stagewire.Wire, receiver: stagewire.Wire, number: int
    ) -> tuple[int, Any]:
        sender.offer("b", str(number), number)
        if len(self._receivers) > 1:
            return number, self._taken.get(timeout=30)
        return number, receiver.take("a")[1]

    def _keep_taking(self, wire: stagewire.Wire) -> None:
        while True:
            self._taken.put(wire.take("a", timeout=None)[1])
