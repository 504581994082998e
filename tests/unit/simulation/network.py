"""The links between agents. Each message, and each step of a bulk read, is an event."""

from collections import deque

from stagewire.ledger.interfaces import Outcome
from stagewire.protocol.local import Notice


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
        if self.up:
            yield lambda: _deliver(self.up.popleft(), self.receiver, self.sender)
        if self.down:
            yield lambda: _deliver(self.down.popleft(), self.sender, self.receiver)
        yield from (fetch.step for fetch in self.fetches if not fetch.stalled)

    def cut(self, dead=None):
        """Tell both agents, or only the one that is not `dead`."""
        if self.sender is not dead:
            self.sender.box.link_down(self.receiver.uid)
        if self.receiver is not dead:
            self.receiver.box.link_down(self.sender.uid)
        for fetch in list(self.fetches):
            if self.sender is not dead:
                fetch.release()
            if self.receiver is not dead:
                fetch.fail()

    def abandon(self):
        """End its reads, after both agents have forgotten the link."""
        for fetch in self.fetches:
            fetch.release()
            fetch.fail()


def _deliver(message, source, target):
    if isinstance(message, Notice):
        target.ledger.heard(message, target.edge.stage, source.edge.role == "receiver")
    else:
        target.box.receive(source.uid, message)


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
