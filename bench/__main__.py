"""Times `get` of a 256 MiB payload beside a bare socket, and fails if it misses its target."""

import contextlib
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench import bare, network
from dev.rig import Rig

SIZE = 256 << 20
ROUNDS = 21
TARGET = 0.7


def measure(there: list[str]) -> dict[str, float]:
    """Median seconds, over shuffled rounds after one to warm up."""
    expected = bare.pattern(SIZE)
    serve = [*there, sys.executable, "-m", "bench.bare", str(SIZE)]
    with (
        subprocess.Popen(serve, stdout=subprocess.PIPE) as server,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(server.kill)
        assert server.stdout is not None
        server.stdout.readline()
        reader = stack.enter_context(contextlib.closing(bare.Reader(SIZE)))
        rig = stack.enter_context(contextlib.closing(Rig([{"from": "a", "to": "b"}])))
        sender, receiver = (
            rig.add("a", network.SENDER_HOST, there),
            rig.add("b", network.RECEIVER_HOST),
        )
        rig.wait_connected()

        methods: dict[str, Callable[[], Any]] = {
            "bare": reader.read,
            "stagewire": lambda: receiver.wire.get("a", "k"),
        }
        times: dict[str, list[float]] = {name: [] for name in methods}
        for _ in range(1 + ROUNDS):
            sender.wire.put("b", "k", expected)
            for name in random.sample(list(methods), len(methods)):
                started = time.perf_counter()
                received = methods[name]()
                times[name].append(time.perf_counter() - started)
                if not np.array_equal(received, expected):
                    sys.exit(f"{name} delivered wrong bytes")
                received[:] = 0  # so that the next round cannot pass on these
                del received
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def main() -> None:
    network.enter_namespace()
    ratios = []
    print(f"256 MiB, median of {ROUNDS}   bare socket   stagewire get   ratio")
    for congestion_control in ("cubic", "bbr"):
        with network.sender_namespace(congestion_control) as there:
            bare_rate, rate = (SIZE / seconds / 1e9 for seconds in measure(there).values())
        ratios.append(rate / bare_rate)
        print(f"{congestion_control:24} {bare_rate:6.2f} GB/s {rate:10.2f} GB/s {ratios[-1]:7.2f}")
    if min(ratios) < TARGET:
        sys.exit(f"the target is a ratio of {TARGET}")


if __name__ == "__main__":
    main()
