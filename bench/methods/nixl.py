"""NIXL's read, over UCX."""

import uuid
from typing import Any

import torch

from bench import methods
from bench.payloads import Value

ON_HOST = {"NIXL_LOG_LEVEL": "ERROR", "UCX_LOG_LEVEL": "error"}
DEFAULT = ON_HOST | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "bench"}  # or it bypasses the link
TUNED = DEFAULT | {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}


def _start(buffer: torch.Tensor, progress_thread: bool) -> Any:
    from nixl import nixl_agent, nixl_agent_config

    agent = nixl_agent(str(uuid.uuid4()), nixl_agent_config(enable_prog_thread=progress_thread))
    agent.register_memory(buffer)
    return agent


class Sender(methods.BufferSender):
    def __init__(self, host: str) -> None:
        super().__init__()
        self._agent = _start(self.buffer, progress_thread=True)
        self.address = self._agent.get_agent_metadata(), self.buffer.data_ptr()


class Receiver(methods.Receiver):
    def __init__(self, host: str, address: tuple[bytes, int], progress_thread: bool) -> None:
        self._buffer = methods.new_buffer()
        self._agent = _start(self._buffer, progress_thread)
        self._peer, self._there = self._agent.add_remote_agent(address[0]), address[1]

    def get(self, key: str, ticket: methods.Place) -> Value:
        agent, (start, size) = self._agent, ticket
        here, there = (
            agent.get_xfer_descs([(base + start, size, 0)], "DRAM")
            for base in (self._buffer.data_ptr(), self._there)
        )
        handle = agent.initialize_xfer("READ", here, there, self._peer)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)
        if state != "DONE":
            raise RuntimeError("a NIXL read failed")
        return self._buffer[start : start + size]
