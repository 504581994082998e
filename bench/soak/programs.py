"""The stage programs. Each logs what it does, a line at a time, and stops at SIGTERM.

    python -m bench.soak.programs send|receive LOG PATTERN SEED [EARLIER_LOG]

A sender offers most payloads. With some it lists parts, which it then puts. A part that nobody got
would lie in the way of the largest payloads, so a receiver gets those that its forerunner owed.
"""

import contextlib
import itertools
import math
import os
import random
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import stagewire
from bench.soak.reckoning import RUN_OF_FAULTS
from stagewire.units import KiB, MiB

LARGEST = 400_000_000
TIMEOUT = 2.0
# By their share of payloads, the least and the most bytes.
_SIZES = {
    (4 * KiB, 64 * KiB): 90,
    (64 * KiB, MiB): 8.6,
    (MiB, 32 * MiB): 1.385,
    (32 * MiB, LARGEST): 0.01,
    (LARGEST, LARGEST): 0.005,
}


class Program:
    def __init__(self, log: str, socket: Path | None = None) -> None:
        self.stopping = False
        self.wire = stagewire.connect(socket=socket, timeout=120)
        self._owed: dict[str, float] = {}  # with when to give each up
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(self, *words: object) -> None:
        os.write(
            self._log, (" ".join(map(str, (round(time.monotonic(), 4), *words))) + "\n").encode()
        )

    def note_received(self, key: str, value: Any) -> None:
        self.note("got", key)  # at once, as a kill may come while it is being hashed
        self.note("had", key, xxhash.xxh3_64_hexdigest(value["data"]))

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """A call that fails has had no effect."""
        try:
            yield
        except (stagewire.Timeout, stagewire.PoolFull, stagewire.AgentUnavailable):
            self.note("failed")
        except stagewire.PayloadLost:
            self.note("heard-of-loss")

    def send(self, pattern: str, seed: int) -> None:
        rng, source = random.Random(seed), np.memmap(pattern, np.uint8, "r").view(np.ndarray)
        keys = (f"{seed:x}-{number}" for number in itertools.count())

        def send(verb: str, key: str, most: float, parts: tuple[str, ...] = ()) -> None:
            low, high = rng.choices(list(_SIZES), list(_SIZES.values()))[0]
            size = int(min(low * (high / low) ** rng.random(), most))
            start = rng.randrange(len(source) - size)
            value: dict[str, Any] = {"data": source[start : start + size], "parts": parts}
            self.note("try", key, xxhash.xxh3_64_hexdigest(value["data"]), size, verb)
            while not self.stopping:
                with self.calling():
                    getattr(self.wire, verb)("b", key, value, TIMEOUT)
                    self.note("sent", key)
                    break

        while not self.stopping:
            parts = tuple(itertools.islice(keys, 4 * (rng.random() < 0.05)))
            send("offer", next(keys), 64 * KiB if parts else math.inf, parts)
            for part in parts:
                send("put", part, 4 * MiB)

    def owe(self, parts: Iterable[str]) -> None:
        for part in parts:
            self.note("owes", part)
            self._owed[part] = time.monotonic() + RUN_OF_FAULTS

    def get_part(self, part: str, timeout: float) -> None:
        self.note_received(part, self.wire.get("a", part, timeout))
        del self._owed[part]

    def poll_for_parts(self) -> None:
        for part, deadline in list(self._owed.items()):
            with contextlib.suppress(stagewire.Timeout, stagewire.PayloadLost):
                self.get_part(part, 0)
            if time.monotonic() > deadline:  # its sender was killed before it was put
                self._owed.pop(part, None)

    def receive(self, seed: int) -> None:
        rng, kept, polled = random.Random(seed), [], 0.0
        while not self.stopping:
            with self.calling():
                if time.monotonic() > polled + 0.1:
                    self.poll_for_parts()
                    polled = time.monotonic()
                key, value = self.wire.take("a", TIMEOUT)
                self.note_received(key, value)
                self.owe(value["parts"])
                if rng.random() < 0.01:  # a view that lives on must not change
                    kept.append((key, value))
                    for old in kept[:-8]:
                        self.note("had", old[0], xxhash.xxh3_64_hexdigest(old[1]["data"]))
                    del kept[:-8]
                for part in value["parts"]:
                    self.get_part(part, TIMEOUT)


def _still_owed(log: str) -> set[str]:
    owed = set()
    for line in Path(log).read_text().splitlines():
        match line.split():
            case [_, "owes", part]:
                owed.add(part)
            case [_, "got", key]:
                owed.discard(key)
    return owed


def main(role: str, log: str, pattern: str, seed: str, earlier_log: str = os.devnull) -> None:
    program = Program(log)
    signal.signal(signal.SIGTERM, lambda *_: setattr(program, "stopping", True))
    if role == "receive":
        program.owe(_still_owed(earlier_log))
    program.note("began")
    program.send(pattern, int(seed)) if role == "send" else program.receive(int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
