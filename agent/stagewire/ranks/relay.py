"""Joining the rings of a replica's pods, by a stream each way between the first pod and each other.

In the first pod, the relay is one more reader, whose cursor is the other pod's slowest. There it is
the producer. So the queue's bound holds across pods, and a failure on either side aborts a stream,
which breaks the ring on the other. Each pod's first rank runs the threads.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from stagewire.errors import PoolFull, StagewireError
from stagewire.protocol.address import REPLICA_EDGE, Address
from stagewire.ranks.ring import MemberState, Ring
from stagewire.streams.reader import StreamReader
from stagewire.streams.writer import StreamWriter
from stagewire.streams.writers import Writers


class _Relay(ABC):
    def __init__(self, writers: Writers, ring: Ring, sends: str, reads: str, pod: str) -> None:
        self._ring = ring
        self._pod = pod
        self._closing = False
        self._out = StreamWriter(writers, REPLICA_EDGE, Address("stream", sends), math.inf)
        self._in = StreamReader(writers.client, REPLICA_EDGE, Address("stream", reads), math.inf)
        self._threads = [
            threading.Thread(target=self._guard, args=[work], name="stagewire-relay", daemon=True)
            for work in (self._send, self._read)
        ]
        for thread in self._threads:
            thread.start()

    def close(self, deadline: float) -> None:
        self._closing = True
        self._ring.wake_all()
        self._threads[0].join(min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX))

    @abstractmethod
    def _send(self) -> None: ...

    @abstractmethod
    def _read(self) -> None: ...

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except StagewireError as error:
            if not self._closing or work == self._send:
                self._ring.fail(f"{self._pod}: {error}")
            self._out.abort(str(error))
            self._in.abort(str(error))

    def _ranks(self, first: int, count: int) -> list[int]:
        return [
            first + member
            for member in range(count)
            if self._ring.states[member] == MemberState.JOINED
        ]


class Leader(_Relay):
    def __init__(self, writers: Writers, ring: Ring, name: str, index: int, ranks: int) -> None:
        self._member, self._count = ranks + index - 1, ranks
        self._theirs = range(index * ranks, (index + 1) * ranks)
        super().__init__(
            writers, ring, f"{name}/{index}/batches", f"{name}/{index}/cursor", f"pod {index}"
        )

    def _send(self) -> None:
        ring, sent, last_sent = self._ring, 0, None
        while True:
            ended = self._closing or ring.read_states()[ring.producer] == MemberState.LEFT
            if sent < ring.written:
                self._out.send(bytes(ring.read(sent)))
                sent += 1
                continue
            ring.check()
            if ended:
                self._out.end()
                return
            connected = self._ranks(0, self._count), bytes(ring.remote)
            if connected != last_sent:
                last_sent = connected
                self._out.send(
                    [*connected[0], *(rank for rank, on in enumerate(connected[1]) if on)]
                )
            ring.filled.wait(partial(ring.has_written, sent), math.inf)

    def _read(self) -> None:
        ring = self._ring
        for cursor, connected in self._in:
            for rank in self._theirs:
                ring.remote[rank] = rank in connected
            if len(connected) == self._count and ring.states[self._member] == MemberState.EMPTY:
                ring.join(self._member)
            ring.advance(self._member, cursor)
        ring.remote[self._theirs.start : self._theirs.stop] = bytes(self._count)
        ring.mark_left(self._member)


class Follower(_Relay):
    def __init__(self, writers: Writers, ring: Ring, name: str, index: int, ranks: range) -> None:
        self._own = ranks
        ring.join(ring.producer)
        super().__init__(
            writers, ring, f"{name}/{index}/cursor", f"{name}/{index}/batches", "pod 0"
        )

    def _send(self) -> None:
        ring, last_sent = self._ring, None

        def state() -> tuple[int, list[int]]:
            return min(ring.cursors), self._ranks(self._own.start, len(self._own))

        def has_changed() -> bool:
            return state() != last_sent

        while not self._closing and MemberState.LEFT not in ring.states[: ring.producer]:
            ring.check()
            if has_changed():
                self._out.send(last_sent := state())
            ring.emptied.wait(has_changed, math.inf)
        ring.check()
        with contextlib.suppress(StagewireError):  # the first pod may have closed already
            self._out.end()

    def _read(self) -> None:
        ring = self._ring
        for message in self._in:
            if isinstance(message, list):
                ring.remote[:] = bytes(rank in message for rank in range(len(ring.remote)))
            else:
                self._write(message)
        ring.mark_left(ring.producer)

    def _write(self, batch: bytes) -> None:
        def copy(target: memoryview, _: int) -> None:
            target[:] = batch

        while True:
            try:
                self._ring.write(len(batch), copy)
                return
            except PoolFull:
                if not self._ring.waiting:
                    raise
            self._ring.check()
            self._ring.emptied.wait(lambda: not self._ring.waiting, math.inf)
