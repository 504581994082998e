"""The sender's end of the bulk connections."""

import asyncio
import contextlib
import socket
import ssl
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from stagewire.codec.checksum import new_hasher
from stagewire.engines.stream.connections import blocks, shut
from stagewire.engines.tuning import defer_to_other_threads, fit_send_buffer
from stagewire.ledger.sending.outbox import Outbox, Read
from stagewire.protocol.peer import (
    CHECKED,
    CHECKSUM,
    NOT_FOUND,
    PUSHED,
    REQUEST_SIZE,
    UNCHECKED,
    pack_request,
    unpack_request,
)


class _Answer(NamedTuple):
    head: bytes  # of a push
    read: Read | None
    size: int


class StreamServer:
    """For one connection.

    The event loop reads each request, and a thread sends the answer. They take turns, so they never
    use the connection at once, which TLS would not survive.
    """

    def __init__(
        self,
        connection: socket.socket,
        number: int,
        outbox: Outbox,
        uid: str,
        servers: set["StreamServer"],
        *,
        checksum: bool,
    ) -> None:
        """It is among the `servers` until it has ended."""
        self.number = number  # its receiver's name for it
        self.requests = 0
        self.queued = 0  # bytes that are still to be sent
        self.is_open = True
        self._checksum = checksum
        self._connection = connection
        self._outbox, self._uid, self._servers = outbox, uid, servers
        servers.add(self)
        self._request = b""
        self._answers: SimpleQueue[_Answer | None] = SimpleQueue()
        self._unsent = 0  # of those
        fit_send_buffer(connection)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.fileno(), self._readable)
        Thread(target=self._send_answers, name="stream-send", daemon=True).start()

    def push(self, id_: int, start: int, size: int) -> None:
        self._stop_reading(size)
        head = PUSHED + pack_request(id_, start, size)
        self._loop.call_soon(self._answer, head, id_, start, size)  # the ledger is calling us

    def close(self) -> None:
        self.is_open = False
        shut(self._connection)

    def _readable(self) -> None:
        try:
            more = self._connection.recv(REQUEST_SIZE - len(self._request))
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except OSError:
            more = b""
        self._request += more
        if more and len(self._request) < REQUEST_SIZE:
            return
        request, self._request = unpack_request(self._request), b""
        if request:
            self.requests += 1
            self._stop_reading(request[2])
            self._answer(b"", *request)
        else:  # it is closed, or the request was damaged and the receiver will dial again
            self._finish()

    def _stop_reading(self, size: int) -> None:
        self._loop.remove_reader(self._connection.fileno())
        self._unsent, self.queued = self._unsent + 1, self.queued + size

    def _answer(self, head: bytes, id_: int, start: int, size: int) -> None:
        self._answers.put(_Answer(head, self._outbox.begin_read(self._uid, id_, start, size), size))

    def _send_answers(self) -> None:
        defer_to_other_threads()
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            while answer := self._answers.get():
                try:
                    self._send(answer.head, answer.read)
                except OSError:
                    shut(self._connection)
                self._loop.call_soon_threadsafe(self._sent, answer)

    def _send(self, head: bytes, read: Read | None) -> None:
        connection = self._connection
        connection.setblocking(True)
        try:
            more = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_MORE
            if read is None:
                connection.sendall(head + NOT_FOUND)
            elif self._checksum:
                connection.sendall(head + CHECKED, more)
                hasher = new_hasher()
                for block in blocks(*read.parts):
                    hasher.update(block)
                    connection.sendall(block, more)
                connection.sendall(CHECKSUM.pack(hasher.intdigest()))
            else:
                connection.sendall(head + UNCHECKED, more if read.parts else 0)
                for part in read.parts:
                    connection.sendall(part)
        finally:
            connection.setblocking(False)

    def _sent(self, answer: _Answer) -> None:
        self._unsent, self.queued = self._unsent - 1, self.queued - answer.size
        if not self._unsent:
            self._loop.add_reader(self._connection.fileno(), self._readable)
        if answer.read:
            self._outbox.end_read(answer.read)

    def _finish(self) -> None:
        self.is_open = False
        self._loop.remove_reader(self._connection.fileno())
        self._answers.put(None)
        self._connection.close()
        self._servers.remove(self)
