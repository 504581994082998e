"""Clients that write and read streams, as `stagewire.streams` does. Each chunk is one batch."""

import struct
from collections import deque
from functools import partial

from msgspec.structs import replace

from stagewire.protocol import local, notices
from stagewire.protocol.address import Address, BatchInfo, Header
from tests.unit.simulation.clients import Client, Connection
from tests.unit.simulation.pods import RECEIVER, SENDER
from tests.unit.simulation.programs import finish, receive, send

_SIZE = struct.Struct("<I")  # of a chunk, as its batch is padded
_TTL_MARGIN = 1.0  # so that a writer that lives is the first to notice its timeout


def _address(key, stream, number):
    return Address("stream", key, 0, stream if number else 0, number)


class Writer(Client):
    """A process that writes one stream. Its result is "delivered" or "StreamAborted"."""

    def __init__(self, pod, key, chunks, timeout, credits):
        super().__init__(pod, partial(self._run, credits))
        self.key, self.chunks = key, chunks
        self.written = 0
        self.claimed = self.delivered = 0  # how many chunks, by what its agent has told it
        self.listens = True  # or the thread that hears its events is held up
        self._timeout = timeout
        self._id, self._token = next(pod.world.tokens), pod.show_presence()
        self._dues = []  # when each chunk must have been delivered
        self._listener = Connection(pod, self._token)
        self._events = deque([None])  # the agent's answers; None where it has to subscribe
        self._before_snapshot = 0  # how many chunks it had written
        self._aborts = []  # for the next agent
        pod.writers.append(self)
        pod.world.writers[self._id] = self
        while self.can_listen:
            self.listen()

    def abort(self, reason, tell=True):
        if self.result is None:
            self.result, self.reason = "StreamAborted", reason
            if tell:
                notice = notices.StreamAbort(_address(self.key, 0, 0), self._id, reason)
                self._tell(local.AbortStream(RECEIVER, notice, unwritten=not self.written))

    def killed(self):
        self.pod.writers.remove(self)
        self.pod.end_presence(self._token)
        super().killed()
        self._listener.close()

    def agent_restarted(self):
        super().agent_restarted()
        if self._listener.calls:
            self._events.append(None)
        self._listener.reset()

    def keep_timeout(self):
        if any(due <= self.pod.world.now for due in self._dues[self.delivered :][:1]):
            self.abort("a chunk was not delivered in time")

    @property
    def can_listen(self):
        return self.listens and bool(self._events)

    def listen(self):
        """Act on the agent's answer, and ask for more."""
        events = self._events.popleft()
        if wants_snapshot := isinstance(events, local.Again):
            for abort in self._aborts:
                self.pod.tell(abort)
            self._before_snapshot = self.written
        elif events:
            self._act_on(events)
        request = local.PollEvents(wants_snapshot, timeout=float("inf"))
        self._listener.call(request, lambda reply, _: self._events.append(reply))

    def _act_on(self, events):
        for notice in events.notices:
            if notice.stream == self._id:
                self.abort(notice.reason, tell=False)
            elif not notice.stream and notice.first.key == self.key and not self.delivered:
                self._refused(notice)
            if notice.writer == self._token:
                self._tell(local.AbortStream(RECEIVER, notice))
        # A snapshot omits a stream that has nothing in the pool.
        omitted = self._before_snapshot if events.snapshot else 0
        progress = events.progress.get(self._id, local.Progress(omitted, omitted))
        if self.result is None:
            self.claimed = max(self.claimed, progress.claimed)
            self.delivered = max(self.delivered, progress.delivered)
            if self.delivered == len(self.chunks):
                self.result = "delivered"

    def _refused(self, notice):
        """By a reader that has had no batch. The agent does not know which stream that ends."""
        if self.result is None:
            self.abort(notice.reason, tell=False)
            self._tell(local.AbortStream(RECEIVER, replace(notice, stream=self._id)))

    def _tell(self, abort):
        self._aborts.append(replace(abort, unwritten=False))
        self.pod.tell(abort)

    def _run(self, credits):
        for number, chunk in enumerate(self.chunks):
            if self.result:
                return
            self.pod.world.now += 1e-6  # a restarted agent orders batches by their times
            self._dues.append(self.pod.world.now + self._timeout)
            batch = BatchInfo(self._id, number, self._token, number == len(self.chunks) - 1)
            failure = yield from send(
                self,
                _address(self.key, self._id, number),
                _SIZE.pack(len(chunk)) + chunk,
                self._count,
                timeout=self._timeout,
                credits=credits if self.claimed >= number else 0,
                header=Header(self._timeout + _TTL_MARGIN, batch),
            )
            if failure:
                self.abort(failure.reason)
            yield

    def _count(self, _):
        self.written += 1


class Reader(Client):
    """Its result is "ended" or an error's name. Once it has a chunk, it reads on after Timeout."""

    def __init__(self, pod, key, timeout):
        super().__init__(pod, partial(self._run, timeout))
        self.key, self.chunks = key, []
        self.writer = None  # whose stream it got
        self._sender, self._stream, self._token = "", 0, 0

    def abort(self, reason):
        if self.result is None:
            self.result, self.reason = "StreamAborted", reason
            notice = notices.StreamAbort(_address(self.key, 0, 0), self._stream, reason)
            self.pod.tell(local.Notify(SENDER, notice, upstream=True, sender=self._sender))
            self.cancel()

    def _run(self, timeout):
        while self.result is None:
            address = _address(self.key, self._stream, len(self.chunks))
            ahead = (0, 2, 32)[self._stream % 3]
            request = local.Receive(
                SENDER, address, ahead, sender=self._sender, writer=self._token, timeout=timeout
            )
            found = yield from receive(self, request)
            if not isinstance(found, local.Failure):
                self._accept(bytes(found))
            elif found.kind == "PayloadLost":
                continue  # asking again gives the reason
            elif found.kind != "Timeout" or not self.chunks:
                self.result, self.reason = found.kind, found.reason
            yield

    def _accept(self, data):
        batch, (size,) = self.lease.header.batch, _SIZE.unpack_from(data)
        self._sender, self._stream, self._token = self.lease.sender, batch.stream, batch.writer
        self.writer = self.pod.world.writers[self._stream]
        self.chunks.append(data[_SIZE.size :][:size])
        finish(self)
        if batch.last:
            self.result = "ended"
