"""Writing payloads into the pool. An attempt that is interrupted has had no effect."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from functools import partial
from typing import Any

from stagewire import codec
from stagewire.client import cancelling, forks
from stagewire.client.connection import Connection, Connections
from stagewire.client.mapping import Mapping
from stagewire.client.onesided.edges import EngineEnd
from stagewire.client.pinning import pin_for
from stagewire.client.views import has_spare_mappings
from stagewire.codec import Encoded, libraries
from stagewire.errors import StagewireError, UnsupportedValue
from stagewire.pool.layout import SMALL
from stagewire.pool.records import Record, State
from stagewire.protocol import local
from stagewire.protocol.envelope import Envelope, body_start, pack
from stagewire.protocol.local import MAX_AHEAD, Loan, Remote, Span, Terms, progress_mark
from stagewire.units import KiB

LARGEST_INLINE = 64 * KiB  # up to this, a payload goes through the agents whatever the engine
_FEWEST_CREDITS = 4
_PUTS_AFTER_REFUSAL = 32  # before asking for credits again


class Outlet:
    """One wire's end of an outbound edge.

    A small payload goes into a credit, if there is one. That takes no answer from the agent and
    never lets go of the GIL, so a busy program's payloads leave as quickly as an idle one's.
    """

    def __init__(self, connections: Connections, stage: str, rank: int) -> None:
        self.engine = EngineEnd.find(connections, "sender", stage, rank)
        self._connections = connections
        self._stage = stage
        self._credits: deque[tuple[Mapping, int, int, int, int]] = deque()  # pool, size, and loan
        self._size = 0  # of the credits to ask for: the largest small payload so far
        self._count = _FEWEST_CREDITS
        self._pause = 0
        forks.registered.add(self)

    def send(
        self,
        key: str,
        value: object,
        offered: bool,
        timeout: float,
        terms: Terms | None = None,
        by_credit: bool = True,
        in_place: bool = False,
        by_engine: bool = True,
    ) -> None:
        """Without `by_credit`, the agent decides when it may be written."""
        pool, engine = self._connections.pool, self.engine
        locate = None if engine else pool.locator(self._stage, in_place=in_place)
        encoded = codec.encode(value, locate)
        if engine and by_engine and encoded.content > LARGEST_INLINE:
            publish = partial(self._publish, key, offered, terms, time.monotonic() + timeout)
            engine.exports.send(encoded, publish, self._connections, timeout, in_place)
            return
        packed = pack(Envelope(key, offered, encoded.size, [], terms))
        size = body_start(len(packed)) + encoded.size
        small = by_credit and size <= SMALL and not encoded.in_place
        if not (small and self._spend_credit(packed, encoded, size)):
            self._connections.call(
                timeout, partial(self._reserve, key, offered, encoded, terms, None)
            )
        if small and not self._credits:
            self._size = max(self._size, size)
            self._borrow()

    def empty(
        self, library: Any, dtype: Any, shape: tuple[int, ...], size: int, timeout: float
    ) -> Any:
        on_host = self.engine is None or self.engine.device == "cpu"
        block: Any
        if on_host and not has_spare_mappings():
            block = memoryview(bytearray(size))
        elif self.engine is None:
            block = self._connections.call(timeout, partial(_allocate, self._stage, size or 1))
        elif on_host or libraries.is_torch_dtype(dtype):
            block = self.engine.exports.allocate(size or 1, self._connections, timeout)
        else:
            raise UnsupportedValue(
                f"this edge's pool is on {self.engine.device}; give a torch dtype"
            )
        if isinstance(block, memoryview):
            return library.view(block[:size], dtype, shape)
        return block[:size].view(dtype).view(shape)

    def forget_parent(self) -> None:
        self._credits.clear()

    def _spend_credit(self, packed: bytes, encoded: Encoded[Span], size: int) -> bool:
        try:
            pool, room, token, at, offset = self._credits.popleft()
        except IndexError:
            return False
        try:
            if slot := pool.hold(token, at) if size <= room else None:
                pool.memory[offset : offset + len(packed)] = packed
                _write(pool, encoded, offset + size - encoded.size)
                cancelling.check()
                slot.spend(len(packed), time.monotonic())
        finally:
            pool.let_go(token)
        if slot is None:
            self._return_credits()
        return slot is not None

    def _publish(
        self,
        key: str,
        offered: bool,
        terms: Terms | None,
        deadline: float,
        descriptor: Encoded[Span],
        remote: Remote,
    ) -> Record:
        reserve = partial(self._reserve, key, offered, descriptor, terms, remote)
        return self._connections.call(deadline - time.monotonic(), reserve)

    def _reserve(
        self,
        key: str,
        offered: bool,
        encoded: Encoded[Span],
        terms: Terms | None,
        remote: Remote | None,
        on: Connection,
    ) -> Record:
        for _, buffer in encoded.copies:
            if buffer.on_device is not None:
                pin_for(on.pool, buffer.on_device)
        request = local.Reserve(
            self._stage,
            key,
            offered,
            encoded.size,
            encoded.content,
            on.time_left,
            encoded.in_place,
            terms=terms,
            remote=remote,
        )
        loan = on.expect(request, Loan)
        with on.pool.borrow(loan) as slot:
            _write(on.pool, encoded, loan.offset, loan.progress)
            cancelling.check()
            record = slot.read()
            slot.state = State.READY
        return record

    def _borrow(self) -> None:
        """After a put, so that its payload is on the way meanwhile."""
        if self._pause > 0:
            self._pause -= 1
            return
        self._pause = _PUTS_AFTER_REFUSAL
        request = local.Borrow(self._stage, self._size, self._count)

        def borrow(on: Connection) -> None:
            if loans := on.expect(request, local.Credits).loans:
                self._credits += [(on.pool, request.size, *loan) for loan in loans]
                self._count, self._pause = min(2 * request.count, MAX_AHEAD), 0

        with contextlib.suppress(StagewireError):  # the put has succeeded; the next one will tell
            self._connections.call(0.0, borrow)

    def _return_credits(self) -> None:
        self._count = _FEWEST_CREDITS
        with contextlib.suppress(IndexError):
            while True:
                pool, _, token, _, _ = self._credits.popleft()
                pool.ring(token)


def _write(pool: Mapping, encoded: Encoded[Span], offset: int, progress: int = 0) -> None:
    target = pool.memory[offset : offset + encoded.size]
    if progress:
        marks = map(progress_mark, itertools.count(1))
        encoded.write_in_steps(target, marks, partial(pool.ring, progress))
    else:
        encoded.write(target, pool.address + offset)


def _allocate(stage: str, size: int, on: Connection) -> memoryview:
    loan = on.expect(local.Allocate(stage, size, on.time_left), Loan)
    with on.pool.borrow(loan):
        return on.pool.keep_zeroed(loan, bound_for=stage)
