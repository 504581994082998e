"""Ledgers joined by queues, on virtual time, with clients that act one step at a time.

Nothing happens until a test runs it, so a test can put a crash between any two events.
"""

import heapq
import itertools
import uuid
from collections import deque
from functools import partial

from stagewire.ledger.interfaces import Call, Outcome, Time
from stagewire.ledger.pod import Ledger
from stagewire.pool.layout import ALIGNMENT, SMALL, SMALLEST_KEPT, EdgeEnd, pool_size
from stagewire.pool.records import Slot, State
from stagewire.pool.tokens import Hold
from stagewire.protocol import local
from stagewire.protocol.control import Outbound, Routes, Sender
from stagewire.protocol.envelope import Envelope, body_start, pack
from stagewire.units import round_up


class Pod:
    def __init__(self, world, edge):
        self.world = world
        self.uid = str(uuid.UUID(int=next(world.tokens)))
        self.edge = edge
        self.pool = memoryview(bytearray(pool_size([edge])))
        self.locks = set()
        self.bell = deque()
        self.clients = []
        self.windows = set()  # of its pool, held by other pods
        self.credits, self.ahead = deque(), deque()  # its programs'
        self.start()

    def start(self):
        def held(token, hold):
            windows = (window.token for window in self.windows)
            return (token, hold) in self.locks or (hold is Hold.VIEW and token in windows)

        def later(seconds, then):
            heapq.heappush(self.timers, (world.now + seconds, next(world.tokens), then))

        world, self.timers = self.world, []
        time = Time(lambda: world.now, later)
        self.ledger = Ledger(self.pool, (self.edge,), held, world.tokens, time)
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
        self.call = self.loan = self.window = None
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
        if self.window:
            self.window.close()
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
            self.call = Call(self._reply, self.pod.world.now, getattr(request, "timeout", 0))
            self.pod.ledger.handle(self.call, request)
            self.keep_deadline()
        yield
        while not self.replies:
            yield
        return self.replies.popleft()

    def _reply(self, reply):
        self.replies.append(reply)
        if self.call.window:
            self.window, self.call.window.at_agent = self.call.window, None

    def keep_deadline(self):
        if self.call and self.call.deadline <= self.pod.world.now:
            self.call.give_up()

    def lock(self, loan):
        self.loan = loan
        self.held = {(loan.token, Hold.RECORD)}
        self.pod.locks |= self.held
        if Slot(self.pod.pool, loan.slot).is_lent(loan.token):
            return True
        self.pod.let_go(loan.token, Hold.RECORD)
        return False

    def commit(self, loan, state):
        Slot(self.pod.pool, loan.slot).state = state
        self.pod.let_go(loan.token, Hold.RECORD)
        if loan.quiet:
            self.pod.bell.pop()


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

    def share(self, id_, done):
        self.fetches.append(_Share(self, id_, done))

    def events(self):
        sender, receiver = self.sender, self.receiver
        if self.up:
            yield lambda: sender.box.receive(receiver.uid, self.up.popleft())
        if self.down:
            yield lambda: receiver.box.receive(sender.uid, self.down.popleft())
        yield from (fetch.step for fetch in self.fetches if not fetch.stalled)


class _End:
    def __init__(self, queue):
        self.send = queue.append


class _Fetch:
    """Opens a read and copies its bytes until it has them all, then reports. Each is an event."""

    def __init__(self, link, id_, start, into, done):
        self.link, self.id, self.start, self.into, self.done = link, id_, start, into, done
        self.read = self.outcome = None
        self.stalled = self.closed = False

    def abort(self):
        self.outcome, self.stalled = Outcome.BROKEN, False

    def fail(self):
        self.done(Outcome.BROKEN)

    def step(self):
        if self.outcome:
            self.link.fetches.remove(self)
            self.release()
            self.done(self.outcome)
        elif read := self.read:
            data, self.read = b"".join(read.parts), None
            self.into[: len(data)] = data
            self.into, self.start = self.into[len(data) :], self.start + len(data)
            self.outcome = None if self.into else Outcome.DONE
            read.release()
        else:
            self.stalled = True
            request = self.id, self.start, len(self.into)
            self.link.sender.box.reads.read(self.link.receiver.uid, *request, self._opened)

    def _opened(self, read):
        self.read, self.stalled = read, False
        self.outcome = self.outcome or (None if read else Outcome.GONE)
        if self.closed:
            self.link.sender.timers.insert(0, (0, 0, self.release))

    def release(self):
        read, self.read, self.closed = self.read, None, True
        if read:
            read.release()


class _Window:
    def __init__(self, sender, receiver, token, extents):
        self.sender, self.at_agent, self.token, self.extents = sender, receiver, token, extents
        sender.windows.add(self)

    def close(self):
        self.sender.windows.discard(self)


