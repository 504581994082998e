"""What every engine must do, seen through the public API. `stagewire doctor` and the tests run it.

Two processes run each check together, one as the sender and one as the receiver.
"""

from __future__ import annotations

import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from stagewire.errors import PoolFull, Timeout
from stagewire.units import KiB, MiB
from stagewire.wire import Wire

BUDGET = 64 * MiB  # of the edge, in each direction


class Mismatch(Exception):
    """The engine does not conform."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)


class End:
    """One of the two processes."""

    def __init__(self, wire: Wire, peer: str, sends: bool, device: str, moves: bool) -> None:
        """With `moves`, `get` is told the device; otherwise tensors must come there anyway."""
        self.wire, self.peer, self.sends, self.device = wire, peer, sends, torch.device(device)
        self._to = self.device if moves else None
        self._barriers = itertools.count()

    def tensor(self, seed: int, size: int) -> torch.Tensor:
        tile = bytearray(random.Random(seed).randbytes(65521))  # a prime
        data = torch.frombuffer(tile * (1 + size // len(tile)), dtype=torch.uint8)
        return data[:size].to(self.device)

    def put(self, key: object, value: object, timeout: float = 30) -> None:
        self.wire.put(self.peer, str(key), value, timeout)

    def get(self, key: object, timeout: float = 30) -> Any:
        return self.wire.get(self.peer, str(key), timeout, device=self._to)

    def expect(self, found: Any, seed: int, size: int) -> None:
        require(found.device.type == self.device.type, f"a tensor came on {found.device}")
        require(torch.equal(found, self.tensor(seed, size)), f"payload {seed} has wrong bytes")

    def barrier(self) -> None:
        """Wait for the other process to come here too."""
        number = next(self._barriers)
        self.put(f"barrier {number} {self.sends}", None)
        self.get(f"barrier {number} {not self.sends}", 120)


def values(end: End) -> None:
    """Every kind of value comes back equal, small or large"""
    for size in (4 * KiB, 2 * MiB):
        raw = end.tensor(size, size)
        sent: dict[str, Any] = {
            "bfloat16": raw.view(torch.bfloat16).view(4, -1),
            "strided": raw.view(16, -1).t()[::2],
            "flags": raw > 127,
            "scalar": raw[5].float(),
            "none": raw[:0],
            "rest": [("text", 1.5, None), bytes(range(256)) * (size // 256)],
        }
        if end.sends:
            end.put(size, sent)
            continue
        found = end.get(size)
        require(found.pop("rest") == sent["rest"], "plain values differ")
        for name, tensor in found.items():
            alike = (tensor.dtype, tensor.shape) == (sent[name].dtype, sent[name].shape)
            require(alike and tensor.device.type == end.device.type, f"{name} has changed its kind")
            bits = [each.flatten().contiguous().view(torch.uint8) for each in (tensor, sent[name])]
            require(not tensor.numel() or torch.equal(*bits), f"{name} has wrong bytes")


def views(end: End) -> None:
    """A slice that is kept stays as it was, while the pool is reused many times"""
    kept = None
    for number in range(48):
        if end.sends:
            end.put(number, end.tensor(number, 8 * MiB))
        else:
            end.expect(found := end.get(number), number, 8 * MiB)
            kept = found[:MiB] if kept is None else kept
    if kept is not None:
        end.expect(kept, 0, MiB)


def kept_values(end: End) -> None:
    """A receiver that keeps more than its budget goes on receiving"""
    size, kept = 9 * MiB + 1, []
    for number in range(12):
        if end.sends:
            end.put(number, end.tensor(number, size))
        else:
            kept.append(end.get(number))
    for number, found in enumerate(kept):
        end.expect(found, number, size)


def scatter(end: End) -> None:
    """Tensors from `empty` are sent from where they lie, among others that are copied"""
    size, count = 300 * KiB + 3, 40
    if end.sends:
        made = [end.wire.empty(end.peer, size, torch.uint8) for _ in range(count)]
        for number, tensor in enumerate(made):
            tensor.copy_(end.tensor(number, size))
        parts = [end.tensor(n, size) if n % 3 else made[n] for n in reversed(range(count))]
        end.wire.put(end.peer, "parts", parts, in_place=True)
    else:
        for number, found in enumerate(reversed(end.get("parts"))):
            end.expect(found, number, size)


def refilling(end: End) -> None:
    """A tensor from `empty` starts as zeros, and refilling it changes nothing that was put"""
    size = 3 * MiB + 5
    if end.sends:
        made = end.wire.empty(end.peer, size, torch.uint8)
        require(not made.any(), "it holds the bytes of an earlier payload")
        for number in range(3):
            end.put(number, made.copy_(end.tensor(number, size)))
        made.zero_()
    end.barrier()
    if not end.sends:
        for number in range(3):
            end.expect(end.get(number), number, size)


def pressure(end: End) -> None:
    """A full pool fails one put, and loses nothing"""
    size = BUDGET // 4
    if end.sends:
        for number in range(4):
            end.put(number, end.tensor(number, size))
        try:
            end.put(4, end.tensor(4, size), timeout=0.2)
            raise Mismatch("a put beyond the budget succeeded")
        except PoolFull:
            end.barrier()
        end.put(4, end.tensor(4, size))
    else:
        end.barrier()
        for number in range(5):
            end.expect(end.get(number), number, size)


def withdrawal(end: End) -> None:
    """A payload that is replaced or discarded is never delivered"""
    if end.sends:
        for seed, key in enumerate(["twice", "twice", "dropped"]):
            end.put(key, end.tensor(seed, MiB))
        require(end.wire.discard(end.peer, "dropped"), "there was nothing to discard")
    end.barrier()
    if not end.sends:
        end.expect(end.get("twice"), 1, MiB)
        for key in ("twice", "dropped"):
            try:
                end.get(key, 0.2)
            except Timeout:
                continue
            raise Mismatch(f"{key!r} came after all")


def order(end: End) -> None:
    """Offers and a stream's chunks come in order, whatever their sizes"""
    sizes = list(enumerate([KiB, 5 * MiB, 70 * KiB, 100, MiB] * 6))
    if end.sends:
        for number, size in sizes:
            end.wire.offer(end.peer, str(number), end.tensor(number, size))
        with end.wire.open_stream(end.peer, "chunks") as stream:
            for number, size in sizes:
                stream.send(end.tensor(number, size))
        return
    for number, size in sizes:
        end.expect(end.wire.take(end.peer)[1].to(end.device), number, size)
    for chunk, (number, size) in zip(end.wire.read_stream(end.peer, "chunks"), sizes, strict=True):
        end.expect(chunk.to(end.device), number, size)


