"""The last step of a delivery, and the receipt that keeps it from happening twice.

The client marks the record CONSUMED. The record then stays in the pool until the sender has settled
it, so neither a broken link nor a restart of either agent can repeat the payload.
"""

from collections.abc import Callable
from functools import partial

from stagewire.ledger.interfaces import Call
from stagewire.ledger.loans import Loans
from stagewire.ledger.receiving.arrivals import Arrival, Phase, Source
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol import peer
from stagewire.protocol.keys import MARK
from stagewire.protocol.local import Loan

_FAULTS: dict[State, peer.Fault] = {
    State.REFUSED: "refused",
    State.CORRUPT: "corrupt",
    State.STARTED: "died",
}


class Handover:
    def __init__(
        self, region: Region, loans: Loans, given_back: Callable[[Arrival, State], None]
    ) -> None:
        self.deliveries = self.delivered_bytes = self.mismatches = 0
        self._region = region
        self._loans = loans
        self._given_back = given_back

    def adopt(self, source: Source, record: Record) -> None:
        if record.slot.state in (State.CONSUMED, State.RECEIPT):
            self.settle(source, record.id)  # one receipt is enough
        if record.slot.state is State.RECEIPT:
            source.receipts[record.id] = record
            return
        arrival = Arrival(source, record.id, "", record.size, phase=Phase.LENT)
        source.arrivals[record.id] = arrival
        self._loans.after(record, Hold.RECORD, partial(self.returned, arrival, record))

    def lend(self, arrival: Arrival, record: Record, call: Call) -> Loan:
        arrival.phase = Phase.LENT
        token = self._loans.lend(record, partial(self.returned, arrival, record))
        loan = Loan(token, record.slot.at, record.offset, record.size, arrival.key)
        loan.last_try, loan.phases, loan.damaged = arrival.last_try, arrival.phases, arrival.damaged
        if call.hold or arrival.key.startswith(MARK):
            loan.sender, loan.attempts = arrival.source.uid, arrival.attempts
        if arrival.window:
            loan.extents, call.window, arrival.window = arrival.window.extents, arrival.window, None
        return loan

    def returned(self, arrival: Arrival, record: Record) -> None:
        """The client has let go of the record."""
        state = record.slot.state
        if state is State.CONSUMED:
            arrival.source.tell(peer.Consumed([record.id]))
            self.delivered(arrival, record)
        else:
            self.mismatches += state is State.CORRUPT
            # A program that held it may still have views of it.
            self._loans.after(record, Hold.VIEW, partial(self._region.close, record))
            arrival.source.give_back(arrival, _FAULTS.get(state, ""))
            self._given_back(arrival, state)

    def delivered(self, arrival: Arrival, record: Record) -> None:
        """The caller tells the sender."""
        source = arrival.source
        arrival.end()
        self.deliveries += 1
        self.delivered_bytes += arrival.size
        if source.listed:
            source.receipts[record.id] = record
        if record.size < SMALLEST_KEPT:
            self._released(source, record)
        else:
            self._loans.after(record, Hold.VIEW, partial(self._released, source, record))

    def settle(self, source: Source, id_: int) -> None:
        """The sender knows of the delivery, or is gone."""
        record = source.receipts.pop(id_, None)
        if record and record.slot.state is State.RECEIPT:
            self._region.close(record)

    def _released(self, source: Source, record: Record) -> None:
        if source.receipts.get(record.id) is record:
            self._region.keep_receipt(record)
        else:
            self._region.close(record)
