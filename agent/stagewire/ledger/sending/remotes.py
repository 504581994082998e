"""Payloads whose bulk lies in a rank's own pool, where a one-sided engine reads it.

The agent holds only their descriptors. A rank reuses a payload's memory once its record is free,
so whatever keeps the record keeps the memory.
"""

from collections import Counter
from functools import partial

from stagewire.ledger.interfaces import Call
from stagewire.ledger.loans import Loans
from stagewire.ledger.sending.payloads import Payload
from stagewire.pool.tokens import Hold
from stagewire.protocol.local import AwaitRoom, Noted, Remote

# How long a record outlasts a claim that its receiver did not end, as a read may be in flight.
LEASE_SECONDS = 30.0


class Remotes:
    def __init__(self, loans: Loans, budget: int) -> None:
        self.used = 0
        self.weight = 0  # the same, in proportion to the agent's own budget
        self._loans = loans
        self._budget = budget
        self._counts: Counter[int] = Counter()  # by owner
        self._waiters: dict[Call, AwaitRoom] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    @property
    def waiting(self) -> int:
        return (
            sum(not request.leaving for request in self._waiters.values()) if self._waiters else 0
        )

    def weight_of(self, remote: Remote | None) -> int:
        return int(remote.share * self._budget) if remote else 0

    def add(self, remote: Remote) -> None:
        self._counts[remote.owner] += 1
        self.used += remote.size
        self.weight += self.weight_of(remote)

    def remove(self, remote: Remote) -> None:
        self._counts -= Counter([remote.owner])
        self.used -= remote.size
        self.weight -= self.weight_of(remote)
        for call, request in list(self._waiters.items()):
            if request.owner == remote.owner:
                call.give_up()

    def wait(self, call: Call, request: AwaitRoom) -> None:
        self._waiters[call], call.withdraw = request, partial(self._withdraw, call)
        if self._counts[request.owner] < request.count:
            call.give_up()

    def is_in_the_way(self, payload: Payload) -> bool:
        remote = payload.envelope.remote
        return remote is not None and any(r.owner == remote.owner for r in self._waiters.values())

    def is_orphan(self, payload: Payload) -> bool:
        """Whether the rank that held its bulk has ended."""
        remote = payload.envelope.remote
        return remote is not None and not self._loans.is_held(remote.owner, Hold.VIEW)

    def _withdraw(self, call: Call) -> Noted:
        del self._waiters[call]
        return Noted()
