"""From a lease to a value, and the mark in its record that says what became of the payload."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from stagewire import codec
from stagewire.codec import Placing
from stagewire.core.driver import Driver
from stagewire.core.mapping import Mapping
from stagewire.core.onesided.edges import EngineEnd
from stagewire.core.pinning import pin_for
from stagewire.core.session import Session
from stagewire.core.transfer import Cancelled, Transfer
from stagewire.devices.placing import place_in_pool, place_on
from stagewire.errors import (
    EngineUnavailable,
    PayloadLost,
    ProtocolError,
    ReadFailed,
    StagewireError,
    UnsupportedValue,
)
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.pool.records import Slot
from stagewire.pool.states import ARRIVING, CONSUMED, CORRUPT, HELD, REFUSED, STARTED, State
from stagewire.protocol.address import Address, Header
from stagewire.protocol.descriptor import Descriptor
from stagewire.protocol.local import MAX_AHEAD, PREFETCH_SECONDS, Lease
from stagewire.shared.pages import map_extents

log = logging.getLogger("stagewire.transfers")
if os.environ.get("STAGEWIRE_LOG_LEVEL", "").upper() == "DEBUG":
    log.setLevel(logging.DEBUG)
    log.addHandler(logging.StreamHandler())
    log.propagate = False

AS_ARRIVED = object()  # in place of a device: move no tensor
QUICK_TAKE = 0.002  # a program that spends longer on each offer leaves the rest to other replicas
_LARGE_AHEAD = 16  # offers that are too large to come several in one answer


class Delivery(msgspec.Struct):
    """A received payload. If it is held, the first `ack` or `nack` from any thread ends that."""

    address: Address
    value: Any
    header: Header | None
    sender: str  # its pod's UID, if it has a header or is held
    attempts: int  # how many programs have died while working on it
    size: int
    clock_offset: float = 0.0  # add it to a time on the sender's monotonic clock, to get ours
    redelivered: bool = False  # a receiver has had it before, and given it back
    seconds: float = 0.0  # to fetch and decode it; only a BatchReceiver measures that
    error: UnsupportedValue | None = None  # why one that is held has no value
    _held: list[tuple[Mapping, int, Slot, int]] | None = None

    def start(self) -> None:
        """From now on, this program's death counts against the payload."""
        for pool, _, slot, holder in self._held or ():
            if holder == pool.holder:
                slot.state = STARTED

    def ack(self) -> None:
        """Consume it."""
        self._end(CONSUMED)

    def nack(self) -> None:
        """Hand it back, for any replica."""
        self._end(ARRIVING)

    def abandon(self) -> None:
        """Hand it back as this program's death would."""
        with contextlib.suppress(IndexError):
            pool, token, slot, holder = (self._held or []).pop()
            if holder == pool.holder:
                slot.holder = 0
                pool.ring(token)

    def _end(self, state: State) -> None:
        with contextlib.suppress(IndexError):
            pool, token, slot, holder = (self._held or []).pop()
            if holder == pool.holder:  # or this is a forked child
                slot.state = state
                pool.ring(token)


class Options(msgspec.Struct):
    """The options of one call to `receive`."""

    into: object
    place: Placing | None
    hold: bool
    transfer: Transfer | None
    convert: codec.Converter | None = None
    written: codec.Written | None = None  # to `into`, while the payload arrived


class Retry(Exception):
    """The payload has gone back to its sender, and can be fetched again."""

    def __init__(self, failure: ReadFailed | None = None, sender: str = "") -> None:
        self.failure, self.sender = failure, sender  # both only if an engine's read has failed


