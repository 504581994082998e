"""The ways of moving a payload that are compared. Each has a sending and a receiving half."""

import ctypes
import itertools
from typing import Any

import torch

from bench.payloads import ROOM, Value, tensors_of

Place = tuple[int, int]  # an offset in a buffer, and a size


class Sender:
    address: Any = None  # what the receiving half is made with

    def prepare(self, value: Value) -> tuple[Value, float]:
        """Where a model would have left its output, and the seconds that asking for that took."""
        return value, 0.0

    def put(self, key: str, value: Value) -> Any:
        """Returns a ticket, which reaches the receiver at no cost."""
        raise NotImplementedError


class Receiver:
    def get(self, key: str, ticket: Any) -> Value:
        raise NotImplementedError


class BufferSender(Sender):
    """Copies each payload into one pre-faulted buffer, for its peer to read."""

    def __init__(self) -> None:
        self.buffer = new_buffer()
        self._end = 0

    def put(self, key: str, value: Value) -> Any:
        tensors = tensors_of(value)
        size = sum(tensor.nbytes for tensor in tensors)
        start = self._end = self._end if self._end + size <= ROOM else 0
        for tensor in tensors:
            ctypes.memmove(self.buffer.data_ptr() + self._end, tensor.data_ptr(), tensor.nbytes)
            self._end += tensor.nbytes
        return start, size


def split(place: Place, count: int) -> list[Place]:
    start, size = place
    bounds = (start + size * index // count for index in range(count + 1))
    return [(low, high - low) for low, high in itertools.pairwise(bounds)]


def new_buffer() -> torch.Tensor:
    return torch.ones(ROOM, dtype=torch.uint8)
