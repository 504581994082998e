"""Clients that put, get and hold payloads, as `stagewire.core` does."""

from functools import partial

from stagewire.errors import PayloadLost
from stagewire.pool.layout import ALIGNMENT, SMALL, SMALLEST_KEPT
from stagewire.pool.states import ARRIVING, CONSUMED, CORRUPT, HELD, READY, REFUSED, STARTED
from stagewire.pool.tokens import VIEW
from stagewire.protocol import local, notices
from stagewire.protocol.address import ReplyTo
from stagewire.protocol.envelope import Envelope, body_start, pack
from stagewire.units import MiB, round_up
from tests.unit.simulation.clients import Client
from tests.unit.simulation.pods import RECEIVER, SENDER


def send(client, address, data, committed, *, timeout, credits=0, header=None, remote=None):
    """Write one payload, and call `committed` with its bytes. Returns the Failure, if it fails.

    With `credits`, spend one if there is one, and ask for that many if none is left.
    """
    pod = client.pod
    data = _aligned(data) if credits else data
    envelope = pack(Envelope(address, len(data), header))
    size = body_start(len(envelope)) + len(data)
    is_small = credits and size <= SMALL and not (header and header.readers > 1)
    written = is_small and pod.credits and (yield from _spend(client, envelope, data, size))
    while not written:
        request = local.Reserve(
            RECEIVER, address, len(data), len(data), header, remote=remote, timeout=timeout
        )
        reply = yield from client.ask(request)
        if isinstance(reply, local.Failure):
            return reply
        written = isinstance(reply, local.Lease) and (yield from _fill(client, reply, data))
    if client.lease.extents:
        pod.world.scattered.append(data := _aligned(data))
    committed(data)
    client.unlock()
    if is_small and not pod.credits:
        reply = yield from client.ask(local.AskCredits(RECEIVER, size, credits))
        pod.credits += [local.Lease(*lease, size) for lease in getattr(reply, "leases", ())]
    return None


def _aligned(data):
    return data.ljust(round_up(len(data), ALIGNMENT), b"\0")


def _spend(client, envelope, data, size):
    pod, lease = client.pod, client.pod.credits.popleft()
    if size > lease.size:
        pod.rings.append(lease.token)
        return False
    if not client.lock(lease):
        return False
    yield
    pod.pool[lease.offset : lease.offset + len(envelope)] = envelope
    pod.pool[lease.offset + size - len(data) : lease.offset + size] = data
    client.slot.spend(len(envelope), pod.world.now)
    return True


def _fill(client, lease, data):
    if not client.lock(lease):
        return False
    pod, rings, left = client.pod, 1, memoryview(data)
    while lease.progress and (mark := local.progress_mark(rings)) < len(data):
        pod.pool[lease.offset : lease.offset + mark] = left[:mark]
        pod.rings.append(lease.progress)
        rings += 1
        yield
    for offset, size in lease.extents or [(lease.offset, lease.size)]:
        yield
        pod.pool[offset : offset + size], left = left[:size], left[size:]
    assert not left
    client.slot.state = READY
    return True


def receive(client, request):
    """Lock a payload's lease. Returns the payload's memory, or the Failure."""
    pod, takes = client.pod, request.address is None and not request.hold
    while True:
        pieces = b""
        if takes and pod.prefetched:
            reply = pod.prefetched.popleft()
        else:
            reply = yield from client.ask(request)
        while isinstance(reply, local.Piece):
            pieces += pod.pool[reply.offset : reply.offset + reply.size]
            client.piece = reply.token
            reply = yield from client.ask(local.NextPiece(SENDER, reply.token, request.timeout))
        client.piece = None
        if isinstance(reply, local.Failure):
            return reply
        if isinstance(reply, local.Lease):
            pod.prefetched += reply.prefetched
            if (found := (yield from _open(client, reply, pieces))) is not None:
                return found
            client.unmap()
            if takes:
                pod.prefetched.clear()


def _open(client, lease, pieces):
    """None if it has gone back to its sender."""
    if not client.lock(lease):
        return None
    yield
    if lease.damaged:
        finish(client, CORRUPT)
        return local.Failure.of(PayloadLost, "its checksum is wrong") if lease.last_try else None
    ((offset, size),) = lease.extents or [(lease.offset, lease.size)]
    owner = client.shared_pool.sender if lease.extents else client.pod
    return pieces or lease.data or owner.pool[offset : offset + size]


def finish(client, state=CONSUMED):
    """Mark the payload that `receive` locked, and let go of it."""
    client.slot.state = state
    client.unlock(ring=not (state is CONSUMED and client.lease.quiet))
    client.unmap()


