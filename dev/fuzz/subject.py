"""A pod's ledger with payloads in every state, and no sockets."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from dev.fuzz.draws import UIDS
from stagewire.ledger.interfaces import Call, Fetch, Outcome, SharedPool, Time
from stagewire.ledger.pod import Ledger
from stagewire.pool.layout import EdgeEnd, lay_out, pool_size
from stagewire.pool.records import Slot
from stagewire.pool.states import READY
from stagewire.protocol import Message, local, peer
from stagewire.protocol.address import Address, Header
from stagewire.protocol.control import Outbound, Routes, Sender
from stagewire.protocol.framing import frame

EDGES = EdgeEnd("receiver", "a", 1 << 19, 2), EdgeEnd("sender", "b", 1 << 19, 2)
ROUTES = Routes({"a": (Sender(UIDS[0], "a", "", 1, 1 << 20),)}, {"b": Outbound(300, (UIDS[1],))})
ROUTES_TO_NOBODY = Routes({}, {"b": Outbound(300, ())})
LAYOUTS = lay_out(EDGES)
TABLE = LAYOUTS[0].lane - LAYOUTS[0].records
PUT_K, PUT_B = Address("put", "k"), Address("put", "b")
_POOL = memoryview(bytearray(pool_size(EDGES)))  # one for all, as a fresh one costs more than a run


class Subject:
    """It is also both its links, and its program's connection."""

    wire = 0

    def __init__(self, fresh: bool = True) -> None:
        self.pool, self.now = _POOL, 0.0
        self.calls: list[Call[Any]] = []
        self._replies: dict[Call[Any], local.Reply] = {}
        self._timers: list[Callable[[], object]] = []
        self._fetches: dict[Fetch, Outcome] = {}
        if fresh:
            for layout in LAYOUTS:
                _POOL[layout.records : layout.records + TABLE] = bytes(TABLE)
        time = Time(
            lambda: self.now, lambda _, then, *args: self._timers.append(partial(then, *args))
        )
        tokens = itertools.count(1 if fresh else 100)
        self.ledger = Ledger(_POOL, EDGES, lambda *_: False, tokens, time)
        self.ledger.assign(ROUTES)
        self.inbox, self.outbox = self.ledger.inboxes["a"], self.ledger.outboxes["b"]
        self.inbox.link_up(UIDS[0], self)
        self.outbox.link_up(UIDS[1], self)
        self.outbox.receive(UIDS[1], peer.Holding([]))

    def fill(self) -> None:
        buffer = self._lease(local.Allocate("b", 4096))
        span = local.Span(buffer.token, buffer.offset, 4096)
        for request in (
            local.Reserve("b", PUT_K, 64, 64, spans=(span,)),
            local.Reserve("b", Address("offer", "a"), 70_000, 70_000),
            local.Reserve("b", PUT_B, 64, 64, Header(readers=2, evictable=True)),
        ):
            lease = self._lease(request)
            Slot(self.pool, lease.slot).state = READY
            self.ledger.leases.check(lease.token)
        self.call(local.AskCredits("b", 128, 2))
        self.outbox.receive(UIDS[1], peer.Want(PUT_B, 1))
        for wanted in (PUT_K, PUT_B, None):
            self.call(local.Receive("a", wanted, timeout=5))
        self.inbox.receive(UIDS[0], peer.Claim(1, PUT_B, 100_000))

    def call(self, request: local.LedgerRequest) -> Call[Any]:
        self.calls.append(call := Call(self, len(self.calls), request, self.now))
        self.ledger.handle(call)
        return call

    def pass_time(self, seconds: float) -> None:
        self.now += seconds
        timers, self._timers = self._timers, []
        for then in timers:
            then()
        for fetch in list(self._fetches):
            self.inbox.fetch_ended(fetch, self._fetches.pop(fetch))
        for call in self.calls:
            if not call.answered and call.deadline <= self.now:
                self.ledger.expire(call)
        self.ledger.tick()
        frame(self.ledger.figures())

    def require_recovery(self) -> None:
        """Once its peers and its calls are gone, nothing may be left."""
        self.inbox.link_down(UIDS[0])
        self._fetches = dict.fromkeys(self._fetches, Outcome.BROKEN)
        self.ledger.assign(ROUTES_TO_NOBODY)
        for call in self.calls:
            self.ledger.cancel(call)
        for _ in range(4):
            self.pass_time(1000)
        figures = self.ledger.figures()
        assert not figures.inbound["a"].records + figures.outbound["b"].records, figures

    def reply(self, call: Call[Any], reply: local.Reply, shared: SharedPool | None) -> None:
        assert call not in self._replies, "a call was answered twice"
        frame(reply)
        self._replies[call] = reply

    def send(self, message: Message) -> None:
        frame(message)

    def fetch(self, fetch: Fetch) -> None:
        self._fetches[fetch] = Outcome.DONE

    def abort(self, fetch: Fetch) -> None:
        if fetch in self._fetches:
            self._fetches[fetch] = Outcome.BROKEN

    def share(self, fetch: Fetch) -> None:
        self._timers.append(partial(self.inbox.share_ended, fetch, None))

    def _lease(self, request: local.Reserve | local.Allocate) -> local.Lease:
        lease = self._replies[self.call(request)]
        assert isinstance(lease, local.Lease)
        return lease
