"""A pod's pool, locks and agent, and a client's connection to that agent."""

import heapq
import uuid
from collections import deque

from stagewire.ledger.interfaces import Call, Time
from stagewire.ledger.pod import Ledger
from stagewire.pool.layout import pool_size
from stagewire.pool.records import Slot
from stagewire.pool.tokens import Hold
from stagewire.protocol import local

SENDER, RECEIVER = "a", "b"  # the two stages


class Pod:
    def __init__(self, world, edge):
        self.world = world
        self.uid = str(uuid.UUID(int=next(world.tokens)))
        self.edge = edge
        self.ready = True  # for a turn, with RoundRobin
        self.pool = memoryview(bytearray(pool_size([edge])))
        self.locks = set()
        self.bell = deque()
        self.clients = []  # those that are in the middle of something
        self.writers = []  # of streams; each listens to the agent for as long as it lives
        self.windows = set()  # of its pool, held by other pods
        self.credits, self.ahead = deque(), deque()  # its programs'
        self.start()

    def start(self):
        """Start its agent, which knows only what is in the pool."""

        def held(token, hold):
            windows = (window.token for window in self.windows)
            return (token, hold) in self.locks or (hold is Hold.VIEW and token in windows)

        def later(seconds, then):
            heapq.heappush(self.timers, (world.now + seconds, next(world.tokens), then))

        world, self.timers = self.world, []
        time = Time(lambda: world.now, later)
        self.ledger = Ledger(self.pool, (self.edge,), held, world.tokens, time)
        (self.box,) = (*self.ledger.outboxes.values(), *self.ledger.inboxes.values())
        for client in self.clients:
            client.call = None
            client.replies.append(local.Again())
        for writer in self.writers:
            writer.connected, writer.outlived_agent = False, True

    def tick(self):
        while self.timers and self.timers[0][0] <= self.world.now:
            heapq.heappop(self.timers)[-1]()
        self.answer_bell()
        self.ledger.tick()
        for client in self.clients:
            client.keep_deadline()
        for writer in self.writers:
            writer.keep_timeout()

    def events(self):
        yield from [self.answer_bell] * bool(self.bell)
        yield from (client.step for client in self.clients if client.can_step)
        yield from (writer.listen for writer in self.writers if writer.can_listen)

    def answer_bell(self):
        while self.bell:
            self.ledger.loans.recall(self.bell.popleft())

    def tell(self, request):
        """Make a request that the agent answers at once."""
        self.answer_bell()
        self.ledger.handle(Call(lambda _: None, self.world.now, 0), request)

    def let_go(self, token, hold):
        self.locks.discard((token, hold))
        self.bell.append(token)

    def show_presence(self):
        """Take the lock that shows a process to be alive, and return its token."""
        self.locks.add((token := next(self.world.tokens), Hold.VIEW))
        return token


class Client:
    """A program's thread. Its script is a generator, and any event can happen at each `yield`."""

    def __init__(self, pod, script):
        self.pod = pod
        self.result = None  # what it got, or the name of its error
        self.reason = ""  # that error's text
        self.suspended = False  # it takes no step while this is set
        self.dead = False
        self.call = self.loan = self.window = None
        self.replies = deque()
        self.held = set()
        self._script = script(self)
        pod.clients.append(self)

    @property
    def can_step(self):
        call = self.call
        return not self.suspended and (
            self.replies or not call or call.answered or call.on_next_piece
        )

    def step(self):
        if next(self._script, "done") == "done":
            self.pod.clients.remove(self)

    def die(self):
        self.dead = True
        self.hang_up()

    def hang_up(self):
        """Close its connection, and drop its locks without a ring."""
        if self in self.pod.clients:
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
        """False if the loan has been revoked."""
        self.loan = loan
        self.held = {(loan.token, Hold.RECORD)}
        self.pod.locks |= self.held
        if self.slot.is_lent(loan.token):
            return True
        self.pod.world.revoked += 1
        self.pod.let_go(loan.token, Hold.RECORD)
        return False

    @property
    def slot(self):
        return Slot(self.pod.pool, self.loan.slot)

    def commit(self, state):
        self.slot.state = state
        self.pod.let_go(self.loan.token, Hold.RECORD)
        if self.loan.quiet:
            self.pod.bell.pop()
