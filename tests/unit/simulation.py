"""Ledgers joined by queues, on virtual time, with clients that act one step at a time.

Nothing happens until a test runs it, so a test can put a crash between any two events.
"""

import itertools
import uuid
from collections import deque

from stagewire.ledger.pod import Ledger
from stagewire.ledger.ports import Call, Outcome
from stagewire.pool.layout import EdgeEnd, pool_size
from stagewire.pool.records import Slot, State
from stagewire.pool.tokens import Hold
from stagewire.protocol import local
from stagewire.protocol.control import Outbound, Routes, Sender


class Pod:
    def __init__(self, world, edge):
        self.world = world
        self.uid = str(uuid.UUID(int=next(world.tokens)))
        self.edge = edge
        self.pool = memoryview(bytearray(pool_size([edge])))
        self.locks = set()
        self.bell = deque()
        self.clients = []
        self.start()

    def start(self):
        held = lambda *lock: lock in self.locks  # noqa: E731
        self.ledger = Ledger(
            self.pool, (self.edge,), held, self.world.tokens, lambda: self.world.now
        )
        (self.box,) = (*self.ledger.outboxes.values(), *self.ledger.inboxes.values())

    def answer_bell(self):
        while self.bell:
            self.ledger.loans.recall(self.bell.popleft())

    def let_go(self, token, hold):
        self.locks.discard((token, hold))
        self.bell.append(token)


class Client:
    """One call, as `client.transfers` makes it."""

    def __init__(self, pod, script):
        self.pod = pod
        self.result = None
        self.call = self.loan = None
        self.replies = deque()
        self.held = set()
        self._script = script(self)
        pod.clients.append(self)

    def step(self):
        if next(self._script, "done") == "done":
            self.pod.clients.remove(self)

    def die(self):
        self.pod.clients.remove(self)
        self.pod.locks -= self.held
        if self.call:
            self.call.give_up()
        self.pod.ledger.loans.recall(self.loan.token if self.loan else 0)

    def ask(self, request):
        if isinstance(request, local.NextPiece):
            if self.call and self.call.on_next_piece:
                self.call.on_next_piece()
        else:
            self.replies.clear()
            self.pod.answer_bell()
            self.call = Call(self.replies.append, self.pod.world.now, request.timeout)
            self.pod.ledger.handle(self.call, request)
            self.keep_deadline()
        yield
        while not self.replies:
            yield
        return self.replies.popleft()

    def keep_deadline(self):
        if self.call and self.call.deadline <= self.pod.world.now:
            self.call.give_up()

    def lock(self, loan):
        self.loan = loan
        self.held.add((loan.token, Hold.RECORD))
        self.pod.locks |= self.held
        if Slot(self.pod.pool, loan.slot).is_lent(loan.token):
            return True
        self.pod.let_go(loan.token, Hold.RECORD)
        return False

    def commit(self, loan, state):
        Slot(self.pod.pool, loan.slot).state = state
        self.pod.let_go(loan.token, Hold.RECORD)


class Link:
    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver
        self.up, self.down, self.fetches = deque(), deque(), []
        sender.box.link_up(receiver.uid, _End(self.down))
        receiver.box.link_up(sender.uid, self)

    def send(self, message):
        self.up.append(message)

    def fetch(self, id_, start, into, done):
        self.fetches.append(fetch := _Fetch(self, id_, start, into, done))
        return fetch.abort

    def events(self):
        sender, receiver = self.sender, self.receiver
        if self.up:
            yield lambda: sender.box.receive(receiver.uid, self.up.popleft())
        if self.down:
            yield lambda: receiver.box.receive(sender.uid, self.down.popleft())
        yield from (fetch.step for fetch in self.fetches)


class _End:
    def __init__(self, queue):
        self.send = queue.append


class _Fetch:
    """Opens the read, copies the bytes, and reports, as three events."""

    def __init__(self, link, id_, start, into, done):
        self.link, self.request, self.into, self.done = link, (id_, start, len(into)), into, done
        self.read = self.outcome = None

    def abort(self):
        self.outcome = Outcome.BROKEN

    def step(self):
        if self.outcome:
            self.link.fetches.remove(self)
            self.release()
            self.done(self.outcome)
        elif self.read:
            self.into[:] = b"".join(self.read.parts)
            self.outcome = Outcome.DONE
        else:
            self.read = self.link.sender.box.read(self.link.receiver.uid, *self.request)
            self.outcome = None if self.read else Outcome.GONE

    def release(self):
        if self.read:
            self.read.release()
            self.read = None


