"""Serving the programs in this pod: each connection's calls, and their deadlines."""

import asyncio
import heapq
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from stagewire.agent.channel import Channel
from stagewire.agent.doorbell import DoorbellReader
from stagewire.agent.programs import Programs
from stagewire.agent.standalone import StandaloneController
from stagewire.errors import AgentUnavailable, PoolFull, ProtocolError
from stagewire.ledger.interfaces import Call, SharedPool
from stagewire.ledger.pod import Ledger
from stagewire.protocol import MAX_CALLS, MAX_CLIENTS, VERSION, local
from stagewire.protocol.figures import Figures
from stagewire.protocol.framing import frame
from stagewire.protocol.versions import mismatch

_RETRY_SECONDS = 0.001  # for a descriptor, while the socket is full
_SPARE_DEADLINES = 64  # or a connection with one call at a time would rebuild its heap for each
_TOO_MANY_CALLS = local.Failure.of(
    PoolFull, f"this wire has {MAX_CALLS:,} calls in progress; start fewer at once"
)


@dataclass(frozen=True)
class ServerContext:
    """What all connections from programs share."""

    ledger: Ledger
    doorbell: DoorbellReader
    welcome: local.Welcome
    drain: Callable[[], None]
    figures: Callable[[], Figures]
    standalone: StandaloneController | None
    programs: Programs


class ProgramChannel(Channel[local.FromProgram]):
    def __init__(self, context: ServerContext) -> None:
        super().__init__(local.FromProgram)
        self.wire = 0
        self._context = context
        self._ledger = context.ledger
        self._calls: dict[int, Call[Any]] = {}
        self._deadlines: list[tuple[float, int]] = []  # a heap, also of calls that have ended
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._tokens: deque[int] = deque(maxlen=512)  # of the latest leases, which may be in use
        self._leased_ahead = False

    def received(self, message: local.FromProgram) -> None:
        if isinstance(message, local.Hello):
            self.send(self._welcome(message))
            return
        (id_, request), context = message, self._context
        if isinstance(request, local.Cancel):
            if cancelled := self._calls.get(id_):
                self._ledger.cancel(cancelled)
            return
        if id_ in self._calls:
            raise ProtocolError("a program made two calls with one id")
        call = self._calls[id_] = Call(self, id_, request, time.monotonic())
        if not isinstance(request, local.Receive):
            context.doorbell.catch_up()
            if isinstance(request, local.Load):
                context.programs.reported(request)
        elif request.address is None:  # no ring can change what a call for an address asks for
            context.doorbell.catch_up()
            context.programs.asked(self.wire)
            self._leased_ahead |= request.capacity is not None
        if len(self._calls) > MAX_CALLS:
            call.answer(_TOO_MANY_CALLS)
        elif isinstance(request, local.LedgerRequest):
            self._ledger.handle(call)
        else:
            call.answer(self._serve(request))
        if not call.answered:
            self._keep_deadline(call, call.began)

    def reply(self, call: Call[Any], reply: local.Reply, shared: SharedPool | None) -> None:
        del self._calls[call.id]
        if isinstance(reply, local.Lease):
            self._tokens.append(reply.token)
            if reply.prefetched:
                self._leased_ahead = True
                self._tokens += (each.token for each in reply.prefetched)
        elif isinstance(reply, local.Piece):
            self._tokens.append(reply.token)
        elif isinstance(reply, local.Credits):
            self._leased_ahead = True
        if shared:
            self._send_shared(frame((call.id, reply)), shared)
        elif call.id:
            self.write(frame((call.id, reply)))

    def ended(self, reason: str) -> None:
        ledger = self._ledger
        self._context.programs.connections.discard(self)
        self._context.doorbell.catch_up()
        for call in reversed(list(self._calls.values())):  # so that none inherits another's turn
            ledger.cancel(call)
        if self._timer:
            self._timer.cancel()
        for token in list(self._tokens):
            ledger.leases.check(token)
        ledger.leases.expect_deaths()
        ledger.events.unsubscribe(self)
        if self._leased_ahead:
            ledger.recall_unused()

    def _welcome(self, hello: local.Hello) -> local.Welcome | local.Failure:
        programs = self._context.programs
        if hello.version != VERSION:
            programs.refused(hello.version)
            return local.Failure.of(AgentUnavailable, mismatch(hello.version, VERSION))
        if len(programs.connections) >= MAX_CLIENTS:
            reason = f"the agent has {MAX_CLIENTS:,} connections; make fewer wires at once"
            return local.Failure.of(AgentUnavailable, reason)
        programs.connected(self)
        self.wire = hello.wire
        return replace(self._context.welcome, stopping=self._ledger.draining)

    def _serve(self, request: local.AgentRequest) -> local.Reply:
        if isinstance(request, local.AddSender) and self._context.standalone:
            self._context.standalone.add_sender(request.host, request.port)
        if isinstance(request, local.Warn):
            self._context.programs.warn(request)
        if isinstance(request, local.AddSender | local.Warn | local.Ping):
            return local.Done()
        if isinstance(request, local.ListServers):
            return self._context.programs.list_servers(request)
        if isinstance(request, local.Drain):
            self._context.drain()
        return self._context.figures()

    def _send_shared(self, data: bytes, shared: SharedPool) -> None:
        if self.write_with_descriptor(data, shared.fileno()):
            shared.close()
        else:
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._send_shared, data, shared)

    def _keep_deadline(self, call: Call[Any], now: float) -> None:
        """One timer serves all calls, and the ledger may put a deadline off."""
        if call.deadline <= now:
            self._ledger.expire(call)
        if call.answered or call.deadline == math.inf:
            return
        if len(self._deadlines) > 2 * len(self._calls) + _SPARE_DEADLINES:
            self._deadlines = sorted((each.deadline, id_) for id_, each in self._calls.items())
        else:
            heapq.heappush(self._deadlines, (call.deadline, call.id))
        if call.deadline < self._timer_due:
            self._set_timer(call.deadline)

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due, delay = due, min(due - time.monotonic(), 1e6)
        self._timer = asyncio.get_running_loop().call_later(delay, self._timer_fired)

    def _timer_fired(self) -> None:
        self._timer_due, now = math.inf, time.monotonic()
        while self._deadlines and self._deadlines[0][0] <= now:
            if call := self._calls.get(heapq.heappop(self._deadlines)[1]):
                self._keep_deadline(call, now)
        if self._deadlines:
            self._set_timer(self._deadlines[0][0])
