"""Stagewire, through its public API. Each half's agent is named by STAGEWIRE_SOCKET."""

import time
from typing import Any

import torch

import stagewire
from bench import methods
from bench.payloads import Value


class Sender(methods.Sender):
    def __init__(self, host: str, in_place: bool = False) -> None:
        self.wire = stagewire.connect()
        self._in_place = in_place

    def prepare(self, value: Value) -> tuple[Value, float]:
        if not self._in_place:
            return value, 0.0
        sources = value if isinstance(value, dict) else {"": value}
        started = time.perf_counter()
        room = {name: self.wire.empty("b", t.shape, torch.uint8) for name, t in sources.items()}
        seconds = time.perf_counter() - started
        for name, tensor in room.items():
            tensor.copy_(sources[name])
        return room.get("", room), seconds

    def put(self, key: str, value: Value) -> None:
        self.wire.put("b", key, value)


class Receiver(methods.Receiver):
    def __init__(self, host: str, address: None) -> None:
        self.wire = stagewire.connect()

    def get(self, key: str, ticket: Any) -> Value:
        value: Value = self.wire.get("a", key)
        return value

    def misses(self, key: str) -> bool:
        try:
            self.wire.get("a", key, timeout=0)
        except stagewire.Timeout:
            return True
        return False
