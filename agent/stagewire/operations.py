"""What a wire's calls do, written once for `wire` and `aio`.

Each checks its arguments, runs on the core, and names its edge and key in any error.
"""

from __future__ import annotations

import operator
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

from stagewire import codec, core
from stagewire.codec import libraries
from stagewire.core import Delivery, Driver, Transfer, context_of, named, seconds, user_key
from stagewire.errors import PoolFull, StagewireError, UnsupportedValue
from stagewire.protocol import local
from stagewire.protocol.address import MAX_READERS, Address, Header
from stagewire.protocol.figures import Figures
from stagewire.streams.reader import StreamReader
from stagewire.streams.writer import StreamWriter
from stagewire.streams.writers import Writers

WIRE_ID_PATTERN = "^([-0-9a-f]{36})/((?!0{16})[01][0-9a-f]{15})\\Z"


def header_for(ttl: float | None, readers: int = 1, evictable: bool = False) -> Header | None:
    if ttl is None and type(readers) is int and readers == 1 and not evictable:
        return None
    if isinstance(readers, bool) or not hasattr(readers, "__index__"):
        raise TypeError(f"readers is how many gets and declines to wait for, not {readers!r:.80}")
    if not 1 <= (count := operator.index(readers)) <= MAX_READERS:
        raise ValueError(f"readers can be 1 to {MAX_READERS}, not {count}")
    own_ttl = None if ttl is None else max(0.0, seconds(ttl))
    return Header(own_ttl, readers=count, evictable=bool(evictable))


def parse_wire_id(text: str) -> tuple[str, int]:
    """Its pod's UID, and its presence lock."""
    if not (isinstance(text, str) and (found := re.fullmatch(WIRE_ID_PATTERN, text))):
        raise ValueError(f"sender is the `id` of another stage's wire, not {text!r:.80}")
    return found[1], int(found[2], 16)


