"""Large payloads that are still being written, which a waiting receiver may already fetch.

A preview is no claim. The receiver hands nothing over until the writer has committed and a Claim
has followed, so a writer that dies halfway costs only the bytes that were sent.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from stagewire.ledger.loans import Loans
from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.ledger.sending.subscriptions import Subscriptions
from stagewire.protocol import peer
from stagewire.protocol.local import progress_mark

_SMALLEST = 4 * progress_mark(1)


@dataclass(eq=False)
class Draft:
    payload: Payload
    token: int  # rung at each progress mark
    rings: int = 0
    viewer: Receiver | None = None
    stalled: list[Callable[[], None]] = field(default_factory=list)  # reads that have caught up

    @property
    def written(self) -> int:
        return progress_mark(self.rings)

    def wake(self) -> None:
        stalled, self.stalled = self.stalled, []
        for read in stalled:
            read()


class Drafts:
    def __init__(self, loans: Loans, subscriptions: Subscriptions) -> None:
        self.by_id: dict[int, Draft] = {}
        self._loans = loans
        self._subscriptions = subscriptions

    def begin(self, payload: Payload) -> int:
        """The token for the writer to ring, or 0 if nobody is likely to read along."""
        envelope = payload.envelope
        if payload.size < _SMALLEST or envelope.offered or envelope.spans or envelope.terms:
            return 0
        receiver = self._subscriptions.first_for(envelope.key)
        if receiver is None and not self._subscriptions.announcing:
            return 0
        draft = self.by_id[payload.record.id] = Draft(payload, next(self._loans.tokens))
        self._loans.listeners[draft.token] = lambda _: _advance(draft)
        self._subscriptions.add_key(envelope.key)
        if receiver:
            self.show(envelope.key, receiver)
        return draft.token

    def show(self, key: str, receiver: Receiver) -> None:
        for id_, draft in self.by_id.items():
            if draft.viewer is None and draft.payload.envelope.key == key:
                draft.viewer = receiver
                receiver.tell(peer.Preview(id_, key, draft.payload.size))
                return

    def end(self, draft: Draft) -> None:
        """Its writer has committed or given up, and the outbox has acted on that."""
        payload = draft.payload
        del self.by_id[payload.record.id], self._loans.listeners[draft.token]
        self._subscriptions.remove_key(payload.envelope.key)
        if draft.viewer and draft.viewer is not payload.claimant:
            draft.viewer.tell(peer.Gone(payload.record.id))
        draft.wake()


def _advance(draft: Draft) -> None:
    if draft.written < draft.payload.size:
        draft.rings += 1
        draft.wake()
