"""Payloads whose bulk lies in a rank's own pool, where a one-sided engine reads it.

The agent holds only their descriptors. A rank reuses a payload's memory once its record is free,
so whatever keeps the record keeps the memory.
"""

from collections import Counter, deque

from stagewire.ledger.interfaces import Call
from stagewire.ledger.leases import Leases
from stagewire.ledger.sending.payloads import Body
from stagewire.protocol.local import AwaitRoom, Freed, Remote

# How long a record outlasts a claim that its receiver did not end, as a read may be in flight.
READ_SECONDS = 30.0
_MOST_FREED = 1024


class Remotes:
    def __init__(self, leases: Leases, budget: int) -> None:
        self.used = 0
        self.weight = 0  # the same, in proportion to the agent's own budget
        self.waiters: dict[Call[AwaitRoom], None] = {}  # each rank has one at a time
        self._leases = leases
        self._budget = budget
        self._counts: Counter[int] = Counter()  # by owner
        self._freed: dict[int, deque[int]] = {}  # by owner, the ids that it has not been told of

    @property
    def waiting(self) -> int:
        """How many puts wait for room in their ranks' pools."""
        return sum(bool(call.request.shortfall) for call in self.waiters)

    def weight_of(self, remote: Remote | None) -> int:
        return int(remote.share * self._budget) if remote else 0

    def add(self, remote: Remote) -> None:
        self._counts[remote.owner] += 1
        self.used += remote.size
        self.weight += self.weight_of(remote)

    def remove(self, remote: Remote, id_: int) -> None:
        self._counts -= Counter([remote.owner])
        if remote.owner in self._counts:
            self._freed.setdefault(remote.owner, deque(maxlen=_MOST_FREED)).append(id_)
        else:
            self._freed.pop(remote.owner, None)
        self.used -= remote.size
        self.weight -= self.weight_of(remote)
        for call in [call for call in self.waiters if call.request.owner == remote.owner]:
            self.end_wait(call)

    def wait(self, call: Call[AwaitRoom]) -> None:
        self.waiters[call] = None
        if self._counts[call.request.owner] < call.request.count:
            self.end_wait(call)

    def end_wait(self, call: Call[AwaitRoom]) -> None:
        del self.waiters[call]
        owner = call.request.owner
        call.answer(Freed(list(self._freed.pop(owner, ())), self._counts[owner]))

    def is_orphan(self, body: Body) -> bool:
        """Whether the rank that held its bulk has ended."""
        remote = body.envelope.remote
        return remote is not None and not self._leases.is_alive(remote.owner)
