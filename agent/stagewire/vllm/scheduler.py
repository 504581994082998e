"""What the two sides of a scheduler share."""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from stagewire.vllm.metrics import Stats
from stagewire.vllm.params import Geometry
from stagewire.vllm.reporter import Reporter
from stagewire.vllm.weights import Adapters
from stagewire.wire import Wire

T = TypeVar("T")

_REMEMBERED = 4096


@dataclass
class Engine:
    """One engine, as its scheduler sees it."""

    wire: Wire
    reporter: Reporter
    ranks: int  # its tensor-parallel size
    heads: int  # the most KV heads that a layer of the whole model has
    geometry: Geometry
    identity: dict[str, str]
    managers: list[Any]  # vLLM's, of each KV cache group
    stats: Stats = field(default_factory=Stats)
    adapters: Adapters = field(default_factory=Adapters)

    def needed_blocks(self, tokens: int) -> list[range]:
        """In each group, those that decode needs of a prompt. A sliding window skips the first."""
        return [
            range(each.get_num_skipped_tokens(tokens) // size, -(-tokens // size))
            for each in self.managers
            for size in [each.block_size]
        ]


class InFlight:
    """The transfers of one direction that have not ended, for the metrics."""

    def __init__(self, engine: Engine, direction: str) -> None:
        self._engine, self._direction = engine, direction
        self._started: dict[str, tuple[int, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._started)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._started

    def add(self, request_id: str, size: int) -> None:
        self._started[request_id] = size, time.monotonic()

    def end(self, request_id: str, succeeded: bool) -> None:
        if (started := self._started.pop(request_id, None)) and succeeded:
            size, since = started
            self._engine.stats.transferred(self._direction, size, time.monotonic() - since)


class Recent(Generic[T]):
    """A mapping that forgets its oldest entries."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, T] = OrderedDict()

    def get(self, key: str) -> T | None:
        return self._entries.get(key)

    def set(self, key: str, value: T) -> None:
        self._entries[key] = value
        if len(self._entries) > _REMEMBERED:
            self._entries.popitem(last=False)


def parent_of(request_id: str) -> str:
    """With `n` > 1, vLLM makes a request for each sample, and numbers them before the id."""
    number, separator, parent = request_id.partition("_")
    return parent if separator and number.isdigit() else ""
