"""Putting one request's replies in order, and knowing when none is missing. It does no I/O.

`branches` explains how their shares add up.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from stagewire.errors import RequestFailed
from stagewire.protocol.lineage import Cutoff, Shared, derived
from stagewire.protocol.parts import WHOLE
from stagewire.stage.branches import Branch
from stagewire.stage.calling.calls import Entry, Result, Results, result_of
from stagewire.stage.calling.resuming import Resumption
from stagewire.stage.notes import Note, Timing


class Reply:
    """One payload or stream. A stage on a loop can reply on each lap, and those are one answer."""

    def __init__(self, source: str, note: Note, is_whole: bool) -> None:
        self.source, self.id, self.is_whole = source, note.branch.id, is_whole
        self.follows = dict(note.branch.replies).get(source)  # its reply on an earlier lap
        self.branch = note.branch
        self.answer: int | None = None  # set once that has ended
        self.waiting: list[tuple[Result, int, Note]] = []  # each with its size
        self.share: int | None = None  # set at its end


class ReplyCollector:
    """For one attempt."""

    def __init__(
        self, id_: str, here: str, results: Results, gather: bool, resumption: Resumption | None
    ) -> None:
        self.missing = WHOLE  # the share that has not come back
        self._resumption = resumption
        self._id, self._here, self._results, self._gather = id_, here, results, gather
        self._seen: set[int] = set()
        self._open: list[Reply] = []
        self._ended: dict[int, int | None] = {}  # by id; its answer, until another continues that
        self._counted: list[Reply] = []  # the ended ones that a join could yet call late
        self._cutoffs: set[Cutoff] = set()
        self._written_off: set[Shared] = set()
        self._to_cancel: list[Cutoff] = []
        self._first: Reply | None = None  # to give a result

    @property
    def is_complete(self) -> bool:
        return not self.missing and not self._open

    @property
    def waiting_shares(self) -> list[int]:
        """Of the replies that have come whole, and wait for an earlier lap's."""
        return [reply.share for reply in self._open if reply.share]

    @property
    def open_sources(self) -> list[str]:
        return [reply.source for reply in self._open]

    def is_late(self, branch: Branch) -> bool:
        """Whether a join has gone on without it, and taken over its share."""
        return any(map(branch.is_late_for, self._cutoffs))

    def take_late_work(self) -> list[Cutoff]:
        """For the parts that all their joins have now gone on without."""
        found, self._to_cancel = self._to_cancel, []
        return found

    def begin(self, source: str, note: Note, is_whole: bool) -> Reply | None:
        """None if it repeats an earlier one, as a worker died and another ran the request again."""
        if note.branch.id in self._seen or (self._cutoffs and self.is_late(note.branch)):
            return None
        self._seen.add(note.branch.id)
        self._open.append(reply := Reply(source, note, is_whole))
        return reply

    def add(
        self, reply: Reply, values: Sequence[object], size: int, note: Note, is_last: bool
    ) -> None:
        """`size` is that of all the values. Raises RequestFailed if one of them is not expected."""
        if note.branch.cutoffs or self._cutoffs:
            self._apply(note.branch.cutoffs)
            self._results.missing |= dict.fromkeys(note.missing)
            if reply not in self._open:
                return
        back = Timing(self._here, 0.0, max(0.0, time.monotonic() - note.sent), 0.0)
        timings = *note.timings, back
        reply.waiting += [
            (result_of(value, timings, note.missing), size // len(values), note) for value in values
        ]
        if is_last and not note.failure:
            reply.share = note.branch.share or 0
        if self._release(reply):
            while any(map(self._release, self._open)):  # each that ends may free the next lap's
                pass
        if self._resumption:
            self._resumption.saw(note)
            if self.is_complete:
                self._resumption.check_end(reply.source)

    def _apply(self, cutoffs: Sequence[Cutoff]) -> None:
        """Stop waiting for the late replies, and take back the shares of those that had come."""
        if not self._cutoffs.issuperset(cutoffs):
            self._cutoffs.update(cutoffs)
            self._write_off()
            self._open = [reply for reply in self._open if not self.is_late(reply.branch)]
            for reply in [each for each in self._counted if self.is_late(each.branch)]:
                self._counted.remove(reply)
                self.missing ^= reply.share or 0

    def _write_off(self) -> None:
        """Stop waiting for such parts' shares, unless a later join has taken them."""
        passed = {(part, each.join) for each in self._cutoffs for part in each.shared}
        taken = {mark for each in self._cutoffs if each.join for mark in each.late}
        parts = {part for part, _ in passed if part.mark not in taken}
        late = {part for part in parts if all((part, join) in passed for join in part.joins)}
        for part in late ^ self._written_off:
            self.missing ^= part.share
        if marks := sorted(part.mark for part in late - self._written_off):
            self._cutoffs.add(cutoff := Cutoff("", derived(*marks), tuple(marks)))
            self._to_cancel.append(cutoff)
        self._written_off = late

    def _release(self, reply: Reply) -> bool:
        """Hand over its results, unless an earlier lap's are to come. True if that has ended it."""
        if reply.answer is None:
            if reply.follows is None:
                reply.answer = reply.id
            elif reply.follows in self._ended:
                earlier, self._ended[reply.follows] = self._ended[reply.follows], None
                reply.answer = reply.id if earlier is None else earlier
            else:
                return False
        if reply.waiting:
            self._check_is_expected(reply)
            answer, resumption = reply.answer, self._resumption
            self._results.extend(
                [
                    Entry(result, answer, reply.is_whole, size)
                    for result, size, note in reply.waiting
                    if not resumption or resumption.is_new(answer, result.value, note, reply.source)
                ]
            )
            reply.waiting.clear()
        if reply.share is None:
            return False
        self._open.remove(reply)
        self._ended[reply.id] = reply.answer
        self.missing ^= reply.share
        if reply.branch.lineage:
            self._counted.append(reply)
        return True

    def _check_is_expected(self, reply: Reply) -> None:
        first = self._first = self._first or reply
        if not self._gather and reply.answer != first.answer:
            raise RequestFailed(
                f"request {self._id!r} was answered by {first.source}, and again by"
                f" {reply.source}; make the Caller with gather=True to get every answer",
                reply.source,
            )
