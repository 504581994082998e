"""Clients that write and read streams, as `stagewire.streams` does. Each chunk is one batch."""

import struct
from collections import deque

from msgspec.structs import replace
from stagewire.protocol.keys import batch_key

from stagewire.ledger.interfaces import Call
from stagewire.pool.tokens import Hold
from stagewire.protocol import local
from tests.unit.simulation.pods import RECEIVER, SENDER, Client
from tests.unit.simulation.programs import finish, receive, send

_HEADER = struct.Struct("<QQ?I")  # the stream, its writer, whether this is the last, and its size
_TTL_MARGIN = 1.0  # so that a writer that lives is the first to notice its timeout


class Writer(Client):
    """A process that writes one stream. Its result is "delivered" or "StreamAborted"."""

    def __init__(self, pod, key, chunks, timeout, credits):
        super().__init__(pod, lambda _: self._run(credits))
        self.key, self.chunks = key, chunks
        self.written = 0
        self.claimed = self.delivered = 0  # how many chunks, by what its agent has told it
        self.connected = False  # whether the present agent knows that it listens
        self.lost_rings = self.outlived_agent = False  # the faults that its pod has had
        self._timeout = timeout
        self._id, self._token = next(pod.world.tokens), pod.show_presence()
        self._dues = []  # when each chunk must have been delivered
        self._news = deque()
        self._abort = None
        pod.writers.append(self)
        pod.world.writers[self._id] = self
        self.listen()

    def abort(self, reason):
        if self.result is None:
            self.result, self.reason = "StreamAborted", reason
            notice = local.Notice(self.key, reason, self._id)
            self._abort = local.Abort(RECEIVER, notice, unwritten=not self.written)
            self.pod.tell(self._abort)

    def die(self):
        self.pod.writers.remove(self)
        self.pod.locks.remove((self._token, Hold.VIEW))
        self.pod.ledger.mail.boxes.pop(self._token, None)
        super().die()

    def keep_timeout(self):
        if any(due <= self.pod.world.now for due in self._dues[self.delivered :][:1]):
            self.abort("a chunk was not delivered in time")

    @property
    def can_listen(self):
        return not self.connected or (self._news and self.result is None)

    def listen(self):
        """Act on the agent's news, and ask for more."""
        news = self._news.popleft() if self.connected else self._connect()
        for notice in news.notices:
            if notice.stream == self._id or (not notice.stream and notice.key == self.key):
                self.abort(notice.reason)
        if self.result is None and (progress := news.progress.get(self._id)):
            self.claimed = max(self.claimed, progress.claimed)
            self.delivered = max(self.delivered, progress.delivered)
            if self.delivered == len(self.chunks):
                self.result = "delivered"
        self._mailbox.listen(Call(self._keep_news, self.pod.world.now, 0))

    def _connect(self):
        self.pod.answer_bell()
        self._mailbox, news = self.pod.ledger.open_mailbox(self._token)
        self.connected = True
        self._news.clear()
        if self._abort:
            self.pod.tell(replace(self._abort, unwritten=False))
        # The first news omits a stream that has nothing in the pool.
        news.progress.setdefault(self._id, local.Progress(self.written, self.written))
        return news

    def _keep_news(self, news):
        progress = {stream: replace(each) for stream, each in news.progress.items()}
        self._news.append(replace(news, progress=progress))  # a copy, as a socket would make

    def _run(self, credits):
        for number, chunk in enumerate(self.chunks):
            if self.result:
                return
            self.pod.world.now += 1e-6  # a restarted agent orders batches by their times
            last = number == len(self.chunks) - 1
            self._dues.append(self.pod.world.now + self._timeout)
            failure = yield from send(
                self,
                batch_key(self.key, self._id, number),
                _HEADER.pack(self._id, self._token, last, len(chunk)) + chunk,
                self._count,
                timeout=self._timeout,
                credits=credits if self.claimed >= number else 0,
                terms=local.Terms(
                    self._timeout + _TTL_MARGIN, self._id, number, self._token, last=last
                ),
            )
            if failure:
                self.abort(failure.reason)
            yield

    def _count(self, _):
        self.written += 1


class Reader(Client):
    """Its result is "ended" or an error's name. Once it has a chunk, it reads on after Timeout."""

    def __init__(self, pod, key, timeout):
        super().__init__(pod, lambda _: self._run(timeout))
        self.key, self.chunks = key, []
        self.writer = None  # whose stream it got
        self._sender, self._stream, self._token = "", 0, 0

    def abort(self, reason):
        if self.result is None:
            self.result, self.reason = "StreamAborted", reason
            notice = local.Notice(self.key, reason, self._stream)
            self.pod.tell(local.Notify(SENDER, notice, upstream=True, sender=self._sender))
            self.hang_up()

    def _run(self, timeout):
        while self.result is None:
            request = local.Receive(
                SENDER,
                batch_key(self.key, self._stream, len(self.chunks)),
                timeout,
                sender=self._sender,
                stream=self._stream,
                writer=self._token,
            )
            found = yield from receive(self, request)
            if not isinstance(found, local.Failure):
                self._accept(bytes(found))
            elif found.kind == "PayloadLost":
                continue  # asking again gives the reason
            elif found.kind != "Timeout" or not self.chunks:
                self.result, self.reason = found.kind, found.reason
            yield

    def _accept(self, batch):
        self._stream, self._token, last, size = _HEADER.unpack_from(batch)
        self._sender, self.writer = self.loan.sender, self.pod.world.writers[self._stream]
        self.chunks.append(batch[_HEADER.size :][:size])
        finish(self)
        if last:
            self.result = "ended"