class _Share:
    stalled = False

    def __init__(self, link, id_, done):
        self.link, self.id, self.done = link, id_, done

    def step(self):
        sender, receiver = self.link.sender, self.link.receiver
        self.link.fetches.remove(self)
        found = sender.box.reads.share(receiver.uid, self.id)
        self.done(found and _Window(sender, receiver, *found))

    def release(self):
        pass

    def fail(self):
        self.done(None)


class World:
    def __init__(self, senders=1, receivers=1, budget=1 << 20, ttl=1e9, announce=0, near=False):
        self.now = 0.0
        self.ttl, self.announce, self.near = ttl, announce, near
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
        senders = tuple(
            Sender(pod.uid, "pod", "", 0, pod.edge.capacity, near=self.near) for pod in self.senders
        )
        outbound = Outbound(self.ttl, tuple(pod.uid for pod in self.receivers), self.announce)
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
                fetch.fail()

    def restart(self, pod):
        self._cut_off(pod)
        for client in pod.clients:
            client.call = None
            client.replies.append(local.Again())
        for sender in self.senders:
            sender.windows -= {window for window in sender.windows if window.at_agent is pod}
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
            while pod.timers and pod.timers[0][0] <= self.now:
                heapq.heappop(pod.timers)[-1]()
            pod.answer_bell()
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
            if events := self.events():
                events[0]()
            elif any(pod.timers for pod in self.pods):
                self.tick(0.002)
            else:
                return
        raise AssertionError("it never settles")

    def drop_view(self, view):
        let_go, memory, original = view
        assert memory == original
        self.views = [other for other in self.views if other is not view]
        let_go()

    def put(self, pod, key, data, offered=False, timeout=30.0, credits=0):
        """With `credits`, spend one if there is one, and ask for that many if none is left."""
        data = data.ljust(round_up(len(data), ALIGNMENT), b"\0") if credits else data
        packed = pack(Envelope(key, offered, len(data), []))
        size = body_start(len(packed)) + len(data)

        def commit(client, loan):
            client.commit(loan, State.READY)
            self.sent.append((key, data))
            client.result = "sent"

        def spend(client, loan):
            if size > loan.size:
                pod.bell.append(loan.token)
            elif client.lock(loan):
                yield
                pod.pool[loan.offset : loan.offset + len(packed)] = packed
                pod.pool[loan.offset + size - len(data) : loan.offset + size] = data
                Slot(pod.pool, loan.slot).spend(len(packed), self.now)
                commit(client, loan)

        def write(client, loan):
            target, rings = pod.pool[loan.offset : loan.offset + loan.size], 1
            while loan.progress and (mark := local.progress_mark(rings)) < len(data):
                target[:mark] = data[:mark]
                pod.bell.append(loan.progress)
                rings += 1
                yield
            yield
            target[:] = data
            commit(client, loan)

        def script(client):
            if credits and pod.credits:
                yield from spend(client, pod.credits.popleft())
            while client.result is None:
                request = local.Reserve("b", key, offered, len(data), len(data), timeout)
                reply = yield from client.ask(request)
                if isinstance(reply, local.Failure):
                    client.result = reply.kind
                elif isinstance(reply, local.Loan) and client.lock(reply):
                    yield from write(client, reply)
            if credits and not pod.credits and size <= SMALL:
                reply = yield from client.ask(local.Borrow("b", size, credits))
                pod.credits += [local.Loan(*loan, size) for loan in getattr(reply, "loans", ())]

        return Client(pod, script)

    def get(self, pod, key, timeout=30.0, keep=False, ahead=0):
        def consume(client, loan, data=b""):
            window = client.window if loan.extents else None
            if client.lock(loan):
                yield
                ((offset, size),) = loan.extents or [(loan.offset, loan.size)]
                memory = (window.sender if window else pod).pool[offset : offset + size]
                client.result = loan.key, data or loan.data or bytes(memory)
                if keep and window:
                    self.views.append((window.close, memory, bytes(memory)))
                    window = None
                elif keep and size >= SMALLEST_KEPT:
                    pod.locks.add((loan.token, Hold.VIEW))
                    let_go = partial(pod.let_go, loan.token, Hold.VIEW)
                    self.views.append((let_go, memory, bytes(memory)))
                client.commit(loan, State.CONSUMED)
                self.received.append(client.result)
            if window:
                window.close()

        def script(client):
            while key is None and pod.ahead and client.result is None:
                yield from consume(client, pod.ahead.popleft())
                if client.result is None:
                    pod.ahead.clear()
            while client.result is None:
                data = b""
                reply = yield from client.ask(local.Receive("a", key, timeout, ahead))
                while isinstance(reply, local.Piece):
                    data += pod.pool[reply.offset : reply.offset + reply.size]
                    reply = yield from client.ask(local.NextPiece())
                if isinstance(reply, local.Failure):
                    client.result = reply.kind
                elif isinstance(reply, local.Loan):
                    pod.ahead += reply.ahead
                    yield from consume(client, reply, data)
                    if key is None and client.result is None:
                        pod.ahead.clear()

        return Client(pod, script)
