"""Records that clients hold.

A client locks a loan's token and then checks that the record is still lent. To take a record back,
the agent revokes the loan and then checks the lock. Whichever comes second sees the other, so the
agent never reuses memory that a client is touching, and a slow client never touches reused memory.
Revoking is therefore always safe: at worst the client starts its call again.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stagewire.ledger.ports import Clock
from stagewire.pool.records import Record
from stagewire.pool.tokens import Hold

LOAN_SECONDS = 10.0  # a client that has not even locked its loan by then is suspended
_SWEEP_LIMIT = 16  # locks found still held, in one sweep: a lookup is linear in their number


class _Held(NamedTuple):
    record: Record
    hold: Hold
    revocable_at: float
    then: Callable[[], None]


class Loans:
    def __init__(
        self, is_held: Callable[[int, Hold], bool], tokens: Iterator[int], clock: Clock
    ) -> None:
        self.tokens = tokens
        self._is_held = is_held
        self._clock = clock
        self._held: OrderedDict[int, _Held] = OrderedDict()

    def lend(self, record: Record, returned: Callable[[], None]) -> int:
        """Lend a record under a new token. `returned` runs once the client is done with it."""
        token = next(self.tokens)
        record.slot.lend(token)
        self._held[token] = _Held(record, Hold.RECORD, self._clock() + LOAN_SECONDS, returned)
        return token

    def after(self, record: Record, hold: Hold, then: Callable[[], None]) -> None:
        """Run `then` as soon as no client has this hold on the record, which may be now."""
        token = record.slot.token
        record.slot.revoke()
        if token and self._is_held(token, hold):
            self._held[token] = _Held(record, hold, 0.0, then)
        else:
            then()

    def recall(self, token: int) -> None:
        """Take back what `token` stands for, if its client has let go."""
        if held := self._held.pop(token, None):
            self.after(held.record, held.hold, held.then)

    def sweep(self) -> None:
        """Find what was let go without a word, as when a client dies."""
        now = self._clock()
        still_held = 0
        for _ in range(len(self._held)):
            if not self._held or still_held == _SWEEP_LIMIT:
                return
            token, held = next(iter(self._held.items()))
            if held.revocable_at <= now:
                self.recall(token)
            else:
                self._held.move_to_end(token)
            still_held += token in self._held
