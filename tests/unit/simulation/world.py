"""The pods at the two ends of one edge: all that a test can do to them, and see of them."""

import itertools
import math

from msgspec.structs import replace

from stagewire.pool.layout import EdgeEnd
from stagewire.protocol import local, notices
from stagewire.protocol.address import SKIP_QUEUES, Address, Header
from stagewire.protocol.control import Location, Outbound, Routes, Sender
from tests.unit.simulation.network import Link
from tests.unit.simulation.pods import RECEIVER, SENDER, Pod
from tests.unit.simulation.programs import Caller, Get, Holder, Put
from tests.unit.simulation.streams import Reader, Writer
from tests.unit.simulation.transitions import AgentKilled


class World:
    def __init__(
        self,
        senders=1,
        receivers=1,
        budget=1 << 20,
        ttl=1e9,
        announce=0,
        near=False,
        round_robin=False,
    ):
        self.now = 0.0
        self.budget, self.ttl, self.announce, self.near = budget, ttl, announce, near
        self.round_robin = round_robin
        self.tokens = itertools.count(1)
        self.transitions = set()  # of records' states, as in `transitions.LEGAL`
        self.senders = [Pod(self, EdgeEnd("sender", RECEIVER, budget, 4)) for _ in range(senders)]
        self.receivers = [self._new_receiver() for _ in range(receivers)]
        self.links = []
        self.views = []  # (how to let go, the memory, the bytes that it had)
        self.sent, self.received = [], []  # (key, bytes)
        self.scattered = []  # the bytes of each that was sent in several extents
        self.holders = []  # every client of `hold` that got a payload, in order
        self.writers = {}  # by stream
        self.revoked = 0  # how often a client has found its lease taken back
        self._places, self._shares = {}, None
        self._assign()
        self.connect()

    @property
    def pods(self):
        return self.senders + self.receivers

    # Programs. Each call returns a client that has not yet taken a step.

    def put(self, pod, key, data, offered=False, timeout=30.0, readers=1, evictable=False, **more):
        """With `remote`, `data` stands for the descriptor of memory that an engine reads."""
        header = Header(readers=readers, evictable=evictable) if readers > 1 or evictable else None
        return Put(pod, _address(key, offered), data, timeout=timeout, header=header, **more)

    def get(self, pod, key, timeout=30.0, offered=False, **more):
        """With no key, take the oldest offer. With `keep`, add the payload's memory to `views`."""
        return Get(pod, _address(key, offered), timeout, **more)

    def hold(self, pod, key, timeout=30.0, capacity=None):
        return Holder(pod, _address(key), timeout, capacity)

    def add_caller(self, pod):
        return Caller(pod)

    def reply(self, pod, caller, key, data, timeout=30.0, credits=0):
        address, header = Address("reply", key, next(self.tokens)), Header(reply_to=caller.reply_to)
        return Put(pod, address, data, timeout=timeout, header=header, credits=credits)

    def skip(self, pod, queue, request, data, credits=0):
        header = Header(request=request)
        return Put(pod, SKIP_QUEUES[queue], data, timeout=30.0, header=header, credits=credits)

    def get_skip(self, pod, queue, timeout=30.0):
        return Get(pod, SKIP_QUEUES[queue], timeout)

    def write_stream(self, pod, key, chunks, timeout=1e6, credits=0):
        return Writer(pod, key, chunks, timeout, credits)

    def read_stream(self, pod, key, timeout=30.0):
        return Reader(pod, key, timeout)

    # Programs' calls that end at once

    def discard(self, pod, key):
        pod.tell(local.Discard(RECEIVER, key))

    def fail(self, pod, key, reason):
        pod.tell(local.Fail(RECEIVER, key, reason))

    def decline(self, pod, key, ttl):
        pod.tell(local.Decline(SENDER, key, ttl))

    def cancel_request(self, pod, request):
        """From either end of the edge."""
        notice = notices.RequestCancel("", request, "it was cancelled")
        pod.tell(local.Notify(pod.edge.stage, notice, upstream=pod.edge.role == "receiver"))

    def drop_view(self, view):
        let_go, memory, original = view
        assert bytes(memory) == original
        self.views = [other for other in self.views if other is not view]
        let_go()

    # The operator

    def add_receiver(self):
        self.receivers.append(pod := self._new_receiver())
        self._assign()
        return pod

    def place(self, places, shares=None):
        """Give each pod its Location. Receivers with the same of `shares` have one revision."""
        self._places, self._shares = places, shares
        self._assign()

    def set_ready(self, pod, ready):
        pod.ready = ready
        self._assign()

    def delist(self, pod):
        """Take it out of the routes. Its programs keep what they hold, as on a lost node."""
        (self.senders if pod in self.senders else self.receivers).remove(pod)
        self._cut_off(pod)
        self._assign()

    def remove_edge(self):
        for pod in self.pods:
            pod.ledger.assign(Routes())
        while self.links:
            self.links.pop(0).end_fetches()

    # Faults

    def connect(self):
        linked = {(link.sender, link.receiver) for link in self.links}
        pairs = itertools.product(self.senders, self.receivers)
        self.links += [Link(*pair) for pair in pairs if pair not in linked]

    def is_connected(self, sender, receiver):
        return any((link.sender, link.receiver) == (sender, receiver) for link in self.links)

    def cut(self, link):
        self.links.remove(link)
        link.cut()

    def restart(self, pod):
        """Kill its agent and start another. Its programs live on."""
        self._cut_off(pod)
        pod.start()
        self._assign()

    def restart_midway(self, pod, writes, events):
        """The same, if these events have it write to its records more than this many times.

        Returns whether they did.
        """
        pool = pod.agents_pool
        pool.writes_left = writes
        try:
            for event in events:
                event()
                if pod.agents_pool is not pool:  # a client has seen to the restart
                    break
        except AgentKilled:
            self.restart(pod)
        pool.writes_left = math.inf
        return pod.agents_pool is not pool

    def destroy(self, pod):
        """Lose the pod, and its programs with it."""
        for client in dict.fromkeys(pod.clients + pod.writers):
            if not client.dead:
                client.die()
        self.delist(pod)

    def lose_rings(self, pod):
        """Its agent misses what its programs have rung for since it last looked."""
        pod.rings.clear()

    def damage(self, link):
        """The next payload's bytes that it carries."""
        link.damages = True

    # Running

    def events(self):
        """Everything that could happen next."""
        return [event for each in (*self.links, *self.pods) for event in each.events()]

    def tick(self, seconds):
        self.now += seconds
        for pod in self.pods:
            pod.tick()

    def settle(self):
        """Run until nothing more would happen within a second."""
        for _ in range(100_000):
            if events := self.events():
                events[0]()
            elif any(pod.timers and pod.timers[0][0] < self.now + 1 for pod in self.pods):
                self.tick(0.002)
            else:
                return
        raise AssertionError("it never settles")

    # Looking

    def figures(self, pod):
        return (pod.box.stats if pod.edge.role == "sender" else pod.box).figures()

    def losses(self, sender):
        return sender.ledger.losses()[RECEIVER]

    def states(self, sender, key):
        """What `kubectl stagewire trace` would say of the key: "claimed", "evicted" and so on."""
        return [sighting.state for sighting in sender.box.stats.trace(key)]

    def claimed(self, sender):
        """The keys of the payloads that receivers have claimed from it."""
        receivers = sender.box.receivers.values()
        return [each.address.key for receiver in receivers for each in receiver.claims.values()]

    def is_fetching(self):
        """Whether a large payload is on its way."""
        return any(link.fetches for link in self.links)

    def leftovers(self, pod):
        """What its agent still has, once it has taken back what it leased ahead of need."""
        pod.ledger.recall_unused()
        figures = self.figures(pod)
        found = {name: getattr(figures, name) for name in ("used", "records", "subscriptions")}
        found["slots"], found["leases"] = pod.records_in_use, len(pod.ledger.leases.by_token)
        if pod in self.senders:
            streams = pod.ledger.outboxes[RECEIVER].streams
            found["chunks"], found["bytes of chunks"] = streams._records, streams._bytes
        found["undrained"] = not pod.ledger.drained
        return {name: value for name, value in found.items() if value}

    def _new_receiver(self):
        return Pod(self, EdgeEnd("receiver", SENDER, self.budget, 4))

    def _assign(self):
        senders = tuple(
            Sender(pod.uid, "pod", "", 0, pod.edge.capacity, near=self.near) for pod in self.senders
        )
        receivers = tuple(pod.uid for pod in self.receivers)
        turns = tuple(pod.uid for pod in self.receivers if pod.ready) if self.round_robin else None
        outbound = Outbound(self.ttl, receivers, self.announce, turns)
        if self._places:
            outbound = replace(outbound, locations=tuple(map(self._places.get, self.receivers)))
        for uid, share in zip(receivers, self._shares or (), strict=False):
            outbound.revisions[str(share)] = (*outbound.revisions.get(str(share), ()), uid)
            outbound.shares[str(share)] = share
        outbound = replace(outbound, canary=str(min(self._shares)) if self._shares else "")
        for pod in self.pods:
            own = replace(outbound, location=self._places.get(pod, Location()))
            pod.ledger.assign(Routes({SENDER: senders}, {RECEIVER: own}))

    def _cut_off(self, pod):
        """Its agent has gone, with its links and the descriptors that it had not handed over."""
        for link in [link for link in self.links if pod in (link.sender, link.receiver)]:
            self.links.remove(link)
            link.cut(dead=pod)
        for sender in self.senders:
            sender.mapped -= {shared for shared in sender.mapped if shared.at_agent is pod}


def _address(key, offered=False):
    return None if key is None else Address("offer" if offered else "put", key)
