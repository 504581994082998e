"""The limit: `sendall` and `recv_into` between pre-faulted buffers, on two connections."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from bench.network import SENDER_HOST

PORT = 7000


def pattern(size: int) -> NDArray[np.uint8]:
    return np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)


def serve(size: int) -> None:
    halves = np.split(pattern(size), 2)

    def answer(connection: socket.socket) -> None:
        while half := connection.recv(1):
            connection.sendall(halves[half[0]].data)

    with socket.create_server((SENDER_HOST, PORT)) as listener, ThreadPoolExecutor(2) as threads:
        print(flush=True)
        for _ in halves:
            threads.submit(answer, listener.accept()[0])


class Reader:
    def __init__(self, size: int) -> None:
        self.buffer = np.ones(size, np.uint8)
        self._connections = [socket.create_connection((SENDER_HOST, PORT)) for _ in range(2)]
        self._threads = ThreadPoolExecutor(2)

    def read(self) -> NDArray[np.uint8]:
        list(self._threads.map(self._read_half, range(2)))
        return self.buffer

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _read_half(self, half: int) -> None:
        self._connections[half].sendall(bytes([half]))
        self._connections[half].recv_into(
            np.split(self.buffer, 2)[half].data, 0, socket.MSG_WAITALL
        )


if __name__ == "__main__":
    serve(int(sys.argv[1]))
