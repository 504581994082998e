"""What programs in the pod are told unasked: streams' progress, cancellations and the edges."""

from collections import deque
from itertools import islice

from stagewire.ledger.interfaces import Call
from stagewire.protocol.local import News, Notice, Progress, Topology

_MOST_KEPT = 4096  # notices for a program that is not listening just now
_NOTICES_AT_ONCE, _STREAMS_AT_ONCE = 512, 16384  # so that an answer fits in a frame


class Mailbox:
    """One program's, for as long as its connection lasts."""

    def __init__(self) -> None:
        self.progress: dict[int, Progress] = {}
        self.notices: deque[Notice] = deque(maxlen=_MOST_KEPT)
        self.topology: Topology | None = None  # if it has changed
        self._call: Call | None = None

    def listen(self, call: Call) -> None:
        self._call, call.withdraw = call, self._empty
        self.deliver()

    def deliver(self) -> None:
        if self._call and (self.progress or self.notices or self.topology is not None):
            self._call.give_up()

    def _empty(self) -> News:
        self._call = None
        notices = [self.notices.popleft() for _ in range(min(len(self.notices), _NOTICES_AT_ONCE))]
        streams = list(islice(self.progress, _STREAMS_AT_ONCE))
        progress = {stream: self.progress.pop(stream) for stream in streams}
        topology, self.topology = self.topology, None
        return News(progress, notices, topology=topology)


class Mail:
    def __init__(self) -> None:
        self.boxes: dict[int, Mailbox] = {}  # by writer
        self.topology: Topology | None = None  # until the first assignment

    def set_topology(self, topology: Topology) -> None:
        if topology != self.topology:
            self.topology = topology
            for box in self.boxes.values():
                box.topology = topology
                box.deliver()

    def progress(self, writer: int, stream: int, progress: Progress) -> None:
        if box := self.boxes.get(writer):
            box.progress[stream] = progress
            box.deliver()

    def announce(self, notice: Notice) -> None:
        for box in self.boxes.values():
            box.notices.append(notice)
            box.deliver()
