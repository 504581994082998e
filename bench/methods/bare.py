"""The limit: `sendall` and `recv_into` between pre-faulted buffers."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

from bench import methods
from bench.payloads import Value
from stagewire.engines.tuning import fit_send_buffer

_REQUEST = struct.Struct("<QQ")


class Sender(methods.BufferSender):
    def __init__(self, host: str, tuned: bool = False, connections: int = 2) -> None:
        super().__init__()
        self._tuned = tuned
        self._listener = socket.create_server((host, 0))
        self.address = self._listener.getsockname()
        for _ in range(connections):
            Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        connection, memory = self._listener.accept()[0], self.buffer.numpy().data
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tuned:
            fit_send_buffer(connection)
        while request := connection.recv(_REQUEST.size, socket.MSG_WAITALL):
            start, end = _REQUEST.unpack(request)
            connection.sendall(memory[start:end])


class Receiver(methods.Receiver):
    def __init__(self, host: str, address: tuple[str, int], connections: int) -> None:
        self._buffer = methods.new_buffer()
        self._memory = self._buffer.numpy().data
        self._connections = [socket.create_connection(address) for _ in range(connections)]
        self._others = ThreadPoolExecutor(max(connections - 1, 1))

    def get(self, key: str, ticket: methods.Place) -> Value:
        (start, size), count = ticket, len(self._connections)
        ends = [start + size * (index + 1) // count for index in range(count)]
        rest = [self._others.submit(self._read, n, ends[n - 1], ends[n]) for n in range(1, count)]
        self._read(0, start, ends[0])
        for each in rest:
            each.result()
        return self._buffer[start : start + size]

    def _read(self, index: int, start: int, end: int) -> None:
        connection = self._connections[index]
        connection.sendall(_REQUEST.pack(start, end))
        while start < end:
            start += connection.recv_into(self._memory[start:end], 0, socket.MSG_WAITALL)
