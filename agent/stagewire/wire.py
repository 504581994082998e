"""The public API."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stagewire import core
from stagewire.core import DEFAULT_TIMEOUT, Transfer, context_of, run, seconds
from stagewire.errors import AgentUnavailable, Timeout
from stagewire.operations import Operations, header_for
from stagewire.protocol.address import Address
from stagewire.protocol.figures import Figures
from stagewire.ranks.queue import RankQueue
from stagewire.ranks.signals import Signal
from stagewire.streams.reader import StreamReader
from stagewire.streams.writer import StreamWriter

CLOSE_SECONDS = 5.0
DECLINE_SECONDS = 300.0


def connect(
    *,
    rank: int | None = None,
    socket: str | os.PathLike[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Wire:
    """Connect to this pod's agent, waiting up to `timeout` seconds for it to start.

    `rank` defaults to LOCAL_RANK, and `socket` to STAGEWIRE_SOCKET.
    """
    wire = Wire(socket, rank)
    run(wire.operations.connect(wire.client.blocking, timeout))
    return wire


class Wire:
    """A stage's connection to its edges. Threads may share it, and forked children may use it.

    Every `timeout` is in seconds: 0 does not wait, and None waits without limit. Calls carry on
    through a restart of the agent.
    """

    def __init__(self, socket: str | os.PathLike[str] | None, rank: int | None) -> None:
        """It is not connected yet; use `connect`."""
        if not (path := socket or os.environ.get("STAGEWIRE_SOCKET")):
            raise AgentUnavailable(
                "STAGEWIRE_SOCKET is not set; run this program as a stage of a StagePipeline,"
                " on a cluster or with `stagewire run`"
            )
        self.rank = int(os.environ.get("LOCAL_RANK") or 0) if rank is None else rank
        self.client = core.Client(Path(path).absolute(), self.rank)
        self.operations = Operations(self.client)
        self._io = self.client.blocking

    @property
    def stage(self) -> str:
        return self.operations.stage

    @property
    def id(self) -> str:
        """Names this wire and its pod, for a receiver to pass to `get` as `sender`."""
        return self.operations.id

    def put(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        ttl: float | None = None,
        in_place: bool = False,
        readers: int = 1,
        evictable: bool = False,
    ) -> None:
        """Hold `value` for whichever replica of `stage` gets `key`, replacing any earlier one.

        Returns once the value is in the pool. Raises PoolFull if there is no room in time. `ttl`
        takes the place of the edge's. Later writes to the value do not change the payload, unless
        `in_place` is set: then large tensors that were received, or are from `empty`, are sent from
        where they lie, and must not be written to any more.

        It is freed after `readers` gets or declines. If it is `evictable`, it is dropped when
        another payload needs its room, and its readers are told.
        """
        header = header_for(ttl, readers, evictable)
        run(self.operations.put(self._io, stage, key, value, timeout, header, in_place))

    def start_put(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        ttl: float | None = None,
        in_place: bool = False,
        readers: int = 1,
        evictable: bool = False,
    ) -> Transfer:
        """`put`, in the background. The value may be changed once the transfer is done."""
        header = header_for(ttl, readers, evictable)
        return self.operations.start_put(stage, key, value, timeout, header, in_place)

    def offer(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        ttl: float | None = None,
    ) -> None:
        """Queue `value` for the first replica of `stage` to `take`. `get` does not see it.

        Every offer is delivered, also those that share a key. It waits for room as `put` does.
        """
        header = None if ttl is None else header_for(ttl)
        run(self.operations.offer(self._io, stage, key, value, timeout, header))

    def get(
        self,
        stage: str,
        key: str,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        device: Any = None,
        into: object = None,
        sender: str | None = None,
        type: Any = None,
    ) -> Any:
        """Consume the value that any replica of `stage` put under `key`, or raise Timeout.

        Its tensors are on `device`; by default on the host, or with an engine on the pool's device.
        `into` mirrors the value, and names the places to fill: `Pages`, tensors or arrays.

        With `sender`, the `id` of a wire, only that wire's pod is asked, and PayloadLost is raised
        as soon as the value cannot come from there.

        With `type`, the value is converted to that, and validated. One that does not fit raises
        UnsupportedValue, and stays with its sender.
        """
        if timeout == 0 and key.__class__ is str and sender is None:
            self._check_for_miss("get", stage, key, Address("put", key))
        receive = self.operations.receive
        return run(receive(self._io, "get", stage, key, timeout, device, into, sender, type)).value

    def start_get(
        self,
        stage: str,
        key: str,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        device: Any = None,
        into: object = None,
        sender: str | None = None,
        type: Any = None,
    ) -> Transfer:
        """`get`, in the background. The transfer's result is the value."""
        return self.operations.start_get(stage, key, timeout, device, into, sender, type)

    def take(
        self,
        stage: str,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        device: Any = None,
        type: Any = None,
    ) -> tuple[str, Any]:
        """Consume the oldest offer from `stage` and return its key and value, or raise Timeout."""
        if timeout == 0:
            self._check_for_miss("take", stage, None, None)
        delivery = run(
            self.operations.receive(self._io, "take", stage, None, timeout, device, kind=type)
        )
        return delivery.address.key, delivery.value

    def decline(self, stage: str, key: str, *, ttl: float | None = DECLINE_SECONDS) -> None:
        """Count as one of the key's readers without fetching it, now or within `ttl`."""
        run(self.operations.decline(self._io, stage, key, ttl))

    def fail(self, stage: str, key: str, reason: object = "no reason was given") -> None:
        """Say that `key` will never be put, so that its readers get PayloadLost at once.

        That stands for the edge's `ttl`, or until the key is put after all.
        """
        run(self.operations.fail(self._io, stage, key, reason))

    def discard(self, stage: str, key: str) -> bool:
        """Withdraw this pod's put of `key`, and all its offers of it. False if there was nothing.

        A receiver that is already reading it still gets the whole value.
        """
        return run(self.operations.discard(self._io, stage, key))

    def empty(
        self,
        stage: str,
        shape: int | Sequence[int],
        dtype: Any,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Any:
        """A tensor of zeros inside the pool, so that sending it to `stage` copies nothing.

        A torch dtype gives a tensor, and any other a numpy array. It counts against the edge's
        budget for as long as it lives. Writing to it after sending it changes no payload, and
        copies the pages that are written. With an engine, it is on the pool's device, and `put`
        copies it unless `in_place` is set.
        """
        return run(self.operations.empty(self._io, stage, shape, dtype, timeout))

    def open_stream(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT, *, merge: bool = False
    ) -> StreamWriter:
        """Ordered chunks for whichever replica of `stage` reads `key`.

        Each must be delivered within `timeout`, or the stream is aborted. With `merge`, they are
        merged here and sent as one, at the end of the stream or of each segment.
        """
        return self.operations.open_stream(stage, key, timeout, merge)

    def read_stream(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT
    ) -> StreamReader:
        """The chunks that a replica of `stage` streams under `key`, waiting `timeout` for each."""
        return self.operations.read_stream(stage, key, timeout)

    def rank_queue(
        self,
        name: str = "batches",
        *,
        depth: int = 64,
        ranks: int | None = None,
        reads: bool = True,
    ) -> RankQueue:
        """A queue from one process to every rank of this replica, which must all open it.

        `ranks` is the number in each pod, and defaults to the stage's. A process that only puts
        passes `reads=False`.
        """
        return RankQueue(self.operations.writers, name, depth, ranks, self.rank if reads else None)

    def signal(
        self,
        name: str,
        shape: int | Sequence[int] | None = None,
        dtype: Any = None,
        *,
        create: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Signal:
        """A numpy array that this pod's processes share by name. A new one is all zeros.

        With `create=False`, or no shape, it waits up to `timeout` for another process to make it.
        """
        return Signal(self.client.socket.parent, name, shape, dtype, create, seconds(timeout))

    def report_load(self, queued: int = 0, executing: int = 0) -> None:
        """Tell the operator how many requests this program has taken on and not finished.

        They count toward the stage's backlog, and keep a replica from seeming idle, until the next
        report, the end of this wire, or a restart of the agent.
        """
        run(self.operations.report_load(self._io, queued, executing))

    def figures(self, timeout: float | None = DEFAULT_TIMEOUT) -> Figures:
        """The agent's pool use, peers and counts, for each edge."""
        return run(self.operations.figures(self._io, timeout))

    def close(self, timeout: float | None = CLOSE_SECONDS) -> list[str]:
        """Abort open streams, wait for ended ones and for puts in flight, and name what is stuck.

        What is in the pool stays there for its receiver, and tensors stay valid. Calls in progress
        end with AgentUnavailable.
        """
        return run(self.operations.close(self._io, timeout))

    def __enter__(self) -> Wire:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_for_miss(
        self, verb: str, stage: str, key: str | None, address: Address | None
    ) -> None:
        """The core does this too, but a repeated poll takes half the time if it ends here."""
        if reason := core.known_miss(self._io, stage, address):
            raise Timeout(_miss_message(verb, key, stage, self.operations.stage, reason)).at(stage)


@functools.lru_cache(maxsize=1024)
def _miss_message(verb: str, key: str | None, sender: str, receiver: str, reason: str) -> str:
    return f"{context_of(verb, key, sender, receiver)}: {reason}"
