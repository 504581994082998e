"""Scattered pages from one cache to another: with `Pages`, and with the user's own copies."""

import time
from collections.abc import Callable
from functools import partial

import torch

import stagewire
from bench.pairs import Site
from bench.samples import Samples, take_turns
from bench.targets import OURS
from dev.remote import Remote

BY_HAND = "index_select and index_copy_"
_PAGES, _PAGE_BYTES = 4096, 16 << 10
_CASE = f"{_PAGES:,} pages of 16 KiB"


def measure(site: Site, count: int, samples: Samples) -> None:
    sender, receiver = (
        site.worker({"STAGEWIRE_SOCKET": str(pod.socket)}, there=not index)
        for index, pod in enumerate(site.rig())
    )
    sender.create(_Cache)
    receiver.create(_Cache)
    turns: dict[str, Callable[[Samples], None]] = {
        method: partial(_turn, sender, receiver, method) for method in (OURS, BY_HAND)
    }
    take_turns([turns], count, samples)


def _turn(sender: Remote, receiver: Remote, method: str, samples: Samples) -> None:
    sent = sender.call("choose")
    receiver.call("choose")
    receiver.start("get", method)
    started = sender.call("put", method)
    samples.add(("put to get", method, _CASE), [receiver.result() - started])
    receiver.call("check", sent)


class _Cache:
    """Both ends start with the same random pages, and each turn moves a random half of them."""

    def __init__(self) -> None:
        self._wire = stagewire.connect()
        shape, generator = (2 * _PAGES, _PAGE_BYTES), torch.Generator().manual_seed(0)
        self._original = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        self._cache = self._original.clone()
        torch.seed()

    def choose(self) -> list[int]:
        self._indices = torch.randperm(2 * _PAGES)[:_PAGES]
        return self._indices.tolist()

    def put(self, method: str) -> float:
        """Returns when it began."""
        time.sleep(0.002)  # so that the get is waiting
        started = time.monotonic()
        if method == BY_HAND:
            self._wire.put("b", "kv", self._cache.index_select(0, self._indices))
        else:
            self._wire.put("b", "kv", stagewire.Pages(self._cache, self._indices))
        return started

    def get(self, method: str) -> float:
        """Returns when the pages were in place."""
        if method == BY_HAND:
            self._cache.index_copy_(0, self._indices, self._wire.get("a", "kv"))
        else:
            self._wire.get("a", "kv", into=stagewire.Pages(self._cache, self._indices))
        return time.monotonic()

    def check(self, sent: list[int]) -> None:
        if not torch.equal(self._cache[self._indices], self._original[sent]):
            raise AssertionError("pages came with wrong bytes")
