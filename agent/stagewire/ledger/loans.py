"""Records that clients hold.

A client locks a loan's token and then checks that the record is still lent. To take a record back,
the agent revokes the loan and then checks the lock. Whichever comes second sees the other, so the
agent never reuses memory that a client is touching, and a slow client never touches reused memory.
Revoking is therefore always safe: at worst the client starts its call again.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator

from stagewire.ledger.interfaces import Clock
from stagewire.pool.records import Record, State
from stagewire.pool.tokens import Hold

LOAN_SECONDS = 10.0  # a client that has not even locked its loan by then is suspended
_SWEEP_LIMIT = 16  # locks found still held, in one sweep: a lookup is linear in their number
_COMMITTED = (State.READY, State.CONSUMED)  # a client's last write, so its lock no longer matters

# The record, the hold that is awaited, when a sweep may revoke it, and what happens next.
_Held = tuple[Record, Hold, float, Callable[[], None]]


class Loans:
    def __init__(
        self, is_held: Callable[[int, Hold], bool], tokens: Iterator[int], clock: Clock
    ) -> None:
        self.tokens = tokens
        self.listeners: dict[int, Callable[[int], None]] = {}  # for tokens that no sweep recalls
        self.is_held = is_held
        self._clock = clock
        self._held: OrderedDict[int, _Held] = OrderedDict()
        self._retained: Counter[int] = Counter()  # views that payloads hold, as a client would

    def lend(self, record: Record, returned: Callable[[], None]) -> int:
        """Lend a record under a new token. `returned` runs once the client is done with it."""
        token = next(self.tokens)
        record.slot.lend(token)
        self._held[token] = record, Hold.RECORD, self._clock() + LOAN_SECONDS, returned
        return token

    def after(self, record: Record, hold: Hold, then: Callable[[], None]) -> None:
        """Run `then` as soon as no client has this hold on the record, which may be now."""
        slot = record.slot
        slot.revoke()
        if slot.state in _COMMITTED and hold is Hold.RECORD:
            then()
        elif (token := slot.token) and (self.is_held(token, hold) or token in self._retained):
            self._held[token] = record, hold, 0.0, then
        else:
            then()

    def recall(self, token: int) -> None:
        """Take back what `token` stands for, if its client has let go."""
        if held := self._held.pop(token, None):
            record, hold, _, then = held
            self.after(record, hold, then)
        elif listener := self.listeners.get(token):
            listener(token)

    def received(self, token: int) -> Record | None:
        """The delivered payload of which a client holds a view under this token."""
        self.recall(token)
        record, hold, _, _ = self._held.get(token) or (None, None, None, None)
        is_view = record and hold is Hold.VIEW and record.slot.state is State.CONSUMED
        return record if is_view else None

    def retain(self, token: int) -> None:
        self._retained[token] += 1

    def release(self, token: int) -> None:
        self._retained[token] -= 1
        if not self._retained[token]:
            del self._retained[token]
            self.recall(token)

    def sweep(self) -> None:
        """Find what was let go without a word, as when a client dies."""
        now = self._clock()
        still_held = 0
        for _ in range(len(self._held)):
            if not self._held or still_held == _SWEEP_LIMIT:
                return
            token, (_, _, revocable_at, _) = next(iter(self._held.items()))
            if revocable_at <= now:
                self.recall(token)
            else:
                self._held.move_to_end(token)
            still_held += token in self._held
