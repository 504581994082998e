"""Payloads that receivers on this node map, and whose room they can keep for as long as they like.

A program that keeps what it receives must not block its edge. So a payload is shared only if half
the budget, and `payloadSize`, remains unmapped. Otherwise it is fetched.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import TYPE_CHECKING

from stagewire.ledger.sending.payloads import Body
from stagewire.pool.layout import SMALLEST_KEPT, EdgeEnd
from stagewire.pool.records import Record
from stagewire.pool.states import WITHDRAWN
from stagewire.pool.tokens import VIEW
from stagewire.protocol.local import Extent

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox

MAX_SHARED = 1024  # each is a lock, and a lookup is linear in their number
_LOOKS_AT_ONCE = 16


class Sharing:
    def __init__(self, outbox: Outbox, edge: EdgeEnd) -> None:
        self._outbox = outbox
        self._most_bytes = edge.capacity - max(edge.budget // 2, edge.largest_typical)
        self._shared: dict[Body, dict[Record, int]] = {}  # with the sizes of their records
        self._uses: Counter[Record] = Counter()
        self._bytes = 0
        self._ended: OrderedDict[Body, None] = OrderedDict()  # kept only for being mapped

    def __len__(self) -> int:
        return len(self._shared)

    def share(self, uid: str, id_: int) -> tuple[int, list[Extent]] | None:
        """The token to lock at once, and where a claimed payload lies. None: it must be fetched."""
        self.reclaim()
        outbox = self._outbox
        payload = outbox.claim_of(uid, id_)
        if payload is None or payload.body.size < SMALLEST_KEPT or payload.body.envelope.scattered:
            return None
        body = payload.body
        more = sum(r.size for r in outbox.storage.records_of(body) if r not in self._uses)
        if len(self._shared) >= MAX_SHARED or self._bytes + more > self._most_bytes:
            return None
        self._add(body)
        outbox.stats.counts.shared += 1
        return body.record.slot.token, outbox.storage.extents(body)

    def keeps(self, body: Body) -> bool:
        """Whether a body with no other user is mapped, perhaps since before this agent started."""
        if not self._outbox.ledger.leases.is_locked(body.record.slot.token, VIEW):
            self._remove(body)
            return False
        body.record.slot.state = WITHDRAWN
        self._add(body)
        self._ended[body] = None
        return True

    def reclaim(self) -> None:
        """Free those that are no longer mapped. Another pod's program cannot ring our doorbell."""
        still_mapped = 0
        while still_mapped < min(len(self._ended), _LOOKS_AT_ONCE):
            body, _ = self._ended.popitem(last=False)
            if self.keeps(body):
                still_mapped += 1
            else:
                self._outbox.storage.free(body)

    def _add(self, body: Body) -> None:
        if body not in self._shared:
            sizes = self._shared[body] = {r: r.size for r in self._outbox.storage.records_of(body)}
            self._bytes += sum(size for record, size in sizes.items() if record not in self._uses)
            self._uses.update(sizes.keys())

    def _remove(self, body: Body) -> None:
        for record, size in self._shared.pop(body, {}).items():
            self._uses[record] -= 1
            if not self._uses[record]:
                del self._uses[record]
                self._bytes -= size
