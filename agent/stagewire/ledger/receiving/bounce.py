"""Delivery when the budget has no room: piece by piece, through a buffer reserved for it.

The client copies each piece into private memory. So a program that keeps every tensor it receives
pays a second copy, and never wedges its edge.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stagewire.errors import Timeout
from stagewire.ledger.interfaces import Abort, Call, Clock, Outcome
from stagewire.ledger.receiving.arrivals import Arrival, Phase
from stagewire.pool.layout import PIECE_SIZE
from stagewire.pool.region import Region
from stagewire.protocol.local import Failure, Piece

# The pieces so far are lost if the call ends, so it outlasts its timeout while they keep coming.
PIECE_SECONDS = 1.0


@dataclass(eq=False)
class _Transfer:
    arrival: Arrival
    call: Call
    buffer: int | None = None
    position: int = 0
    fetch: Abort | None = None
    over: bool = False


class Bounce:
    def __init__(
        self, region: Region, clock: Clock, ended: Callable[[Arrival, Call, Outcome], None]
    ) -> None:
        self.calls: set[Call] = set()  # those that are being served, or wait for a buffer
        self._pool = region.pool
        self._clock = clock
        self._ended = ended
        self._buffers = list(range(region.layout.bounce, region.layout.end, PIECE_SIZE))
        self._queue: deque[_Transfer] = deque()

    def start(self, arrival: Arrival, call: Call) -> None:
        transfer = _Transfer(arrival, call)
        arrival.phase = Phase.BOUNCING
        arrival.abort = partial(self._end, transfer, Outcome.BROKEN)
        call.withdraw = partial(self._withdraw, transfer)
        self.calls.add(call)
        self._extend(call)
        self._queue.append(transfer)
        self._share_buffers()

    def _share_buffers(self) -> None:
        while self._queue and self._buffers:
            transfer = self._queue.popleft()
            transfer.buffer = self._buffers.pop()
            self._next(transfer)

    def _next(self, transfer: _Transfer) -> None:
        arrival, buffer = transfer.arrival, transfer.buffer
        transfer.call.on_next_piece = None
        size = min(PIECE_SIZE, arrival.size - transfer.position)
        if size == 0:
            self._end(transfer, Outcome.DONE)
        elif buffer is not None and (link := arrival.source.link):  # else it is about to be aborted
            fetched = partial(self._fetched, transfer, buffer, size)
            into = self._pool[buffer : buffer + size]
            transfer.fetch = link.fetch(arrival.id, transfer.position, into, fetched)

    def _fetched(self, transfer: _Transfer, buffer: int, size: int, outcome: Outcome) -> None:
        transfer.fetch = None
        if transfer.over:
            self._return_buffer(transfer)
        elif outcome is Outcome.DONE:
            call = transfer.call
            self._extend(call)
            call.on_next_piece = partial(self._next, transfer)
            call.send(Piece(buffer, size, transfer.position, transfer.arrival.size))
            transfer.position += size
        else:
            self._end(transfer, outcome)

    def _extend(self, call: Call) -> None:
        call.deadline = max(call.deadline, self._clock() + PIECE_SECONDS)

    def _withdraw(self, transfer: _Transfer) -> Failure:
        arrival = transfer.arrival
        transfer.call.withdraw = None
        self._end(transfer, Outcome.BROKEN)
        return Failure.of(Timeout, f"{arrival.key!r} stopped coming from {arrival.source.pod}")

    def _end(self, transfer: _Transfer, outcome: Outcome) -> None:
        transfer.over = True
        self.calls.remove(transfer.call)
        transfer.arrival.phase, transfer.arrival.abort = Phase.CLAIMED, None
        transfer.call.on_next_piece = None
        if transfer.buffer is None:
            self._queue.remove(transfer)
        elif transfer.fetch:
            transfer.fetch()
        else:
            self._return_buffer(transfer)
        self._ended(transfer.arrival, transfer.call, outcome)

    def _return_buffer(self, transfer: _Transfer) -> None:
        assert transfer.buffer is not None
        self._buffers.append(transfer.buffer)
        self._share_buffers()
