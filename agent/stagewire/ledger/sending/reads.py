"""Who may read a large payload's bytes, and freeing it once it is finished and nobody does."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from stagewire.ledger.interfaces import Read
from stagewire.ledger.sending.drafts import Drafts
from stagewire.ledger.sending.intake import Intake
from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.ledger.sending.pins import Pins
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.records import State
from stagewire.protocol.local import Extent


class Reads:
    def __init__(
        self, receivers: Mapping[str, Receiver], intake: Intake, drafts: Drafts, pins: Pins
    ) -> None:
        self.shared = 0
        self._receivers = receivers
        self._intake = intake
        self._drafts = drafts
        self._pins = pins

    def read(
        self, uid: str, id_: int, start: int, length: int, answer: Callable[[Read | None], None]
    ) -> None:
        """Bytes of a payload that `uid` has claimed or is previewing, once they are written."""
        draft, end = self._drafts.by_id.get(id_), start + length
        previewed = draft if draft and draft.viewer and draft.viewer.uid == uid else None
        payload = previewed.payload if previewed else self._claim(uid, id_)
        if payload is None or end > payload.size:
            answer(None)
        elif previewed and end > previewed.written:
            previewed.stalled.append(partial(self.read, uid, id_, start, length, answer))
        else:
            parts = list(_between(self._intake.parts(payload), start, end))
            answer(Read(parts, self.keep(payload)))

    def share(self, uid: str, id_: int) -> tuple[int, list[Extent]] | None:
        """Where a claimed payload lies, and the token to lock at once. None: it must be fetched."""
        self._pins.reclaim()
        payload = self._claim(uid, id_)
        if payload is None or payload.size < SMALLEST_KEPT:
            return None
        if not self._pins.add(payload, self._intake.room(payload)):
            return None
        self.shared += 1
        return payload.record.slot.token, self._intake.extents(payload)

    def keep(self, payload: Payload) -> Callable[[], None]:
        """As for a read, which the result ends."""
        payload.readers += 1
        return partial(self._release, payload)

    def retire(self, payload: Payload) -> None:
        """No new read may begin."""
        payload.finished = True
        if payload.size < SMALLEST_KEPT and not payload.readers:
            self._intake.free(payload)
            return
        payload.record.slot.state = State.WITHDRAWN
        if not payload.readers:
            room = self._intake.room(payload)
            self._pins.after(payload, room, partial(self._intake.free, payload))

    def _claim(self, uid: str, id_: int) -> Payload | None:
        return self._receivers[uid].claims.get(id_) if uid in self._receivers else None

    def _release(self, payload: Payload) -> None:
        payload.readers -= 1
        if payload.finished:
            self.retire(payload)


def _between(parts: Iterable[memoryview], start: int, end: int) -> Iterator[memoryview]:
    for part in parts:
        if selected := part[max(start, 0) : max(end, 0)]:
            yield selected
        start, end = start - len(part), end - len(part)
