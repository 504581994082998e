"""Reading payloads out of the pool. An attempt that is interrupted has had no effect."""

from __future__ import annotations

import contextlib
import mmap
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stagewire import codec
from stagewire.client import forks
from stagewire.client.connection import Connection, Connections, Refused, expected
from stagewire.client.mapping import Interrupted, Mapping
from stagewire.client.windows import map_extents
from stagewire.codec import checksum
from stagewire.errors import PayloadLost, UnsupportedValue
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.records import Slot, State
from stagewire.protocol.keys import OFFER, plain
from stagewire.protocol.local import (
    AHEAD_SECONDS,
    MAX_AHEAD,
    Again,
    Loan,
    NextPiece,
    Piece,
    Receive,
    Reply,
)

_CONSUMED = State.CONSUMED  # looking up an enum's member costs as much as a call
_MISS_SECONDS = 1.0  # then a poll goes to the agent again, which renews its subscription
_QUICK_TAKE = 0.002  # a program that spends longer on each offer leaves the rest to other replicas


class _Mismatch(Exception):
    """The checksum is wrong, and the payload will be fetched again."""


class Held:
    """A payload that its sender keeps until this program has done with it, or dies."""

    def __init__(self, pool: Mapping, token: int, slot: Slot, size: int) -> None:
        self.size = size
        self._loan = [(pool, token, slot)]  # emptied by whichever thread comes first

    def start(self) -> None:
        """From now on, the program's death counts against the payload."""
        for _, _, slot in self._loan:
            slot.state = State.STARTED

    def settle(self, consumed: bool) -> None:
        """Consume it, or hand it back for any replica."""
        with contextlib.suppress(IndexError):
            pool, token, slot = self._loan.pop()
            slot.state = _CONSUMED if consumed else State.ARRIVING
            pool.let_go(token)


class Delivery(NamedTuple):
    key: str
    value: Any  # for one that is held and cannot be decoded, an Undecodable
    sender: str
    attempts: int
    held: Held | None


class Undecodable(NamedTuple):
    label: str  # the text that it begins with, if it is a tuple that does
    error: UnsupportedValue


class Inlet:
    """One wire's end of an inbound edge."""

    def __init__(self, connections: Connections, stage: str) -> None:
        self._connections = connections
        self.stage = stage
        # By key: the counters to look at, which one, its value at the last miss, and the reason.
        self._misses: dict[str | None, tuple[memoryview, int, int, str]] = {}
        self._misses_until = 0.0
        self._ahead: deque[tuple[Mapping, Loan]] = deque()
        self._batch = 0, 0.0  # how many offers the last answer had, and when it came
        forks.registered.add(self)

    def known_miss(self, key: str | None) -> str | None:
        """Why a poll would find nothing, if the last one did and nothing has happened since."""
        if (miss := self._misses.get(key)) and not (key is None and self._ahead):
            counters, index, value, reason = miss
            if counters[index] == value and time.monotonic() < self._misses_until:
                return reason
        return None

    def receive(self, key: str | None, timeout: float) -> tuple[str, Any]:
        while key is None and self._ahead:
            try:
                pool, loan = self._ahead.popleft()
                return loan.key, _consume(pool, loan)[0]
            except (IndexError, Interrupted, _Mismatch):
                self._ahead.clear()  # it comes again, and none behind it may come first
        return self._connections.call(timeout, partial(self._ask, key))

    def fetch(self, request: Receive, timeout: float) -> Delivery:
        """The general form of `receive`, which fetches nothing ahead."""

        def step(on: Connection) -> Delivery:
            while True:
                request.timeout = on.time_left
                with contextlib.suppress(_Mismatch):
                    return _deliver(on, request, on.ask(request))

        return self._connections.call(timeout, step)

    async def fetch_async(self, request: Receive, timeout: float) -> Delivery:
        async def step(on: Connection) -> Delivery:
            while True:
                request.timeout = on.time_left
                with contextlib.suppress(_Mismatch):
                    return _deliver(on, request, await on.ask_async(request))

        return await self._connections.call_async(timeout, step)

    def forget_parent(self) -> None:
        self._ahead.clear()
        self._misses.clear()

    def _ask(self, key: str | None, on: Connection) -> tuple[str, Any]:
        while True:
            request = Receive(self.stage, key, on.time_left, self._appetite() if key is None else 0)
            try:
                loan, parts = on.ask(request), None
                if type(loan) is not Loan or loan.extents:
                    loan, parts = _gather(on, request, loan)
            except Refused as refused:
                if watch := refused.failure.watch:
                    self._note_miss(key, (on.pool.watches, *watch, refused.failure.reason))
                raise
            if key is None:
                self._ahead += [(on.pool, each) for each in loan.ahead]
                self._batch = 1 + len(loan.ahead), time.monotonic()
            try:
                return loan.key, _consume(on.pool, loan, parts)[0]
            except _Mismatch:
                if key is None:
                    self._ahead.clear()

    def _appetite(self) -> int:
        """How many offers to fetch ahead: what the program takes in a third of the time allowed."""
        count, came = self._batch
        self._batch = 0, 0.0
        spent = time.monotonic() - came
        if spent >= count * _QUICK_TAKE:
            return 0
        return min(2 * count, MAX_AHEAD, int(count * AHEAD_SECONDS / 3 / max(spent, 1e-6)))

    def _note_miss(self, key: str | None, miss: tuple[memoryview, int, int, str]) -> None:
        if (now := time.monotonic()) >= self._misses_until:
            self._misses, self._misses_until = {}, now + _MISS_SECONDS
        self._misses[key] = miss


