"""The receiver's end of one bulk connection, with the thread that blocks on it."""

import asyncio
import contextlib
import math
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple

from stagewire.codec.checksum import new_hasher
from stagewire.engines.stream.connections import blocks, receive, receive_into, shut, skip
from stagewire.engines.stream.striping import Speed
from stagewire.engines.tuning import defer_to_other_threads, silence_of
from stagewire.ledger.interfaces import Fetch, Outcome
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

_NO_LINGER = struct.pack("ii", 1, 0)
_DAMAGED = "the answer to a fetch was damaged on the network"


class Piece(NamedTuple):
    fetch: Fetch
    offset: int  # in that
    size: int
    is_pushed: bool = False

    @property
    def request(self) -> tuple[int, int, int]:
        return self.fetch.id, self.fetch.start + self.offset, self.size


class Stripe:
    def __init__(
        self,
        connection: socket.socket,
        number: int,
        interface: str,
        ended: Callable[["Stripe", Outcome | OSError], None],
    ) -> None:
        """`ended` is called on the loop for each piece in turn, once nothing writes to it."""
        connection.setblocking(True)
        self.number, self.interface = number, interface
        self.pieces: deque[Piece] = deque()  # several only if they were pushed
        self.requests = 0
        self.speed = Speed()
        self.round_trip = math.inf  # the shortest; the kernel's would end at a proxy
        self.since = time.monotonic()  # when its piece began, or else its last one ended
        self.is_interrupted = False
        self._connection, self._ended = connection, ended
        self._loop = asyncio.get_running_loop()
        self._work: SimpleQueue[Piece | None] = SimpleQueue()
        Thread(target=self._read_pieces, name="stream-receive", daemon=True).start()

    @property
    def silence(self) -> float:
        return silence_of(self._connection)

    def seconds_left(self, now: float) -> float:
        rate = self.speed.rate
        return self.since + sum(each.size for each in self.pieces) / rate - now if rate else 0.0

    def read(self, piece: Piece, now: float) -> None:
        """Asks at once, so that the sender's threads wake while ours does."""
        if not self.pieces:
            self.since = now
        if not piece.is_pushed:
            self.requests += 1
            with contextlib.suppress(OSError):  # the thread will meet it too
                self._connection.sendall(pack_request(*piece.request))
        self.pieces.append(piece)
        self._work.put(piece)

    def interrupt(self) -> None:
        self.is_interrupted = True
        shut(self._connection)

    def close(self) -> None:
        # With a reset. A sender that has filled our window would not notice a plain close.
        with contextlib.suppress(OSError):
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self._connection.close()
        self._work.put(None)

    def _read_pieces(self) -> None:
        defer_to_other_threads()
        result: Outcome | OSError = Outcome.DONE
        with contextlib.suppress(RuntimeError):  # the loop has closed: the agent is exiting
            while (piece := self._work.get()) is not None:
                if not isinstance(result, OSError):  # or our place in the stream is unknown
                    try:
                        result = self._read(piece)
                    except OSError as error:
                        result = error
                self._loop.call_soon_threadsafe(self._ended, self, result)

    def _read(self, piece: Piece) -> Outcome:
        connection = self._connection
        if piece.is_pushed:
            expected = PUSHED + pack_request(*piece.request)
            head = receive(connection, len(expected) + len(NOT_FOUND))
            answer = head.removeprefix(expected)
        else:
            while (answer := receive(connection, len(NOT_FOUND))) == PUSHED:
                self._skip_push()
            self.round_trip = min(self.round_trip, time.monotonic() - self.since)
        into = piece.fetch.into[piece.offset : piece.offset + piece.size]
        if answer == NOT_FOUND:
            return Outcome.GONE
        if answer == UNCHECKED:
            receive_into(connection, into)
            return Outcome.DONE
        if answer != CHECKED:
            raise ConnectionError(_DAMAGED)
        hasher = new_hasher()
        for block in blocks(into):
            receive_into(connection, block)
            hasher.update(block)
        (checksum,) = CHECKSUM.unpack(receive(connection, CHECKSUM.size))
        return Outcome.DONE if checksum == hasher.intdigest() else Outcome.DAMAGED

    def _skip_push(self) -> None:
        """It crossed our request. Its bytes are asked for like any others."""
        request = unpack_request(receive(self._connection, REQUEST_SIZE))
        answer = receive(self._connection, len(NOT_FOUND))
        if request is None or answer not in (CHECKED, UNCHECKED, NOT_FOUND):
            raise ConnectionError(_DAMAGED)
        if answer != NOT_FOUND:
            skip(self._connection, request[2] + CHECKSUM.size * (answer == CHECKED))
