"""From a loan to a value, and the mark in its record that says what became of the payload."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stagewire import codec
from stagewire.client.mapping import Interrupted, Mapping
from stagewire.client.onesided.edges import EngineEnd
from stagewire.codec import Placing
from stagewire.errors import EngineUnavailable, PayloadLost, ReadFailed, UnsupportedValue
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.records import Slot, State
from stagewire.protocol.descriptor import Descriptor
from stagewire.protocol.keys import plain
from stagewire.protocol.local import Loan

log = logging.getLogger("stagewire.transfers")
if os.environ.get("STAGEWIRE_LOG_LEVEL", "").upper() == "DEBUG":
    log.setLevel(logging.DEBUG)
    log.addHandler(logging.StreamHandler())
    log.propagate = False

_CONSUMED = State.CONSUMED  # looking up an enum's member costs as much as a call


class Retry(Exception):
    """The payload has gone back to its sender, and can be fetched again."""

    def __init__(self, failure: ReadFailed | None = None, sender: str = "") -> None:
        self.failure, self.sender = failure, sender  # neither, for a wrong checksum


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
        self._end(_CONSUMED if consumed else State.ARRIVING)

    def _end(self, state: State) -> None:
        with contextlib.suppress(IndexError):
            pool, token, slot = self._loan.pop()
            slot.state = state
            pool.let_go(token)

    def refuse(self) -> None:
        """Hand it back, to go behind other offers."""
        self._end(State.REFUSED)


class Undecodable(NamedTuple):
    label: str  # the text that it begins with, if it is a tuple that does
    error: UnsupportedValue


class _Opened(NamedTuple):
    value: Any
    size: int
    phases: tuple[float, float]  # the seconds to allocate, and to read


class Opener:
    """For one end of an edge."""

    def __init__(self, stage: str, engine: EngineEnd | None) -> None:
        self._stage = stage
        self._engine = engine

    def open(
        self,
        pool: Mapping,
        loan: Loan,
        parts: list[memoryview] | None,
        place: Placing | None,
        asked: float,
        hold: bool = False,
    ) -> tuple[Any, Held | None]:
        """`asked` is when the call began."""
        if loan.data:
            parts = [memoryview(loan.data)]
        share: Callable[[], memoryview] | bool = True  # memory that is already this program's own
        if parts is None:
            parts = [pool.memory[loan.offset : loan.offset + loan.size]]
            share = loan.size >= SMALLEST_KEPT and partial(pool.keep, loan)
        quietly, held, remote = False, None, None
        found = log.isEnabledFor(logging.DEBUG) and time.monotonic()
        try:
            if (slot := pool.hold(loan.token, loan.slot)) is None:
                raise Interrupted
            try:
                if loan.damaged:
                    raise _corrupt(loan, slot)
                if self._engine:
                    remote = self._read_remote(self._engine, loan, slot, parts[0], place)
                value = remote.value if remote else codec.decode(parts[0], share, parts[1:], place)
            except UnsupportedValue as error:
                if not hold:
                    slot.state = State.REFUSED
                    raise staying(error, loan.key) from error
                value = Undecodable(codec.label(parts[0]), error)
            if hold:
                size = remote.size if remote else sum(map(len, parts))
                held = Held(pool, loan.token, slot, size)
            else:
                slot.state, quietly = _CONSUMED, loan.quiet and not remote
        finally:
            if held is None:
                pool.let_go(loan.token, quietly)
        if found:
            self._log(loan, parts, remote, asked, found)
        return value, held

    def _read_remote(
        self, engine: EngineEnd, loan: Loan, slot: Slot, payload: memoryview, place: Placing | None
    ) -> _Opened | None:
        if (remote := codec.decode_remote(payload, Descriptor)) is None:
            return None
        (descriptor, header), key = remote, plain(loan.key)
        if descriptor.engine != engine.kind:
            raise UnsupportedValue(f"it was sent with {descriptor.engine!r:.40}, not {engine.kind}")
        try:
            began = time.monotonic()
            block, allocating = engine.imports.read(descriptor)
        except ReadFailed as failure:
            slot.state = State.REFUSED
            if loan.last_try:
                what = f"the rank that held {key!r} has ended ({failure})"
                raise PayloadLost(f"{what}; send it again") from None
            raise Retry(failure, descriptor.pod) from None
        except (PayloadLost, EngineUnavailable):
            slot.state = State.REFUSED
            raise
        phases = allocating, time.monotonic() - began - allocating
        if not engine.imports.is_intact(descriptor, block):
            raise _corrupt(loan, slot)
        return _Opened(engine.imports.decode(header, block, place), len(block), phases)

    def _log(
        self,
        loan: Loan,
        parts: list[memoryview],
        remote: _Opened | None,
        asked: float,
        found: float,
    ) -> None:
        find, decode = found - asked, time.monotonic() - found
        allocate, read = remote.phases if remote else loan.phases or (0.0, 0.0)
        if remote:
            decode -= allocate + read
        else:  # the agent did both, perhaps before the call began
            find = max(0.0, find - allocate - read)
        log.debug(
            "got %r from %s, %d bytes by %s: find %.2f ms, allocate %.2f ms, read %.2f ms,"
            " decode %.2f ms",
            plain(loan.key),
            self._stage,
            remote.size if remote else sum(map(len, parts)),
            self._engine.kind if remote and self._engine else "Stream",
            *(1000 * seconds for seconds in (find, allocate, read, decode)),
        )


def staying(error: UnsupportedValue, key: str) -> UnsupportedValue:
    return UnsupportedValue(f"{error}; {plain(key)!r} stays with its sender")


def _corrupt(loan: Loan, slot: Slot) -> Exception:
    slot.state = State.CORRUPT
    if not loan.last_try:
        return Retry()
    return PayloadLost(
        f"the checksum of {plain(loan.key)!r} was wrong each time it was fetched; send it again,"
        " and check the network, and that nothing writes to a tensor that was put in place"
    )
