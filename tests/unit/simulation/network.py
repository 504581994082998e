"""The links between agents. Each message, and each step of a bulk read, is an event."""

from collections import deque
from functools import partial

from stagewire.ledger.interfaces import Outcome
from stagewire.protocol import peer
from tests.unit.simulation.clients import over_a_socket


class Link:
    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver
        self.up, self.down = deque(), deque()
        self.fetches = {}  # and requests to share
        self.damages = False  # the next payload's bytes that it carries
        sender.box.link_up(receiver.uid, _SendersEnd(self))
        receiver.box.link_up(sender.uid, self)

    def send(self, message):
        self.up.append(over_a_socket(message, peer.FromReceiver))

    def fetch(self, fetch):
        self.fetches[fetch] = _Fetch(self, fetch)

    def abort(self, fetch):
        if fetch in self.fetches:
            self.fetches[fetch].outcome = Outcome.BROKEN

    def share(self, fetch):
        self.fetches[fetch] = _Share(self, fetch)

    def events(self):
        if self.up:
            yield lambda: self.sender.box.receive(self.receiver.uid, self.up.popleft())
        if self.down:
            yield lambda: self.receiver.box.receive(self.sender.uid, self.down.popleft())
        yield from (fetch.step for fetch in self.fetches.values())

    def cut(self, dead=None):
        """Tell both agents, or only the one that is not `dead`."""
        if self.sender is not dead:
            self.sender.box.link_down(self.receiver.uid)
        if self.receiver is not dead:
            self.receiver.box.link_down(self.sender.uid)
        self.end_fetches(dead)

    def end_fetches(self, dead=None):
        """Each agent hears of that a little after the link has gone, as their threads stop."""
        for fetch in self.fetches.values():
            if self.sender is not dead:
                self.sender.due.append(fetch.release)
            if self.receiver is not dead:
                self.receiver.due.append(fetch.fail)

    def take_damage(self):
        """Whether the bytes that it carries now are damaged."""
        is_damaged, self.damages = self.damages, False
        return is_damaged


class _SendersEnd:
    def __init__(self, link):
        self._link = link

    def send(self, message):
        self._link.down.append(message := over_a_socket(message, peer.FromSender))
        for claim in message.claims if isinstance(message, peer.Offers) else [message]:
            if isinstance(claim, peer.Claim) and claim.data and self._link.take_damage():
                claim.data, claim.damaged = b"?" + claim.data[1:], True


class _Fetch:
    """Opens a read, copies its bytes, and reports. Each is an event."""

    def __init__(self, link, fetch):
        self.link, self.fetch = link, fetch
        self.read = self.outcome = None

    def step(self):
        link, fetch = self.link, self.fetch
        if self.outcome:
            del link.fetches[fetch]
            link.sender.due.append(self.release)
            self._report(self.outcome)
        elif self.read:
            into = fetch.into
            for part in self.read.parts:
                into[: len(part)], into = part, into[len(part) :]
            assert not into
            self.outcome = Outcome.DAMAGED if link.take_damage() else Outcome.DONE
        else:
            request = fetch.id, fetch.start, len(fetch.into)
            self.read = link.sender.box.begin_read(link.receiver.uid, *request)
            self.outcome = None if self.read else Outcome.GONE

    def release(self):
        read, self.read = self.read, None
        if read:
            self.link.sender.box.end_read(read)

    def fail(self):
        self._report(Outcome.BROKEN)

    def _report(self, outcome):
        if outcome in (Outcome.BROKEN, Outcome.DAMAGED):  # it may write until it is reported
            self.fetch.into[0] = self.fetch.into[-1] = ord("?")
        self.link.receiver.box.fetch_ended(self.fetch, outcome)


class _SharedPool:
    def __init__(self, sender, receiver, token, extents):
        self.sender, self.at_agent, self.token, self.extents = sender, receiver, token, extents
        sender.mapped.add(self)

    def close(self):
        self.sender.mapped.discard(self)


class _Share:
    def __init__(self, link, fetch):
        self.link, self.fetch = link, fetch
        self.fail = partial(link.receiver.box.share_ended, fetch, None)

    def step(self):
        sender, receiver = self.link.sender, self.link.receiver
        found = sender.box.sharing.share(receiver.uid, self.fetch.id)
        del self.link.fetches[self.fetch]
        receiver.box.share_ended(self.fetch, found and _SharedPool(sender, receiver, *found))

    def release(self):
        pass