class Operations:
    def __init__(self, client: core.Client) -> None:
        self.client = client
        self.writers = Writers(client)
        self.stage = ""  # once it is connected

    @property
    def id(self) -> str:
        return f"{self.client.welcome.uid}/{self.client.token:016x}"

    async def connect(self, io: Driver, timeout: float | None) -> None:
        await self._call(io, "connect", local.Ping(), timeout, local.Done)
        welcome = self.client.welcome
        self.stage = welcome.stage
        core.keep_grace_period(self.client.socket, welcome)

    async def put(
        self,
        io: Driver,
        stage: str,
        key: str,
        value: object,
        timeout: float | None,
        header: Header | None,
        in_place: bool,
        transfer: Transfer | None = None,
    ) -> None:
        """It waits for the calls on its key that were started before it.

        If a `discard` or a `fail` cancels it, it returns as if it had been put just before.
        """
        order, ticket = self.client.order, transfer or core.Ticket()
        try:
            name, limit = (core.stage_name(stage), user_key(key)), seconds(timeout)
            try:
                if transfer or order.join(name, ticket):  # a transfer joins when it is started
                    limit = await order.wait_for_turn(io, name, ticket, limit)
                address = Address("put", name[1])
                await core.send(
                    io, stage, address, value, limit, header, in_place=in_place, ticket=ticket
                )
            except (core.Cancelled, PoolFull):
                if ticket.commit():
                    raise
            finally:
                order.leave(name, ticket)
        except StagewireError as error:
            raise named(context_of("put", key, self.stage, stage), error) from None

    async def offer(
        self,
        io: Driver,
        stage: str,
        key: str,
        value: object,
        timeout: float | None,
        header: Header | None,
    ) -> None:
        try:
            address = Address("offer", user_key(key))
            await core.send(io, stage, address, value, seconds(timeout), header)
        except StagewireError as error:
            raise named(context_of("offer", key, self.stage, stage), error) from None

    async def receive(
        self,
        io: Driver,
        verb: str,
        stage: str,
        key: str | None,
        timeout: float | None,
        device: Any,
        into: object = None,
        sender: str | None = None,
        kind: Any = None,
        transfer: Transfer | None = None,
    ) -> Delivery:
        """A get or a take."""
        convert = None if kind is None else codec.converter(kind)
        pod, writer = ("", 0) if sender is None else parse_wire_id(sender)
        try:
            is_take = verb == "take"
            address = None if is_take else Address("put", user_key(key))
            limit = seconds(timeout)
            deadline = time.monotonic() + limit
            while True:
                delivery = await core.receive(
                    io,
                    stage,
                    address,
                    limit,
                    into=into,
                    device=device,
                    prefetch=is_take,
                    sender=pod,
                    writer=writer,
                    transfer=transfer,
                    convert=convert,
                )
                if not (delivery.header and delivery.header.is_empty):
                    return delivery
                limit = max(0.0, deadline - time.monotonic())
        except StagewireError as error:
            raise named(context_of(verb, key, stage, self.stage), error, stage) from None

    def start_put(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None,
        header: Header | None,
        in_place: bool,
    ) -> Transfer:
        transfer, limit = self._transfer("put", stage, key), seconds(timeout)

        async def put(io: Driver) -> None:
            await self.put(io, stage, key, value, limit, header, in_place, transfer)

        return self.client.transfers.start(put, transfer)

    def start_get(
        self,
        stage: str,
        key: str,
        timeout: float | None,
        device: Any,
        into: object,
        sender: str | None,
        kind: Any,
    ) -> Transfer:
        transfer, limit = self._transfer("get", stage, key), seconds(timeout)
        if sender is not None:
            parse_wire_id(sender)
        if kind is not None:
            codec.converter(kind)

        async def get(io: Driver) -> Any:
            receive = self.receive(
                io, "get", stage, key, limit, device, into, sender, kind, transfer
            )
            return (await receive).value

        return self.client.transfers.start(get, transfer)

    async def discard(self, io: Driver, stage: str, key: str) -> bool:
        context = context_of("discard", key, self.stage, stage)
        request = local.Discard(*_checked(context, stage, key))
        was_in_flight, answer = await self._withdraw(io, context, request, local.Discarded)
        return was_in_flight or bool(answer.found)

    async def fail(self, io: Driver, stage: str, key: str, reason: object) -> None:
        context = context_of("fail", key, self.stage, stage)
        said = core.brief(f"its sender says that it will not come: {core.brief(reason)}")
        request = local.Fail(*_checked(context, stage, key), said)
        await self._withdraw(io, context, request, local.Done)

    async def decline(self, io: Driver, stage: str, key: str, ttl: float | None) -> None:
        context = context_of("decline", key, stage, self.stage)
        request = local.Decline(*_checked(context, stage, key), max(0.0, seconds(ttl)))
        await self._call(io, context, request, core.DEFAULT_TIMEOUT, local.Done)

    async def empty(
        self, io: Driver, stage: str, shape: int | Sequence[int], dtype: Any, timeout: float | None
    ) -> Any:
        context = context_of("empty", None, self.stage, stage)
        try:
            lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
            if any(length < 0 for length in lengths):
                raise ValueError(f"the shape {lengths} has a negative length")
            library, dtype = await io.offload(_library_of, dtype)
        except (TypeError, ValueError, ImportError) as error:
            raise UnsupportedValue(f"{context}: {error}") from None
        size = min(library.size_of(dtype, lengths), sys.maxsize)  # too large either way
        try:
            engine = self.client.engine("sender", core.stage_name(stage))
            if engine and engine.device != "cpu" and not libraries.is_torch_dtype(dtype):
                raise UnsupportedValue(
                    f"this edge's pool is on {engine.device}; give a torch dtype"
                )
            block = await core.allocate(io, stage, size or 1, seconds(timeout))
        except StagewireError as error:
            raise named(context, error) from None
        if isinstance(block, memoryview):
            return library.view(block[:size], dtype, lengths)
        return block[:size].view(dtype).view(lengths)

    def open_stream(self, stage: str, key: str, timeout: float | None, merge: bool) -> StreamWriter:
        stage, key = _checked(context_of("open_stream", key, self.stage, stage), stage, key)
        return StreamWriter(
            self.writers, stage, Address("stream", key), seconds(timeout), merge=merge
        )

    def read_stream(self, stage: str, key: str, timeout: float | None) -> StreamReader:
        stage, key = _checked(context_of("read_stream", key, stage, self.stage), stage, key)
        return StreamReader(self.client, stage, Address("stream", key), seconds(timeout))

    async def report_load(self, io: Driver, queued: int, executing: int) -> None:
        if min(counts := (operator.index(queued), operator.index(executing))) < 0:
            raise ValueError(f"a load cannot be negative: queued {queued}, executing {executing}")
        await self._call(
            io, "report_load", local.Load("", *counts), core.DEFAULT_TIMEOUT, local.Done
        )

    async def figures(self, io: Driver, timeout: float | None) -> Figures:
        figures: Figures = await self._call(io, "figures", local.Inspect(), timeout, Figures)
        return figures

    async def close(self, io: Driver, timeout: float | None) -> list[str]:
        deadline = time.monotonic() + seconds(timeout)
        stuck = await self.writers.close(io, seconds(timeout))
        left = deadline - time.monotonic()
        for put in await self.client.transfers.wait(io, left, only_puts=True):
            stuck.append(
                f"{context_of('put', put.key, self.stage, put.stage)}: it is still in flight"
            )
        await self.client.close(io)
        return stuck

    def _transfer(self, verb: str, stage: str, key: str) -> Transfer:
        ends = (self.stage, stage) if verb == "put" else (stage, self.stage)
        return Transfer(*_checked(context_of(verb, key, *ends), stage, key), is_put=verb == "put")

    async def _withdraw(
        self, io: Driver, context: str, request: local.Discard | local.Fail, kind: Any
    ) -> tuple[bool, Any]:
        """Make the request in its turn. Returns whether that cancelled a put, and the answer."""
        order, name, ticket = self.client.order, (request.stage, request.key), core.Ticket()
        ticket.commit()
        was_in_flight = order.cancel_all(name)
        try:
            order.join(name, ticket)
            limit = await order.wait_for_turn(io, name, ticket, core.DEFAULT_TIMEOUT)
            return was_in_flight, await io.call(request, limit, kind)
        except StagewireError as error:
            raise named(context, error) from None
        finally:
            order.leave(name, ticket)

    async def _call(
        self, io: Driver, context: str, request: local.Request, timeout: float | None, kind: Any
    ) -> Any:
        try:
            return await io.call(request, seconds(timeout), kind)
        except StagewireError as error:
            raise named(context, error) from None


def _checked(context: str, stage: object, key: object) -> tuple[str, str]:
    try:
        return core.stage_name(stage), user_key(key)
    except StagewireError as error:
        raise named(context, error) from None


def _library_of(dtype: Any) -> tuple[Any, Any]:
    if libraries.is_torch_dtype(dtype):
        return libraries.torch(), libraries.torch().parse_dtype(str(dtype).removeprefix("torch."))
    return libraries.numpy(), libraries.numpy().plain_dtype(dtype)
