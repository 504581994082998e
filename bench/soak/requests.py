"""The programs of the soak of requests. Each front checks its own answers, and logs each outcome.

    python -m bench.soak.requests front|middle|last LOG PATTERN SEED [EARLIER_LOG]

A request names a stretch of the pattern, and how many results it wants. It has the same answer on
every attempt. The middle stage batches, and the last is async.
"""

import asyncio
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import stagewire
from stagewire.units import KiB, MiB

DEADLINE = 120.0  # twice the longest run of faults
FAILURES = "lost", "hung", "doubled", "reordered", "wrong"
_AT_ONCE = 24


def outcome(results: list[Any], expected: list[Any]) -> str:
    """Each is a pair of its index and its content."""
    indexes = [index for index, _ in results]
    if len(set(indexes)) < len(indexes):
        return "doubled"
    if indexes != sorted(indexes):
        return "reordered"
    if len(indexes) < len(expected):
        return "lost"
    return "right" if results == expected else "wrong"


def reckon(logs: Iterable[Iterable[str]]) -> dict[str, float]:
    """A request whose front was killed has no line."""
    counts, longest = Counter[str](), 0.0
    for words in (line.split() for log in logs for line in log):
        if words[0] != "began":
            verdict, kind, attempts, seconds = words[:4]
            counts.update([verdict, f"{kind} requests", "requests"])
            counts["run again"] += int(attempts) > 1
            longest = max(longest, float(seconds))
    kinds = "requests", "single requests", "streamed requests", "run again", *FAILURES
    return {name: counts[name] for name in kinds} | {
        "longest request in seconds": round(longest, 1)
    }


async def _front(log: Path, pattern: str, seed: int) -> None:
    rng, source = random.Random(seed), np.memmap(pattern, np.uint8, "r").view(np.ndarray)
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)

    async def ask() -> str:
        size = rng.choices([64, 4 * KiB, 100 * KiB, 2 * MiB], [50, 48, 1.9, 0.1])[0]
        data = source[(start := rng.randrange(len(source) - size)) : start + size]
        count, began = rng.choice([0, 0, 0, rng.randint(1, 16)]), time.monotonic()
        request = {"data": data, "count": count, "via": rng.choice(["middle", "last"])}
        expected = [(index, _digest(data, index)) for index in range(count or 1)]
        results, attempts, cause = [], 1, ""
        try:
            options: dict[str, Any] = {"priority": rng.randrange(2), "resume": count > 0}
            async for result in await caller.submit(request, timeout=DEADLINE, **options):
                index, content, attempt = result.value
                results.append((index, content))
                attempts = max(attempts, attempt)
            verdict = outcome(results, expected)
        except stagewire.StagewireError as error:
            verdict, cause = "hung" if isinstance(error, TimeoutError) else "lost", f" {error!r}"
            print(f"a request was {verdict}:{cause}", file=sys.stderr)
        kind = "streamed" if count else "single"
        return f"{verdict} {kind} {attempts} {time.monotonic() - began:.3f}{cause}\n"

    async def keep_asking() -> None:
        while not stopping.is_set():
            lines.write(await ask())

    async with stagewire.AsyncCaller() as caller:
        with log.open("a", buffering=1) as lines:
            await asyncio.gather(*(keep_asking() for _ in range(_AT_ONCE)))


def _digest(data: Any, index: int) -> str:
    return xxhash.xxh3_64_hexdigest(data, seed=index)


def _middle(requests: list[stagewire.Request]) -> list[Any]:
    """It streams some answers itself, and leaves the others to the last stage."""

    def steps(request: stagewire.Request) -> Iterator[Any]:
        for index in range(len(request.delivered), request.payload["count"]):
            yield index, _digest(request.payload["data"], index)

    return [
        steps(each) if each.payload["count"] and each.payload["via"] == "middle" else each.payload
        for each in requests
    ]


async def _last(request: stagewire.Request) -> Any:
    async def relay(chunk: Any) -> AsyncIterator[Any]:
        yield (*chunk, request.attempt)
        async for chunk in request.chunks:
            yield (*chunk, request.attempt)

    async def steps(task: dict[str, Any]) -> AsyncIterator[Any]:
        for index in range(len(request.delivered), task["count"]):
            await asyncio.sleep(0.002)
            yield index, _digest(task["data"], index), request.attempt

    first = await anext(request.chunks)
    if isinstance(first, tuple):
        return relay(first)
    return steps(first) if first["count"] else (0, _digest(first["data"], 0), request.attempt)


def main(role: str, log: str, pattern: str, seed: str, earlier_log: str = "") -> None:
    wire = stagewire.connect(timeout=120)
    Path(log).write_text("began\n")
    if role == "front":
        asyncio.run(_front(Path(log), pattern, int(seed)))
    elif role == "middle":
        stagewire.Stage(_middle, batch_size=8, wire=wire).run()
    else:
        stagewire.Stage(_last, concurrency=32, wire=wire).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
