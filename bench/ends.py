"""The two ends of a measurement. Each runs in a worker, and times its own calls."""

import itertools
import threading
import time
from mmap import PAGESIZE
from pathlib import Path
from typing import Any

from bench.payloads import Case, Pattern, Value, tensors_of

now = time.monotonic  # the same clock in every process


def key_of(number: int) -> str:
    return f"request-{number:08}"


class Sending:
    def __init__(self, pattern: Path, kind: Any, *arguments: object) -> None:
        self._pattern = Pattern(pattern)
        self._sender = kind(*arguments)
        self._starts: list[float] = []
        self._busy = False

    def address(self) -> Any:
        return self._sender.address

    def put(self, case: Case, numbers: range) -> tuple[list[Any], list[float]]:
        """Each one's ticket and seconds."""
        tickets, seconds = [], []
        for number in numbers:
            key, (value, extra) = key_of(number), self._prepare(case, number)
            started = now()
            tickets.append(self._sender.put(key, value))
            seconds.append(now() - started + extra)
        return tickets, seconds

    def put_soon(self, case: Case, number: int, pause: float) -> None:
        key, (value, extra) = key_of(number), self._prepare(case, number)
        time.sleep(pause)
        self._starts.append(now() - extra)
        self._sender.put(key, value)

    def starts(self) -> list[float]:
        starts, self._starts = self._starts, []
        return starts

    def offer(self, case: Case, numbers: range) -> None:
        values = [self._pattern.value(case, number) for number in numbers]
        offer = self._sender.wire.offer
        self._starts.append(now())
        for number, value in zip(numbers, values, strict=True):
            offer("b", key_of(number), value)

    def stream(self, case: Case, numbers: range, streams: int) -> None:
        """Going round the streams, a chunk at a time."""
        values = [self._pattern.value(case, number) for number in numbers]
        self._starts.append(now())
        writers = [self._sender.wire.open_stream("b", key_of(n)) for n in numbers[:streams]]
        for value, writer in zip(values, itertools.cycle(writers), strict=False):
            writer.send(value)
        for writer in writers:
            writer.end()

    def keep_busy(self, busy: bool) -> None:
        """Run Python on another thread, as a serving loop does."""

        def spin() -> None:
            while self._busy:
                sum(range(10))

        self._busy = busy
        if busy:
            threading.Thread(target=spin, daemon=True).start()

    def _prepare(self, case: Case, number: int) -> tuple[Value, float]:
        prepared: tuple[Value, float] = self._sender.prepare(self._pattern.value(case, number))
        return prepared


class Receiving:
    def __init__(self, pattern: Path, kind: Any, *arguments: object) -> None:
        self._pattern = Pattern(pattern)
        self._receiver = kind(*arguments)
        self._received: dict[int, Value] = {}

    def get(self, numbers: range, tickets: list[Any]) -> list[float]:
        seconds = []
        for number, ticket in zip(numbers, tickets, strict=True):
            key, started = key_of(number), now()
            self._received[number] = self._receiver.get(key, ticket)
            seconds.append(now() - started)
        return seconds

    def wait_for(self, number: int) -> float:
        """When it came."""
        self._received[number] = self._receiver.get(key_of(number), None)
        return now()

    def take(self, numbers: range) -> float:
        """When the last came."""
        take = self._receiver.wire.take
        taken = [take("a") for _ in numbers]
        ended = now()
        if [key for key, _ in taken] != list(map(key_of, numbers)):
            raise AssertionError("offers came out of order")
        self._received = dict(zip(numbers, (value for _, value in taken), strict=True))
        return ended

    def read_streams(self, numbers: range, streams: int) -> float:
        """When the last chunk came."""
        readers = [self._receiver.wire.read_stream("a", key_of(n)) for n in numbers[:streams]]
        chunks = [
            next(reader) for _, reader in zip(numbers, itertools.cycle(readers), strict=False)
        ]
        ended = now()
        if any(list(reader) for reader in readers):
            raise AssertionError("a stream had more chunks than were sent")
        self._received = dict(zip(numbers, chunks, strict=True))
        return ended

    def discard_stream(self, case: Case, numbers: range) -> None:
        """Get payloads as fast as they come, checking only the last."""
        for number in numbers:
            self._received.clear()
            self.wait_for(number)
        self.check(case)

    def miss(self, keys: int, seconds: float) -> float:
        """Poll for this long, and return the seconds that each poll took."""
        names, started, polls = [f"absent-{number}" for number in range(keys)], now(), 0
        while not polls or now() - started < seconds:
            if not all(map(self._receiver.misses, names)):
                raise AssertionError("a poll found a key that nobody put")
            polls += keys
        return (now() - started) / polls

    def check(self, case: Case) -> list[float]:
        """Check and drop what was received. Returns how long each took to read every page of."""
        seconds = []
        for number, value in self._received.items():
            arrays, started = [tensor.numpy() for tensor in tensors_of(value)], now()
            for array in arrays:
                array[::PAGESIZE].max()
            seconds.append(now() - started)
            self._pattern.check(case, number, value)
        self._received = {}
        return seconds
