"""A program's thread, and its connection to the agent."""

from collections import deque
from functools import cache, partial

import msgspec

from stagewire.ledger.interfaces import Call
from stagewire.pool.tokens import RECORD
from stagewire.protocol import local
from tests.unit.simulation.transitions import AgentKilled

_decoder = cache(msgspec.msgpack.Decoder)


def over_a_socket(message, expected):
    """A copy, which has been checked against the protocol's types."""
    return _decoder(expected).decode(msgspec.msgpack.encode(message))


class Connection:
    """The agent's end of it, which acts as `agent.clients.ProgramChannel` does."""

    def __init__(self, pod, wire=0):
        self.pod, self.wire = pod, wire
        self.reset()

    def reset(self):
        self.calls = {}  # each with the function that gets its reply
        self._tokens = deque(maxlen=256)
        self._leased_ahead = False

    def call(self, request, on_reply):
        pod = self.pod
        if not (isinstance(request, local.Receive) and request.address):
            pod.answer_doorbell()
        request = over_a_socket(request, local.LedgerRequest)
        call = Call(self, next(pod.world.tokens), request, pod.world.now)
        self.calls[call] = on_reply
        pod.ledger.handle(call)
        return call

    def reply(self, call, reply, shared):
        if isinstance(reply, local.Lease | local.Piece):
            self._tokens.append(reply.token)
        self._leased_ahead |= isinstance(reply, local.Credits)
        self._leased_ahead |= isinstance(reply, local.Lease) and bool(reply.prefetched)
        if shared:
            shared.at_agent = None
        self.calls.pop(call)(over_a_socket(reply, local.Reply), shared)

    def cancel(self, call):
        if call in self.calls:
            self.pod.ledger.cancel(call)

    def close(self):
        ledger = self.pod.ledger
        self.pod.answer_doorbell()
        for call in reversed(list(self.calls)):
            ledger.cancel(call)
        for token in list(self._tokens):
            ledger.leases.check(token)
        ledger.leases.expect_deaths()
        ledger.events.unsubscribe(self)
        if self._leased_ahead:
            ledger.recall_unused()
        self.reset()


class Client:
    """A program's thread. Its script is a generator, and any event can happen at each `yield`."""

    def __init__(self, pod, script, shares_connection=False):
        self.pod = pod
        self.result = None  # what it got, or the name of its error
        self.reason = ""  # that error's text
        self.suspended = False  # it takes no step while this is set
        self.dead = False
        self.call = self.lease = None
        self.shared_pool = None  # the descriptor that came with its lease
        self.piece = None  # the token of a payload that is coming in pieces
        self.replies = deque()
        self.connection = pod.shared_connection if shares_connection else Connection(pod)
        self._is_locked = False
        self._script = script()
        pod.clients.append(self)

    @property
    def can_step(self):
        return not self.suspended and (not self.call or self.call.answered)

    def step(self):
        if next(self._script, "done") == "done":
            self.pod.clients.remove(self)

    def die(self):
        """With all that share its connection."""
        others = (each for each in self.pod.clients if each.connection is self.connection)
        for client in dict.fromkeys([self, *others]):
            client.killed()
        self.connection.close()

    def killed(self):
        """Its locks go, with no ring."""
        self.dead = True
        self._stop()
        if self.lease:
            self.pod.locks.discard((self.lease.token, RECORD))

    def cancel(self):
        """Give up its operation, as a cancelled task does. The connection stays open."""
        pod, call = self.pod, self.call
        self.result = self.result or "Cancelled"
        if call and not call.answered:  # the agent may answer it before it hears of this
            self.connection.calls[call] = self._hand_back
            pod.due.append(partial(self.connection.cancel, call))
        while self.replies:
            self._hand_back(self.replies.popleft(), None)
        if self.piece:
            pod.rings.append(self.piece)
        if self._is_locked:
            self.unlock()
        self._stop()

    def agent_restarted(self):
        self.connection.reset()
        if self.call and not self.call.answered:
            self.replies.append(local.Again())
        self.call = None

    def ask(self, request):
        try:
            self.call = self.connection.call(request, self._answered)
            self.keep_deadline()
        except AgentKilled:
            self.call = None
            self.pod.world.restart(self.pod)
            self.replies += [local.Again()] * (not self.replies)
        yield
        return self.replies.popleft()

    def keep_deadline(self):
        if (call := self.call) and not call.answered and call.deadline <= self.pod.world.now:
            self.pod.ledger.expire(call)

    def lock(self, lease):
        """False if the lease has been revoked."""
        self.lease, self._is_locked = lease, True
        self.slot = self.pod.slot(lease.slot)
        self.pod.locks.add((lease.token, RECORD))
        if self.slot.is_leased(lease.token):
            return True
        self.pod.world.revoked += 1
        self.unlock()
        return False

    def unlock(self, ring=True):
        self._is_locked = False
        self.pod.locks.discard((self.lease.token, RECORD))
        if ring:
            self.pod.rings.append(self.lease.token)

    def unmap(self):
        if self.shared_pool:
            self.shared_pool.close()
            self.shared_pool = None

    def _answered(self, reply, shared):
        self.replies.append(reply)
        self.shared_pool = shared
        if self.dead:
            self.unmap()

    def _hand_back(self, reply, shared):
        if isinstance(reply, local.Lease | local.Piece):
            self.pod.rings += (each.token for each in (reply, *getattr(reply, "prefetched", ())))
        elif isinstance(reply, local.Credits):
            self.pod.rings += (token for token, _, _ in reply.leases)
        if shared:
            shared.close()

    def _stop(self):
        if self in self.pod.clients:
            self.pod.clients.remove(self)
        self.unmap()
