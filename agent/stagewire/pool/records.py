"""The 64 bytes that the pool keeps of each payload. `states` says what happens to them.

The state is what publishes a record and its payload to other processes, so it is stored after a
fence and loaded before one. See `fences`.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from uuid import UUID

from stagewire.pool.fences import fence
from stagewire.pool.layout import RECORD_SIZE
from stagewire.pool.states import FREE, READY, State

# state, leased, viewed, attempts, envelope size or holder, stamp, token, id, offset, size, peer
_FORMAT = struct.Struct("<BBBxIdQQQQ16s")
_SPENT = struct.Struct("<Id")
_LEASED, _VIEWED, _ATTEMPTS = 1, 2, 3
_STARTED = 0x80  # in the byte of attempts
_HOLDER, _SPENT_AT = slice(4, 8), slice(4, 16)
_TOKEN, _SIZE, _PEER = slice(16, 24), slice(40, 48), slice(48, 64)
_STATES = tuple(State)
HOLDER_LIMIT = 1 << 32


class Slot:
    """The bytes of one record. A program uses no more of a record than this."""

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
        """The number of the latest lease, and of the locks that go with it."""
        return int.from_bytes(self._bytes[_TOKEN], "little")

    @property
    def peer(self) -> UUID:
        """The claimant at a sender, and the sender at a receiver."""
        return UUID(bytes=bytes(self._bytes[_PEER]))

    @property
    def holder(self) -> int:
        """The presence lock of the process that views the record, or has it HELD or STARTED."""
        return int.from_bytes(self._bytes[_HOLDER], "little")

    @holder.setter
    def holder(self, presence: int) -> None:
        self._bytes[_HOLDER] = presence.to_bytes(4, "little")

    @property
    def is_viewed(self) -> bool:
        """Whether its holder has tensors that point at its bytes."""
        viewed = self._bytes[_VIEWED]
        fence()
        return bool(viewed)

    @is_viewed.setter
    def is_viewed(self, viewed: bool) -> None:
        fence()
        self._bytes[_VIEWED] = viewed

    @property
    def attempts(self) -> int:
        """At a sender: how many programs have died while working on the payload."""
        return self._bytes[_ATTEMPTS] & ~_STARTED

    def mark_started(self) -> None:
        """Its claimant's program is working on it."""
        self._bytes[_ATTEMPTS] |= _STARTED

    def end_attempt(self, *, died: bool | None) -> None:
        """If it is not known whether its worker `died`, one that had started is taken to have."""
        if died is None:
            died = self._bytes[_ATTEMPTS] >= _STARTED
        self._bytes[_ATTEMPTS] = min(self.attempts + died, _STARTED - 1)

    def claim(self, receiver: bytes, state: State) -> None:
        self._bytes[_PEER] = receiver
        fence()
        self._bytes[0] = state

    def lease(self, token: int) -> None:
        self._bytes[_TOKEN] = token.to_bytes(8, "little")
        fence()  # or the holder of the previous token could take this lease for its own
        self._bytes[_LEASED] = 1

    def revoke(self) -> None:
        self._bytes[_LEASED] = 0

    def is_leased(self, token: int) -> bool:
        leased = self._bytes[_LEASED]
        fence()
        return leased == 1 and self._bytes[_TOKEN] == token.to_bytes(8, "little")

    def spend(self, envelope_size: int, stamp: float) -> None:
        """Fill in what a credit's record could not know, and commit it."""
        self._bytes[_SPENT_AT] = _SPENT.pack(envelope_size, stamp)
        fence()
        self._bytes[0] = READY

    def spending(self) -> tuple[int, float]:
        return _SPENT.unpack_from(self._bytes, _SPENT_AT.start)

    def resize(self, size: int) -> None:
        self._bytes[_SIZE] = size.to_bytes(8, "little")

    def write(self, record: Record, state: State, token: int = 0, peer: bytes = b"") -> None:
        """Fill a free slot. With a token, it is leased as well."""
        fields = record.envelope_size, record.stamp, token, record.id, record.offset, record.size
        self._bytes[:] = _FORMAT.pack(0, 0, 0, *fields, peer)
        fence()
        self._bytes[_LEASED] = token > 0
        self._bytes[0] = state

    def read(self) -> Record:
        _, _, _, envelope_size, stamp, _, id_, offset, size, _ = _FORMAT.unpack(self._bytes)
        return Record(self, id_, offset, size, stamp, envelope_size)


@dataclass(eq=False, slots=True)
class Record:
    """A slot, and a copy of the fields that are fixed once its payload is written."""

    slot: Slot
    id: int  # never reused by a sender, so a stale id finds nothing
    # With no room: for one of several readers, the id of the bytes; if ABORTED, the writer.
    offset: int
    size: int  # with the envelope
    stamp: float  # on the monotonic clock, which outlives a process
    envelope_size: int = 0  # for one of several readers, which of them it is

    @property
    def is_freed(self) -> bool:
        """For a program that has kept it: whether the agent has since let it go."""
        return self.slot.state is FREE or self.slot.read().id != self.id
