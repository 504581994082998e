"""Records that programs may be using, and how the agent learns that they have finished.

A program locks a lease's token, and then checks that the record is still leased. To take a record
back, the agent revokes the lease, and then checks the lock. Whichever comes second sees the other.
So the agent never reuses memory that a program is touching, and a slow program never touches reused
memory. Revoking is always safe: at worst the program makes its call again.

A program that keeps a record past its call marks it with its presence lock. The record is then
kept until the program clears the mark, or dies.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from stagewire.pool.records import Record
from stagewire.pool.states import CONSUMED, HELD, READY, STARTED
from stagewire.pool.tokens import PRESENCE, RECORD, VIEW

if TYPE_CHECKING:
    from stagewire.ledger.pod import Ledger

LEASE_SECONDS = 10.0  # a program that has not even locked its lease by then is suspended
_SWEEP_LIMIT = 256  # leases found still in use, in one sweep

# write, credit  It ends when the program has committed the payload, or given up.
# read           The same, for a payload that it receives.
# buffer, view   They end when no tensor points at the record: one from `empty`, or a received one.
# progress       It has no record. A writer rings it at each progress mark.
# piece          It has no record. A reader rings it to give up on a payload that comes in pieces.
Use = Literal["write", "credit", "read", "buffer", "view", "progress", "piece"]


@dataclass(eq=False, slots=True)
class OpenLease:
    use: Use
    stage: str  # at the other end of its edge
    record: Record | None
    subject: Any = None  # what that edge keeps of it
    revocable_at: float = 0.0


class Leases:
    def __init__(
        self,
        ledger: Ledger,
        is_locked: Callable[[int, int], bool],
        tokens: Iterator[int],
        now: Callable[[], float],
    ) -> None:
        self.tokens = tokens
        self.is_locked = is_locked
        self.by_token: dict[int, OpenLease] = {}
        self._ledger = ledger
        self._now = now
        self._swept: OrderedDict[int, None] = OrderedDict()  # the others' owners look after them
        self._retained: Counter[int] = Counter()  # views that payloads hold, as a program would
        self._full_sweeps = 0

    def is_alive(self, presence: int) -> bool:
        return self.is_locked(presence, PRESENCE)

    def add(self, token: int, lease: OpenLease) -> None:
        """For a record that has just been leased. It is taken back if it is not used in time."""
        lease.revocable_at = self._now() + LEASE_SECONDS
        self.by_token[token], self._swept[token] = lease, None

    def end_when_free(self, token: int, lease: OpenLease) -> None:
        """Revoke it. `Ledger.lease_ended` is called once no program uses it, which may be now."""
        if lease.record and self._is_in_use(token, lease.use, lease.record):
            lease.revocable_at = 0.0
            self.by_token[token], self._swept[token] = lease, None
        else:
            self._ledger.lease_ended(token, lease)

    def check(self, token: int) -> None:
        """Look at a lease, because its token was rung or its record is wanted back."""
        if lease := self.by_token.pop(token, None):
            self._swept.pop(token, None)
            self.end_when_free(token, lease)

    def check_committed(self) -> None:
        """Find every payload that has been put, though its ring was lost."""
        for token, lease in list(self.by_token.items()):
            if lease.record and lease.record.slot.state is READY:
                self.check(token)

    def forget(self, token: int) -> None:
        """For a lease whose end its edge has seen for itself."""
        del self.by_token[token]
        self._swept.pop(token, None)

    def received(self, token: int) -> Record | None:
        """The delivered payload of which a program has a view under this token."""
        self.check(token)
        lease = self.by_token.get(token)
        record = lease.record if lease and lease.use == "view" else None
        return record if record and record.slot.state is CONSUMED else None

    def retain(self, token: int) -> None:
        self._retained[token] += 1

    def release(self, token: int) -> None:
        self._retained[token] -= 1
        if not self._retained[token]:
            del self._retained[token]
            self.check(token)

    def expect_deaths(self) -> None:
        """A connection has closed. If its process has ended, its locks go at about that time."""
        self._full_sweeps = 2

    def sweep(self) -> None:
        """Find what was let go with no ring, as when a program dies."""
        now, in_use = self._now(), 0
        is_full = self._full_sweeps > 0
        limit = len(self._swept) if is_full else _SWEEP_LIMIT
        self._full_sweeps = max(0, self._full_sweeps - 1)
        for _ in range(len(self._swept)):
            if not self._swept or in_use == limit:
                return
            token = next(iter(self._swept))
            self._swept.move_to_end(token)
            lease = self.by_token[token]
            is_held = is_full and lease.record and lease.record.slot.state in (HELD, STARTED)
            if is_held or lease.revocable_at <= now:
                self.check(token)
            in_use += token in self._swept

    def _is_in_use(self, token: int, use: Use, record: Record) -> bool:
        """Each check comes before the one to which a program hands over, so none is missed."""
        slot = record.slot
        if use != "view":
            slot.revoke()
            if (state := slot.state) is READY or state is CONSUMED:  # a program's last write
                return False
            if self.is_locked(token, RECORD):
                return True
            if use != "buffer":
                return slot.state in (HELD, STARTED) and self.is_alive(slot.holder)
        if token in self._retained or (slot.is_viewed and self.is_alive(slot.holder)):
            return True
        return self.is_locked(token, VIEW)
