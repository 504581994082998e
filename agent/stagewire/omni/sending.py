"""How a connector's puts wait for room.

One thread puts the chunks of all requests, in the order in which they were made. If it waited on an
edge that is full of chunks for requests that the next stage has not started, the requests that it
has started would get no more, and neither stage would move again.

So a chunk that no receiver has asked for is put only while half of the edge stays free. Otherwise
it waits in this process, behind the earlier chunks of its own request and of no other.
"""

from __future__ import annotations

import functools
import logging
import multiprocessing.util
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from stagewire import codec
from stagewire.core import Driver, run
from stagewire.errors import AgentUnavailable, PoolFull, StagewireError
from stagewire.omni.settings import ConnectorSettings
from stagewire.protocol.address import Header
from stagewire.protocol.local import AskRequest, RequestState
from stagewire.wire import Wire

log = logging.getLogger(__name__)

_ASK_SECONDS = 30.0  # the agent may be restarting
_REPORT_SECONDS, _RETRY_SECONDS = 2.0, 0.1
_MOST_FAILED = 1024


@dataclass(eq=False, slots=True)
class Put:
    stage: str
    key: str
    value: object
    size: int
    request: int  # its token
    in_place: bool = False
    is_withdrawn: bool = False
    live_at: float = 0.0  # when its request was last known to be


class Sender:
    def __init__(
        self, wire: Wire, settings: ConnectorSettings, on_error: Callable[[Exception], None]
    ) -> None:
        self._wire, self._settings, self._on_error = wire, settings, on_error
        welcome = wire.client.welcome
        self._budgets = {
            end.stage: end.engine_budget // welcome.place.ranks or end.budget
            for end in welcome.edges
            if end.role == "sender"
        }
        self._may_have_head = True
        self._changed = threading.Condition()
        self._waiting: dict[tuple[str, int], deque[Put]] = {}  # by stage and request
        self._failed = deque[int](maxlen=_MOST_FAILED)  # requests that have lost a chunk
        self._at_exit: multiprocessing.util.Finalize | None = None

    def put(self, put: Put) -> None:
        """Returns once it is in the pool, or its request has ended."""
        run(self._put(self._wire.client.blocking, put, Header(request=put.request)))

    def put_chunk(self, put: Put) -> None:
        """The same, except that a live request's chunk may be kept to be put later."""
        if not self._settings.waits_while_live or put.size > self._budgets.get(put.stage, 0):
            return self.put(put)
        if put.request in self._failed:
            raise StagewireError(f"put of {put.key!r}: an earlier chunk of its request was lost")
        if (put.stage, put.request) in self._waiting:
            return self._defer(put)
        io = self._wire.client.blocking
        try:
            return run(self._attempt(io, put, _yielding(put), timeout=0.0))
        except PoolFull:
            if self._waiting or self._is_live(put):
                return self._defer(put)
        except StagewireError:
            pass  # it may only need more time
        return self.put(put)

    def withdraw(self, stage: str, key: str) -> None:
        with self._changed:
            for put in (put for puts in self._waiting.values() for put in puts):
                put.is_withdrawn |= (put.stage, put.key) == (stage, key)
        self._wire.discard(stage, key)

    def flush(self) -> None:
        """Wait up to `drain_timeout` for the chunks that have been kept, and log what is left."""
        with self._changed:
            if self._at_exit:
                self._at_exit.cancel()
            if not self._changed.wait_for(lambda: not self._waiting, self._settings.drain_timeout):
                keys = [put.key for puts in self._waiting.values() for put in puts]
                log.error("stopping with %d chunks unsent, such as %r", len(keys), keys[0])

    def _is_live(self, put: Put) -> bool:
        """A new request is unknown until the head's next report, if there is a head."""
        io, deadline = self._wire.client.blocking, time.monotonic() + _REPORT_SECONDS
        while (state := run(self._state_of(io, put))) == "unknown":
            if not self._may_have_head or time.monotonic() >= deadline:
                break
            time.sleep(_RETRY_SECONDS)
        self._may_have_head = state != "unknown"
        return state == "live"

    def _defer(self, put: Put) -> None:
        put.value, put.in_place = codec.snapshot(put.value), False
        with self._changed:
            puts = self._waiting.setdefault((put.stage, put.request), deque())
            puts.append(put)
            if len(puts) == 1:
                self._wire.client.spawn(functools.partial(self._put_each, puts))
            # Unlike atexit, this also runs in the children of multiprocessing.
            self._at_exit = self._at_exit or multiprocessing.util.Finalize(
                None, self.flush, exitpriority=1
            )

    async def _put_each(self, puts: deque[Put], io: Driver) -> None:
        while True:
            put, is_wanted = puts[0], False
            try:
                is_wanted = await self._put_kept(io, put)
            except Exception as error:  # noqa: BLE001 - nobody awaits this
                self._failed.append(put.request)
                self._on_error(error)
            with self._changed:
                puts.popleft()
                if not (puts and is_wanted):
                    del self._waiting[put.stage, put.request]
                    return self._changed.notify_all()

    async def _put_kept(self, io: Driver, put: Put) -> bool:
        """Its caller takes it for sent, so it outlasts a restart, or a gap in the reports."""
        put.live_at = time.monotonic()
        while True:
            try:
                return await self._put(io, put, _yielding(put))
            except (AgentUnavailable, PoolFull):
                is_forgotten = time.monotonic() >= put.live_at + self._settings.ttl
                if is_forgotten or self._wire.client.is_closed:
                    raise
            await io.sleep(_RETRY_SECONDS)

    async def _put(self, io: Driver, put: Put, header: Header) -> bool:
        """Try again after each `put_timeout`, while its request is live. False if it has ended."""
        timeout = self._settings.put_timeout
        while not put.is_withdrawn:
            began = time.monotonic()
            try:
                await self._attempt(io, put, header, timeout)
                break
            except PoolFull:
                has_waited = time.monotonic() - began > timeout / 2  # not if it can never fit
                if (state := await self._state_of(io, put)) == "ended":
                    return False
                if not (has_waited and self._settings.waits_while_live and state == "live"):
                    raise
                put.live_at = time.monotonic()
        return True

    async def _attempt(self, io: Driver, put: Put, header: Header, timeout: float) -> None:
        operations = self._wire.operations
        await operations.put(io, put.stage, put.key, put.value, timeout, header, put.in_place)

    async def _state_of(self, io: Driver, put: Put) -> str:
        answer: RequestState = await io.call(AskRequest(put.request), _ASK_SECONDS, RequestState)
        return answer.state


def _yielding(put: Put) -> Header:
    return Header(request=put.request, yields_to_streams=True)
