"""What all of one wire's connections and operations share."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from stagewire.core.forks import reset_after_fork
from stagewire.core.mapping import Mapping
from stagewire.core.presence import new_token
from stagewire.errors import ProtocolError
from stagewire.protocol import VERSION
from stagewire.protocol.local import Failure, FromAgent, Hello, Welcome
from stagewire.protocol.versions import with_current_advice

if TYPE_CHECKING:
    from stagewire.core.connection import Connection
    from stagewire.core.event_loop import LoopDriver
    from stagewire.core.opening import InboundEdge
    from stagewire.core.sending import OutboundEdge


class Session:
    welcome: Welcome  # these two as of the latest connection
    pool: Mapping

    def __init__(self, socket: Path, rank: int) -> None:
        self.socket, self.rank = socket, rank
        self.closed = threading.Event()
        self.connections: set[Connection] = set()
        self._begin()
        reset_after_fork(self)

    def hello(self) -> Hello:
        return Hello(VERSION, self.token)

    def welcome_in(self, answer: FromAgent) -> Welcome:
        """Raises the agent's refusal, if that is what answered `hello`."""
        if isinstance(answer, Failure):
            raise Failure(answer.kind, with_current_advice(answer.reason)).error()
        if not isinstance(answer, Welcome):
            raise ProtocolError("the agent did not answer the opening of a connection")
        return answer

    def attach(self, welcome: Welcome, pool: Mapping) -> None:
        self.welcome, self.pool = welcome, pool
        for token in self._presences.copy():
            pool.show_presence(token)

    def add_presence(self) -> int:
        self._presences.add(token := new_token())
        if hasattr(self, "pool"):
            self.pool.show_presence(token)
        return token

    def end_presence(self, token: int) -> None:
        self._presences.discard(token)
        if hasattr(self, "pool"):
            self.pool.end_presence(token)

    def close(self) -> None:
        """Ends every call in progress. A finalizer may call it."""
        self.closed.set()
        for connection in self.connections.copy():
            connection.interrupt()
        for token in self._presences.copy():
            self.end_presence(token)
        self.outbound.clear()
        self.inbound.clear()

    def after_fork(self) -> None:
        was_closed, self.closed = self.closed.is_set(), threading.Event()
        if was_closed:
            self.closed.set()
        while self.connections:
            self.connections.pop().forget()
        self._begin()

    def _begin(self) -> None:
        self.token = new_token()  # the wire's own presence
        self.outbound: dict[str, OutboundEdge] = {}
        self.inbound: dict[str, InboundEdge] = {}
        self.idle: list[Connection] = []  # the blocking driver's
        self.loop_drivers: dict[object, LoopDriver] = {}  # by loop
        self._presences = {self.token}
