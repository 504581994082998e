"""A pod's ledger with payloads in every state, and no sockets."""

import itertools
from collections.abc import Callable

from dev.fuzz.draws import UIDS
from stagewire.ledger.interfaces import Abort, Call, Outcome, Time, Window
from stagewire.ledger.pod import Ledger
from stagewire.pool.layout import EdgeEnd, lay_out, pool_size
from stagewire.pool.records import Slot, State
from stagewire.protocol import Message, local, peer
from stagewire.protocol.control import Outbound, Routes, Sender
from stagewire.protocol.framing import frame

EDGES = EdgeEnd("receiver", "a", 1 << 19, 2), EdgeEnd("sender", "b", 1 << 19, 2)
ROUTES = Routes({"a": (Sender(UIDS[0], "a", "", 1, 1 << 20),)}, {"b": Outbound(300, (UIDS[1],))})
ROUTES_TO_NOBODY = Routes({}, {"b": Outbound(300, ())})
LAYOUTS = lay_out(EDGES)
TABLE = LAYOUTS[0].lane - LAYOUTS[0].records
_POOL = memoryview(bytearray(pool_size(EDGES)))  # one for all, as a fresh one costs more than a run


class Subject:
    """It is also both its links."""

    def __init__(self, fresh: bool = True) -> None:
        self.pool, self.now = _POOL, 0.0
        self.calls: list[Call] = []
        self._pending: list[Callable[[], None]] = []
        if fresh:
            for layout in LAYOUTS:
                _POOL[layout.records : layout.records + TABLE] = bytes(TABLE)
        time = Time(lambda: self.now, lambda _, then: self._pending.append(then))
        self.ledger = Ledger(
            _POOL, EDGES, lambda *_: False, itertools.count(1 + 99 * (not fresh)), time
        )
        self.ledger.assign(ROUTES)
        self.inbox, self.outbox = self.ledger.inboxes["a"], self.ledger.outboxes["b"]
        self.inbox.link_up(UIDS[0], self)
        self.outbox.link_up(UIDS[1], self)

    def fill(self) -> None:
        buffer = self.call(local.Allocate("b", 4096, 0))[0]
        assert isinstance(buffer, local.Loan)
        span = local.Span(buffer.token, buffer.offset, 4096)
        for key, offered, size, spans in (
            ("k", False, 64, [span]),
            ("a", True, 70_000, []),
            ("b", False, 64, []),
        ):
            loan = self.call(local.Reserve("b", key, offered, size, size, 0, spans))[0]
            assert isinstance(loan, local.Loan)
            Slot(self.pool, loan.slot).state = State.READY
            self.ledger.loans.recall(loan.token)
        self.call(local.Borrow("b", 128, 2))
        self.outbox.receive(UIDS[1], peer.Want("b", 1))
        for wanted in ("k", "b", None):
            self.call(local.Receive("a", wanted, 5))
        self.inbox.receive(UIDS[0], peer.Claim(1, "b", 100_000))

    def call(self, request: local.EdgeRequest) -> list[local.Reply]:
        replies: list[local.Reply] = []
        self.calls.append(call := Call(replies.append, self.now, getattr(request, "timeout", 0)))
        self.ledger.handle(call, request)
        return replies

    def pass_time(self, seconds: float) -> None:
        self.now += seconds
        pending, self._pending = self._pending, []
        for then in pending:
            then()
        self.ledger.tick()
        frame(self.ledger.figures())

    def require_recovery(self) -> None:
        """Once its peers and its calls are gone, nothing may be left."""
        self.inbox.link_down(UIDS[0])
        self.ledger.assign(ROUTES_TO_NOBODY)
        for call in self.calls:
            call.give_up()
        for _ in range(4):
            self.pass_time(1e6)
        figures = self.ledger.figures()
        assert not figures.inbound["a"].records + figures.outbound["b"].records, figures

    def send(self, message: Message) -> None:
        frame(message)

    def fetch(
        self, id_: int, start: int, into: memoryview, done: Callable[[Outcome], None]
    ) -> Abort:
        outcome = [Outcome.DONE]
        self._pending.append(lambda: done(outcome[-1]))
        return lambda: outcome.append(Outcome.BROKEN)

    def share(self, id_: int, done: Callable[[Window | None], None]) -> None:
        self._pending.append(lambda: done(None))
