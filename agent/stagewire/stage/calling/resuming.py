"""Giving a caller each result once, though its request is replayed after some have come.

A replay carries those results, as `request.delivered`. A handler that reads that continues them.
One that does not starts again, and what it repeats is dropped if it is the same. If it differs, the
two answers cannot be joined, and the request fails.

Stages after the one that continues need not read it, as long as the request has one answer. With
several, one may have lagged behind where the other goes on, and would have a gap.
"""

from __future__ import annotations

from collections import defaultdict, deque

from stagewire.errors import RequestFailed
from stagewire.stage.copies import encoded
from stagewire.stage.notes import Delivered, Note


class Resumption:
    def __init__(self, id_: str) -> None:
        self.results: Delivered = []  # copies, as the program may change its own
        self.revisions: dict[str, str] = {}  # of the stages that they came through
        self._id = id_
        self._by_answer: dict[int, list[bytearray]] = defaultdict(list)
        self._expected: dict[int, deque[bytearray]] = {}  # by answer, what a replay may repeat
        self._is_continued = False
        self._unchecked = ""  # a stage that has passed on a continuation without reading them

    def replayed(self) -> None:
        self._expected = {answer: deque(each) for answer, each in self._by_answer.items()}
        self._is_continued, self._unchecked = False, ""

    def forget(self) -> None:
        self.results, self._by_answer, self._expected = [], defaultdict(list), {}

    def saw(self, note: Note) -> None:
        self._is_continued |= bool(note.continued_by)

    def is_new(self, answer: int, value: object, note: Note, stage: str) -> bool:
        """Raises RequestFailed."""
        data, expected = encoded(value), self._expected.get(answer)
        if note.continued_by and self._expected:
            self._unchecked = self._unchecked if note.continued_by == stage else stage
        if self._unchecked and len(self._by_answer.keys() | {answer}) > 1:
            raise RequestFailed(
                f"request {self._id!r} cannot be resumed: it has several answers, and that of stage"
                f" {self._unchecked} could have a gap; have each stage that answers continue from"
                " request.delivered_by(stage)",
                self._unchecked,
            )
        if note.continued_by and expected:
            expected.clear()
        elif expected:
            if expected.popleft() != data:
                raise self._mismatch(stage)
            return False
        self.results.append((stage, data))
        self._by_answer[answer].append(data)
        self.revisions |= note.revisions or {}
        return True

    def check_end(self, stage: str) -> None:
        if not self._is_continued and any(self._expected.values()):
            raise self._mismatch(stage)

    def _mismatch(self, stage: str) -> RequestFailed:
        return RequestFailed(
            f"request {self._id!r} cannot be resumed: after a replay, stage {stage} gave other"
            " results than before; have its handler continue from request.delivered",
            stage,
        )
