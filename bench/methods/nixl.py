"""NIXL's read, over UCX."""

import uuid
from typing import Any

import torch

from bench import methods
from bench.payloads import Value

ON_HOST = {"NIXL_LOG_LEVEL": "ERROR", "UCX_LOG_LEVEL": "error"}
DEFAULT = ON_HOST | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "bench"}  # or it bypasses the link
TUNED = DEFAULT | {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}


def start(buffer: torch.Tensor, progress_thread: bool) -> Any:
    from nixl import nixl_agent, nixl_agent_config

    agent = nixl_agent(str(uuid.uuid4()), nixl_agent_config(enable_prog_thread=progress_thread))
    agent.register_memory(buffer)
    return agent


class Sender(methods.BufferSender):
    def __init__(self, host: str) -> None:
        super().__init__()
        self._agent = start(self.buffer, progress_thread=True)
        self.address = self._agent.get_agent_metadata(), self.buffer.data_ptr()


class Receiver(methods.Receiver):
    """An agent has one connection to a peer, so several read a part each."""

    def __init__(
        self, host: str, address: tuple[bytes, int], progress_thread: bool, parts: int = 1
    ) -> None:
        self._buffer = methods.new_buffer()
        self._agents = [start(self._buffer, progress_thread) for _ in range(parts)]
        (self._peer,) = {agent.add_remote_agent(address[0]) for agent in self._agents}
        self._there = address[1]

    def get(self, key: str, ticket: methods.Place) -> Value:
        here, parts = self._buffer.data_ptr(), methods.split(ticket, len(self._agents))
        read(
            [
                (agent, [(here + at, size, 0)], [(self._there + at, size, 0)])
                for agent, (at, size) in zip(self._agents, parts, strict=True)
            ],
            self._peer,
        )
        return self._buffer[ticket[0] : sum(ticket)]


def read(parts: list[tuple[Any, Any, Any]], peer: str) -> None:
    """Each part is an agent, its spans here and the peer's."""
    states = {}
    for agent, *ends in parts:
        here, there = (agent.get_xfer_descs(spans, "DRAM") for spans in ends)
        handle = agent.initialize_xfer("READ", here, there, peer)
        states[agent, handle] = agent.transfer(handle)
    while running := [each for each, state in states.items() if state == "PROC"]:
        for agent, handle in running:
            states[agent, handle] = agent.check_xfer_state(handle)
    for agent, handle in states:
        agent.release_xfer_handle(handle)
    if set(states.values()) != {"DONE"}:
        raise RuntimeError("a NIXL read failed")
