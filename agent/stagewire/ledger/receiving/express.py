"""Small payloads, which reach a waiting call in the reply itself and need no room in the pool.

Each still has a record, in which the client marks it consumed. The client does not ring for that.
The marks are collected a moment later and reported together, so they delay no other message.
"""

from collections import defaultdict
from functools import partial
from typing import cast

from stagewire.ledger.interfaces import Call, Time
from stagewire.ledger.loans import LOAN_SECONDS, Loans
from stagewire.ledger.receiving.arrivals import Arrival, Phase, Source
from stagewire.ledger.receiving.handover import Handover
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol import peer
from stagewire.protocol.local import AHEAD_SECONDS, Loan

_COLLECT_SECONDS = 0.005
_LENT = Phase.LENT


class Express:
    def __init__(self, region: Region, loans: Loans, handover: Handover, time: Time) -> None:
        self._region = region
        self._loans = loans
        self._handover = handover
        self._time = time
        self._lent: dict[int, tuple[Arrival, Record, float, bool]] = {}  # and until when; ahead?
        self._collecting = False
        # Few larger ones fit at the sender, so a `put` may be waiting for the report.
        self._largest_quiet = (region.layout.edge.budget + region.layout.edge.lane) // 128

    def lend(self, arrival: Arrival, ahead: bool = False) -> Loan | None:
        """None if the edge is out of records."""
        token, now = next(self._loans.tokens), self._time.now()
        record = self._region.open_bare(arrival.id, arrival.source.uid_bytes, token, now)
        if record is None:
            return None
        data = cast(bytearray, arrival.data)  # as the client will decode it
        arrival.data, arrival.phase = b"", _LENT
        self._lent[token] = arrival, record, now + (AHEAD_SECONDS if ahead else LOAN_SECONDS), ahead
        self._loans.listeners[token] = self._recall
        if not self._collecting:
            self._collecting = True
            self._time.later(_COLLECT_SECONDS, self._collect_on_time)
        quiet = arrival.size <= self._largest_quiet
        loan = Loan(token, record.slot.at, 0, 0, arrival.key, data, quiet, arrival.last_try)
        loan.damaged = arrival.damaged
        return loan

    def lend_for_long(self, arrival: Arrival, call: Call) -> Loan | None:
        """To a client that will ring when it has done, so that there is nothing to collect."""
        record = self._region.open_bare(arrival.id, arrival.source.uid_bytes, 0, self._time.now())
        if record is None:
            return None
        loan = self._handover.lend(arrival, record, call)
        loan.data, arrival.data = cast(bytearray, arrival.data), b""
        return loan

    def collect(self, take_back_ahead: bool = False) -> None:
        now, consumed = self._time.now(), State.CONSUMED
        reports: dict[Source, list[int]] = defaultdict(list)
        for token, (arrival, record, until, ahead) in list(self._lent.items()):
            if token not in self._lent:  # giving back an earlier one has seen to it
                continue
            if record.slot.state is consumed:
                del self._lent[token], self._loans.listeners[token]
                self._handover.delivered(arrival, record)
                reports[arrival.source].append(arrival.id)
            elif until <= now or (ahead and take_back_ahead):
                take_back_ahead |= ahead  # a batch goes back whole, or its order would change
                self._recall(token)
        for source, ids in reports.items():
            source.tell(peer.Consumed(ids))

    def _collect_on_time(self) -> None:
        self.collect()
        self._collecting = bool(self._lent)
        if self._collecting:
            self._time.later(_COLLECT_SECONDS, self._collect_on_time)

    def _recall(self, token: int) -> None:
        del self._loans.listeners[token]
        arrival, record, _, _ = self._lent.pop(token)
        self._loans.after(record, Hold.RECORD, partial(self._handover.returned, arrival, record))
