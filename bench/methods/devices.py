"""The ways of moving a tensor, or the pages of a KV cache, between devices' memory."""

import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any, NamedTuple

import torch

import stagewire
from bench import methods
from bench.methods import mooncake
from stagewire.units import MiB

HOST, MOST = "127.0.0.1", 256 * MiB
_CONNECTIONS, _MOONCAKE_BATCH = 4, 512


class Load(NamedTuple):
    size: int
    layers: int = 1
    page_size: int = 0  # 0 for one tensor, which the receiver gets in new memory


class End:
    """Each holds the same random bytes, of which a move takes others every time."""

    def __init__(self, device: str) -> None:
        self._device, seeded = torch.device(device), torch.Generator(device).manual_seed(0)
        self._original = torch.randint(
            256, (2 * MOST,), dtype=torch.uint8, device=device, generator=seeded
        )
        self._bytes = self._original.clone()

    def serve(self) -> Any:
        """At the sender. Returns what the receiver connects to."""

    def connect(self, address: Any) -> None:
        """At the receiver."""

    def choose(self, load: Load, erase: bool) -> list[int]:
        self._load = load
        self._cache = self._bytes.view(load.layers, -1, load.page_size or load.size)
        count = load.size // self._cache[:, 0].nbytes
        self._indices = random.sample(range(self._cache.shape[1]), count)
        if erase:
            self._bytes.zero_()
        self._synchronize()
        return self._indices

    def timed_put(self) -> float:
        """Returns when it began."""
        time.sleep(0.005)  # so that the get is waiting
        started = time.monotonic()
        self._put()
        return started

    def timed_get(self, theirs: list[int]) -> float:
        """Returns when it ended."""
        self._new = self._get(theirs)
        self._synchronize()
        return time.monotonic()

    def check(self, theirs: list[int]) -> None:
        sent = self._original.view(self._cache.shape)[:, theirs]
        found = self._cache[:, self._indices] if self._new is None else self._new.view(sent.shape)
        self._new = None
        if not torch.equal(found, sent):
            raise AssertionError("it came with wrong bytes")

    def _put(self) -> None:
        raise NotImplementedError

    def _get(self, theirs: list[int]) -> torch.Tensor | None:
        """Returns the tensor, unless it has written to the cache."""
        raise NotImplementedError

    def _synchronize(self) -> None:
        getattr(torch, self._device.type).synchronize()


class Ours(End):
    def serve(self) -> None:
        self._wire = stagewire.connect()

    def connect(self, address: None) -> None:
        self._wire = stagewire.connect()

    def _put(self) -> None:
        value = self._pages() if self._load.page_size else self._cache[0, self._indices[0]]
        self._wire.put("b", "k", value)

    def _get(self, theirs: list[int]) -> Any:
        if not self._load.page_size:
            return self._wire.get("a", "k", device=self._device)
        self._wire.get("a", "k", into=self._pages())
        return None

    def _pages(self) -> stagewire.Pages:
        return stagewire.Pages(list(self._cache), self._indices)


class Staged(End):
    """By hand: gather, copy to pinned memory, send on four sockets, copy back, and scatter."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._host = torch.ones(MOST, dtype=torch.uint8, pin_memory=device != "cpu")
        self._memory = self._host.numpy().data

    def serve(self) -> Any:
        listener = socket.create_server((HOST, 0))
        self._connections: list[socket.socket] = []
        Thread(target=self._accept, args=(listener,), daemon=True).start()
        self._threads = ThreadPoolExecutor(_CONNECTIONS)
        return listener.getsockname()

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_CONNECTIONS):
            self._connections.append(connection := listener.accept()[0])
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.send(b"!")

    def connect(self, address: Any) -> None:
        self._connections = [socket.create_connection(address) for _ in range(_CONNECTIONS)]
        self._threads = ThreadPoolExecutor(_CONNECTIONS)
        for connection in self._connections:
            connection.recv(1)

    def _put(self) -> None:
        chosen = self._indices if self._load.page_size else self._indices[0]
        gathered = self._cache.view(torch.int64)[:, chosen].view(torch.uint8)
        self._host[: self._load.size].copy_(gathered.flatten())
        self._on_each(socket.socket.sendall)

    def _get(self, theirs: list[int]) -> torch.Tensor | None:
        self._on_each(_receive_into)
        arrived = self._host[: self._load.size].to(self._device)
        if not self._load.page_size:
            return arrived
        pages = arrived.view(torch.int64).view(self._load.layers, len(theirs), -1)
        self._cache.view(torch.int64)[:, self._indices] = pages
        return None

    def _on_each(self, move: Any) -> None:
        spans = methods.split((0, self._load.size), min(_CONNECTIONS, self._load.size // MiB or 1))
        first, *rest = (self._memory[start : start + size] for start, size in spans)
        others = self._threads.map(move, self._connections[1:], rest)
        move(self._connections[0], first)
        list(others)


class Mooncake(End):
    """It reads between the two caches, once a byte on a socket has told it to."""

    def serve(self) -> Any:
        self._engine = mooncake.start(HOST, self._bytes)
        self._listener = socket.create_server((HOST, 0))
        self._signal: socket.socket | None = None
        where = f"{HOST}:{self._engine.get_rpc_port()}", self._bytes.data_ptr()
        return *where, self._listener.getsockname()

    def connect(self, address: Any) -> None:
        self._engine = mooncake.start(HOST, self._bytes)
        self._peer, self._there, signals = address
        self._signal = socket.create_connection(signals)

    def _put(self) -> None:
        self._signal = self._signal or self._listener.accept()[0]
        self._signal.send(b"!")

    def _get(self, theirs: list[int]) -> None:
        here = self._addresses(self._bytes.data_ptr(), self._indices)
        there = self._addresses(self._there, theirs)
        assert self._signal is not None
        self._signal.recv(1)
        for first in range(0, len(here), _MOONCAKE_BATCH):
            batch = slice(first, first + _MOONCAKE_BATCH)
            sizes = [self._cache.shape[2]] * len(here[batch])
            if self._engine.batch_transfer_sync_read(self._peer, here[batch], there[batch], sizes):
                raise RuntimeError("a Mooncake read failed")

    def _addresses(self, base: int, indices: list[int]) -> list[int]:
        layer, page, _ = self._cache.stride()
        return [base + n * layer + at * page for n in range(self._load.layers) for at in indices]


def _receive_into(connection: socket.socket, memory: memoryview) -> None:
    while memory:
        memory = memory[connection.recv_into(memory, 0, socket.MSG_WAITALL) :]
