"""Serving the programs in this pod."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from stagewire.agent.channel import Channel
from stagewire.agent.doorman import Doorman
from stagewire.agent.programs import Programs
from stagewire.agent.standalone import StandIn
from stagewire.errors import AgentUnavailable, ProtocolError
from stagewire.ledger.interfaces import Call
from stagewire.ledger.mail import Mailbox
from stagewire.ledger.pod import Ledger
from stagewire.protocol import MAX_CLIENTS, VERSION, local
from stagewire.protocol.figures import Figures
from stagewire.protocol.versions import mismatch


@dataclass(frozen=True)
class Desk:
    """What all client connections share."""

    ledger: Ledger
    doorman: Doorman
    welcome: local.Welcome
    drain: Callable[[], None]
    figures: Callable[[], Figures]
    stand_in: StandIn | None
    programs: Programs


class ClientChannel(Channel[local.Request]):
    def __init__(self, desk: Desk) -> None:
        super().__init__(local.Request)
        self._desk = desk
        self._call: Call | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._loans: deque[int] = deque(maxlen=256)  # the latest, which the client may still hold
        self._mailbox: tuple[int, Mailbox] | None = None
        self._lent_ahead = False
        self._loads: dict[str, local.Load] = {}

    def received(self, message: local.Request) -> None:
        call = self._call
        if call is None and type(message) is local.Receive and message.key is not None:
            self._begin(message, message.timeout)  # no ring can change what it asks of senders
            return
        if isinstance(message, local.NextPiece):
            if call and call.on_next_piece:  # else the call has ended, and the client will hear so
                call.on_next_piece()
            return
        if call:
            raise ProtocolError("a client made a second call on one connection")
        self._desk.doorman.catch_up()
        match message:
            case local.Receive():
                self._desk.programs.asked(self)
                self._begin(message, message.timeout)
            case local.Reserve() | local.Allocate() | local.AwaitRoom():
                self._begin(message, message.timeout)
            case local.Borrow() | local.Discard() | local.Abort() | local.Notify():
                self._begin(message, 0.0)
            case local.Hello(version):
                self.send(self._welcome(version))
            case _:
                self._serve(message)

    def _welcome(self, version: int) -> local.Reply:
        if version != VERSION:
            self._desk.programs.refused(version)
            return local.Failure.of(AgentUnavailable, mismatch(version, VERSION))
        if len(self._desk.programs.connections) >= MAX_CLIENTS:
            reason = f"the agent has {MAX_CLIENTS:,} connections; make fewer calls or wires at once"
            return local.Failure.of(AgentUnavailable, reason)
        self._desk.programs.connected(self)
        return replace(self._desk.welcome, stopping=self._desk.ledger.draining)

    def _serve(self, message: local.PodRequest) -> None:
        match message:
            case local.Listen():
                self._listen(message)
            case local.AwaitStir(seen, timeout):
                self._call = Call(self._reply, time.monotonic(), timeout)
                self._desk.ledger.await_stir(self._call, seen)
                self._keep_deadline()
            case local.Meet(host, port):
                if self._desk.stand_in:
                    self._desk.stand_in.meet(host, port)
                self.send(local.Noted())
            case local.Drain():
                self._desk.drain()
                self.send(self._desk.figures())
            case local.Inspect():
                self.send(self._desk.figures())
            case local.Trace(key):
                self.send(self._desk.ledger.trace(key))
            case local.Load(reporter):
                self._loads[reporter] = self._desk.ledger.loads[reporter] = message
                self._desk.programs.reported(message)
                self.send(local.Noted())

    def ended(self, reason: str) -> None:
        self._desk.programs.disconnected(self)
        self._desk.doorman.catch_up()
        if self._call:
            self._call.give_up()
        if self._timer:
            self._timer.cancel()
        for token in self._loans:
            self._desk.ledger.loans.recall(token)
        if self._mailbox and self._desk.ledger.mail.boxes.get(self._mailbox[0]) is self._mailbox[1]:
            del self._desk.ledger.mail.boxes[self._mailbox[0]]
        if self._lent_ahead:
            self._desk.ledger.recall_unused()
        for reporter, load in self._loads.items():
            if self._desk.ledger.loads.get(reporter) is load:
                del self._desk.ledger.loads[reporter]

    def _begin(self, request: local.EdgeRequest, timeout: float) -> None:
        self._call = Call(self._reply, time.monotonic(), timeout)
        self._desk.ledger.handle(self._call, request)
        self._keep_deadline()

    def _listen(self, request: local.Listen) -> None:
        if self._mailbox is None:
            box, news = self._desk.ledger.open_mailbox(request.writer)
            self._mailbox = request.writer, box
            self.send(news)
        else:
            self._call = Call(self._reply, time.monotonic(), request.timeout)
            self._mailbox[1].listen(self._call)
            self._keep_deadline()

    def _reply(self, reply: local.Reply) -> None:
        if self._call and (window := self._call.window):
            self.send_with_descriptor(reply, window.fileno())
            window.close()
        else:
            self.send(reply)
        if isinstance(reply, local.Loan):
            self._loans.append(reply.token)
            self._lent_ahead |= bool(reply.ahead)
        elif isinstance(reply, local.Credits):
            self._lent_ahead = True
        elif isinstance(reply, local.Piece):
            return
        self._call = None

    def _keep_deadline(self) -> None:
        """One timer serves call after call, and the ledger may move a deadline: so look again."""
        if self._call is None:
            return
        deadline = self._call.deadline
        if (left := deadline - time.monotonic()) <= 0:
            self._call.give_up()
        elif deadline < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = deadline
            self._timer = asyncio.get_running_loop().call_later(left, self._timer_fired)

    def _timer_fired(self) -> None:
        self._timer_due = math.inf
        self._keep_deadline()