def threads(end: End) -> None:
    """Threads that mix small and large payloads each get their own"""

    def work(first: int) -> None:
        for number in range(first, first + 12):
            size = 16 * KiB if number % 2 else MiB + number
            if end.sends:
                end.put(number, end.tensor(number, size))
            else:
                end.expect(end.get(number), number, size)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 400, 100)))


def budget_is_freed(end: End) -> None:
    """The whole budget is free again at the end"""
    gc.collect()
    if end.sends:
        end.put("whole", end.tensor(7, BUDGET))
    else:
        end.expect(end.get("whole"), 7, BUDGET)


CHECKS: list[Callable[[End], None]] = [
    *(
        values,
        views,
        kept_values,
        scatter,
        refilling,
        pressure,
        withdrawal,
        order,
        threads,
        budget_is_freed,
    )
]


def rate(end: End) -> float:
    """At the receiver, the median bytes per second of a `get` of a whole budget."""
    seconds = []
    for number in range(7):
        if end.sends:
            end.put(f"rate {number}", end.tensor(number, BUDGET))
        end.barrier()
        began = time.perf_counter()
        found = None if end.sends else end.get(f"rate {number}")
        seconds.append(time.perf_counter() - began)
        if found is not None:
            end.expect(found, number, BUDGET)
        del found
        end.barrier()
    return BUDGET / statistics.median(seconds[2:])
