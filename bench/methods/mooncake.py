"""Mooncake's transfer engine, reading over TCP."""

import os
from typing import Any

import torch

from bench import methods
from bench.payloads import Value

QUIET = {"MC_LOG_LEVEL": "ERROR"}
TUNED = QUIET | {"MC_TCP_SLICE_SIZE": str(4 << 20)}
LANES = 16  # the most that it allows
STRIPED = TUNED | {"MC_TCP_LANES_PER_PEER": str(LANES)}


def start(host: str, buffer: torch.Tensor) -> Any:
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    failed = engine.initialize(host, "P2PHANDSHAKE", "tcp", "")
    if failed or engine.register_memory(buffer.data_ptr(), buffer.nbytes):
        raise RuntimeError("Mooncake did not start")
    return engine


class Sender(methods.BufferSender):
    def __init__(self, host: str) -> None:
        super().__init__()
        self._engine = start(host, self.buffer)
        self.address = f"{host}:{self._engine.get_rpc_port()}", self.buffer.data_ptr()


class Receiver(methods.Receiver):
    def __init__(
        self, host: str, address: tuple[str, int], tuned: bool = False, parts: int = 1
    ) -> None:
        self._parts = parts
        self._buffer = methods.new_buffer()
        self._engine = start(host, self._buffer)
        self._peer, self._there = address
        self._tuned = tuned

    def get(self, key: str, ticket: methods.Place) -> Value:
        start, size = ticket
        starts, sizes = zip(*methods.split(ticket, self._parts), strict=True)
        here, there = ([x + at for at in starts] for x in (self._buffer.data_ptr(), self._there))
        if self._engine.batch_transfer_sync_read(self._peer, here, there, list(sizes)):
            raise RuntimeError("a Mooncake read failed")
        if self._tuned:  # the caller spins. After one read, so that the engine's threads exist
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            self._tuned = False
        return self._buffer[start : start + size]
