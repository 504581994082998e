"""Getting payloads from the agent. An attempt that is interrupted has had no effect."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import Any

from stagewire import codec
from stagewire.core.arguments import stage_name
from stagewire.core.driver import Driver, error_in
from stagewire.core.opening import Delivery, InboundEdge, Options, Retry, open_lease
from stagewire.core.pinning import pin_for
from stagewire.core.session import Session
from stagewire.core.transfer import Transfer
from stagewire.errors import PayloadLost, ReadFailed, StagewireError, StreamAborted, Timeout
from stagewire.pool.layout import SMALLEST_KEPT
from stagewire.protocol.address import Address
from stagewire.protocol.local import (
    Adjust,
    Again,
    Arrived,
    Capacity,
    Failure,
    Lease,
    NextPiece,
    Piece,
    Receive,
    Reply,
)
from stagewire.shared.pages import private_memory
from stagewire.units import MiB

MISS_SECONDS = 1.0  # then a poll goes to the agent again, which renews its subscription
_RETRY_SECONDS = 0.1  # after an engine's read has failed
_FOLLOWING_TIMEOUT, _FOLLOWING_STEP = 1.0, 2 * MiB


async def receive(
    io: Driver,
    stage: str,
    address: Address | None,
    timeout: float,
    *,
    into: object = None,
    device: Any = None,
    hold: bool = False,
    prefetch: bool = False,
    ahead: int = 0,
    sender: str = "",
    writer: int = 0,
    transfer: Transfer | None = None,
    convert: codec.Converter | None = None,
) -> Delivery:
    """The payload at `address`, or with None the oldest offer.

    If it raises, or is cancelled, nothing was consumed. With `hold`, the sender keeps the payload
    until the delivery is acknowledged. With `prefetch`, small offers are fetched ahead for as long
    as calls come quickly; `ahead` is how many more of a stream's batches may be. `sender` names the
    only pod to ask, and `writer` the wire whose death ends the wait. A `transfer` is committed
    before `into` is written to. `convert` is applied to the value, and may refuse it.
    """
    session, began = io.session, time.monotonic()
    edge, deadline = _edge(session, stage), began + timeout
    if not timeout and (reason := known_miss(io, stage, address)):
        if not io.blocks:
            await io.sleep(0)  # or a task that polls would leave the others no turn
        raise Timeout(reason)
    if into is not None:
        is_light = codec.is_light(into)
        _check_into(session, into) if is_light else await io.offload(_check_into, session, into)
    place = edge.place if device is None else edge.placing(device)
    options = Options(into, place, hold, transfer, convert)
    holder = sender  # or else the one from which an engine's read has failed
    # A transfer that is cancelled must have written nothing, and a poll would do it all again.
    may_follow = into is not None and address and not transfer and timeout >= _FOLLOWING_TIMEOUT
    follower = _Follower(into) if may_follow else None
    while True:
        private = None
        lease = edge.next_prefetched() if prefetch and edge.prefetched else None
        if lease is None:
            count = edge.prefetch_count() if prefetch else ahead
            request = Receive(edge.stage, address, count, hold, holder, writer)
            reply = await (
                follower.ask(io, request, deadline) if follower else io.ask(request, deadline)
            )
            if isinstance(reply, Piece):
                reply, private = await _gather_pieces(io, edge, reply, deadline)
            if isinstance(reply, Again):
                continue
            if not isinstance(reply, Lease):
                raise _error(edge, address, reply, holder != sender)
            lease = reply
            options.written = follower.written_of(lease) if follower else None
            if prefetch:
                edge.add_prefetched(lease, count)
        try:
            opening = open_lease if io.blocks else _open_in_turn
            return await opening(io, edge, lease, private, options, began)
        except Retry as retry:
            if prefetch:
                edge.prefetched.clear()  # it comes again, and none behind it may come first
            if retry.failure:
                await _pause(io, retry.failure, deadline)
                holder = retry.sender if address and address.kind == "put" else holder
        except BaseException as error:
            edge.interrupted(error)
            raise


class _Follower:
    """Fills `into` while a large payload arrives, so that little is left to copy at its end."""

    def __init__(self, into: object) -> None:
        self._into = into
        self._filling: codec.Filling | None = None
        self._arrival = 0

    async def ask(self, io: Driver, request: Receive, deadline: float) -> Reply:
        request.arrived = _FOLLOWING_STEP
        while isinstance(reply := await io.ask(request, deadline), Arrived):
            has_more = await io.offload(self._fill, io.session.pool.memory, reply)
            request.arrived = reply.size + _FOLLOWING_STEP if has_more else 0
        return reply

    def written_of(self, lease: Lease) -> codec.Written | None:
        return self._filling.written if self._filling and lease.arrival == self._arrival else None

    def _fill(self, pool: memoryview, arrived: Arrived) -> bool:
        if self._filling is None or arrived.arrival != self._arrival:
            payload = pool[arrived.offset : arrived.offset + arrived.total]
            self._filling = codec.Filling(payload, arrived.size, self._into)
            self._arrival = arrived.arrival
        self._filling.advance(arrived.size)
        return self._filling.has_more


class BatchReceiver:
    """Receives offers or replies, as many at once as there is capacity for, on an event loop."""

    def __init__(self, io: Driver, stage: str, address: Address | None, hold: bool) -> None:
        self._io, self._address = io, address
        self._edge = _edge(io.session, stage)
        self._options = Options(None, self._edge.place, hold, None)
        self._request: Receive | None = None  # while it waits
        self._unopened: deque[Lease] = deque()
        self.capacity: Capacity | None = None  # what the agent has been told, while it waits

    async def receive(self, capacity: Capacity) -> list[Delivery | StagewireError]:
        """Wait for some. An error in the list is about one payload, whose address it has."""
        found: list[Delivery | StagewireError] = []
        try:
            private = None if self._unopened else await self._ask(capacity)
            # An engine's read takes long, so each of those is passed on by itself.
            while self._unopened and not (found and self._edge.engine):
                found += await self._open(self._unopened.popleft(), private)
                private = None
        except BaseException:
            for each in found:
                if isinstance(each, Delivery):
                    each.nack()
            while self._unopened:
                self._io.session.pool.ring(self._unopened.popleft().token)
            raise
        return found

    def adjust(self, capacity: Capacity) -> None:
        """Change that of the call that is waiting, if one is."""
        if self._request:
            self._request.capacity = capacity  # for the next agent
            if self._io.tell(Adjust(self._edge.stage, capacity)):
                self.capacity = capacity

    async def _ask(self, capacity: Capacity) -> memoryview | None:
        """Returns the first payload's bytes, if they came in pieces."""
        io, edge, private = self._io, self._edge, None
        self._request = Receive(edge.stage, self._address, 0, self._options.hold, capacity=capacity)
        self.capacity = capacity
        try:
            reply = await io.ask(self._request, math.inf)
        finally:
            self._request = self.capacity = None
        if isinstance(reply, Piece):
            reply, private = await _gather_pieces(io, edge, reply, math.inf)
        if isinstance(reply, Lease):
            self._unopened += (reply, *reply.prefetched)
        elif not isinstance(reply, Again):
            raise error_in(reply)
        return private

    async def _open(
        self, lease: Lease, private: memoryview | None
    ) -> list[Delivery | StagewireError]:
        io, began = self._io, time.monotonic()
        try:
            delivery = await _open_in_turn(io, self._edge, lease, private, self._options, began)
        except Retry as retry:
            if retry.failure:
                await io.sleep(_RETRY_SECONDS)
            return []
        except StagewireError as error:
            return [error.with_traceback(None)]
        delivery.seconds = time.monotonic() - began + sum(lease.phases or ())
        return [delivery]


