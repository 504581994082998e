"""Large puts that a waiting receiver fetches while they are still being written.

A preview is no claim. The receiver hands nothing over until the writer has committed and a Claim
has followed, so a writer that dies halfway costs only the bytes that were sent.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stagewire.ledger.leases import OpenLease
from stagewire.ledger.sending.payloads import Body, Receiver
from stagewire.protocol import peer
from stagewire.protocol.address import Address
from stagewire.protocol.local import progress_mark

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

SMALLEST_PREVIEWED = 4 * progress_mark(1)


@dataclass(eq=False)
class _Preview:
    body: Body
    token: int  # rung at each progress mark
    rings: int = 0
    receiver: Receiver | None = None

    @property
    def written(self) -> int:
        return min(progress_mark(self.rings), self.body.size)

    def tell_receiver(self) -> None:
        body = self.body
        if self.receiver and self.written:
            message = peer.Written(body.record.id, body.envelope.address, body.size, self.written)
            self.receiver.tell(message)


class Previews:
    def __init__(self, outbox: Outbox) -> None:
        self.by_id: dict[int, _Preview] = {}
        self._outbox = outbox
        self._leases = outbox.ledger.leases

    def begin(self, body: Body) -> int:
        """The token for the writer to ring, or 0 if nobody is likely to read along."""
        subscriptions, address = self._outbox.subscriptions, body.envelope.address
        is_plain = address.kind == "put" and not body.envelope.spans and not body.reader_records
        if body.size < SMALLEST_PREVIEWED or not is_plain:
            return 0
        receiver = subscriptions.first_for(address)
        if receiver is None and not subscriptions.announcing:
            return 0
        token = next(self._leases.tokens)
        preview = self.by_id[body.record.id] = _Preview(body, token, receiver=receiver)
        self._leases.by_token[token] = OpenLease("progress", self._outbox.stage, None, preview)
        subscriptions.advertise(address)
        return token

    def advance(self, lease: OpenLease) -> None:
        """The writer has passed another mark."""
        preview: _Preview = lease.subject
        self._leases.by_token[preview.token] = lease
        if preview.written < preview.body.size:
            preview.rings += 1
            preview.tell_receiver()

    def show(self, address: Address, receiver: Receiver) -> None:
        for preview in self.by_id.values():
            if preview.receiver is None and preview.body.envelope.address == address:
                preview.receiver = receiver
                preview.tell_receiver()
                return

    def readable(self, uid: str, id_: int, end: int) -> Body | None:
        """The body, if this receiver is reading along and it is written as far as `end`."""
        preview = self.by_id.get(id_)
        is_shown = preview and preview.receiver and preview.receiver.uid == uid
        return preview.body if preview and is_shown and end <= preview.written else None

    def end(self, body: Body) -> None:
        """Its writer has committed or given up, and the outbox has acted on that."""
        if preview := self.by_id.pop(id_ := body.record.id, None):
            del self._leases.by_token[preview.token]
            self._outbox.subscriptions.stop_advertising(body.envelope.address)
            if preview.receiver and id_ not in preview.receiver.claims:
                preview.receiver.tell(peer.Gone(id_))
