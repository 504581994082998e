"""A rank queue's shared memory, within one pod: one producer, and a cursor for each reader.

A batch is written, and then counted. It is overwritten only when every cursor has passed it. One
that does not fit a slot gets a file of its own, which readers map copy-on-write: the kernel frees
it when the last of them has let go. `pool.fences` explains the fences between these steps.

The readers and the producer are the ring's members. Each holds a lock while its process lives.
Whoever finds that a member has joined and its lock is gone breaks the ring for all, and the next
process to open the name makes a new one.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path

from stagewire.codec.buffers import address_of
from stagewire.core import Presence, Presences
from stagewire.errors import RankLost
from stagewire.pool.fences import fence
from stagewire.ranks.scratch import START, SharedFile, exclusively, make_file
from stagewire.shared.futex import LONGEST_WAIT_SECONDS, Futex
from stagewire.shared.pages import map_extents
from stagewire.units import KiB, round_up

SLOT = 64 * KiB
_MOST_MEMBERS, _MOST_RANKS = 256, 4096
_REASON = 1024
_DEPTH, _READERS, _WRITTEN, _BROKEN = range(4)

Write = Callable[[memoryview, int], object]  # given where to, and its address


class MemberState(IntEnum):
    EMPTY = 0
    JOINED = 1
    LEFT = 2


class Ring:
    def __init__(self, path: Path, depth: int, names: Sequence[str], member: int | None) -> None:
        """Open the ring, or create it, and join as `member` unless that is None.

        `names` has each member's name for errors: the readers, and last the producer.
        """
        self.depth, self.producer = depth, len(names) - 1
        self._path = path
        self._names = names
        self._others = Presences(path.parent)
        self._presences: dict[int, Presence] = {}
        self._next_check = 0.0
        head = START + 128 + 9 * _MOST_MEMBERS + _MOST_RANKS + _REASON + 8 * depth
        self._first_slot = round_up(head, 4 * KiB)
        self._files: set[int] = set()
        with exclusively(path.parent):
            if not self._attach(SharedFile.find(path), member):
                self._remove_unreadable()
                self._map(SharedFile.create(path, self._first_slot - START + depth * SLOT))
                self._words[_DEPTH], self._words[_READERS] = depth, self.producer
            if member is not None:
                self._join(member)

    @property
    def written(self) -> int:
        return self._words[_WRITTEN]

    @property
    def waiting(self) -> int:
        """How many batches the slowest reader has yet to get."""
        return self._words[_WRITTEN] - min(self.cursors)

    def has_written(self, number: int) -> bool:
        return number < self._words[_WRITTEN]

    def join(self, member: int) -> None:
        with exclusively(self._path.parent):
            if self.states[member] != MemberState.EMPTY:
                raise ValueError(f"another process has been {self._names[member]}")
            self._join(member)

    def mark_left(self, member: int) -> None:
        """Whoever sees this mark in `read_states` also sees every batch written before it."""
        fence()
        self.states[member] = MemberState.LEFT
        self.wake_all()

    def read_states(self) -> bytes:
        """A copy of `states`, which is no newer than anything that is read afterwards."""
        states = bytes(self.states)
        fence()
        return states

    def leave(self) -> None:
        for member, presence in self._presences.items():
            self.mark_left(member)
            presence.leave()
        self._presences.clear()
        self._shared.presence.leave()
        self.wake_all()
        self._remove_unreadable()

    def is_connected(self, member: int) -> bool:
        return self.states[member] == MemberState.JOINED and self._others.is_alive(
            self._shared.id + 1 + member
        )

    def fail(self, reason: str) -> None:
        if not self._words[_BROKEN]:
            self._reason[:] = reason.encode(errors="replace")[:_REASON].ljust(_REASON, b"\0")
            fence()
            self._words[_BROKEN] = 1
        self.wake_all()

    def wake_all(self) -> None:
        self.filled.wake()
        self.emptied.wake()

    def check(self) -> None:
        """Raises RankLost once anyone has died."""
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + LONGEST_WAIT_SECONDS
            for member, name in enumerate(self._names):
                # In this order, as one that leaves says so before it lets go of its lock.
                taken = self.states[member] == MemberState.JOINED
                if (
                    taken
                    and not self.is_connected(member)
                    and self.states[member] == MemberState.JOINED
                ):
                    self.fail(f"{name} has died, or exited without closing the queue")
        if self._words[_BROKEN]:
            fence()
            raise RankLost(bytes(self._reason).rstrip(b"\0").decode(errors="replace"))

    def write(self, size: int, write: Write) -> None:
        """Append a batch to a ring that has a free slot. Raises PoolFull if memory is short."""
        number = self._words[_WRITTEN]
        index = number % self.depth
        if self._files:
            self.free_files()
        fence()  # after the cursors that showed the slot to be free
        if size <= SLOT:
            start = self._first_slot + index * SLOT
            write(self._memory[start : start + size], self._address + start)
        else:
            memory = memoryview(make_file(self._file(number), size))
            self._files.add(number)
            write(memory, address_of(memory))
        self._sizes[index] = size
        fence()
        self._words[_WRITTEN] = number + 1
        self.filled.wake()

    def read(self, number: int) -> memoryview:
        """A written batch, in memory that the caller may keep and change."""
        fence()  # after the count that showed it to be written
        size = self._sizes[index := number % self.depth]
        if size <= SLOT:
            start = self._first_slot + index * SLOT
            return memoryview(bytearray(self._memory[start : start + size]))
        descriptor = os.open(self._file(number), os.O_RDONLY)
        try:
            return map_extents(descriptor, [(0, size)])[0]
        finally:
            os.close(descriptor)

    def advance(self, member: int, cursor: int) -> None:
        fence()
        self.cursors[member] = cursor
        self.emptied.wake()

    def free_files(self) -> None:
        slowest = min(self.cursors)
        for number in [number for number in self._files if number < slowest]:
            self._files.remove(number)
            self._file(number).unlink(missing_ok=True)

    def _file(self, number: int) -> Path:
        return self._path.with_name(f"{self._path.name}@{self._shared.id:x}.{number}")

    def _remove_unreadable(self) -> None:
        """Delete the batch files of this name's rings that no process has open any more."""
        for file in self._path.parent.glob(f"{self._path.name}@*"):
            if not self._others.is_alive(int(file.name.rpartition("@")[2].partition(".")[0], 16)):
                file.unlink(missing_ok=True)

    def _join(self, member: int) -> None:
        self._presences[member] = Presence(self._path.parent, self._shared.id + 1 + member)
        self.states[member] = MemberState.JOINED
        self.wake_all()

    def _attach(self, shared: SharedFile | None, member: int | None) -> bool:
        """Use an existing ring. Returns False if there is none, or it is broken or closed."""
        if shared is None:
            return False
        words = memoryview(shared.memory)[START : START + 64].cast("Q")
        if words[_BROKEN] == 0 and (words[_DEPTH], words[_READERS]) != (self.depth, self.producer):
            shared.presence.leave()
            raise ValueError(
                f"another process has it open with depth {words[_DEPTH]}, or other ranks"
            )
        with contextlib.suppress(RankLost):
            if words[_BROKEN] == 0:
                self._map(shared)
                self.check()
                if member is not None and self.states[member] == MemberState.JOINED:
                    shared.presence.leave()
                    raise ValueError(
                        f"another process is {self._names[member]}; give each its own rank"
                    )
                if MemberState.LEFT not in self.states:
                    return True
        shared.presence.leave()
        return False

    def _map(self, shared: SharedFile) -> None:
        self._shared, self._memory = shared, memoryview(shared.memory)
        self._address = address_of(self._memory)
        rest = self._memory[START:]

        def part(size: int) -> memoryview:
            nonlocal rest
            found, rest = rest[:size], rest[size:]
            return found

        self._words = part(64).cast("Q")
        self.filled, self.emptied = Futex(part(32)), Futex(part(32))
        self.cursors = part(8 * _MOST_MEMBERS).cast("Q")[: self.producer]
        self.states = part(_MOST_MEMBERS)[: self.producer + 1]
        self.remote = part(_MOST_RANKS)  # by rank: 1 if it is connected, in another pod
        self._reason = part(_REASON)
        self._sizes = part(8 * self.depth).cast("Q")
