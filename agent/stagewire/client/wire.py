"""The public API."""

from __future__ import annotations

import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stagewire.client.connection import Connection, Connections
from stagewire.client.grace import keep_grace_period
from stagewire.client.receiving import Inlet
from stagewire.client.sending import Outlet, allocate
from stagewire.codec import libraries
from stagewire.errors import (
    AgentUnavailable,
    StagewireError,
    Timeout,
    UnknownEdge,
    UnsupportedValue,
)
from stagewire.protocol import MAX_KEY_BYTES
from stagewire.protocol.figures import Figures
from stagewire.protocol.local import Discard, Discarded, Inspect, Load, Noted

T = TypeVar("T")

DEFAULT_TIMEOUT = 30.0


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
        self._connections = Connections(socket)
        self._outlets: dict[str, Outlet] = {}
        self._inlets: dict[str, Inlet] = {}
        welcome = self._call("connect", timeout, lambda connection: connection.welcome)
        self.stage = welcome.stage
        keep_grace_period(welcome.stage_grace)

    def put(
        self, stage: str, key: str, value: object, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        """Hold `value` for whichever replica of `stage` gets `key`, replacing any earlier one.

        Returns once the value is in the pool. Raises PoolFull if there is no room in time.
        """
        self._send("put", stage, key, value, timeout)

    def offer(
        self, stage: str, key: str, value: object, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        """Like `put`, but for the first replica of `stage` to `take`. `get` does not see it."""
        self._send("offer", stage, key, value, timeout)

    def get(self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Consume the value that any replica of `stage` put under `key`, or raise Timeout."""
        return self._receive("get", stage, key, timeout)[1]

    def take(self, stage: str, timeout: float | None = DEFAULT_TIMEOUT) -> tuple[str, Any]:
        """Consume the oldest offer from `stage` and return its key and value, or raise Timeout."""
        return self._receive("take", stage, None, timeout)

    def discard(self, stage: str, key: str) -> bool:
        """Withdraw what this pod put or offered under `key`. False if there was nothing.

        A receiver that is already reading it still gets the whole value.
        """
        context = _context("discard", key, self.stage, stage)

        def discard(on: Connection) -> bool:
            return on.expect(Discard(_stage(stage), _key(key)), Discarded).found

        return self._call(context, DEFAULT_TIMEOUT, discard)

    def empty(
        self,
        stage: str,
        shape: int | Sequence[int],
        dtype: Any,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Any:
        """An uninitialised tensor inside the pool, so that sending it to `stage` copies nothing.

        A torch dtype gives a tensor, and any other a numpy array. It counts against the edge's
        budget for as long as it lives. Do not write to it after sending it.
        """
        context = _context("empty", None, self.stage, stage)
        try:
            lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
            if any(length < 0 for length in lengths):
                raise ValueError(f"the shape {lengths} has a negative length")
            library, dtype = _library_of(dtype)
        except (TypeError, ValueError, ImportError) as error:
            raise UnsupportedValue(f"{context}: {error}") from None
        size = min(library.size_of(dtype, lengths), sys.maxsize)  # too large either way
        memory = self._call(context, timeout, lambda c: allocate(_stage(stage), size or 1, c))
        return library.view(memory[:size], dtype, lengths)

    def report_load(self, queued: int = 0, executing: int = 0) -> None:
        """Tell the operator how many requests this program has taken on and not finished.

        They count toward the stage's backlog, and keep a replica from seeming idle, until the next
        report, the end of this wire, or a restart of the agent.
        """
        if min(counts := (operator.index(queued), operator.index(executing))) < 0:
            raise ValueError(f"a load cannot be negative: queued {queued}, executing {executing}")
        load = Load(f"{self._name}-{os.getpid()}", *counts)
        self._call("report_load", DEFAULT_TIMEOUT, lambda c: c.expect(load, Noted))

    def figures(self) -> Figures:
        """The agent's pool use, peers and counts, for each edge."""
        return self._call("figures", DEFAULT_TIMEOUT, lambda c: c.expect(Inspect(), Figures))

    def close(self) -> None:
        """End the calls in progress with AgentUnavailable. Payloads and tensors are unaffected."""
        self._connections.close()
        self._outlets.clear()
        self._inlets.clear()

    def __enter__(self) -> Wire:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, verb: str, stage: str, key: str, value: object, timeout: float | None) -> None:
        try:
            outlet = self._outlets.get(stage) if type(stage) is str else None
            if outlet is None:
                outlet = _end(self._outlets, Outlet, self._connections, stage)
            outlet.send(_key(key), value, verb == "offer", _seconds(timeout))
        except StagewireError as error:
            raise _named(_context(verb, key, self.stage, stage), error) from None

    def _receive(
        self, verb: str, stage: str, key: str | None, timeout: float | None
    ) -> tuple[str, Any]:
        try:
            inlet = self._inlets.get(stage) if type(stage) is str else None
            if inlet is None:
                inlet = _end(self._inlets, Inlet, self._connections, stage)
            key = None if verb == "take" else _key(key)
            if timeout != 0 or (reason := inlet.known_miss(key)) is None:
                return inlet.receive(key, _seconds(timeout))
        except StagewireError as error:
            raise _named(_context(verb, key, stage, self.stage), error) from None
        raise Timeout(f"{_context(verb, key, stage, self.stage)}: {reason}")

    def _call(self, context: str, timeout: float | None, step: Callable[[Connection], T]) -> T:
        try:
            return self._connections.call(_seconds(timeout), step)
        except StagewireError as error:
            raise _named(context, error) from None


def _end(
    ends: dict[str, T], make: Callable[[Connections, str], T], on: Connections, stage: str
) -> T:
    stage = _stage(stage)
    return ends.get(stage) or ends.setdefault(stage, make(on, stage))


def _seconds(timeout: float | None) -> float:
    if timeout is DEFAULT_TIMEOUT:
        return timeout
    seconds = math.inf if timeout is None else float(timeout)
    if math.isnan(seconds):
        raise ValueError("the timeout is not a number")
    return seconds


def _stage(name: object) -> str:
    """A plain str, also from a subclass such as numpy's or an enum's."""
    if isinstance(name, str) and name.isascii():
        return str.__str__(name)
    raise UnknownEdge("there is no such edge: give the stage's name, as the manifest spells it")


def _key(key: object) -> str:
    if type(key) is str and len(key) <= MAX_KEY_BYTES and key.isascii():
        return key
    try:
        if isinstance(key, str) and len(key.encode()) <= MAX_KEY_BYTES:
            return str.__str__(key)
    except UnicodeEncodeError:
        pass
    raise UnsupportedValue(f"a key is a str of at most {MAX_KEY_BYTES} UTF-8 bytes")


def _context(verb: str, key: object, sender: object, receiver: object) -> str:
    """How errors name this call."""
    what = verb if verb in ("take", "empty") else f"{verb} {key!r:.200}"
    return f"{what} on edge {sender} -> {receiver}"


def _named(context: str, error: StagewireError) -> StagewireError:
    return type(error)(f"{context}: {error}")


def _library_of(dtype: Any) -> tuple[Any, Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        return libraries.torch(), libraries.torch().parse_dtype(str(dtype).removeprefix("torch."))
    return libraries.numpy(), libraries.numpy().plain_dtype(dtype)
