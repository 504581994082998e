"""What programs in the pod are told unasked: streams' progress, notices and the edges."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from stagewire.ledger.interfaces import Call, Program
from stagewire.protocol.framing import LARGEST_BATCH
from stagewire.protocol.local import Events, PollEvents, Progress, Topology
from stagewire.protocol.notices import Notice, RequestProgress

_MOST_UPDATES, _UPDATE_BYTES = 1024, 4096  # the second is the most beside its data
_MOST_KEPT = 1 << 14  # notices for a program that is not polling just now
_NOTICES_AT_ONCE, _STREAMS_AT_ONCE = 512, 16384  # so that an answer fits in a frame


@dataclass(eq=False)
class _Subscriber:
    program: Program
    progress: dict[int, Progress] = field(default_factory=dict)
    notices: deque[Notice] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))
    updates: dict[int, RequestProgress] = field(default_factory=dict)  # each handler's latest
    topology: Topology | None = None  # if it has changed
    call: Call[PollEvents] | None = None

    def flush(self) -> None:
        has_news = self.progress or self.notices or self.updates or self.topology is not None
        if (call := self.call) and has_news:
            count = min(len(self.notices), _NOTICES_AT_ONCE)
            notices = [self.notices.popleft() for _ in range(count)]
            room = LARGEST_BATCH
            while self.updates and room > 0:
                notices.append(latest := self.updates.pop(next(iter(self.updates))))
                room -= sum(each.size for each in (latest.update, *latest.earlier)) + _UPDATE_BYTES
            streams = list(islice(self.progress, _STREAMS_AT_ONCE))
            progress = {stream: self.progress.pop(stream) for stream in streams}
            topology, self.topology, self.call = self.topology, None, None
            call.answer(Events(progress, notices, topology))


class EventQueues:
    """One for each wire that subscribes, for as long as its connection lasts."""

    def __init__(self) -> None:
        self.topology: Topology | None = None  # until the first assignment
        self._subscribers: dict[int, _Subscriber] = {}  # by wire

    def subscribe(self, program: Program) -> bool:
        """False if it had already."""
        known = self._subscribers.get(program.wire)
        if is_new := known is None or known.program is not program:
            self._subscribers[program.wire] = _Subscriber(program)
        return is_new

    def unsubscribe(self, program: Program) -> None:
        if (known := self._subscribers.get(program.wire)) and known.program is program:
            del self._subscribers[program.wire]

    def poll(self, call: Call[PollEvents]) -> None:
        subscriber = self._subscribers[call.program.wire]
        subscriber.call = call
        subscriber.flush()

    def withdraw(self, call: Call[PollEvents]) -> None:
        if (subscriber := self._subscribers.get(call.program.wire)) and subscriber.call is call:
            subscriber.call = None
        call.answer(Events({}, []))

    def set_topology(self, topology: Topology) -> None:
        if topology != self.topology:
            self.topology = topology
            for subscriber in self._subscribers.values():
                subscriber.topology = topology
                subscriber.flush()

    def progress(self, writer: int, stream: int, progress: Progress) -> None:
        if subscriber := self._subscribers.get(writer):
            subscriber.progress[stream] = progress
            subscriber.flush()

    def request_progress(self, progress: RequestProgress) -> None:
        if subscriber := self._subscribers.get(progress.wire):
            updates, update = subscriber.updates, progress.update
            if update.number >= updates.get(update.run, progress).update.number:
                updates[update.run] = progress
            if len(updates) > _MOST_UPDATES:
                del updates[next(iter(updates))]
            subscriber.flush()

    def announce(self, notice: Notice) -> None:
        for subscriber in self._subscribers.values():
            subscriber.notices.append(notice)
            subscriber.flush()
