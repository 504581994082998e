"""The receiver's end of one bulk connection, with the thread that blocks on it."""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from stagewire.codec.checksum import new_hasher
from stagewire.engines.stream.connections import blocks, receive, receive_into, shut
from stagewire.engines.stream.striping import Speed
from stagewire.engines.tuning import defer_to_other_threads, round_trip_of
from stagewire.ledger.interfaces import Fetch, Outcome
from stagewire.protocol.peer import CHECKED, CHECKSUM, FETCH, NOT_FOUND, UNCHECKED, crc_of

_NO_LINGER = struct.pack("ii", 1, 0)


class Piece(NamedTuple):
    fetch: Fetch
    into: memoryview
    began: float


class Stripe:
    def __init__(
        self, connection: socket.socket, ended: Callable[["Stripe", Piece, Outcome | OSError], None]
    ) -> None:
        """`ended` is called on the loop, once nothing writes to that piece any more."""
        connection.setblocking(True)
        self.speed, self.round_trip = Speed(), round_trip_of(connection)
        self.due = time.monotonic()  # when its piece should end; or else when its last one did
        self._connection, self._ended = connection, ended
        self._loop = asyncio.get_running_loop()
        self._pieces: SimpleQueue[Piece | None] = SimpleQueue()
        Thread(target=self._work, name="stream-receive", daemon=True).start()

    def read(self, fetch: Fetch, offset: int, size: int, now: float) -> None:
        """Asks at once, so that the sender's threads wake while ours does."""
        request = FETCH.pack(fetch.id, fetch.start + offset, size)
        with contextlib.suppress(OSError):  # the thread will meet it too
            self._connection.sendall(request + crc_of(request))
        self._pieces.put(Piece(fetch, fetch.into[offset : offset + size], now))
        self.due = now + (size / self.speed.rate if self.speed.rate else 0.0)

    def interrupt(self) -> None:
        shut(self._connection)

    def close(self) -> None:
        # With a reset. A sender that has filled our window would not notice a plain close.
        with contextlib.suppress(OSError):
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self._connection.close()
        self._pieces.put(None)

    def _work(self) -> None:
        defer_to_other_threads()
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            while (piece := self._pieces.get()) is not None:
                try:
                    result: Outcome | OSError = self._read(piece.into)
                except OSError as error:
                    result = error
                self._loop.call_soon_threadsafe(self._ended, self, piece, result)

    def _read(self, into: memoryview) -> Outcome:
        answer = receive(self._connection, len(NOT_FOUND))
        if answer == NOT_FOUND:
            return Outcome.GONE
        if answer == UNCHECKED:
            receive_into(self._connection, into)
            return Outcome.DONE
        if answer != CHECKED:
            raise ConnectionError("the answer to a fetch was damaged on the network")
        hasher = new_hasher()
        for block in blocks(into):
            receive_into(self._connection, block)
            hasher.update(block)
        (checksum,) = CHECKSUM.unpack(receive(self._connection, CHECKSUM.size))
        return Outcome.DONE if checksum == hasher.intdigest() else Outcome.DAMAGED
