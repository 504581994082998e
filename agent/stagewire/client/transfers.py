"""One attempt at each kind of call. An attempt that is interrupted has had no effect."""

import mmap
from functools import partial
from typing import Any

from stagewire import codec
from stagewire.client.connection import Connection, expected
from stagewire.errors import UnsupportedValue
from stagewire.pool.records import State
from stagewire.protocol.local import (
    Again,
    Allocate,
    Loan,
    NextPiece,
    Piece,
    Receive,
    Reply,
    Reserve,
)
from stagewire.units import KiB

# A smaller payload is copied out, so that a program which keeps thousands holds no locks.
_SMALLEST_KEPT = 256 * KiB


def send(connection: Connection, stage: str, key: str, value: object, offered: bool) -> None:
    pool = connection.pool
    encoded = codec.encode(value, partial(pool.locate, stage))
    request = Reserve(
        stage, key, offered, encoded.size, encoded.content, connection.time_left, encoded.in_place
    )
    loan = connection.expect(request, Loan)
    with pool.borrow(loan) as slot:
        encoded.write(pool.memory[loan.offset : loan.offset + loan.size])
        slot.state = State.READY


def allocate(connection: Connection, stage: str, size: int) -> memoryview:
    loan = connection.expect(Allocate(stage, size, connection.time_left), Loan)
    with connection.pool.borrow(loan):
        return connection.pool.keep(loan, bound_for=stage)


def receive(connection: Connection, stage: str, key: str | None) -> tuple[str, Any]:
    pool = connection.pool
    private = None
    reply: Reply = Again()
    while isinstance(reply, Again):
        reply = connection.ask(Receive(stage, key, connection.time_left))
        private = _private_memory(reply.total) if isinstance(reply, Piece) else None
        while private is not None and isinstance(reply, Piece):
            piece = pool.memory[reply.offset : reply.offset + reply.size]
            private[reply.start : reply.start + reply.size] = piece
            reply = connection.ask(NextPiece())  # the answer shows that the piece was still ours

    loan = expected(reply, Loan)
    with pool.borrow(loan) as slot:
        if private is None:
            payload = pool.memory[loan.offset : loan.offset + loan.size]
            share = partial(pool.keep, loan) if loan.size >= _SMALLEST_KEPT else None
        else:
            payload, share = private, partial(memoryview, private)
        try:
            value = codec.decode(payload, share)
        except UnsupportedValue as error:
            slot.state = State.REFUSED
            raise UnsupportedValue(f"{error}; {loan.key!r} stays with its sender") from error
        slot.state = State.CONSUMED
    return loan.key, value


def _private_memory(size: int) -> memoryview:
    if size < _SMALLEST_KEPT:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