def known_miss(io: Driver, stage: str, address: Address | None) -> str | None:
    """Why a poll would find nothing, if the last one did and nothing has happened since."""
    edge = io.session.inbound.get(stage) if type(stage) is str else None
    if edge and (miss := edge.misses.get(address)) and (address or not edge.prefetched):
        counters, index, value, reason = miss
        if counters[index] == value and time.monotonic() < edge.misses_until:
            return reason
    return None


def default_placing(io: Driver, stage: str) -> codec.Placing | None:
    """What moves this edge's tensors to the device of its pool, if that is not the host."""
    return _edge(io.session, stage).place


def _edge(session: Session, stage: str) -> InboundEdge:
    if type(stage) is str and (known := session.inbound.get(stage)):
        return known
    stage = stage_name(stage)
    return session.inbound.setdefault(stage, InboundEdge(session, stage))


async def _open_in_turn(
    io: Driver,
    edge: InboundEdge,
    lease: Lease,
    private: memoryview | None,
    options: Options,
    began: float,
) -> Delivery:
    """An engine's read takes no turn, as it may hang. Nor does a lease that holds a descriptor."""
    is_copied = options.place or options.into is not None or lease.size >= SMALLEST_KEPT
    if not is_copied or edge.engine or lease.extents:
        return await open_lease(io, edge, lease, private, options, began)
    try:
        async with io.copy_turn:
            return await open_lease(io, edge, lease, private, options, began)
    except BaseException:
        io.session.pool.ring(lease.token)  # it may have been cancelled before its turn
        raise


def _check_into(session: Session, into: object) -> None:
    for tensor in codec.check_into(into):
        pin_for(session.pool, tensor)


def _error(edge: InboundEdge, address: Address | None, reply: Reply, was_read: bool) -> Exception:
    if isinstance(reply, Failure) and reply.watch:
        if (now := time.monotonic()) >= edge.misses_until:
            edge.misses, edge.misses_until = {}, now + MISS_SECONDS
        edge.misses[address] = edge.session.pool.watches.counters, *reply.watch, reply.reason
    error = error_in(reply)
    if was_read and isinstance(error, StreamAborted):
        return PayloadLost("the pod with the only copy is gone; send it again")
    return error


async def _pause(io: Driver, failure: ReadFailed, deadline: float) -> None:
    """Before an engine tries again. Raises if the time is up."""
    if (left := deadline - time.monotonic()) <= 0:
        raise ReadFailed(f"{failure}; call again, and check that the engine's ports are open")
    await io.sleep(min(_RETRY_SECONDS, left))


async def _gather_pieces(
    io: Driver, edge: InboundEdge, first: Piece, deadline: float
) -> tuple[Reply, memoryview]:
    """Copy a payload that has no room in the pool. Returns what ended it, and its bytes."""
    reply: Reply = first
    try:
        private = await io.offload(private_memory, first.total)
        while isinstance(reply, Piece):
            piece = io.session.pool.memory[reply.offset : reply.offset + reply.size]
            private[reply.start : reply.start + reply.size] = piece
            reply = await io.ask(NextPiece(edge.stage, first.token), deadline)
    except BaseException:
        io.session.pool.ring(first.token)
        raise
    return reply, private
