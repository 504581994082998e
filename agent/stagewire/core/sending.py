"""Writing a payload into the pool. An attempt that is interrupted has had no effect.

A small payload goes into a credit, if there is one. That takes no answer from the agent and never
lets go of the GIL, so a busy program's payloads leave as quickly as an idle one's.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from stagewire import codec
from stagewire.codec import Encoded
from stagewire.core.arguments import stage_name
from stagewire.core.driver import Driver, error_in
from stagewire.core.mapping import Mapping
from stagewire.core.onesided.edges import EngineEnd
from stagewire.core.ordering import Cancellable
from stagewire.core.pinning import pin_for
from stagewire.core.session import Session
from stagewire.core.transfer import Cancelled
from stagewire.core.views import has_spare_mappings
from stagewire.errors import StagewireError
from stagewire.pool.layout import SMALL
from stagewire.pool.records import Record
from stagewire.pool.states import READY
from stagewire.protocol import local
from stagewire.protocol.address import Address, Header
from stagewire.protocol.envelope import Envelope, body_start, pack
from stagewire.protocol.local import MAX_AHEAD, Lease, Reserve, Span, progress_mark
from stagewire.shared.pages import private_memory
from stagewire.units import KiB

LARGEST_BY_AGENTS = 64 * KiB  # up to this, a payload goes through the agents whatever the engine
LARGEST_CREDIT = SMALL
_FEWEST_CREDITS = 4
_PUTS_AFTER_REFUSAL = 32  # before asking for credits again


class OutboundEdge:
    """A wire's state for one outbound edge: its engine and its credits."""

    def __init__(self, session: Session, stage: str) -> None:
        self.stage = stage
        self.engine = EngineEnd.find(session, "sender", stage)
        self.credits: deque[tuple[int, int, int, int]] = deque()  # size, token, slot, offset
        self.credit_size = 0  # to ask for: that of the largest small payload so far
        self.credit_count = _FEWEST_CREDITS
        self.puts_until_asking = 0


async def send(
    io: Driver,
    stage: str,
    address: Address,
    value: object,
    timeout: float,
    header: Header | None = None,
    *,
    in_place: bool = False,
    by_credit: bool = True,
    by_engine: bool = True,
    ticket: Cancellable | None = None,
) -> None:
    """Returns once the payload is in the pool. If it raises, or is cancelled, nothing was sent.

    Without `by_credit`, the agent decides when it may be written. Without `by_engine`, it goes
    through the agents whatever its size. A `ticket` is committed just before the payload is, and
    if it has been cancelled, this raises Cancelled.
    """
    session = io.session
    edge, pool = _edge(session, stage), session.pool
    may_lie_in_pool = (in_place or pool.has_buffers) and not edge.engine
    locate = pool.locator(edge.stage, in_place=in_place) if may_lie_in_pool else None
    if is_light := io.blocks or codec.is_light(value):
        encoded = codec.encode(value, locate)
    else:
        encoded = await io.offload(codec.encode, value, locate)

    packed = pack(Envelope(address, encoded.size, header))
    size = body_start(len(packed)) + encoded.size
    is_small = by_credit and is_light and size <= LARGEST_CREDIT and not encoded.in_place
    uses_engine = edge.engine and by_engine and encoded.content > LARGEST_BY_AGENTS
    is_small = is_small and not uses_engine and not (header and header.readers > 1)
    if not (is_small and edge.credits and _spend_credit(edge, pool, packed, encoded, size, ticket)):
        deadline = time.monotonic() + timeout
        request = Reserve(edge.stage, address, encoded.size, encoded.content, header)
        if edge.engine and uses_engine:
            await _send_by_engine(io, edge.engine, request, encoded, deadline, in_place, ticket)
        else:
            await _reserve_and_write(io, request, encoded, deadline, is_light, ticket)
    if is_small and not edge.credits:  # after the put, so that its payload is on the way meanwhile
        edge.credit_size = max(edge.credit_size, size)
        edge.puts_until_asking -= 1
        if edge.puts_until_asking < 0:
            edge.puts_until_asking = _PUTS_AFTER_REFUSAL
            await io.spawn(_ask_for_credits(io, edge))


async def allocate(io: Driver, stage: str, size: int, timeout: float) -> Any:
    """Zeros that can be sent to `stage` with no copy: a memoryview, or a device's uint8 tensor.

    Where the pool has the room but not in one piece, or the process has no mappings to spare, they
    are ordinary memory, and sending them copies them.
    """
    edge, deadline = _edge(io.session, stage), time.monotonic() + timeout
    if edge.engine and (edge.engine.device != "cpu" or has_spare_mappings()):
        exports = await edge.engine.exports(io)
        if (block := await exports.allocate(io, size, deadline)) is not None:
            return block
    while not edge.engine and has_spare_mappings():
        reply = await io.ask(local.Allocate(edge.stage, size), deadline)
        if isinstance(reply, local.Done):
            break
        if not isinstance(reply, Lease):
            raise error_in(reply)
        pool = io.session.pool
        try:
            if slot := pool.lock(reply.token, reply.slot):
                return await io.offload(pool.keep_zeroed, reply, slot, edge.stage)
        finally:
            pool.unlock(reply.token)
    return await io.offload(private_memory if has_spare_mappings() else _on_heap, size)


