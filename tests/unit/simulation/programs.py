"""Clients that put, get and hold payloads, as `stagewire.core` does."""

from functools import partial

from stagewire.protocol.keys import offer_key

from stagewire.pool.layout import ALIGNMENT, SMALL, SMALLEST_KEPT
from stagewire.pool.records import State
from stagewire.pool.tokens import Hold
from stagewire.protocol import local
from stagewire.protocol.envelope import Envelope, body_start, pack
from stagewire.units import MiB, round_up
from tests.unit.simulation.pods import RECEIVER, SENDER, Client


def send(client, key, data, committed, *, offered=False, timeout, credits=0, **options):
    """Write one payload, and call `committed` with its bytes. Returns the Failure, if it fails.

    With `credits`, spend one if there is one, and ask for that many if none is left.
    `options` are the `terms` and `remote` of its envelope.
    """
    pod = client.pod
    data = data.ljust(round_up(len(data), ALIGNMENT), b"\0") if credits else data
    envelope = pack(Envelope(key, offered, len(data), [], **options))
    size = body_start(len(envelope)) + len(data)
    written = credits and pod.credits and (yield from _spend(client, envelope, data, size))
    while not written:
        request = local.Reserve(RECEIVER, key, offered, len(data), len(data), timeout, **options)
        reply = yield from client.ask(request)
        if isinstance(reply, local.Failure):
            return reply
        written = isinstance(reply, local.Loan) and (yield from _fill(client, reply, data))
    committed(data)
    client.commit(State.READY)
    if credits and not pod.credits and size <= SMALL:
        reply = yield from client.ask(local.Borrow(RECEIVER, size, credits))
        pod.credits += [local.Loan(*loan, size) for loan in getattr(reply, "loans", ())]
    return None


def _spend(client, envelope, data, size):
    pod, loan = client.pod, client.pod.credits.popleft()
    if size > loan.size:
        pod.bell.append(loan.token)
        return False
    if not client.lock(loan):
        return False
    yield
    pod.pool[loan.offset : loan.offset + len(envelope)] = envelope
    pod.pool[loan.offset + size - len(data) : loan.offset + size] = data
    client.slot.spend(len(envelope), pod.world.now)
    return True


def _fill(client, loan, data):
    if not client.lock(loan):
        return False
    target, rings = client.pod.pool[loan.offset : loan.offset + loan.size], 1
    while loan.progress and (mark := local.progress_mark(rings)) < len(data):
        target[:mark] = data[:mark]
        client.pod.bell.append(loan.progress)
        rings += 1
        yield
    yield
    target[:] = data
    return True


def receive(client, request):
    """Lock a payload's loan. Returns the payload's memory, or the Failure."""
    pod = client.pod
    while True:
        pieces = b""
        reply = yield from client.ask(request)
        while isinstance(reply, local.Piece):
            pieces += pod.pool[reply.offset : reply.offset + reply.size]
            reply = yield from client.ask(local.NextPiece())
        if isinstance(reply, local.Failure):
            return reply
        if isinstance(reply, local.Loan):
            pod.ahead += reply.ahead
            if (memory := (yield from _open(client, reply, pieces))) is not None:
                return memory
            if request.key is None:
                pod.ahead.clear()


def _open(client, loan, pieces=b""):
    if not client.lock(loan):
        _unmap(client)
        return None
    yield
    ((offset, size),) = loan.extents or [(loan.offset, loan.size)]
    owner = client.window.sender if loan.extents else client.pod
    return pieces or loan.data or owner.pool[offset : offset + size]


def finish(client, state=State.CONSUMED):
    """Mark the payload that `receive` locked, and let go of it."""
    client.commit(state)
    _unmap(client)


def _unmap(client):
    if client.window:
        client.window.close()
        client.window = None


class Put(Client):
    def __init__(self, pod, key, data, remote, **options):
        super().__init__(pod, lambda _: self._run(key, data, options))
        if remote:
            options["remote"] = local.Remote(pod.show_presence(), MiB, 0.01)

    @property
    def is_freed(self):
        """Whether the rank that sent it through an engine may now reuse its memory."""
        return self._record.is_freed

    def _run(self, key, data, options):
        if failure := (yield from send(self, key, data, partial(self._sent, key), **options)):
            self.result, self.reason = failure.kind, failure.reason

    def _sent(self, key, data):
        self.result, self._record = "sent", self.slot.read()
        self.pod.world.sent.append((key, data))


class Get(Client):
    def __init__(self, pod, key, timeout, keep, ahead, offered):
        request = local.Receive(SENDER, offer_key(key) if offered else key, timeout, ahead)
        super().__init__(pod, lambda _: self._run(request, keep))

    def _run(self, request, keep):
        pod, found = self.pod, None
        if request.key is None and pod.ahead:
            found = yield from _open(self, pod.ahead.popleft())
            if found is None:
                pod.ahead.clear()
        if found is None:
            found = yield from receive(self, request)
        if isinstance(found, local.Failure):
            self.result, self.reason = found.kind, found.reason
            return
        self.result = self.loan.key, bytes(found)
        if keep:
            self._keep_view(found)
        finish(self)
        pod.world.received.append(self.result)

    def _keep_view(self, memory):
        pod, loan = self.pod, self.loan
        if loan.extents:
            pod.world.views.append((self.window.close, memory, bytes(memory)))
            self.window = None
        elif loan.size >= SMALLEST_KEPT:
            pod.locks.add((loan.token, Hold.VIEW))
            let_go = partial(pod.let_go, loan.token, Hold.VIEW)
            pod.world.views.append((let_go, memory, bytes(memory)))


class Holder(Client):
    """Receives a payload that its sender keeps, until the test says what becomes of it."""

    def __init__(self, pod, key, timeout):
        request = local.Receive(SENDER, key, timeout, hold=True)
        super().__init__(pod, lambda _: self._run(request))
        self.attempts = None  # how many programs had died on it, by the sender's count
        self.started = self.holding = self.settled = False

    @property
    def can_step(self):
        return not self.holding and super().can_step

    def start(self):
        """From now on, its death counts against the payload."""
        self.started, self.slot.state = True, State.STARTED

    def acknowledge(self):
        self._settle(State.CONSUMED)
        self.pod.world.received.append(self.result)

    def hand_back(self):
        self._settle(State.ARRIVING)

    def refuse(self):
        """Hand it back, to go behind other offers."""
        self._settle(State.REFUSED)

    def die(self):
        self.holding = False
        super().die()

    def _run(self, request):
        found = yield from receive(self, request)
        if isinstance(found, local.Failure):
            self.result, self.reason = found.kind, found.reason
            return
        self.result, self._memory = (self.loan.key, bytes(found)), found
        self.attempts, self.holding = self.loan.attempts, True
        self.pod.world.holders.append(self)
        yield

    def _settle(self, state):
        assert self._memory == self.result[1], "its memory was reused while it was held"
        self.holding, self.settled = False, True
        finish(self, state)
