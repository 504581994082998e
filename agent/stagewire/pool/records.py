"""The record that the pool keeps of each payload, from which a restarted agent carries on.

A process can be killed between any two writes, so every change takes effect through one byte:
whatever a state depends on is written first, and the state last.

    sender    WRITING or CREDIT ─► READY ◄─► CLAIMED ─► WITHDRAWN        BUFFER
    receiver  ARRIVING ─► CONSUMED ─► RECEIPT,  or ARRIVING ─► REFUSED, CORRUPT or STARTED

The client writes the steps to READY and from ARRIVING, while the record is lent to it. So a `put`
or `get` either happened or did not, whenever the agent dies.

The state is also what publishes the record and its payload to other processes, so it is stored
after a fence and loaded before one. See `fences`.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import IntEnum
from uuid import UUID

from stagewire.pool.fences import fence

# state, lent, envelope size, stamp, token, payload id, offset, size, peer
_FORMAT = struct.Struct("<BBxxIdQQQQ16s")
_SPENT = struct.Struct("<Id")
_LENT = 1
_SPENT_AT, _TOKEN, _SIZE, _PEER = slice(4, 16), slice(16, 24), slice(40, 48), slice(48, 64)
RECORD_SIZE = _FORMAT.size


class State(IntEnum):
    FREE = 0
    WRITING = 1  # a client is filling it
    READY = 2  # waiting for a receiver
    CLAIMED = 3  # promised to the peer
    WITHDRAWN = 4  # expired, discarded or replaced, but the peer may still finish reading it
    BUFFER = 5  # a tensor from `empty`
    ARRIVING = 6  # on its way from the peer to a client
    CONSUMED = 7  # the program has it, and may hold views of it
    RECEIPT = 8  # its room is free, but the peer may not know yet that it was delivered
    REFUSED = 9  # the program cannot decode it
    CORRUPT = 10  # its checksum is wrong
    CREDIT = 11  # room granted ahead of a `put`, which will write the envelope too
    STARTED = 12  # the program is working on it, and its sender keeps it meanwhile


AT_A_SENDER = {*range(State.WRITING, State.ARRIVING), State.CREDIT}
AT_A_RECEIVER = {*range(State.ARRIVING, State.CREDIT), State.STARTED}
_STATES = tuple(State)
_READY = State.READY


class Slot:
    """The bytes of one record. A client uses no more of a record than this."""

    __slots__ = ("_bytes", "at")

    def __init__(self, pool: memoryview, at: int) -> None:
        self.at = at
        self._bytes = pool[at : at + RECORD_SIZE]

    @property
    def state(self) -> State:
        state = self._bytes[0]
        fence()
        return _STATES[state]

    @state.setter
    def state(self, state: State) -> None:
        fence()
        self._bytes[0] = state

    @property
    def token(self) -> int:
        """The number of the latest loan, and of the locks that go with it."""
        return int.from_bytes(self._bytes[_TOKEN], "little")

    @property
    def peer(self) -> UUID:
        """The claimant at a sender, and the sender at a receiver."""
        return UUID(bytes=bytes(self._bytes[_PEER]))

    def set_peer(self, uid: bytes) -> None:
        self._bytes[_PEER] = uid

    def lend(self, token: int) -> None:
        self._bytes[_TOKEN] = token.to_bytes(8, "little")
        fence()  # or the holder of the previous token could take this loan for its own
        self._bytes[_LENT] = 1

    def revoke(self) -> None:
        self._bytes[_LENT] = 0

    def is_lent(self, token: int) -> bool:
        lent = self._bytes[_LENT]
        fence()
        return lent == 1 and self._bytes[_TOKEN] == token.to_bytes(8, "little")

    def spend(self, envelope_size: int, stamp: float) -> None:
        """Fill in what a credit's record could not know, and commit it."""
        self._bytes[_SPENT_AT] = _SPENT.pack(envelope_size, stamp)
        fence()
        self._bytes[0] = _READY

    def spending(self) -> tuple[int, float]:
        return _SPENT.unpack_from(self._bytes, _SPENT_AT.start)

    def resize(self, size: int) -> None:
        self._bytes[_SIZE] = size.to_bytes(8, "little")

    def write(self, record: Record) -> None:
        """Fill a free slot, which stays free until its state is set."""
        self._bytes[:] = _FORMAT.pack(
            0, 0, record.envelope_size, record.stamp, 0, record.id, record.offset, record.size, b""
        )

    def write_lent(self, record: Record, state: State, token: int, peer: bytes = b"") -> None:
        """Fill a free slot and lend it, in one step."""
        self._bytes[:] = _FORMAT.pack(
            0, 0, 0, record.stamp, token, record.id, record.offset, record.size, peer
        )
        fence()
        self._bytes[_LENT] = 1
        self._bytes[0] = state

    def read(self) -> Record:
        _, _, envelope_size, stamp, _, id_, offset, size, _ = _FORMAT.unpack(self._bytes)
        return Record(self, id_, offset, size, stamp, envelope_size)


@dataclass(eq=False, slots=True)
class Record:
    """A slot, and a copy of the fields that are fixed once its payload is written."""

    slot: Slot
    id: int  # never reused by a sender, so a stale id finds nothing
    offset: int
    size: int  # with the envelope
    stamp: float  # on the monotonic clock, which outlives a process
    envelope_size: int = 0

    @property
    def is_freed(self) -> bool:
        """For a client that has kept it: whether the agent has since let it go."""
        return self.slot.state is State.FREE or self.slot.read().id != self.id
