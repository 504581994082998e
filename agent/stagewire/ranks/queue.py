"""A queue that gives every rank of a replica every batch, in the same order."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from stagewire import codec
from stagewire.core import DEFAULT_TIMEOUT, brief, seconds
from stagewire.errors import PoolFull, QueueClosed, StagewireError, Timeout
from stagewire.ranks.relay import Follower, Leader
from stagewire.ranks.ring import MemberState, Ring
from stagewire.ranks.scratch import check_name
from stagewire.streams.writers import Writers

_MOST_RANKS, _MOST_DEPTH = 64, 4096
_JOINED, _LEFT = int(MemberState.JOINED), int(MemberState.LEFT)


class RankQueue:
    """One process puts, in the replica's first pod.

    Close it, or the others take this one for dead.
    """

    def __init__(
        self, writers: Writers, name: str, depth: int, ranks: int | None, rank: int | None
    ) -> None:
        check_name(name)
        place = writers.client.welcome.place
        local = place.ranks if ranks is None else ranks
        if not (1 <= local <= _MOST_RANKS and 1 <= depth <= _MOST_DEPTH):
            raise ValueError(f"ranks can be 1 to {_MOST_RANKS}, and depth 1 to {_MOST_DEPTH}")
        if rank is not None and not 0 <= rank < local:
            raise ValueError(f"rank {rank} is not one of this pod's {local}; set the stage's ranks")
        self.name, self.size = name, local * place.pods
        self._local = range(place.index * local, (place.index + 1) * local)
        self.rank = None if rank is None else self._local[rank]  # within the replica
        self._member = rank
        self._putting, self._getting = threading.Lock(), threading.Lock()
        self._produces = self._closed = False

        others = range(1, place.pods) if place.index == 0 else ()
        self._names = [*(f"rank {r}" for r in self._local), *(f"pod {index}" for index in others)]
        path = writers.client.socket.parent / f"queue-{name}"
        try:
            self._ring = Ring(path, depth, [*self._names, "the producer"], rank)
        except (ValueError, PoolFull) as error:
            raise type(error)(f"rank queue {name!r}: {error}") from None
        if rank is None and not place.index:
            self._become_producer()
        self._relays: list[Leader | Follower] = []
        if rank == 0 and place.index:
            self._relays = [Follower(writers, self._ring, name, place.index, self._local)]
        elif rank == 0:
            self._relays = [Leader(writers, self._ring, name, index, local) for index in others]

    def __len__(self) -> int:
        """How many batches the slowest rank has yet to get."""
        return self._ring.waiting

    def __bool__(self) -> bool:
        return True

    @property
    def connected(self) -> list[int]:
        """The ranks that have it open."""
        ring, local = self._ring, self._local
        return [
            rank
            for rank in range(self.size)
            if (ring.is_connected(rank - local.start) if rank in local else ring.remote[rank])
        ]

    def put(self, batch: object, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Waits until every rank is connected, and the slowest is less than `depth` behind."""
        ring, deadline = self._ring, time.monotonic() + seconds(timeout)
        try:
            encoded: codec.Encoded[None] = codec.encode(batch)
            with self._putting:
                if not self._produces:
                    self._become_producer()
                while True:
                    ring.check()
                    try:
                        if self._has_room():
                            ring.write(encoded.size, encoded.write)
                            return
                        if time.monotonic() >= deadline:
                            raise self._why_no_room(timeout)
                        ring.emptied.wait(self._has_room, deadline)
                    except PoolFull:
                        if not ring.waiting or time.monotonic() >= deadline:
                            raise
                        ring.emptied.wait(lambda: not ring.waiting, deadline)
        except StagewireError as error:
            raise type(error)(f"rank queue {self.name!r}: {error}") from None

    def get(self, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """The next batch. Raises RankLost or QueueClosed only when there is none left to get."""
        if (member := self._member) is None or self._closed:
            raise ValueError(f"rank queue {self.name!r} is closed, or was not opened for reading")
        ring = self._ring
        with self._getting:
            cursor = ring.cursors[member]
            try:
                if cursor == ring.written:
                    self._wait_for(cursor, seconds(timeout))
                memory = ring.read(cursor)
                ring.advance(member, cursor + 1)
                return codec.decode(memory, True)
            except StagewireError as error:
                raise type(error)(f"rank queue {self.name!r}: {error}") from None

    def __iter__(self) -> Iterator[Any]:
        """Every batch, until the producer closes the queue."""
        try:
            while True:
                yield self.get(None)
        except QueueClosed:
            return

    def close(self, timeout: float | None = 5.0) -> None:
        """The others still get what was put. `timeout` is for passing it on to other pods."""
        if not self._closed:
            self._closed, deadline = True, time.monotonic() + seconds(timeout)
            if self._produces:
                self._ring.mark_left(self._ring.producer)
            for relay in self._relays:
                relay.close(deadline)
            self._ring.free_files()
            self._ring.leave()

    def __enter__(self) -> RankQueue:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if error is not None and not isinstance(error, QueueClosed):
            who = "the producer" if self.rank is None else f"rank {self.rank}"
            self._ring.fail(f"{who} failed with {brief(error)}")
        self.close()

    def _become_producer(self) -> None:
        if self._closed or self._local.start:
            raise ValueError(f"rank queue {self.name!r} is closed, or this is not the first pod")
        self._ring.join(self._ring.producer)
        self._produces = True

    def _has_room(self) -> bool:
        ring = self._ring
        if (states := bytes(ring.states)).count(_JOINED) < len(states):
            if _LEFT in states:
                ring.fail(
                    f"{[*self._names, 'the producer'][states.index(_LEFT)]} has closed the queue"
                )
            return False
        return ring.waiting < ring.depth

    def _why_no_room(self, timeout: float | None) -> StagewireError:
        if missing := sorted(set(range(self.size)) - set(self.connected)):
            return Timeout(f"ranks {missing} did not open it within {timeout}s")
        cursors = list(self._ring.cursors)
        slowest = self._names[cursors.index(min(cursors))]
        return PoolFull(
            f"{slowest} is still {len(self)} batches behind after {timeout}s; raise depth"
        )

    def _wait_for(self, cursor: int, timeout: float) -> None:
        ring, deadline = self._ring, time.monotonic() + timeout
        while True:
            # Until the first put, any rank that leaves may be the one that would have put.
            states = ring.read_states()
            producer = states[ring.producer]
            closed = producer == _LEFT or (producer != _JOINED and _LEFT in states)
            if cursor < ring.written:
                return
            ring.check()
            if closed or self._closed:
                raise QueueClosed("it has been closed")
            if time.monotonic() >= deadline:
                raise Timeout(
                    f"nothing was put within {timeout:g}s; ranks {self.connected} have it open"
                )
            ring.filled.wait(lambda: cursor < ring.written, deadline)
