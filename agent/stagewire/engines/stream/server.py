"""The sender's end of the bulk connections."""

import asyncio
import contextlib
import socket
import ssl
from queue import SimpleQueue
from threading import Thread
from typing import Literal

from stagewire.codec.checksum import new_hasher
from stagewire.engines.stream.connections import blocks, shut
from stagewire.engines.tuning import defer_to_other_threads, fit_send_buffer
from stagewire.ledger.sending.outbox import Outbox, Read
from stagewire.protocol.peer import CHECKED, CHECKSUM, FETCH, NOT_FOUND, UNCHECKED, crc_of

_REQUEST_SIZE = FETCH.size + len(crc_of(b""))


class StreamServer:
    """For one connection.

    The event loop reads each request, and a thread sends the answer. They take turns, so they never
    use the connection at once, which TLS would not survive.
    """

    def __init__(
        self,
        connection: socket.socket,
        outbox: Outbox,
        uid: str,
        servers: set["StreamServer"],
        *,
        checksum: bool,
    ) -> None:
        """It is among the `servers` until it has ended."""
        self._checksum = checksum
        self._connection = connection
        self._outbox, self._uid, self._servers = outbox, uid, servers
        servers.add(self)
        self._request = b""
        self._answers: SimpleQueue[Read | Literal[False] | None] = SimpleQueue()  # False: stop
        fit_send_buffer(connection)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.fileno(), self._readable)
        Thread(target=self._send_answers, name="stream-send", daemon=True).start()

    def close(self) -> None:
        shut(self._connection)

    def _readable(self) -> None:
        try:
            more = self._connection.recv(_REQUEST_SIZE - len(self._request))
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except OSError:
            more = b""
        self._request += more
        if more and len(self._request) < _REQUEST_SIZE:
            return
        self._loop.remove_reader(self._connection.fileno())
        request, crc, self._request = self._request[: FETCH.size], self._request[FETCH.size :], b""
        if crc == crc_of(request):
            self._answers.put(self._outbox.begin_read(self._uid, *FETCH.unpack(request)))
        else:  # it is closed, or the request was damaged and the receiver will dial again
            self._finish()

    def _send_answers(self) -> None:
        defer_to_other_threads()
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            while (read := self._answers.get()) is not False:
                try:
                    self._send(read)
                except OSError:
                    shut(self._connection)
                self._loop.call_soon_threadsafe(self._sent, read)

    def _send(self, read: Read | None) -> None:
        connection = self._connection
        connection.setblocking(True)
        try:
            more = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_MORE
            if read is None:
                connection.sendall(NOT_FOUND)
            elif self._checksum:
                connection.sendall(CHECKED, more)
                hasher = new_hasher()
                for block in blocks(*read.parts):
                    hasher.update(block)
                    connection.sendall(block, more)
                connection.sendall(CHECKSUM.pack(hasher.intdigest()))
            else:
                connection.sendall(UNCHECKED, more if read.parts else 0)
                for part in read.parts:
                    connection.sendall(part)
        finally:
            connection.setblocking(False)

    def _sent(self, read: Read | None) -> None:
        self._loop.add_reader(self._connection.fileno(), self._readable)
        if read:
            self._outbox.end_read(read)

    def _finish(self) -> None:
        self._answers.put(False)
        self._connection.close()
        self._servers.remove(self)
