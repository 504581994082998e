"""Mooncake's transfer engine, reading over TCP."""

import os
from typing import Any

import torch

from bench import methods
from bench.payloads import Value

QUIET = {"MC_LOG_LEVEL": "ERROR"}
TUNED = QUIET | {"MC_TCP_SLICE_SIZE": str(4 << 20)}


def _start(host: str, buffer: torch.Tensor) -> Any:
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    failed = engine.initialize(host, "P2PHANDSHAKE", "tcp", "")
    if failed or engine.register_memory(buffer.data_ptr(), buffer.nbytes):
        raise RuntimeError("Mooncake did not start")
    return engine


class Sender(methods.BufferSender):
    def __init__(self, host: str) -> None:
        super().__init__()
        self._engine = _start(host, self.buffer)
        self.address = f"{host}:{self._engine.get_rpc_port()}", self.buffer.data_ptr()


class Receiver(methods.Receiver):
    def __init__(self, host: str, address: tuple[str, int], tuned: bool = False) -> None:
        self._buffer = methods.new_buffer()
        self._engine = _start(host, self._buffer)
        self._peer, self._there = address
        self._tuned = tuned

    def get(self, key: str, ticket: methods.Place) -> Value:
        start, size = ticket
        here = self._buffer.data_ptr() + start
        if self._engine.transfer_sync_read(self._peer, here, self._there + start, size):
            raise RuntimeError("a Mooncake read failed")
        if self._tuned:  # the caller spins. After one read, so that the engine's threads exist
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            self._tuned = False
        return self._buffer[start : start + size]
