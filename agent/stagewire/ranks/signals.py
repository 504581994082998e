"""Small numpy arrays that the processes of a pod share by name."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from stagewire.codec import libraries
from stagewire.core import DEFAULT_TIMEOUT, seconds
from stagewire.errors import Timeout, UnsupportedValue
from stagewire.pool.fences import fence
from stagewire.ranks.scratch import START, SharedFile, check_name, exclusively
from stagewire.shared import futex

_DESCRIPTION = slice(START + futex.SIZE, 1024)


class Signal:
    """`array` is the shared memory itself. It lasts while any process has the signal open."""

    def __init__(
        self,
        folder: Path,
        name: str,
        shape: int | Sequence[int] | None,
        dtype: Any,
        create: bool,
        timeout: float,
    ) -> None:
        check_name(name)
        self.name = name
        numpy, path = libraries.numpy(), folder / f"signal-{name}"
        lengths = (
            None
            if shape is None
            else [*map(operator.index, shape if isinstance(shape, Sequence) else [shape])]
        )
        creates = create and lengths is not None
        dtype = None if dtype is None and not creates else numpy.plain_dtype(dtype or "int32")
        if (lengths and min(lengths) < 1) or (dtype is not None and dtype.kind not in "biufc"):
            raise UnsupportedValue(f"signal {name!r}: it holds one or more numbers or booleans")

        deadline = time.monotonic() + timeout
        while True:
            with exclusively(folder):
                shared = SharedFile.find(path)
                if shared is None and lengths is not None and create:
                    shared = _create(path, lengths, dtype)
            if shared:
                break
            if time.monotonic() >= deadline:
                raise Timeout(
                    f"signal {name!r}: no process in this pod made it within {timeout:g}s"
                )
            time.sleep(futex.LONGEST_WAIT_SECONDS)  # there is no shared memory to wait on yet

        found_lengths, found_name = msgspec.json.decode(shared.memory[_DESCRIPTION].rstrip(b"\0"))
        found = numpy.plain_dtype(found_name)
        if lengths not in (None, found_lengths) or (dtype is not None and dtype != found):
            shared.presence.leave()
            asked = f"{dtype or found} {tuple(found_lengths if lengths is None else lengths)}"
            raise UnsupportedValue(
                f"signal {name!r} is {found} {tuple(found_lengths)}, not {asked}"
            )
        memory = memoryview(shared.memory)
        self.array = numpy.view(memory[_DESCRIPTION.stop :], found, tuple(found_lengths))
        self._shared = shared
        self._futex = futex.Futex(memory[START:])
        self._seen = self.array.copy()

    def set(self, value: Any, index: Any = ...) -> None:
        """`array[index] = value`, and wake whoever waits. A plain write takes them 50 ms to see.

        A process whose `wait` returns this value also sees all that was written before it.
        """
        fence()
        self.array[index] = value
        self._seen[index] = value
        self._futex.wake()

    def wait(
        self, until: Callable[[Any], object] | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Any:
        """A copy of the array, once `until` holds of it.

        By default, once it differs from what this object last returned, or was opened with or
        `set`.
        """

        def holds() -> object:
            now = self.array.copy()
            return (
                [now] if (until(now) if until else now.tobytes() != self._seen.tobytes()) else None
            )

        deadline = time.monotonic() + seconds(timeout)
        while not isinstance(found := holds(), list):
            if time.monotonic() >= deadline:
                raise Timeout(f"signal {self.name!r}: still {self.array!r:.200} after {timeout}s")
            self._futex.wait(holds, deadline)
        fence()
        self._seen = found[0].copy()
        return found[0]

    def close(self) -> None:
        self._shared.presence.leave()

    def __enter__(self) -> Signal:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _create(path: Path, lengths: list[int], dtype: Any) -> SharedFile:
    shared = SharedFile.create(
        path, _DESCRIPTION.stop - START + math.prod(lengths) * dtype.itemsize
    )
    description = msgspec.json.encode([lengths, dtype.str])
    shared.memory[_DESCRIPTION] = description.ljust(_DESCRIPTION.stop - _DESCRIPTION.start, b"\0")
    return shared
