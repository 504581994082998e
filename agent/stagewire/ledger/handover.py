"""The last step of a delivery, and the receipt that keeps it from happening twice.

The client marks the record CONSUMED. The record then stays in the pool until the sender has settled
it, so neither a broken link nor a restart of either agent can repeat the payload.
"""

from functools import partial

from stagewire.ledger.arrivals import Arrival, Phase, Source
from stagewire.ledger.loans import Loans
from stagewire.ledger.ports import Call
from stagewire.pool.records import Record, State
from stagewire.pool.region import Region
from stagewire.pool.tokens import Hold
from stagewire.protocol import peer
from stagewire.protocol.local import Loan


class Handover:
    def __init__(self, region: Region, loans: Loans) -> None:
        self._region = region
        self._loans = loans
        self.delivered = 0

    def adopt(self, source: Source, record: Record) -> None:
        if record.slot.state is State.RECEIPT:
            source.receipts[record.id] = record
            return
        arrival = Arrival(source, record.id, "", record.size, offered=False, phase=Phase.LENT)
        source.arrivals[record.id] = arrival
        self._loans.after(record, Hold.RECORD, partial(self._returned, arrival, record))

    def lend(self, arrival: Arrival, record: Record, call: Call) -> None:
        arrival.phase = Phase.LENT
        token = self._loans.lend(record, partial(self._returned, arrival, record))
        call.answer(Loan(token, record.slot.at, record.offset, record.size, arrival.key))

    def settle(self, source: Source, id_: int) -> None:
        """The sender knows of the delivery, or is gone."""
        record = source.receipts.pop(id_, None)
        if record and record.slot.state is State.RECEIPT:
            self._region.close(record)

    def _returned(self, arrival: Arrival, record: Record) -> None:
        source = arrival.source
        arrival.end()
        if record.slot.state is not State.CONSUMED:
            source.tell(peer.GiveBack(record.id, refused=record.slot.state is State.REFUSED))
            self._region.close(record)
            return
        self.delivered += 1
        if source.listed:
            source.receipts[record.id] = record
            source.tell(peer.Consumed(record.id))
        self._loans.after(record, Hold.VIEW, partial(self._released, source, record))

    def _released(self, source: Source, record: Record) -> None:
        if source.receipts.get(record.id) is record:
            self._region.keep_receipt(record)
        else:
            self._region.close(record)
