"""Receiving a Caller's replies, on the progress thread, whether or not the program reads them.

So a program that is stuck in `submit` never holds up the stage that would make room for it.
"""

from __future__ import annotations

import logging
import math
import time
from functools import partial
from typing import TYPE_CHECKING, TypeGuard

from stagewire import core
from stagewire.core import Client, Delivery, Driver
from stagewire.errors import (
    AgentUnavailable,
    PayloadLost,
    RequestFailed,
    StagewireError,
    StreamAborted,
    UnknownEdge,
)
from stagewire.protocol import local, notices, reasons
from stagewire.stage.calling.attempts import Attempt, InFlightRequest
from stagewire.stage.notes import Note, decode_note
from stagewire.streams.reader import StreamReader

if TYPE_CHECKING:
    from stagewire.stage.calling.in_flight import InFlight

log = logging.getLogger("stagewire")

_AT_ONCE = local.Capacity(64)
_RETRY_SECONDS = 0.25
_POLL_SECONDS = 0.02
_DROPPED_SECONDS = 2.0  # how long results may go on coming for a call that nobody has kept
_ENDED = "the request has ended"


class ReplyReceiver:
    """For one of the Caller's sources."""

    def __init__(self, client: Client, in_flight: InFlight, source: str) -> None:
        self._client, self._in_flight, self._source = client, in_flight, source

    async def run(self, io: Driver) -> None:
        """Until it is cancelled, or the wire is closed."""
        receiver = core.BatchReceiver(io, self._source, self._in_flight.reply_to.queue, hold=False)
        while True:
            try:
                self._accept_all(await receiver.receive(_AT_ONCE))
                continue
            except StagewireError as error:
                if error.address:
                    self._lose_reply(error)
                    continue
                if isinstance(error, (UnknownEdge, AgentUnavailable)):
                    for request in self._in_flight.requests:
                        self._in_flight.end(request, self._named(request, error))
            except Exception as error:
                log.exception("replies could not be received")
                for request in self._in_flight.requests:
                    self._in_flight.end(request, error)
            if self._client.is_closed:
                self._in_flight.stop()
            await io.sleep(_RETRY_SECONDS)

    def _accept_all(self, found: list[Delivery | StagewireError]) -> None:
        for each in found:
            if isinstance(each, StagewireError):
                self._lose_reply(each)
            elif each.header:
                self._accept(each)

    def _accept(self, delivery: Delivery) -> None:
        request, header = self._in_flight.find(delivery.address.request), delivery.header
        if header and header.batch:
            reader = StreamReader(self._client, self._source, delivery.address, math.inf)
            reader.accept(delivery)
            if request:
                attempt, stream = request.attempt, header.batch.stream
                attempt.readers[stream] = reader
                read = partial(self._read_stream, request, attempt, stream, delivery.clock_offset)
                attempt.tasks.append(self._client.spawn(read))
            if not request or request.results.ended:
                reader.abort(_ENDED)
        elif header and request:
            attempt = request.attempt
            try:
                note = _read_note(header.note, delivery.clock_offset)
                request.results.progressed(note.progress)
                if not note.failure and (reply := attempt.replies.begin(self._source, note, True)):
                    values = [] if note.empty else [delivery.value]
                    attempt.replies.add(reply, values, delivery.size, note, is_last=True)
                self._after_reply(request, attempt, note)
            except StagewireError as error:
                self._in_flight.end(request, error)

    async def _read_stream(
        self, request: InFlightRequest, attempt: Attempt, stream: int, offset: float, io: Driver
    ) -> None:
        """A repeat is read too: aborting it would fail its handler's other outputs."""
        reader = attempt.readers[stream]
        try:
            await reader.fetch(io, math.inf)
            reply = attempt.replies.begin(self._source, decode_note(reader.note), is_whole=False)
            while request.attempt is attempt:
                chunks, note = list(reader.chunks), _read_note(reader.note, offset)
                reader.chunks.clear()
                if reply:
                    request.results.progressed(note.progress)
                    attempt.replies.add(reply, chunks, reader.size, note, reader.ended)
                    self._after_reply(request, attempt, note)
                chunks.clear()
                if reader.ended:
                    break
                while request.results.is_full:
                    await io.sleep(_POLL_SECONDS)
                await reader.fetch(io, math.inf)
        except Exception as error:  # noqa: BLE001  (the call raises it)
            if reasons.LATE_WORK in str(error):  # the reply of its join says so too
                pass
            elif _is_loss(error):
                self._in_flight.lose(attempt.origin.token, error, died_in=self._source)
            elif request.attempt is attempt:
                self._in_flight.end(request, error)
        finally:
            del attempt.readers[stream]

    def _after_reply(self, request: InFlightRequest, attempt: Attempt, note: Note) -> None:
        in_flight, failure, dropped_at = self._in_flight, note.failure, request.results.dropped_at
        for cutoff in attempt.replies.take_late_work():
            events = self._client.events
            stages = tuple({stage for _, stage in events.topology.edges})
            late = notices.LateWork(request.id, attempt.origin.token, cutoff, stages)
            events.tell(local.Relay(late))
        if failure and (
            reasons.LATE_WORK in failure.message or attempt.replies.is_late(note.branch)
        ):
            pass
        elif failure and failure.is_lost:
            in_flight.lose(attempt.origin.token, failure.error(request.id), died_in=failure.stage)
        elif failure:
            in_flight.end(request, failure.error(request.id))
        elif attempt.replies.is_complete:
            in_flight.end(request, None)
        elif dropped_at and time.monotonic() > dropped_at + _DROPPED_SECONDS:
            log.warning(
                "cancelled request %r, which streams to a call that was dropped", request.id
            )
            in_flight.cancel(request, "its call was dropped unread")

    def _lose_reply(self, error: StagewireError) -> None:
        address, in_flight = error.address, self._in_flight
        if address is None:
            raise error
        if (request := in_flight.find(address.request)) is None:  # or it would be sent for ever
            notice = notices.RequestCancel(address.key, address.request, _ENDED)
            self._client.events.tell(local.Notify(self._source, notice, upstream=True))
        elif _is_loss(error):
            in_flight.lose(address.request, self._named(request, error))
        else:
            in_flight.end(request, self._named(request, error))

    def _named(self, request: InFlightRequest, error: StagewireError) -> StagewireError:
        here = self._client.welcome.stage
        return core.named(core.context_of("request", request.id, self._source, here), error)


def _is_loss(error: Exception) -> TypeGuard[StagewireError]:
    return isinstance(error, (StreamAborted, PayloadLost)) and not isinstance(error, RequestFailed)


def _read_note(data: bytes, clock_offset: float) -> Note:
    note = decode_note(data)
    note.sent += clock_offset
    return note
