"""The cost of one small payload, from `put` to `get`, with ten times the keys or the peers."""

import itertools
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from bench.pairs import Site
from bench.samples import Samples
from bench.transfers import rounds
from dev.rig import RigPod

KEYS = 10_000, 100_000
PEERS = 8, 80
_OPERATIONS = 400

Operation = Callable[[int], None]  # sends and receives the payload with this number


def measure(site: Site, count: int, samples: Samples) -> None:
    operations = {("get", f"{keys:,} keys"): _among_keys(site, keys) for keys in KEYS}
    for peers in PEERS:
        *senders, receiver = site.rig(senders=peers, payload_size="64Ki")
        sender, *receivers = site.rig(receivers=peers, payload_size="64Ki")
        operations["get", f"{peers} senders"] = _by_key(senders, [receiver])
        operations["take", f"{peers} senders"] = _offered(senders, receiver)
        if peers > min(PEERS):  # as many processes at work, so as much of them in the caches
            few = slice(min(PEERS))
            operations["get", f"{peers} senders, 8 at work"] = _by_key(senders[few], [receiver])
            operations["take", f"{peers} senders, 8 at work"] = _offered(senders[few], receiver)
            operations["get", f"{peers} receivers, 8 at work"] = _by_key([sender], receivers[few])
        operations["get", f"{peers} receivers"] = _by_key([sender], receivers)
        operations["take", f"{peers} receivers"] = _offered_to_waiting(site, sender, receivers)
    numbers = itertools.count(max(KEYS))
    for _ in rounds(count, samples):
        for (verb, case), operation in random.sample(list(operations.items()), len(operations)):
            samples.add((f"send and {verb}", "Stagewire", case), list(_time(operation, numbers)))


def _time(operation: Operation, numbers: Iterator[int]) -> Iterator[float]:
    for number in itertools.islice(numbers, _OPERATIONS):
        started = time.perf_counter()
        operation(number)
        yield time.perf_counter() - started


def _among_keys(site: Site, keys: int) -> Operation:
    sender, receiver = (pod.wire for pod in site.rig(payload_size="128Mi"))
    outstanding = deque(random.sample(range(keys), keys))
    for number in range(keys):
        sender.put("b", str(number), number)

    def operation(number: int) -> None:
        sender.put("b", str(number), number)
        outstanding.append(number)
        _check(receiver.get("a", str(outstanding[0])), outstanding.popleft())

    return operation


def _by_key(senders: list[RigPod], receivers: list[RigPod]) -> Operation:
    def operation(number: int) -> None:
        senders[number % len(senders)].wire.put("b", str(number), number)
        _check(receivers[number % len(receivers)].wire.get("a", str(number)), number)

    return operation


def _offered(senders: list[RigPod], receiver: RigPod) -> Operation:
    def operation(number: int) -> None:
        senders[number % len(senders)].wire.offer("b", str(number), number)
        _check(receiver.wire.take("a")[1], number)

    return operation


def _offered_to_waiting(site: Site, sender: RigPod, receivers: list[RigPod]) -> Operation:
    """Every receiver waits in `take`, as idle replicas do."""
    threads = ThreadPoolExecutor(len(receivers))
    site.stack.callback(threads.shutdown, wait=False)
    taken: SimpleQueue[int] = SimpleQueue()

    def work(pod: RigPod) -> None:
        while True:
            taken.put(pod.wire.take("a", timeout=None)[1])

    for pod in receivers:
        threads.submit(work, pod)

    def operation(number: int) -> None:
        sender.wire.offer("b", str(number), number)
        _check(taken.get(timeout=30), number)

    return operation


def _check(received: object, sent: int) -> None:
    if received != sent:
        raise AssertionError(f"payload {sent} came as {received!r}")
