"""The ways of moving scattered pages from one cache to another. The receiver knows both lists."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any

import numpy as np
import torch

import stagewire
from bench.methods import mooncake, nixl
from stagewire.engines.stream.connections import receive
from stagewire.units import MiB

MOVED = 64 * MiB  # half of a cache
_CONNECTIONS, _LONGEST_VECTOR, _MOONCAKE_BATCH = 2, 1024, 512


class Cache:
    """Both ends start with the same random bytes. Each turn moves a random half of the pages."""

    def __init__(self, host: str) -> None:
        self._host, generator = host, torch.Generator().manual_seed(0)
        self._original = torch.randint(256, (2 * MOVED,), dtype=torch.uint8, generator=generator)
        self._bytes = self._original.clone()
        torch.seed()

    def serve(self) -> Any:
        """At the sender. Returns what the receiver connects to."""

    def connect(self, address: Any) -> None:
        """At the receiver."""

    def choose(self, page_size: int) -> np.ndarray[Any, Any]:
        self._page_size, self._pages = page_size, self._bytes.view(-1, page_size)
        self._indices = torch.randperm(len(self._pages))[: len(self._pages) // 2]
        return self._indices.numpy()

    def put(self) -> float | None:
        """Returns when it began, if the sender has anything to do."""

    def timed_get(self, theirs: np.ndarray[Any, Any]) -> tuple[float, float]:
        started = time.monotonic()
        self._get(theirs)
        return started, time.monotonic()

    def check(self, theirs: np.ndarray[Any, Any]) -> None:
        sent = self._original.view(self._pages.shape)[theirs]
        if not torch.equal(*(x.view(torch.int64) for x in (self._pages[self._indices], sent))):
            raise AssertionError("pages came with wrong bytes")

    def _get(self, theirs: np.ndarray[Any, Any]) -> None:
        raise NotImplementedError

    def _addresses(self, base: int, indices: Any) -> np.ndarray[Any, Any]:
        return np.asarray(base + self._page_size * np.asarray(indices))


class Ours(Cache):
    def serve(self) -> None:
        self._wire = stagewire.connect()

    def connect(self, address: None) -> None:
        self._wire = stagewire.connect()

    def put(self) -> float:
        time.sleep(0.005)  # so that the get is waiting
        started = time.monotonic()
        self._wire.put("b", "kv", self._value())
        return started

    def _value(self) -> object:
        return stagewire.Pages(self._pages, self._indices)

    def _get(self, theirs: np.ndarray[Any, Any]) -> None:
        self._wire.get("a", "kv", into=stagewire.Pages(self._pages, self._indices))


class Vectored(Cache):
    """`sendmsg` and `recvmsg_into` on two connections, with the vectors built in Python."""

    def serve(self) -> Any:
        listener = socket.create_server((self._host, 0))
        for _ in range(_CONNECTIONS):
            Thread(target=self._answer, args=(listener,), daemon=True).start()
        return listener.getsockname()

    def connect(self, address: Any) -> None:
        self._connections = [socket.create_connection(address) for _ in range(_CONNECTIONS)]
        self._threads = ThreadPoolExecutor(_CONNECTIONS)
        for connection in self._connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _answer(self, listener: socket.socket) -> None:
        connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while head := connection.recv(8, socket.MSG_WAITALL):
            indices = np.frombuffer(receive(connection, int.from_bytes(head)), np.int64)
            for vector in self._vectors(indices):
                _require_whole(connection.sendmsg(vector), vector)

    def _get(self, theirs: np.ndarray[Any, Any]) -> None:
        halves = (np.split(each, _CONNECTIONS) for each in (theirs, self._indices.numpy()))
        list(self._threads.map(self._read, self._connections, *halves))

    def _read(self, connection: socket.socket, theirs: Any, ours: Any) -> None:
        connection.sendall(theirs.nbytes.to_bytes(8) + theirs.tobytes())
        for vector in self._vectors(ours):
            _require_whole(connection.recvmsg_into(vector, 0, socket.MSG_WAITALL)[0], vector)

    def _vectors(self, indices: Any) -> Any:
        memory, size = self._bytes.numpy().data, self._page_size
        for first in range(0, len(indices), _LONGEST_VECTOR):
            starts = (indices[first : first + _LONGEST_VECTOR] * size).tolist()
            yield [memory[start : start + size] for start in starts]


class Nixl(Cache):
    def serve(self) -> Any:
        self._agent = nixl.start(self._bytes, progress_thread=True)
        return self._agent.get_agent_metadata(), self._bytes.data_ptr()

    def connect(self, address: Any) -> None:
        self._agent = nixl.start(self._bytes, progress_thread=False)
        self._peer, self._there = self._agent.add_remote_agent(address[0]), address[1]

    def _get(self, theirs: np.ndarray[Any, Any]) -> None:
        def spans(base: int, indices: Any) -> Any:
            rows = np.zeros((len(indices), 3), np.uint64)
            rows[:, 0], rows[:, 1] = self._addresses(base, indices), self._page_size
            return rows

        here, there = spans(self._bytes.data_ptr(), self._indices), spans(self._there, theirs)
        nixl.read([(self._agent, here, there)], self._peer)


class Mooncake(Cache):
    def serve(self) -> Any:
        self._engine = mooncake.start(self._host, self._bytes)
        return f"{self._host}:{self._engine.get_rpc_port()}", self._bytes.data_ptr()

    def connect(self, address: Any) -> None:
        self._engine = mooncake.start(self._host, self._bytes)
        self._peer, self._there = address

    def _get(self, theirs: np.ndarray[Any, Any]) -> None:
        here = self._addresses(self._bytes.data_ptr(), self._indices).tolist()
        there = self._addresses(self._there, theirs).tolist()
        for first in range(0, len(here), _MOONCAKE_BATCH):
            batch = slice(first, first + _MOONCAKE_BATCH)
            sizes = [self._page_size] * len(here[batch])
            if self._engine.batch_transfer_sync_read(self._peer, here[batch], there[batch], sizes):
                raise RuntimeError("a Mooncake read failed")


def _require_whole(count: int, vector: list[memoryview]) -> None:
    if count != len(vector) * len(vector[0]):
        raise ConnectionError("a vector was cut short")
