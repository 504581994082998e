"""Serving the programs in this pod."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from stagewire.agent.channel import Channel
from stagewire.errors import AgentUnavailable, ProtocolError
from stagewire.ledger.pod import Ledger
from stagewire.ledger.ports import Call
from stagewire.protocol import VERSION, local
from stagewire.shared.bell import Bell


@dataclass(frozen=True)
class Desk:
    """What all client connections share."""

    ledger: Ledger
    bell: Bell
    welcome: local.Welcome
    drain: Callable[[], None]

    def answer_bell(self) -> None:
        for token in self.bell.rings():
            self.ledger.loans.recall(token)


class ClientChannel(Channel[local.Request]):
    def __init__(self, desk: Desk) -> None:
        super().__init__(local.Request)
        self._desk = desk
        self._call: Call | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._last_loan: int | None = None

    def received(self, message: local.Request) -> None:
        call = self._call
        if isinstance(message, local.NextPiece):
            if call and call.on_next_piece:  # else the call has ended, and the client will hear so
                call.on_next_piece()
            return
        if call:
            raise ProtocolError("a client made a second call on one connection")
        self._desk.answer_bell()  # so this call sees whatever any client did before it
        match message:
            case local.Hello(version):
                self.send(self._desk.welcome if version == VERSION else _mismatch(version))
            case local.Drain():
                self._desk.drain()
                self.send(self._desk.ledger.figures())
            case local.Inspect():
                self.send(self._desk.ledger.figures())
            case _:
                timeout = 0.0 if isinstance(message, local.Discard) else message.timeout
                self._call = call = Call(self._reply, time.monotonic(), timeout)
                self._desk.ledger.handle(call, message)
                self._keep_deadline(call)

    def ended(self, reason: str) -> None:
        if self._call:
            self._call.give_up()
        if self._last_loan is not None:
            self._desk.ledger.loans.recall(self._last_loan)

    def _reply(self, reply: local.Reply) -> None:
        self.send(reply)
        if isinstance(reply, local.Loan):
            self._last_loan = reply.token
        if not isinstance(reply, local.Piece):
            self._call = None
            if self._timer:
                self._timer.cancel()

    def _keep_deadline(self, call: Call) -> None:
        """The ledger may move a deadline, so look again whenever it comes."""
        if call.answered or call.deadline == math.inf:
            return
        left = call.deadline - time.monotonic()
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._keep_deadline, call)
        else:
            call.give_up()


def _mismatch(version: int) -> local.Failure:
    older = "the stagewire package in the stage's image" if version < VERSION else "the operator"
    reason = f"the client speaks protocol {version} and the agent {VERSION}; upgrade {older}"
    return local.Failure.of(AgentUnavailable, reason)
