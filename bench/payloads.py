"""What is sent. Each payload is a different stretch of one random pattern, so stale bytes show."""

import contextlib
import mmap
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from stagewire.units import KiB, MiB

Value = torch.Tensor | dict[str, torch.Tensor]

ROOM = 256 * MiB  # a burst of any case fits in this
_STEP, _STARTS = 4160, 1009


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    burst: int  # payloads that are put, and then got one after another
    tensors: int = 1


SMALL = Case("4 KiB", 4 * KiB, 200)
MEDIUM = Case("16 MiB", 16 * MiB, 8)
LARGE = Case("256 MiB", 256 * MiB, 1)
DICT = Case("186 MB dict", 60 * 3_100_032, 1, tensors=60)
CASES = [SMALL, Case("64 KiB", 64 * KiB, 100), Case("1 MiB", MiB, 32), MEDIUM, LARGE, DICT]


@contextlib.contextmanager
def pattern_file() -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="stagewire-bench-") as file:
        file.write(np.random.default_rng(0).bytes(ROOM + _STEP * _STARTS))
        file.flush()
        yield Path(file.name)


class Pattern:
    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)

    def value(self, case: Case, number: int) -> Value:
        start = number % _STARTS * _STEP
        flat = self._bytes[start : start + case.size]
        if case.tensors == 1:
            return flat
        return {f"layer{index}": part for index, part in enumerate(flat.chunk(case.tensors))}

    def check(self, case: Case, number: int, received: Value) -> None:
        expected = tensors_of(self.value(case, number))
        found = tensors_of(received)
        if len(found) < len(expected):  # the peers move a dict as one run of bytes
            found = list(found[0].chunk(len(expected)))
        for want, have in zip(expected, found, strict=True):
            if not np.array_equal(want.numpy().view(np.int64), have.numpy().view(np.int64)):
                raise AssertionError(f"payload {number} of {case.name} has wrong bytes")


def tensors_of(value: Value) -> list[torch.Tensor]:
    return list(value.values()) if isinstance(value, dict) else [value]
