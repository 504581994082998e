"""What a sender does with a request's messages as a whole: drop them, or bring them to one join."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from stagewire.ledger.sending.payloads import Payload
from stagewire.ledger.sending.policies import join_key, preferred
from stagewire.protocol import reasons
from stagewire.protocol.address import Address, Header
from stagewire.protocol.notices import JoinedElsewhere, LateWork, RequestCancel
from stagewire.protocol.parts import Place, is_covered

if TYPE_CHECKING:
    from stagewire.ledger.sending.outbox import Outbox


class Requests:
    def __init__(self, outbox: Outbox) -> None:
        self.has_asked_all = False  # has sent a copy to each replica, since the agent started
        self._outbox = outbox

    def cancel(self, notice: RequestCancel) -> None:
        """Drop all that is held for a request."""
        self._drop(self._outbox.payloads.of_request(notice.request), notice.reason, notice.is_late)

    def drop_late(self, notice: LateWork) -> None:
        """A reply is left for its Caller, which would take one that vanished for lost."""
        held = self._outbox.payloads.of_request(notice.request)
        found = (each for each in held if each.address.kind != "reply")
        late = [p for p in found if p.header and is_covered(notice.cutoff, p.address, p.header)]
        for payload in late:
            self._outbox.offers.joined(payload)
        self._drop(late, reasons.LATE_WORK, is_overdue=False)

    def has_ended(self, header: Header | None) -> bool:
        """Whether it names a request that a framework's head has reported as ended."""
        request = header.request if header else 0
        return request != 0 and self._outbox.ledger.lifetimes.has_ended(request)

    def end(self, requests: Iterable[int]) -> None:
        """Refuse their puts that wait, and then drop their payloads, whose room those would get."""
        outbox = self._outbox
        outbox.admission.refuse_ended()
        for request in requests:
            for payload in outbox.payloads.of_request(request):
                outbox.withdraw(payload, "discarded")

    def renew(self, payload: Payload, now: float) -> bool:
        """Put off a put's expiry, if its request was live less than a ttl ago."""
        header, payloads = payload.header, self._outbox.payloads
        if not (header and header.request and header.ttl is None and payload.address.kind == "put"):
            return False
        due = self._outbox.ledger.lifetimes.last_live(header.request) + payloads.ttl
        if due > now:
            payloads.put_off(payload, due)
        return due > now

    def drop_stranded(self) -> None:
        """The copies for a replica or a revision that is gone. Their caller replays them."""
        for payload in self._outbox.offers.stranded():
            self._outbox.withdraw(payload, "discarded")

    def choose_join(self, address: Address) -> None:
        """If several replicas have or want a request's offers, all but one are told to give way.

        Every sender ranks them alike, so the same one is left.
        """
        outbox = self._outbox
        claimants = (each.claimant for each in outbox.payloads.at(address))
        rivals = {*outbox.subscriptions.wanted_by.get(address, ()), *filter(None, claimants)}
        linked = [each for each in rivals if each.link]
        winner = preferred(join_key(address), linked) if len(linked) > 1 else None
        for loser in (each for each in linked if winner and each is not winner):
            loser.tell(JoinedElsewhere(address.key, address.request))

    def places_of(self, request: int) -> Iterator[Place]:
        """The stages that its messages wait for, or are with."""
        for payload in self._outbox.payloads.of_request(request):
            if (header := payload.header) and payload.address.kind in ("offer", "skip"):
                replica = payload.address.number if header.all_replicas else None
                yield Place(request, self._outbox.stage, replica, payload.claimant is not None)

    def _drop(self, payloads: list[Payload], reason: str, is_overdue: bool) -> None:
        self._outbox.streams.abort_all_of(payloads, reason, by_reader=False)
        for payload in payloads:
            is_late = is_overdue and payload.awaits_worker
            self._outbox.withdraw(payload, "late" if is_late else "discarded")