class World:
    def __init__(self, senders=1, receivers=1, budget=1 << 20, ttl=1e9):
        self.now = 0.0
        self.ttl = ttl
        self.tokens = itertools.count(1)
        self.senders = [Pod(self, EdgeEnd("sender", "b", budget, 4)) for _ in range(senders)]
        self.receivers = [Pod(self, EdgeEnd("receiver", "a", budget, 4)) for _ in range(receivers)]
        self.links = []
        self.views = []  # (pod, token, memory, the bytes that it had)
        self.sent, self.received = [], []
        self.assign()
        self.connect()

    @property
    def pods(self):
        return self.senders + self.receivers

    def assign(self):
        senders = tuple(Sender(pod.uid, "pod", "", 0, pod.edge.capacity) for pod in self.senders)
        outbound = Outbound(self.ttl, tuple(pod.uid for pod in self.receivers))
        for pod in self.pods:
            pod.ledger.assign(Routes({"a": senders}, {"b": outbound}))

    def connect(self):
        linked = {(link.sender, link.receiver) for link in self.links}
        pairs = itertools.product(self.senders, self.receivers)
        self.links += [Link(*pair) for pair in pairs if pair not in linked]

    def cut(self, link, dead=None):
        self.links.remove(link)
        if link.sender is not dead:
            link.sender.box.link_down(link.receiver.uid)
        if link.receiver is not dead:
            link.receiver.box.link_down(link.sender.uid)
        for fetch in list(link.fetches):
            if link.sender is not dead:
                fetch.release()
            if link.receiver is not dead:
                fetch.done(Outcome.BROKEN)

    def restart(self, pod):
        self._cut_off(pod)
        for client in pod.clients:
            client.call = None
            client.replies.append(local.Again())
        pod.start()
        self.assign()

    def destroy(self, pod):
        (self.senders if pod in self.senders else self.receivers).remove(pod)
        self._cut_off(pod)
        self.assign()

    def _cut_off(self, pod):
        for link in [link for link in self.links if pod in (link.sender, link.receiver)]:
            self.cut(link, dead=pod)

    def tick(self, seconds):
        self.now += seconds
        for pod in self.pods:
            pod.ledger.tick()
            for client in pod.clients:
                client.keep_deadline()

    def events(self):
        """Everything that could happen next."""
        events = [event for link in self.links for event in link.events()]
        for pod in self.pods:
            events += [pod.answer_bell] * bool(pod.bell)
            events += [
                c.step
                for c in pod.clients
                if c.replies or not c.call or c.call.answered or c.call.on_next_piece
            ]
        return events

    def settle(self):
        for _ in range(100_000):
            if not (events := self.events()):
                return
            events[0]()
        raise AssertionError("it never settles")

    def drop_view(self, view):
        pod, token, memory, original = view
        assert memory == original
        self.views = [other for other in self.views if other is not view]
        pod.let_go(token, Hold.VIEW)

    def put(self, pod, key, data, offered=False, timeout=30.0):
        def script(client):
            while client.result is None:
                reply = yield from client.ask(
                    local.Reserve("b", key, offered, len(data), len(data), timeout)
                )
                if isinstance(reply, local.Failure):
                    client.result = reply.kind
                elif isinstance(reply, local.Loan) and client.lock(reply):
                    yield
                    pod.pool[reply.offset : reply.offset + reply.size] = data
                    client.commit(reply, State.READY)
                    self.sent.append((key, data))
                    client.result = "sent"

        return Client(pod, script)

    def get(self, pod, key, timeout=30.0, keep=False):
        def script(client):
            while client.result is None:
                data = b""
                reply = yield from client.ask(local.Receive("a", key, timeout))
                while isinstance(reply, local.Piece):
                    data += pod.pool[reply.offset : reply.offset + reply.size]
                    reply = yield from client.ask(local.NextPiece())
                if isinstance(reply, local.Failure):
                    client.result = reply.kind
                elif isinstance(reply, local.Loan) and client.lock(reply):
                    yield
                    memory = pod.pool[reply.offset : reply.offset + reply.size]
                    client.result = reply.key, data or bytes(memory)
                    if keep:
                        pod.locks.add((reply.token, Hold.VIEW))
                        self.views.append((pod, reply.token, memory, bytes(memory)))
                    client.commit(reply, State.CONSUMED)
                    self.received.append(client.result)

        return Client(pod, script)
