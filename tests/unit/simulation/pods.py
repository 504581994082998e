"""A pod's pool, locks and agent."""

import heapq
import mmap
import uuid
from collections import deque
from functools import partial

from stagewire.ledger.interfaces import Time
from stagewire.ledger.pod import Ledger
from stagewire.pool.layout import lay_out, pool_size
from stagewire.pool.records import RECORD_SIZE, Slot
from stagewire.pool.tokens import PRESENCE, VIEW
from tests.unit.simulation.clients import Connection
from tests.unit.simulation.transitions import WatchedPool

SENDER, RECEIVER = "a", "b"  # the two stages


class Pod:
    def __init__(self, world, edge):
        self.world = world
        self.uid = str(uuid.UUID(int=next(world.tokens)))
        self.edge = edge
        (self.layout,) = lay_out([edge])
        self.ready = True  # for a turn, with RoundRobin
        self.pool = memoryview(mmap.mmap(-1, pool_size([edge]), flags=mmap.MAP_PRIVATE))
        self.locks = set()
        self.rings = deque()
        self.clients = []  # those that are in the middle of something
        self.writers = []  # of streams; each listens to the agent for as long as it lives
        self.mapped = set()  # descriptors of its pool, held by other pods
        self.credits, self.prefetched = deque(), deque()  # its programs'
        self.shared_connection = Connection(self)  # as of an event loop
        self.starts = 0
        self._programs_pool = WatchedPool(self.pool, self.layout, "program", world.transitions)
        self.start()

    def start(self):
        """Start its agent, which knows only what is in the pool."""

        def is_locked(token, kind):
            mapped = (shared.token for shared in self.mapped)
            return (token, kind) in self.locks or (kind == VIEW and token in mapped)

        def later(seconds, *call):
            heapq.heappush(self.timers, (world.now + seconds, next(world.tokens), partial(*call)))

        world, self.timers = self.world, []
        self.starts += 1
        self.due = deque()  # what the agent will hear next, as functions that tell it
        self.agents_pool = WatchedPool(self.pool, self.layout, "agent", world.transitions)
        time = Time(lambda: world.now, later)
        self.ledger = Ledger(self.agents_pool, (self.edge,), is_locked, world.tokens, time)
        assert not self.ledger.damaged
        (self.box,) = (*self.ledger.outboxes.values(), *self.ledger.inboxes.values())
        self.shared_connection.reset()
        for client in dict.fromkeys(self.clients + self.writers):
            client.agent_restarted()

    def tick(self):
        while self.timers and self.timers[0][0] <= self.world.now:
            heapq.heappop(self.timers)[-1]()
        self.answer_doorbell()
        self.ledger.tick()
        for client in self.clients:
            client.keep_deadline()
        for writer in self.writers:
            writer.keep_timeout()

    def events(self):
        yield from [self.answer_doorbell] * bool(self.rings)
        yield from [lambda: self.due.popleft()()] * bool(self.due)
        yield from (client.step for client in self.clients if client.can_step)
        listening = [writer for writer in self.writers if writer.can_listen]
        yield from (writer.listen for writer in listening if not writer.result)
        # All that have ended in one event, or they would soon crowd out the rest.
        if ended := [writer for writer in listening if writer.result]:
            yield lambda: [writer.listen() for writer in ended]

    def answer_doorbell(self):
        while self.rings:
            self.ledger.leases.check(self.rings.popleft())

    def tell(self, request):
        """Make a request that the agent answers at once."""
        call = Connection(self).call(request, lambda *_: None)
        assert call.answered

    def slot(self, at):
        """A record, for a program."""
        return Slot(self._programs_pool, at)

    @property
    def records_in_use(self):
        return sum(map(bool, self.pool[self.layout.records : self.layout.lane : RECORD_SIZE]))

    def let_go(self, token, kind):
        self.locks.discard((token, kind))
        self.rings.append(token)

    def show_presence(self):
        """Take the lock that shows a process to be alive, and return its token."""
        self.locks.add((token := next(self.world.tokens), PRESENCE))
        return token

    def end_presence(self, token):
        self.locks.discard((token, PRESENCE))
