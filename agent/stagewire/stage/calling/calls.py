"""A request as its caller sees it: results that gather here until they are read."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from stagewire import codec
from stagewire.core import Client, Driver, Latch, run
from stagewire.errors import UnsupportedValue
from stagewire.protocol.notices import ProgressUpdate
from stagewire.stage.calling.progress import ProgressReceiver
from stagewire.stage.notes import Missing, Timing
from stagewire.streams.merging import Merger, combine
from stagewire.units import MiB

_MOST_UNREAD = 256 * MiB  # for each call; then its streams wait for the program
_ENTRY_BYTES = 256  # what keeping a result costs, beside its own size


class Result(NamedTuple):
    value: Any
    timings: tuple[Timing, ...]  # at each stage that it passed, and last the way back

    @property
    def stage(self) -> str:
        """The one that sent it to the caller."""
        return self.timings[-2].stage if self.timings else ""

    @property
    def missing(self) -> list[Missing]:
        """The (stage, replica) pairs that joins have gone on without."""
        return list(getattr(self, "_missing", ()))


class _PartialResult(Result):
    """It is a pair all the same, so that it can be unpacked."""

    _missing: Sequence[Missing]


def result_of(value: Any, timings: tuple[Timing, ...], missing: Sequence[Missing]) -> Result:
    if not missing:
        return Result(value, timings)
    result = _PartialResult(value, timings)
    result._missing = missing
    return result


class Entry(NamedTuple):
    result: Result
    answer: int  # the same for all the results of one branch, which are in order
    whole: bool  # it was returned, and not yielded
    size: int


class Results:
    """Filled by one thread, and read by another or by an event loop."""

    def __init__(self, merge: bool) -> None:
        self.merges = merge
        self.count = 0  # that have come
        self.dropped_at = 0.0  # when the program let go of its call, if it has
        self.missing: dict[Missing, None] = {}  # for any of its answers
        self.progress: ProgressReceiver | None = None
        self._unread_bytes = 0
        self._mergers: dict[int, Merger] | None = defaultdict(Merger) if merge else None
        self._lock = threading.Lock()
        self._unread: deque[Entry] = deque()
        self._kept: list[Entry] = []  # those that `result` has read
        self._iterated = False  # whether `take` has given any
        self._used_up = False  # and has then reached the end
        self._ended = False
        self._error: Exception | None = None
        self._waiter: Latch | None = None

    @property
    def ended(self) -> bool:
        return self._ended

    @property
    def error(self) -> Exception | None:
        return self._error

    @property
    def is_full(self) -> bool:
        return self._unread_bytes > _MOST_UNREAD and not (self._ended or self.dropped_at)

    def extend(self, entries: list[Entry]) -> None:
        with self._lock:
            self.count += len(entries)
            if entries and not (self._ended or self.dropped_at):
                self._unread += entries
                self._unread_bytes += _weight(entries)
                self._wake()

    def progressed(self, updates: Sequence[ProgressUpdate]) -> None:
        if (progress := self.progress) and not self._ended:
            progress.add(updates)

    def drop(self) -> None:
        """Nobody can read them any more. It takes no lock, as a finalizer calls it."""
        self.dropped_at = time.monotonic()
        self._unread.clear()

    def abandon(self, error: Exception) -> None:
        """End it in a forked child, where another thread may have held the lock."""
        self._lock, self._waiter = threading.Lock(), None
        self.end(error)

    def end(self, error: Exception | None) -> bool:
        """False if it had ended already."""
        with self._lock:
            if self._ended:
                return False
            self._ended, self._error = True, error
            self._wake()
        return True

    async def wait(self, io: Driver) -> None:
        """Until there is something for `take`."""
        with self._lock:
            waiter = None
            if not (self._unread or self._ended):
                waiter = self._waiter = self._waiter or Latch()
        if waiter:
            await io.wait_until_set(waiter, math.inf)
        if self._ended and (progress := self.progress):
            self.progress = None
            await progress.settle(io)

    def next_unread(self) -> Result | None:
        """What `take` would give, where that is simply one result that has come."""
        with self._lock:
            if self._kept or self.merges or not self._unread:
                return None
            entry, self._iterated = self._unread.popleft(), True
            self._unread_bytes -= entry.size + _ENTRY_BYTES
        return entry.result

    def take(self, all_at_once: bool) -> list[Result]:
        """Empty at the end."""
        with self._lock:  # as when `whole` could not merge them
            self._unread.extendleft(reversed(self._kept))
            self._unread_bytes += _weight(self._kept)
            self._kept.clear()
        entries = self._take(all_at_once or self._mergers is not None)
        self._iterated |= bool(entries)
        self._used_up = self._iterated and not entries
        if self._mergers is None:
            return [entry.result for entry in entries]
        answers = _by_answer(entries)
        return [_merged(each, self._mergers[answer]) for answer, each in answers.items()]

    def has_long_merge(self) -> bool:
        """Whether merging those that have come would hold up an event loop."""
        with self._lock:
            entries = [*self._kept, *self._unread]
        is_merged = len(entries) > 1 or any(not entry.whole for entry in entries)
        return is_merged and not codec.is_light([entry.result.value for entry in entries])

    def keep(self) -> bool:
        """Set aside what has come, for `whole`. False at the end."""
        self._kept += (entries := self._take(all_at_once=True))
        return bool(entries)

    def whole(self, convert: codec.Converter | None = None) -> Result:
        if self._used_up:
            raise ValueError(
                "iteration has used up the call's results; either iterate or call result(),"
                " or add each value to a stagewire.Merger"
            )
        answers = [_merged(entries, Merger()) for entries in _by_answer(self._kept).values()]
        try:
            value = reduce(combine, (answer.value for answer in answers)) if answers else None
        except UnsupportedValue as error:
            stages = dict.fromkeys(answer.stage for answer in answers)
            advice = "answer with dicts that have different keys"
            if len(stages) < len(answers):
                advice = "gather its replicas' answers in a later stage, with Stage(join=True)"
            raise UnsupportedValue(
                f"cannot merge the answers of {' and '.join(stages)}, as {error}; iterate over the"
                f" call, or {advice}"
            ) from None
        timings = self._kept[-1].result.timings if answers else ()
        return result_of(convert(value) if convert else value, timings, [*self.missing])

    def _take(self, all_at_once: bool) -> list[Entry]:
        with self._lock:
            if not self._unread and self._error:
                raise self._error
            count = len(self._unread) if all_at_once else min(1, len(self._unread))
            entries = [self._unread.popleft() for _ in range(count)]
            self._unread_bytes -= _weight(entries)
            return entries

    def _wake(self) -> None:
        if self._waiter:
            self._waiter.set()
            self._waiter = None


class _Call:
    def __init__(
        self, id_: str, results: Results, cancel: Callable[[object], None], client: Client
    ) -> None:
        self.id, self._client = id_, client
        self._results = results
        self._cancel = cancel
        weakref.finalize(self, results.drop).atexit = False

    def cancel(self, reason: object = "its caller cancelled it") -> None:
        """Stop it in every stage. Does nothing once it has ended."""
        self._cancel(reason)


class Call(_Call):
    """Iterate over it for its results. Leaving that, or a `with` block, early cancels it."""

    def __iter__(self) -> Iterator[Result]:
        with contextlib.closing(self._read(all_at_once=False)) as batches:
            for batch in batches:
                yield from batch
                while (unread := self._results.next_unread()) is not None:
                    yield unread

    def batches(self) -> Iterator[list[Result]]:
        """Each time, all the results that have come."""
        return self._read(all_at_once=True)

    def result(self, *, type: Any = None) -> Result:
        """All its results, merged; and with `type`, validated as that. None if there were none."""
        convert = None if type is None else codec.converter(type, "result")
        with self:
            self._wait()
            while self._results.keep():
                self._wait()
        return self._results.whole(convert)

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _read(self, all_at_once: bool) -> Generator[list[Result], None, None]:
        with self:
            while True:
                self._wait()
                if not (batch := self._results.take(all_at_once)):
                    return
                yield batch

    def _wait(self) -> None:
        run(self._results.wait(self._client.blocking))


class AsyncCall(_Call):
    """The same for asyncio. Cancelling the task that reads it cancels it."""

    async def __aiter__(self) -> AsyncIterator[Result]:
        async with self:
            while batch := await self._next(all_at_once=False):
                for result in batch:
                    yield result
                while (unread := self._results.next_unread()) is not None:
                    yield unread

    async def batches(self) -> AsyncIterator[list[Result]]:
        async with self:
            while batch := await self._next(all_at_once=True):
                yield batch

    async def result(self, *, type: Any = None) -> Result:
        convert = None if type is None else codec.converter(type, "result")
        async with self:
            await self._wait()
            while self._results.keep():
                await self._wait()
        if self._results.has_long_merge():
            return await self._client.on_loop().offload(self._results.whole, convert)
        return self._results.whole(convert)

    async def __aenter__(self) -> AsyncCall:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    async def _next(self, all_at_once: bool) -> list[Result]:
        await self._wait()
        if self._results.merges and self._results.has_long_merge():
            return await self._client.on_loop().offload(self._results.take, all_at_once)
        return self._results.take(all_at_once)

    async def _wait(self) -> None:
        await self._results.wait(self._client.on_loop())


def _weight(entries: list[Entry]) -> int:
    return sum([entry.size for entry in entries]) + _ENTRY_BYTES * len(entries)


def _by_answer(entries: list[Entry]) -> dict[int, list[Entry]]:
    answers = defaultdict(list)
    for entry in entries:
        answers[entry.answer].append(entry)
    return answers


def _merged(entries: list[Entry], merger: Merger) -> Result:
    if len(entries) == 1 and entries[0].whole:
        return entries[0].result
    for entry in entries:
        merger.add(entry.result.value)
    return result_of(merger.take(), entries[-1].result.timings, entries[-1].result.missing)
