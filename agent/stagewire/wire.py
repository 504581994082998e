"""The public API."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stagewire.client.arguments import DEFAULT_TIMEOUT, seconds, stage_name, user_key
from stagewire.client.connection import Connection
from stagewire.client.ends import Ends
from stagewire.client.grace import keep_grace_period
from stagewire.client.wording import context_of, named
from stagewire.codec import libraries
from stagewire.errors import AgentUnavailable, StagewireError, Timeout, UnsupportedValue
from stagewire.protocol.figures import Figures
from stagewire.protocol.local import Discard, Discarded, Inspect, Load, Terms
from stagewire.ranks.queue import RankQueue
from stagewire.ranks.signals import Signal
from stagewire.streams.post import Post
from stagewire.streams.reader import StreamReader
from stagewire.streams.writer import StreamWriter

T = TypeVar("T")

CLOSE_SECONDS = 5.0


def connect(
    *,
    rank: int | None = None,
    socket: str | os.PathLike[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Wire:
    """Connect to this pod's agent, waiting up to `timeout` seconds for it to start.

    `rank` defaults to LOCAL_RANK, and `socket` to STAGEWIRE_SOCKET.
    """
    path = socket or os.environ.get("STAGEWIRE_SOCKET")
    if not path:
        raise AgentUnavailable(
            "STAGEWIRE_SOCKET is not set; run this program as a stage of a StagePipeline,"
            " on a cluster or with `stagewire run`"
        )
    if rank is None:
        rank = int(os.environ.get("LOCAL_RANK") or 0)
    return Wire(Path(path).absolute(), rank, timeout)


class Wire:
    """A stage's connection to its edges. Threads may share it, and forked children may use it.

    Every `timeout` is in seconds: 0 does not wait, and None waits without limit. Calls carry on
    through a restart of the agent.
    """

    def __init__(self, socket: Path, rank: int, timeout: float | None) -> None:
        self.rank = rank
        self._name = os.urandom(8).hex()
        self.ends = Ends(socket, rank)
        self.post = Post(self.ends)
        welcome = self._call("connect", timeout, lambda connection: connection.welcome)
        self.stage = welcome.stage
        keep_grace_period(welcome.stage_grace, welcome.stopping)

    def put(
        self,
        stage: str,
        key: str,
        value: object,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        ttl: float | None = None,
        in_place: bool = False,
    ) -> None:
        """Hold `value` for whichever replica of `stage` gets `key`, replacing any earlier one.

        Returns once the value is in the pool. Raises PoolFull if there is no room in time. `ttl`
        takes the place of the edge's. Later writes to the value do not change the payload, unless
        `in_place` is set: then large tensors that were received, or are from `empty`, are sent from
        where they lie, and must not be written to any more.
        """
        self._send("put", stage, key, value, timeout, ttl, in_place)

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
        self._send("offer", stage, key, value, timeout, ttl, False)

    def get(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT, *, device: Any = None
    ) -> Any:
        """Consume the value that any replica of `stage` put under `key`, or raise Timeout.

        Its tensors are on `device`; by default on the host, or with an engine on the pool's device.
        """
        return self._receive("get", stage, key, timeout, device)[1]

    def take(
        self, stage: str, timeout: float | None = DEFAULT_TIMEOUT, *, device: Any = None
    ) -> tuple[str, Any]:
        """Consume the oldest offer from `stage` and return its key and value, or raise Timeout."""
        return self._receive("take", stage, None, timeout, device)

    def discard(self, stage: str, key: str) -> bool:
        """Withdraw this pod's put of `key`, and all its offers of it. False if there was nothing.

        A receiver that is already reading it still gets the whole value.
        """
        context = context_of("discard", key, self.stage, stage)

        def discard(on: Connection) -> bool:
            return on.expect(Discard(stage_name(stage), user_key(key)), Discarded).found

        return self._call(context, DEFAULT_TIMEOUT, discard)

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
        context = context_of("empty", None, self.stage, stage)
        try:
            lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
            if any(length < 0 for length in lengths):
                raise ValueError(f"the shape {lengths} has a negative length")
            library, dtype = _library_of(dtype)
        except (TypeError, ValueError, ImportError) as error:
            raise UnsupportedValue(f"{context}: {error}") from None
        size = min(library.size_of(dtype, lengths), sys.maxsize)  # too large either way
        try:
            return self.ends.outlet(stage).empty(library, dtype, lengths, size, seconds(timeout))
        except StagewireError as error:
            raise named(context, error) from None

    def open_stream(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT, *, merge: bool = False
    ) -> StreamWriter:
        """Ordered chunks for whichever replica of `stage` reads `key`.

        Each must be delivered within `timeout`, or the stream is aborted. With `merge`, they are
        merged here and sent as one, at the end of the stream or of each segment.
        """
        try:
            return StreamWriter(
                self.post, stage_name(stage), user_key(key), seconds(timeout), merge
            )
        except StagewireError as error:
            raise named(context_of("open_stream", key, self.stage, stage), error) from None

    def read_stream(
        self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT
    ) -> StreamReader:
        """The chunks that any replica of `stage` streams under `key`, waiting `timeout` for
        each.
        """
        try:
            return StreamReader(self.post, stage_name(stage), user_key(key), seconds(timeout))
        except StagewireError as error:
            raise named(context_of("read_stream", key, stage, self.stage), error) from None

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
        return RankQueue(self.post, name, depth, ranks, self.rank if reads else None)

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
        return Signal(self.ends.socket.parent, name, shape, dtype, create, seconds(timeout))

    def report_load(self, queued: int = 0, executing: int = 0) -> None:
        """Tell the operator how many requests this program has taken on and not finished.

        They count toward the stage's backlog, and keep a replica from seeming idle, until the next
        report, the end of this wire, or a restart of the agent.
        """
        if min(counts := (operator.index(queued), operator.index(executing))) < 0:
            raise ValueError(f"a load cannot be negative: queued {queued}, executing {executing}")
        load = Load(f"{self._name}-{os.getpid()}", *counts)
        try:
            self.ends.report(load, DEFAULT_TIMEOUT)
        except StagewireError as error:
            raise named("report_load", error) from None

    def figures(self, timeout: float | None = DEFAULT_TIMEOUT) -> Figures:
        """The agent's pool use, peers and counts, for each edge."""
        return self._call("figures", timeout, lambda c: c.expect(Inspect(), Figures))

    def close(self, timeout: float | None = CLOSE_SECONDS) -> list[str]:
        """Abort open streams, wait for ended ones to be delivered, and name those that were not.

        What is in the pool stays there for its receiver, and tensors stay valid. Calls in progress
        end with AgentUnavailable.
        """
        stuck = self.post.close(seconds(timeout))
        self.ends.close()
        return stuck

    def __enter__(self) -> Wire:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(
        self,
        verb: str,
        stage: str,
        key: str,
        value: object,
        timeout: float | None,
        ttl: float | None,
        in_place: bool,
    ) -> None:
        terms = None if ttl is None else Terms(max(0.0, seconds(ttl)))
        try:
            outlet = self.ends.outlet(stage)
            outlet.send(
                user_key(key), value, verb == "offer", seconds(timeout), terms, True, in_place
            )
        except StagewireError as error:
            raise named(context_of(verb, key, self.stage, stage), error) from None

    def _receive(
        self, verb: str, stage: str, key: str | None, timeout: float | None, device: Any
    ) -> tuple[str, Any]:
        try:
            inlet = self.ends.inlet(stage)
            key = None if verb == "take" else user_key(key)
            if timeout != 0 or (reason := inlet.known_miss(key)) is None:
                return inlet.receive(key, seconds(timeout), inlet.placing(device))
        except StagewireError as error:
            raise named(context_of(verb, key, stage, self.stage), error) from None
        raise Timeout(f"{context_of(verb, key, stage, self.stage)}: {reason}")

    def _call(self, context: str, timeout: float | None, step: Callable[[Connection], T]) -> T:
        try:
            return self.ends.connections.call(seconds(timeout), step)
        except StagewireError as error:
            raise named(context, error) from None


def _library_of(dtype: Any) -> tuple[Any, Any]:
    if libraries.is_torch_dtype(dtype):
        return libraries.torch(), libraries.torch().parse_dtype(str(dtype).removeprefix("torch."))
    return libraries.numpy(), libraries.numpy().plain_dtype(dtype)