def _on_heap(size: int) -> memoryview:
    return memoryview(bytearray(size))


def _edge(session: Session, stage: str) -> OutboundEdge:
    if type(stage) is str and (known := session.outbound.get(stage)):
        return known
    stage = stage_name(stage)
    return session.outbound.setdefault(stage, OutboundEdge(session, stage))


def _spend_credit(
    edge: OutboundEdge,
    pool: Mapping,
    packed: bytes,
    encoded: Encoded[Span],
    size: int,
    ticket: Cancellable | None,
) -> bool:
    try:
        room, token, at, offset = edge.credits.popleft()
    except IndexError:  # another thread has had the last
        return False
    try:
        if slot := pool.lock(token, at) if size <= room else None:
            start = offset + size - encoded.size
            pool.memory[offset : offset + len(packed)] = packed
            encoded.write(pool.memory[start : offset + size], pool.address + start)
            if ticket and not ticket.commit():
                raise Cancelled
            slot.spend(len(packed), time.monotonic())
            return True
    finally:
        pool.unlock(token)
    edge.credit_count = _FEWEST_CREDITS  # the others have been revoked too, or are as small
    with contextlib.suppress(IndexError):
        while True:
            pool.ring(edge.credits.popleft()[1])
    return False


async def _ask_for_credits(io: Driver, edge: OutboundEdge) -> None:
    request = local.AskCredits(edge.stage, edge.credit_size, edge.credit_count)
    with contextlib.suppress(StagewireError):  # the put has succeeded; the next one will tell
        if leases := (await io.call(request, 0.0, local.Credits)).leases:
            edge.credits += [(request.size, *lease) for lease in leases]
            edge.credit_count, edge.puts_until_asking = min(2 * request.count, MAX_AHEAD), 0


async def _reserve_and_write(
    io: Driver,
    request: Reserve,
    encoded: Encoded[Span],
    deadline: float,
    is_light: bool,
    ticket: Cancellable | None,
) -> Record:
    request.spans = tuple(encoded.in_place)
    while True:
        lease = await io.ask(request, deadline)
        if not isinstance(lease, Lease):
            raise error_in(lease)
        pool = io.session.pool
        try:
            if is_light:
                if slot := pool.lock(lease.token, lease.slot):
                    _write(pool, lease, encoded)
            else:
                async with io.copy_turn:
                    if slot := pool.lock(lease.token, lease.slot):
                        await io.offload(_write, pool, lease, encoded)
            if slot:
                if ticket and not ticket.commit():
                    raise Cancelled
                record = slot.read()
                slot.state = READY
                return record
        finally:
            pool.unlock(lease.token)


def _write(pool: Mapping, lease: Lease, encoded: Encoded[Span]) -> None:
    for _, buffer in encoded.copies:
        if buffer.on_device is not None:
            pin_for(pool, buffer.on_device)
    target = pool.memory[lease.offset : lease.offset + lease.size]
    if lease.extents:
        encoded.write_parts([pool.memory[at : at + size] for at, size in lease.extents])
    elif lease.progress:
        marks = map(progress_mark, itertools.count(1))
        encoded.write_in_steps(target, marks, partial(pool.ring, lease.progress))
    else:
        encoded.write(target, pool.address + lease.offset)


async def _send_by_engine(
    io: Driver,
    engine: EngineEnd,
    request: Reserve,
    encoded: Encoded[Span],
    deadline: float,
    in_place: bool,
    ticket: Cancellable | None,
) -> None:
    """Its buffers go in this rank's own pool, and the agent gets a descriptor of them."""
    exports = await engine.exports(io)
    request.content, request.remote = 0, exports.remote_for(encoded.content)
    async with _turn_to_write(io, request, deadline):
        export = await exports.write(io, encoded, deadline, in_place=in_place)
        try:
            descriptor = codec.encode_remote(export.descriptor, encoded.header)
            request.size = descriptor.size
            record = await _reserve_and_write(io, request, descriptor, deadline, True, ticket)
        except BaseException:
            exports.free([export])
            raise
    exports.keep_until_freed(export, record)


@contextlib.asynccontextmanager
async def _turn_to_write(io: Driver, request: Reserve, deadline: float) -> AsyncIterator[None]:
    """A put that must leave room for others waits before it takes any of its rank's pool.

    A lease that is never written holds its turn meanwhile.
    """
    if not (request.header and request.header.yields_to_streams and request.address.kind == "put"):
        yield
        return
    lease, pool = await io.ask(replace(request, size=1), deadline), io.session.pool
    if not isinstance(lease, Lease):
        raise error_in(lease)
    request.header = replace(request.header, yields_to_streams=False)
    try:
        pool.lock(lease.token, lease.slot)
        yield
    finally:
        pool.unlock(lease.token)