def _gather(on: Connection, request: Receive, reply: Reply) -> tuple[Loan, list[memoryview] | None]:
    """Follow an answer through to a loan, and the payload's parts unless they come with it."""
    while True:
        private = _private_memory(reply.total) if isinstance(reply, Piece) else None
        while private is not None and isinstance(reply, Piece):
            piece = on.pool.memory[reply.offset : reply.offset + reply.size]
            private[reply.start : reply.start + reply.size] = piece
            reply = on.ask(NextPiece())  # the answer shows that the piece was still ours
        if not isinstance(reply, Again):
            break
        request.timeout = on.time_left
        reply = on.ask(request)
    loan = expected(reply, Loan)
    if loan.extents:
        with on.descriptor() as descriptor:
            return loan, map_extents(descriptor, loan.extents)
    return loan, None if private is None else [private]


def _deliver(on: Connection, request: Receive, reply: Reply) -> Delivery:
    loan, parts = _gather(on, request, reply)
    value, held = _consume(on.pool, loan, parts, request.hold)
    return Delivery(loan.key, value, loan.sender, loan.attempts, held)


def _consume(
    pool: Mapping, loan: Loan, parts: list[memoryview] | None = None, hold: bool = False
) -> tuple[Any, Held | None]:
    if loan.data:
        parts = [memoryview(loan.data)]
    share: Callable[[], memoryview] | bool = True  # memory that is already this program's own
    if parts is None:
        parts = [pool.memory[loan.offset : loan.offset + loan.size]]
        share = loan.size >= SMALLEST_KEPT and partial(pool.keep, loan)
    quietly, held = False, None
    try:
        if (slot := pool.hold(loan.token, loan.slot)) is None:
            raise Interrupted
        try:
            if not checksum.is_intact(loan.key.removeprefix(OFFER), parts):
                slot.state = State.CORRUPT
                raise _corrupt(loan)
            value = codec.decode(parts[0], share, parts[1:])
        except UnsupportedValue as error:
            if not hold:
                slot.state = State.REFUSED
                raise UnsupportedValue(
                    f"{error}; {plain(loan.key)!r} stays with its sender"
                ) from error
            value = Undecodable(codec.label(parts[0]), error)
        if hold:
            held = Held(pool, loan.token, slot, sum(map(len, parts)))
        else:
            slot.state, quietly = _CONSUMED, loan.quiet
    finally:
        if held is None:
            pool.let_go(loan.token, quietly)
    return value, held


def _corrupt(loan: Loan) -> Exception:
    if not loan.last_try:
        return _Mismatch()
    return PayloadLost(
        f"the checksum of {plain(loan.key)!r} was wrong each time it was fetched; send"
        " it again, and"
        " check that nothing writes to a tensor from `empty` after it is put"
    )


def _private_memory(size: int) -> memoryview:
    if size < SMALLEST_KEPT:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