class InboundEdge:
    """A wire's state for one inbound edge: its engine, recent misses and prefetched offers."""

    def __init__(self, session: Session, stage: str) -> None:
        self.session, self.stage = session, stage
        self.engine = engine = EngineEnd.find(session, "receiver", stage)
        on_device = engine and engine.device != "cpu"
        self.place = place_in_pool(engine.device, session.rank) if engine and on_device else None
        # By address: the counters, which one to look at, its value at the miss, and the reason.
        self.misses: dict[Address | None, tuple[memoryview, int, int, str]] = {}
        self.misses_until = 0.0
        self.prefetched: deque[Lease] = deque()
        # How many offers the last answer had, the most to prefetch next, and when it came.
        self._last_batch = 0, 0, 0.0

    def placing(self, device: Any) -> Placing | None:
        return (
            None if device is AS_ARRIVED else place_on(device, partial(pin_for, self.session.pool))
        )

    def next_prefetched(self) -> Lease | None:
        try:
            return self.prefetched.popleft()
        except IndexError:  # another thread has had the last
            return None

    def interrupted(self, cause: BaseException) -> None:
        """A cancelled call's payload goes back. So do the prefetched offers, to stay behind it."""
        while not isinstance(cause, Exception) and (lease := self.next_prefetched()):
            self.session.pool.ring(lease.token)

    def add_prefetched(self, lease: Lease, asked: int) -> None:
        """`asked` is the prefetch of the call that it answers."""
        self.prefetched += lease.prefetched
        count = 1 + len(lease.prefetched)
        most = 2 * count if lease.data else min(2 * asked or 2, _LARGE_AHEAD)
        self._last_batch = count, most, time.monotonic()

    def prefetch_count(self) -> int:
        """How many offers the program takes in a third of the time that it is allowed for them."""
        (count, most, came), self._last_batch = self._last_batch, (0, 0, 0.0)
        spent = time.monotonic() - came
        if spent >= count * QUICK_TAKE:
            return 0
        return min(most, MAX_AHEAD, int(count * PREFETCH_SECONDS / 3 / max(spent, 1e-6)))


class _Read(NamedTuple):
    """What an engine has read."""

    decode: Callable[[Placing | None, object], Any]
    size: int
    phases: tuple[float, float]  # the seconds to allocate, and to read


async def open_lease(
    io: Driver,
    edge: InboundEdge,
    lease: Lease,
    private: memoryview | None,
    options: Options,
    began: float,
) -> Delivery:
    """`private` has the payload's bytes, if they came in pieces. Raises Retry."""
    pool, token, address, needs_ring = io.session.pool, lease.token, lease.address, True
    assert address is not None
    found = log.isEnabledFor(logging.DEBUG) and time.monotonic()
    try:
        if (slot := pool.lock(token, lease.slot)) is None:
            raise Retry
        if lease.damaged:
            raise _corrupt(lease, slot)
        payload, rest, share = _bytes_of(lease, private, pool, slot)
        size = len(payload) + sum(map(len, rest)) if rest else len(payload)
        delivery = Delivery(address, None, lease.header, lease.sender, lease.attempts, size)
        delivery.clock_offset, delivery.redelivered = lease.clock_offset, lease.redelivered
        read = None
        try:
            if edge.engine and (
                read := await _read(io, edge.engine, lease, slot, payload, options)
            ):
                delivery.size = read.size
            if options.transfer and not options.transfer.commit():
                raise Cancelled
            place, into, written = options.place, options.into, options.written
            if read:
                delivery.value = await io.offload(read.decode, place, into)
            elif io.blocks or _is_light(payload, size, options):
                delivery.value = codec.decode(payload, share, rest, place, into, written)
            else:
                delivery.value = await io.offload(
                    codec.decode, payload, share, rest, place, into, written
                )
            if options.convert and not (lease.header and lease.header.is_empty):
                delivery.value = await _converted(io, options.convert, delivery.value)
        except UnsupportedValue as error:
            if not options.hold:
                slot.state = REFUSED
                raise UnsupportedValue(f"{error}; {address.key!r} stays with its sender") from error
            delivery.error = UnsupportedValue(str(error))
        if options.hold:
            slot.holder, slot.state, needs_ring = pool.holder, HELD, False
            delivery._held = [(pool, token, slot, pool.holder)]
        else:
            slot.state, needs_ring = CONSUMED, not lease.quiet or read is not None
    except StagewireError as error:
        error.address = address
        raise
    finally:
        pool.unlock(token, needs_ring)
    if found:
        _log(edge, lease, delivery, read, began, found)
    return delivery


