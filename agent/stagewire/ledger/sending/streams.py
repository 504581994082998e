"""A sender's streams.

Each batch is a payload, so delivery needs nothing new. Streams under one key share the key of their
first batch, and each reader gets the oldest. Later batches have keys of their own.

What is kept here is the rest: how far a writer may run ahead, what it is told of its reader, and
why a batch that is asked for will never come.

Streams that nobody is waiting for may fill half the budget, and any one of them a quarter. So a
stream whose reader is waiting finds room, however many others have stalled. Requests that are
offered while a stream is open keep to the same half, or they could starve the one that they are
queued behind.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from stagewire.errors import PoolFull, StreamAborted
from stagewire.ledger.interfaces import Call, Clock
from stagewire.ledger.loans import Loans
from stagewire.ledger.mail import Mail
from stagewire.ledger.sending.intake import Intake
from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.ledger.sending.search import PROBE_SECONDS, Search
from stagewire.ledger.sending.subscriptions import Subscriptions
from stagewire.pool.layout import SMALL, EdgeEnd
from stagewire.pool.tokens import Hold
from stagewire.protocol import peer
from stagewire.protocol.figures import Fate
from stagewire.protocol.keys import MARK, batch_key
from stagewire.protocol.local import Failure, Notice, Progress, Reserve, Terms

MOST_AHEAD = 64  # batches that a stream's reader has not asked for
REMEMBER_SECONDS = 60.0  # why a stream was aborted
_MOST_REMEMBERED = 2048
_WRITER_GONE = "the program that was writing it has died, or closed its wire"


@dataclass(eq=False)
class _Stream:
    key: str
    writer: int
    progress: Progress
    batches: dict[Payload, int] = field(default_factory=dict)  # with their numbers


@dataclass
class _Reader:
    receiver: Receiver
    want: peer.Want
    orphaned: bool = False  # at the last tick; a last batch may have been on its way then

    @property
    def waits(self) -> bool:
        return self.receiver.wants.get(self.want.key) == self.want.number


class Streams:
    def __init__(
        self,
        edge: EdgeEnd,
        clock: Clock,
        loans: Loans,
        mail: Mail,
        intake: Intake,
        subscriptions: Subscriptions,
        search: Search,
        withdraw: Callable[[Payload, Fate], None],
    ) -> None:
        self._edge = edge
        self._clock = clock
        self._loans = loans
        self._mail = mail
        self._intake = intake
        self._subscriptions = subscriptions
        self._search = search
        self._withdraw = withdraw
        self._held: dict[int, _Stream] = {}  # those with batches in the pool
        self._readers: dict[int, _Reader] = {}  # by stream
        self._paused: dict[str, tuple[Call, Reserve, Terms]] = {}  # by the batch's key
        # By stream; and by its first batch's key, if no reader has had that.
        self._aborted: OrderedDict[int | str, tuple[float, Notice]] = OrderedDict()

    def standing(self, writer: int) -> tuple[dict[int, Progress], list[Notice]]:
        """All that a program needs to know, if it has missed some news."""
        progress = {id_: each.progress for id_, each in self._held.items() if each.writer == writer}
        return progress, [
            notice for name, (_, notice) in self._aborted.items() if type(name) is int
        ]

    def paused(self) -> Iterator[tuple[Call, Reserve]]:
        return ((call, request) for call, request, _ in self._paused.values())

    def tick(self) -> None:
        cutoff = self._clock() - REMEMBER_SECONDS
        while self._aborted and next(iter(self._aborted.values()))[0] < cutoff:
            self._aborted.popitem(last=False)
        self._readers = {id_: reader for id_, reader in self._readers.items() if reader.waits}
        writers = {reader.want.writer for reader in self._readers.values()}
        gone = {writer for writer in writers if not self._loans.is_held(writer, Hold.VIEW)}
        for id_, reader in list(self._readers.items()):
            if reader.orphaned:
                self.abort(Notice("", _WRITER_GONE, id_))
            held = self._held[id_].batches if id_ in self._held else ()
            here = any(payload.envelope.key == reader.want.key for payload in held)
            reader.orphaned = reader.want.writer in gone and not here
        self._drop_unreadable()
        self._resume(list(self._paused))

    def refuse_paused(self, failure: Failure) -> None:
        for call, _ in list(self.paused()):
            call.refuse(failure)

    def forget_batches(self) -> None:
        """Before all are dropped, so that each is counted, and no stream is aborted on its own."""
        self._held.clear()

    def _drop_unreadable(self) -> None:
        now = self._clock()
        waiting = [(call.began, terms) for call, _, terms in self._paused.values()]
        for oldest in (next(iter(each.batches)) for each in self._held.values() if each.batches):
            if oldest.claimant is None and oldest.envelope.terms:
                waiting.append((oldest.record.stamp, oldest.envelope.terms))
        stalled = [
            terms for since, terms in waiting if terms.reader and now - since > PROBE_SECONDS
        ]
        dead = self._search.dead({terms.reader for terms in stalled}, now)
        for terms in stalled:
            if terms.reader in dead:
                self.abort(Notice("", "its caller is gone", terms.stream), by_reader=True)

    # From the writer

    def reserve(self, call: Call, request: Reserve, terms: Terms) -> None:
        if terms.stream in self._aborted:
            call.answer(Failure.of(StreamAborted, self._aborted[terms.stream][1].reason))
        elif request.key in self._paused or self._may_write(request, terms):
            self._intake.reserve(call, request)
        else:
            self._paused[request.key] = call, request, terms
            call.withdraw = partial(self._give_up, request.key)

    def published(self, payload: Payload, terms: Terms) -> bool:
        """False if its stream has been aborted meanwhile."""
        if terms.stream in self._aborted:
            return False
        self._aborted.pop(key := payload.envelope.key, None)
        if terms.stream not in self._held:
            name = key[2:].rpartition(MARK)[0] if terms.number else key[2:]
            self._held[terms.stream] = _Stream(name, terms.writer, Progress(*[terms.number] * 2))
        self._held[terms.stream].batches[payload] = terms.number
        return True

    def abort(self, notice: Notice, unwritten: bool = False, by_reader: bool = False) -> None:
        """Free its batches, and tell both ends."""
        if (id_ := notice.stream) in self._aborted:
            return
        self._remember(id_, notice := replace(notice, stage=self._edge.stage, request=False))
        stream, reader = self._held.pop(id_, None), self._readers.pop(id_, None)
        self._mail.announce(notice)
        if reader and reader.waits:
            self._end(reader.receiver, reader.want.key, notice)
        elif not by_reader and (unwritten or (stream and 0 in stream.batches.values())):
            first = batch_key(stream.key if stream else notice.key, id_, 0)
            if receiver := self._subscriptions.first_for(first):
                self._end(receiver, first, notice)
            else:
                self._remember(first, notice)
        for key in [key for key, (_, _, terms) in self._paused.items() if terms.stream == id_]:
            self._paused.pop(key)[0].answer(Failure.of(StreamAborted, notice.reason))
        for payload in stream.batches if stream else ():
            self._withdraw(payload, "discarded")

    # From the reader

    def refuse(self, notice: Notice) -> None:
        prefix = notice.key + MARK  # so that a request's key names the streams of all its branches
        named = [id_ for id_, each in self._held.items() if (each.key + MARK).startswith(prefix)]
        for id_ in [notice.stream] if notice.stream else named:
            self.abort(replace(notice, stream=id_), by_reader=not notice.request)

    def drop_if_cut_short(self, batch: Payload) -> bool:
        """Abort its stream if the writer died before the end, and say whether it did."""
        terms = batch.envelope.terms
        if not (terms and terms.stream) or self._loans.is_held(terms.writer, Hold.VIEW):
            return False
        stream = self._held[terms.stream]
        if any(each.envelope.terms and each.envelope.terms.last for each in stream.batches):
            return False
        self.abort(Notice(stream.key, _WRITER_GONE, terms.stream), by_reader=True)
        return True

    def wanted(self, receiver: Receiver, want: peer.Want) -> None:
        """It is subscribed to a batch that is not here."""
        if found := self._aborted.get(want.stream or want.key):
            self._end(receiver, want.key, found[1])
            first = batch_key(found[1].key, 0, 0)
            if self._aborted.get(first, (0, None))[1] is found[1]:
                del self._aborted[first]
            return
        if want.stream:
            self._readers[want.stream] = _Reader(receiver, want)
        self._resume([want.key])

    def advanced(self, payload: Payload, terms: Terms, delivered: bool) -> None:
        """The batch has been claimed, or delivered."""
        if (stream := self._held.get(terms.stream)) is None:
            return
        progress = stream.progress
        progress.claimed = max(progress.claimed, terms.number + 1)
        if delivered:
            progress.delivered = max(progress.delivered, terms.number + 1)
            stream.batches.pop(payload, None)
            if not stream.batches:
                del self._held[terms.stream]
        self._mail.progress(stream.writer, terms.stream, progress)

    def room_freed(self, stream: int) -> None:
        if self._paused:
            self._resume(
                [key for key, (_, _, terms) in self._paused.items() if terms.stream == stream]
            )

    def dropped(self, payload: Payload, terms: Terms, fate: Fate) -> None:
        """A stream with a hole in it is of no use."""
        if stream := self._held.get(terms.stream):
            stream.batches.pop(payload, None)
            what = f"not delivered within {terms.ttl:.3g}s" if fate == "expired" else fate
            notice = Notice(stream.key, f"a chunk was {what}", terms.stream)
            self.abort(notice, unwritten=not terms.number)

    def _may_write(self, request: Reserve, terms: Terms) -> bool:
        budget, remotes = self._edge.budget, self._intake.remotes
        size = request.content + remotes.weight_of(request.remote)
        used = self._intake.used + remotes.weight
        if size > budget or self._subscriptions.first_for(request.key):
            return True
        stream = self._held.get(terms.stream)
        ahead = terms.number - stream.progress.claimed if stream else 0
        if (
            terms.number and not ahead and size <= SMALL and not request.remote
        ):  # its reader is keeping up
            return True
        batches = stream.batches if stream else ()
        own = sum(each.size + remotes.weight_of(each.envelope.remote) for each in batches)
        within_share = not own or terms.last or (ahead < MOST_AHEAD and own + size <= budget // 4)
        return within_share and (not used or used + size <= budget // 2)

    def _resume(self, keys: list[str]) -> None:
        for key in keys:
            if (paused := self._paused.get(key)) and self._may_write(*paused[1:]):
                del self._paused[key]
                self._intake.reserve(*paused[:2])

    def _give_up(self, key: str) -> Failure:
        del self._paused[key]
        return Failure.of(
            PoolFull, f"its reader is behind; have it read, or raise {self._edge.setting}"
        )

    def _end(self, receiver: Receiver, key: str, notice: Notice) -> None:
        self._subscriptions.unwant(receiver, key)
        receiver.tell(peer.Ended(key, notice.reason))

    def _remember(self, name: int | str, notice: Notice) -> None:
        self._aborted.pop(name, None)
        self._aborted[name] = self._clock(), notice
        if len(self._aborted) > _MOST_REMEMBERED:
            self._aborted.popitem(last=False)
