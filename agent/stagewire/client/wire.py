"""The public API."""

from __future__ import annotations

import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stagewire.client import transfers
from stagewire.client.connection import Connection, Connections
from stagewire.client.grace import keep_grace_period
from stagewire.errors import AgentUnavailable, UnknownEdge, UnsupportedValue
from stagewire.protocol import MAX_KEY_BYTES
from stagewire.protocol.local import Discard, Discarded, Figures, Inspect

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
        self._connections = Connections(socket)
        welcome = self._call("connect", timeout, lambda connection: connection.welcome)
        self.stage = welcome.stage
        keep_grace_period(welcome.stage_grace)

    def put(
        self, stage: str, key: str, value: object, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        """Hold `value` for whichever replica of `stage` gets `key`, replacing any earlier one.

        Returns once the value is in the pool. Raises PoolFull if there is no room in time.
        """
        stage, key = _plain(stage), _plain(key)
        context = _context("put", key, self.stage, stage)
        self._call(context, timeout, lambda c: transfers.send(c, stage, key, value, offered=False))

    def offer(
        self, stage: str, key: str, value: object, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        """Like `put`, but for the first replica of `stage` to `take`. `get` does not see it."""
        stage, key = _plain(stage), _plain(key)
        context = _context("offer", key, self.stage, stage)
        self._call(context, timeout, lambda c: transfers.send(c, stage, key, value, offered=True))

    def get(self, stage: str, key: str, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Consume the value that any replica of `stage` put under `key`, or raise Timeout."""
        stage, key = _plain(stage), _plain(key)
        context = _context("get", key, stage, self.stage)
        return self._call(context, timeout, lambda c: transfers.receive(c, stage, key))[1]

    def take(self, stage: str, timeout: float | None = DEFAULT_TIMEOUT) -> tuple[str, Any]:
        """Consume the oldest offer from `stage` and return its key and value, or raise Timeout."""
        stage = _plain(stage)
        context = f"take on {_edge(stage, self.stage)}"
        return self._call(context, timeout, lambda c: transfers.receive(c, stage, None))

    def discard(self, stage: str, key: str) -> bool:
        """Withdraw what this pod put or offered under `key`. False if there was nothing.

        A receiver that is already reading it still gets the whole value.
        """
        stage, key = _plain(stage), _plain(key)
        context = _context("discard", key, self.stage, stage)
        request = Discard(stage, key)
        return self._call(context, DEFAULT_TIMEOUT, lambda c: c.expect(request, Discarded)).found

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
        stage = _plain(stage)
        context = f"empty on {_edge(self.stage, stage)}"
        try:
            lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
            if any(length < 0 for length in lengths):
                raise ValueError(f"the shape {lengths} has a negative length")
            library, dtype = _library_of(dtype)
        except (TypeError, ValueError, ImportError) as error:
            raise UnsupportedValue(f"{context}: {error}") from None
        size = min(library.size_of(dtype, lengths), sys.maxsize)  # too large either way
        memory = self._call(context, timeout, lambda c: transfers.allocate(c, stage, size or 1))
        return library.view(memory[:size], dtype, lengths)

    def figures(self) -> Figures:
        """The agent's pool use, peers and counts, for each edge."""
        return self._call("figures", DEFAULT_TIMEOUT, lambda c: c.expect(Inspect(), Figures))

    def close(self) -> None:
        """End the calls in progress with AgentUnavailable. Payloads and tensors are unaffected."""
        self._connections.close()

    def __enter__(self) -> Wire:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, context: str, timeout: float | None, step: Callable[[Connection], T]) -> T:
        seconds = math.inf if timeout is None else float(timeout)
        if math.isnan(seconds):
            raise ValueError(f"{context}: the timeout is not a number")
        try:
            return self._connections.call(context, seconds, step)
        except UnsupportedValue as error:
            raise UnsupportedValue(f"{context}: {error}") from None


def _plain(text: str) -> str:
    """A subclass, such as numpy's or an enum's, as a str. Other types are refused later."""
    return str.__str__(text) if isinstance(text, str) else text


def _edge(sender: str, receiver: str) -> str:
    edge = f"edge {sender} -> {receiver}"
    if not (isinstance(sender, str) and isinstance(receiver, str) and edge.isascii()):
        raise UnknownEdge(f"there is no {edge}: give the stage's name, as the manifest spells it")
    return edge


def _context(verb: str, key: str, sender: str, receiver: str) -> str:
    """How errors name this call. Checks the key, so that it is safe to name."""
    edge = _edge(sender, receiver)
    try:
        fits = len(str.encode(key)) <= MAX_KEY_BYTES
    except (TypeError, UnicodeEncodeError):
        fits = False
    if not fits:
        raise UnsupportedValue(
            f"{verb} {key!r:.60} on {edge}: a key is a str of at most {MAX_KEY_BYTES} UTF-8 bytes"
        )
    return f"{verb} {key!r} on {edge}"


def _library_of(dtype: Any) -> tuple[Any, Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        from stagewire.codec import torch_values

        return torch_values, torch_values.parse_dtype(str(dtype).removeprefix("torch."))

    from stagewire.codec import numpy_values

    return numpy_values, numpy_values.plain_dtype(dtype)
