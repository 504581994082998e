"""The stage programs. Each logs what it does, a line at a time, and stops at SIGTERM.

    python -m bench.soak.programs send|receive LOG PATTERN SEED

A sender offers most payloads. Some it puts, and then offers a list of their keys.
"""

import contextlib
import itertools
import math
import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import stagewire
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

        def send(verb: str, most: float = math.inf, parts: tuple[str, ...] = ()) -> str:
            low, high = rng.choices(list(_SIZES), list(_SIZES.values()))[0]
            size = int(min(low * (high / low) ** rng.random(), most))
            start, key = rng.randrange(len(source) - size), next(keys)
            value: dict[str, Any] = {"data": source[start : start + size], "parts": parts}
            self.note("try", key, xxhash.xxh3_64_hexdigest(value["data"]), size, verb)
            while not self.stopping:
                with self.calling():
                    getattr(self.wire, verb)("b", key, value, TIMEOUT)
                    self.note("sent", key)
                    break
            return key

        while not self.stopping:
            count = 4 * (rng.random() < 0.05)
            parts = tuple(send("put", 4 * MiB) for _ in range(count))
            send("offer", 64 * KiB if parts else math.inf, parts)

    def receive(self, pattern: str, seed: int) -> None:
        rng, kept = random.Random(seed), []
        while not self.stopping:
            with self.calling():
                key, value = self.wire.take("a", TIMEOUT)
                self.note_received(key, value)
                if rng.random() < 0.01:  # a view that lives on must not change
                    kept.append((key, value))
                    for old in kept[:-8]:
                        self.note("had", old[0], xxhash.xxh3_64_hexdigest(old[1]["data"]))
                    del kept[:-8]
                for part in value["parts"]:  # any that does not come now is swept up at the end
                    self.note_received(part, self.wire.get("a", part, TIMEOUT))


def main(role: str, log: str, pattern: str, seed: str) -> None:
    program = Program(log)
    signal.signal(signal.SIGTERM, lambda *_: setattr(program, "stopping", True))
    program.note("began")
    getattr(program, role)(pattern, int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
