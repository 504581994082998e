"""The last step of a delivery, and the receipt that keeps it from happening twice.

The client marks the record CONSUMED. The record then stays in the pool until the sender has settled
it, so neither a broken link nor a restart of either agent can repeat the payload.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

from stagewire.ledger.loans import Loans
from stagewire.ledger.ports import Call, Time
from stagewire.ledger.receiving.arrivals import Arrival, Phase, Source
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol import peer
from stagewire.protocol.local import AHEAD_SECONDS, Loan

_GATHER_SECONDS = 0.002  # small deliveries are reported together, and so delay no other message
_FAULTS: dict[State, Literal["refused", "corrupt"]] = {
    State.REFUSED: "refused",
    State.CORRUPT: "corrupt",
}


class Handover:
    def __init__(
        self, region: Region, loans: Loans, time: Time, given_back: Callable[[Arrival], None]
    ) -> None:
        self.delivered = self.mismatches = 0
        self._region = region
        self._loans = loans
        self._time = time
        self._given_back = given_back
        self._ahead: dict[int, list[Loan]] = {}  # batches, by their first token
        self._unreported: dict[Source, list[int]] = {}

    def adopt(self, source: Source, record: Record) -> None:
        if record.slot.state is State.RECEIPT:
            source.receipts[record.id] = record
            return
        arrival = Arrival(source, record.id, "", record.size, phase=Phase.LENT)
        source.arrivals[record.id] = arrival
        self._loans.after(record, Hold.RECORD, partial(self._returned, arrival, record))

    def lend(self, arrival: Arrival, record: Record) -> Loan:
        arrival.phase, arrival.data = Phase.LENT, b""
        token = self._loans.lend(record, partial(self._returned, arrival, record))
        slot = record.slot.at
        return Loan(token, slot, record.offset, record.size, arrival.key, 0, arrival.last_try)

    def answer(self, call: Call, arrival: Arrival, loan: Loan, ahead: list[Loan]) -> None:
        if arrival.window:
            loan.extents, call.window, arrival.window = arrival.window.extents, arrival.window, None
        if ahead:
            loan.ahead = self._ahead[ahead[0].token] = ahead
            self._time.later(AHEAD_SECONDS, partial(self._take_back, ahead[0].token))
        call.answer(loan)

    def take_back_ahead(self) -> None:
        for batch in list(self._ahead):
            self._take_back(batch)

    def settle(self, source: Source, id_: int) -> None:
        """The sender knows of the delivery, or is gone."""
        record = source.receipts.pop(id_, None)
        if record and record.slot.state is State.RECEIPT:
            self._region.close(record)

    def report(self) -> None:
        unreported, self._unreported = self._unreported, {}
        for source, ids in unreported.items():
            source.tell(peer.Consumed(ids))

    def _take_back(self, batch: int) -> None:
        for loan in self._ahead.pop(batch, ()):
            self._loans.recall(loan.token)

    def _returned(self, arrival: Arrival, record: Record) -> None:
        source, state = arrival.source, record.slot.state
        if state is not State.CONSUMED:
            self.mismatches += state is State.CORRUPT
            self._region.close(record)
            source.give_back(arrival, _FAULTS.get(state, ""))
            self._given_back(arrival)
            return
        arrival.end()
        self.delivered += 1
        if source.listed:
            source.receipts[record.id] = record
            self._consumed(source, arrival)
        if record.size < SMALLEST_KEPT:
            self._released(source, record)
        else:
            self._loans.after(record, Hold.VIEW, partial(self._released, source, record))

    def _consumed(self, source: Source, arrival: Arrival) -> None:
        if arrival.size > self._region.layout.edge.budget // 1024:  # a put may be waiting for it
            source.tell(peer.Consumed([arrival.id]))
        elif source in self._unreported:
            self._unreported[source].append(arrival.id)
        else:
            if not self._unreported:
                self._time.later(_GATHER_SECONDS, self.report)
            self._unreported[source] = [arrival.id]

    def _released(self, source: Source, record: Record) -> None:
        if source.receipts.get(record.id) is record:
            self._region.keep_receipt(record)
        else:
            self._region.close(record)
