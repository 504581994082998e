"""Reading payloads out of the pool. An attempt that is interrupted has had no effect."""

from __future__ import annotations

import mmap
import time
from collections import deque
from functools import partial
from typing import Any, NamedTuple

from stagewire.client import forks
from stagewire.client.connection import Connection, Connections, Refused, expected
from stagewire.client.mapping import Interrupted, Mapping
from stagewire.client.onesided.edges import EngineEnd
from stagewire.client.opening import Held, Opener, Retry, Undecodable, staying
from stagewire.client.pinning import pin_for
from stagewire.client.windows import map_extents
from stagewire.codec import Placing
from stagewire.devices.placing import place_in_pool, place_on
from stagewire.errors import PayloadLost, ReadFailed, StreamAborted
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.protocol.local import (
    AHEAD_SECONDS,
    MAX_AHEAD,
    Again,
    Failure,
    Loan,
    NextPiece,
    Piece,
    Receive,
    Reply,
)

AS_ARRIVED = object()  # in place of a device: move no tensor

_MISS_SECONDS = 1.0  # then a poll goes to the agent again, which renews its subscription
_QUICK_TAKE = 0.002  # a program that spends longer on each offer leaves the rest to other replicas
_RETRY_SECONDS = 0.1  # after an engine's read has failed


class Delivery(NamedTuple):
    key: str
    value: Any  # for one that is held and cannot be decoded, an Undecodable
    sender: str
    attempts: int
    held: Held | None


class Inlet:
    """One wire's end of an inbound edge."""

    def __init__(self, connections: Connections, stage: str, rank: int) -> None:
        self._connections = connections
        self.stage = stage
        self._engine = engine = EngineEnd.find(connections, "receiver", stage, rank)
        self._open = Opener(stage, engine).open
        on_device = engine and engine.device != "cpu"
        self.place = place_in_pool(engine.device, rank) if engine and on_device else None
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

    def placing(self, device: Any) -> Placing | None:
        if device is None:
            return self.place
        if device is AS_ARRIVED:
            return None
        return place_on(device, partial(pin_for, self._connections.pool))

    def receive(self, key: str | None, timeout: float, place: Placing | None) -> tuple[str, Any]:
        asked = time.monotonic()
        while key is None and self._ahead:
            try:
                pool, loan = self._ahead.popleft()
                return loan.key, self._open(pool, loan, None, place, asked)[0]
            except (IndexError, Interrupted, Retry):
                self._ahead.clear()  # it comes again, and none behind it may come first
        return self._connections.call(timeout, partial(self._ask, key, place, asked))

    def fetch(self, request: Receive, timeout: float) -> Delivery:
        """The general form of `receive`, which fetches nothing ahead."""
        asked = time.monotonic()

        def step(on: Connection) -> Delivery:
            while True:
                request.timeout = on.time_left
                try:
                    return self._deliver(on, request, on.ask(request), self.place, asked)
                except Retry as retry:
                    time.sleep(_pause(retry, on))

        return self._connections.call(timeout, step)

    async def fetch_async(
        self, request: Receive, timeout: float, place: Placing | None
    ) -> Delivery:
        import asyncio

        asked = time.monotonic()

        async def step(on: Connection) -> Delivery:
            while True:
                request.timeout = on.time_left
                try:
                    reply = await on.ask_async(request)
                    if self._engine:
                        return await self._deliver_aside(on, request, reply, place, asked)
                    return self._deliver(on, request, reply, place, asked)
                except Retry as retry:
                    await asyncio.sleep(_pause(retry, on))

        return await self._connections.call_async(timeout, step)

    def forget_parent(self) -> None:
        self._ahead.clear()
        self._misses.clear()

    def _ask(
        self, key: str | None, place: Placing | None, asked: float, on: Connection
    ) -> tuple[str, Any]:
        holder = ""  # once a read from it has failed, so that we hear if it is gone
        while True:
            ahead = self._appetite() if key is None else 0
            request = Receive(self.stage, key, on.time_left, ahead, False, holder)
            try:
                loan, parts = on.ask(request), None
                if type(loan) is not Loan or loan.extents:
                    loan, parts = _gather(on, request, loan)
            except Refused as refused:
                if watch := refused.failure.watch:
                    self._note_miss(key, (on.pool.watches, *watch, refused.failure.reason))
                if holder and isinstance(refused.failure.error(), StreamAborted):
                    raise PayloadLost("the pod with the only copy is gone; send it again") from None
                raise
            if key is None:
                self._ahead += [(on.pool, each) for each in loan.ahead]
                self._batch = 1 + len(loan.ahead), time.monotonic()
            try:
                return loan.key, self._open(on.pool, loan, parts, place, asked)[0]
            except Interrupted:
                if key is None:
                    self._ahead.clear()  # or the next answer's would be dropped with these
                raise
            except Retry as retry:
                if key is None:
                    self._ahead.clear()
                else:
                    holder = retry.sender
                time.sleep(_pause(retry, on))

    def _deliver(
        self, on: Connection, request: Receive, reply: Reply, place: Placing | None, asked: float
    ) -> Delivery:
        loan, parts = _gather(on, request, reply)
        value, held = self._open(on.pool, loan, parts, place, asked, request.hold)
        return Delivery(loan.key, value, loan.sender, loan.attempts, held)

    async def _deliver_aside(
        self, on: Connection, request: Receive, reply: Reply, place: Placing | None, asked: float
    ) -> Delivery:
        """An engine's read blocks, so it runs on a thread. Cancelling it consumes nothing."""
        import asyncio

        def hand_back(done: asyncio.Future[tuple[Any, Held | None]]) -> None:
            if not done.exception() and (held := done.result()[1]):
                held.settle(consumed=False)

        loan, parts = _gather(on, request, reply)
        work = partial(self._open, on.pool, loan, parts, place, asked, True)
        reading = asyncio.get_running_loop().run_in_executor(None, work)
        try:
            value, held = await asyncio.shield(reading)
        except asyncio.CancelledError:
            reading.add_done_callback(hand_back)
            raise
        delivery = Delivery(loan.key, value, loan.sender, loan.attempts, held)
        if request.hold or held is None:
            return delivery
        if isinstance(value, Undecodable):
            held.refuse()
            raise staying(value.error, loan.key)
        held.settle(consumed=True)
        return delivery._replace(held=None)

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


def _pause(retry: Retry, on: Connection) -> float:
    """How long to wait before asking again. Raises if the time is up."""
    if retry.failure and not on.time_left:
        advice = "call again, and check that the engine's ports are open"
        raise Refused(Failure.of(ReadFailed, f"{retry.failure}; {advice}"))
    return min(_RETRY_SECONDS, on.time_left) if retry.failure else 0.0


def _private_memory(size: int) -> memoryview:
    if size < SMALLEST_KEPT:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