class Put(Client):
    def __init__(self, pod, address, data, remote=False, shares_connection=False, **options):
        super().__init__(pod, partial(self._run, data, options), shares_connection)
        self.address = address
        if remote:
            options["remote"] = local.Remote(pod.show_presence(), MiB, 0.01)

    @property
    def is_freed(self):
        """Whether the rank that sent it through an engine may now reuse its memory."""
        return self._record.is_freed

    def _run(self, data, options):
        self.pod.world.now += 1e-6  # a restarted agent orders puts by their times
        if failure := (yield from send(self, self.address, data, self._sent, **options)):
            self.result, self.reason = failure.kind, failure.reason

    def _sent(self, data):
        self.result, self.data, self._record = "sent", data, self.slot.read()
        self.pod.world.sent.append((self.address.key, data))


class Get(Client):
    def __init__(
        self, pod, address, timeout, keep=False, prefetch=0, shares_connection=False, capacity=None
    ):
        request = local.Receive(SENDER, address, prefetch, timeout=timeout, capacity=capacity)
        super().__init__(pod, partial(self._run, request, keep), shares_connection)
        self.can_decode = True

    def _run(self, request, keep):
        found = yield from receive(self, request)
        if isinstance(found, local.Failure):
            self.result, self.reason = found.kind, found.reason
            return
        if not self.can_decode:
            self.result = "UnsupportedValue"
            finish(self, REFUSED)
            return
        self.result = self.lease.address.key, bytes(found)
        if keep and (let_go := self._keep_view()):
            self.pod.world.views.append((let_go, found, self.result[1]))
        finish(self)
        self.pod.world.received.append(self.result)

    def _keep_view(self):
        """Returns how it ends: it is dropped, its process dies, or a forked child drops it."""
        pod, token, slot = self.pod, self.lease.token, self.slot
        if shared := self.shared_pool:
            self.shared_pool = None
            return shared.close
        if self.lease.size < SMALLEST_KEPT:
            return None
        holder = pod.show_presence()
        slot.holder, slot.is_viewed = holder, True

        def drop():
            slot.is_viewed = False
            pod.rings.append(token)

        if holder % 3 == 0:
            pod.locks.add((token, VIEW))
            drop()
        return [partial(pod.let_go, token, VIEW), partial(pod.end_presence, holder), drop][
            holder % 3
        ]


class Holder(Client):
    """Receives a payload that its sender keeps, until the test says what becomes of it."""

    def __init__(self, pod, address, timeout, capacity=None):
        request = local.Receive(SENDER, address, hold=True, timeout=timeout, capacity=capacity)
        super().__init__(pod, partial(self._run, request))
        self.attempts = None  # how many programs had died on it, by the sender's count
        self.started = self.holding = self.settled = False
        self._presence = pod.show_presence()

    @property
    def can_step(self):
        return not self.holding and super().can_step

    def start(self):
        """From now on, its death counts against the payload."""
        self.started, self.slot.state = True, STARTED
        notice = notices.OfferStarted(self.lease.address)
        self.pod.tell(local.Notify(SENDER, notice, upstream=True, sender=self.lease.sender))

    def acknowledge(self):
        self._settle(CONSUMED)
        self.pod.world.received.append(self.result)

    def hand_back(self):
        self._settle(ARRIVING)

    def killed(self):
        self.holding = False
        self.pod.end_presence(self._presence)
        super().killed()

    def _run(self, request):
        found = yield from receive(self, request)
        if isinstance(found, local.Failure):
            self.result, self.reason = found.kind, found.reason
            return
        self.result, self._memory = (self.lease.address.key, bytes(found)), found
        self.attempts, self.holding = self.lease.attempts, True
        self.slot.holder, self.slot.state = self._presence, HELD
        self.unlock(ring=False)
        self.pod.world.holders.append(self)
        yield

    def _settle(self, state):
        assert bytes(self._memory) == self.result[1], "its memory was reused while it was held"
        assert self.slot.token == self.lease.token, "its record was reused while it was held"
        self.holding, self.settled = False, True
        self.slot.state = state
        self.pod.rings.append(self.lease.token)
        self.unmap()


class Caller:
    """A process to which replies can be addressed."""

    def __init__(self, pod):
        self.pod = pod
        self.reply_to = ReplyTo(pod.uid, pod.show_presence())
        self.gets = []
        self.dead = False

    def get(self, timeout=30.0):
        """The next reply."""
        self.gets.append(Get(self.pod, self.reply_to.queue, timeout))
        return self.gets[-1]

    @property
    def received(self):
        return [get.result for get in self.gets if isinstance(get.result, tuple)]

    def die(self):
        self.dead = True
        self.pod.end_presence(self.reply_to.caller)
        for get in self.gets:
            if get in self.pod.clients:
                get.die()