async def _converted(io: Driver, convert: codec.Converter, value: object) -> Any:
    return (
        convert(value) if io.blocks or codec.is_light(value) else await io.offload(convert, value)
    )


def _bytes_of(
    lease: Lease, private: memoryview | None, pool: Mapping, slot: Slot
) -> tuple[memoryview, list[memoryview], Callable[[], memoryview] | bool]:
    """A payload's first part, its others, and whether or how tensors may be views of them."""
    if lease.data:
        return memoryview(lease.data), [], True
    if private is not None:
        return private, [], True
    if lease.extents:
        first, *rest = _map_shared(lease)
        return first, rest, True
    share = lease.size >= SMALLEST_KEPT and partial(pool.keep, lease, slot)
    return pool.memory[lease.offset : lease.offset + lease.size], [], share


def _is_light(payload: memoryview, size: int, options: Options) -> bool:
    """Whether decoding it is quick enough for an event loop."""
    is_plain = options.place is None and (options.into is None or codec.is_light(options.into))
    return size < SMALLEST_KEPT and is_plain and codec.is_light_payload(payload)


def _map_shared(lease: Lease) -> list[memoryview]:
    """The parts of a payload that lies in the pool of a sender on this node."""
    descriptor, lease.shared_pool = lease.shared_pool, None
    if descriptor is None or descriptor.number < 0:
        raise ProtocolError("a shared payload came without its descriptor; raise `ulimit -n`")
    return map_extents(descriptor.number, lease.extents)


async def _read(
    io: Driver, engine: EngineEnd, lease: Lease, slot: Slot, payload: memoryview, options: Options
) -> _Read | None:
    """The buffers that a payload's descriptor points to. None if it has them itself."""
    if (remote := codec.decode_remote(payload, Descriptor)) is None:
        return None
    descriptor, header = remote
    if descriptor.engine != engine.kind:
        raise UnsupportedValue(f"it was sent with {descriptor.engine!r:.40}, not {engine.kind}")
    if options.into is not None:
        await io.offload(codec.check_fits, header, options.into)
    try:
        began, imports = time.monotonic(), await engine.imports(io)
        block, allocating = await io.offload_engine(imports.read, descriptor)
    except ReadFailed as failure:
        slot.state = REFUSED
        if lease.last_try:
            what = f"the rank that held {_key(lease)!r} has ended ({failure})"
            raise PayloadLost(f"{what}; send it again") from None
        raise Retry(failure, descriptor.pod) from None
    except (PayloadLost, EngineUnavailable):
        slot.state = REFUSED
        raise
    phases = allocating, time.monotonic() - began - allocating
    if not await io.offload(imports.is_intact, descriptor, block):
        raise _corrupt(lease, slot)
    return _Read(partial(imports.decode, header, block), len(block), phases)


def _corrupt(lease: Lease, slot: Slot) -> Exception:
    slot.state = CORRUPT
    if not lease.last_try:
        return Retry()
    return PayloadLost(
        f"the checksum of {_key(lease)!r} was wrong each time it was fetched; send it again,"
        " and check the network, and that nothing writes to a tensor that was put in place"
    )


def _key(lease: Lease) -> str:
    return lease.address.key if lease.address else ""


def _log(
    edge: InboundEdge,
    lease: Lease,
    delivery: Delivery,
    read: _Read | None,
    began: float,
    found: float,
) -> None:
    find, decode = found - began, time.monotonic() - found
    allocate, fetch = read.phases if read else lease.phases or (0.0, 0.0)
    if read:
        decode -= allocate + fetch
    else:  # the agent did both, perhaps before the call began
        find = max(0.0, find - allocate - fetch)
    log.debug(
        "got %r from %s, %d bytes by %s: find %.2f ms, allocate %.2f ms, read %.2f ms,"
        " decode %.2f ms",
        _key(lease),
        edge.stage,
        delivery.size,
        edge.engine.kind if read and edge.engine else "Stream",
        *(1000 * seconds for seconds in (find, allocate, fetch, decode)),
    )
