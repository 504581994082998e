"""Timing payloads between two pods, one at a time, so that the pipeline's own keep their room."""

import contextlib
import secrets
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

from stagewire.units import KiB, MiB, format_size
from stagewire_operator.plugin.kubectl import KubectlFailed

_SIZES = 4 * KiB, 256 * MiB
_SHARES = 0.2, 0.8  # of the time

Ask = Callable[[str], list[float]]


def measure(sender: Sequence[str], receiver: Sequence[str], seconds: float) -> Iterator[str]:
    """A line for each size. The commands start the two ends of `stagewire.agent.probe`."""
    with _probe(sender) as put, _probe(receiver) as get:
        for asked, share in zip(_SIZES, _SHARES, strict=True):
            until, times = time.monotonic() + share * seconds, list[float]()
            while len(times) < 2 or time.monotonic() < until:
                key = f"stagewire-measure-{secrets.token_hex(8)}"
                (size,) = put(f"{key} {asked}")
                took, mapped = get(key)
                times.append(took)
            yield summary(int(size), times, bool(mapped))


def summary(size: int, times: Sequence[float], is_mapped: bool = False) -> str:
    """Of the later half, as the first ones wait for connections to be added."""
    later = times[len(times) // 2 :]
    median = statistics.median(later)
    rate = f", {8 * size / median / 1e9:.3g} Gbit/s" if size >= MiB else ""
    if is_mapped:
        rate = ", mapped from shared memory"
    return (
        f"get of {format_size(size)}: {1000 * median:.2f} ms{rate}"
        f" (the median of the last {len(later)}; the first took {1000 * times[0]:.2f} ms)"
    )


@contextlib.contextmanager
def _probe(argv: Sequence[str]) -> Iterator[Ask]:
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=errors) as process,
    ):

        def ask(line: str) -> list[float]:
            assert process.stdin and process.stdout  # noqa: PT018
            with contextlib.suppress(OSError):  # a broken pipe, which is EINVAL on Windows
                process.stdin.write(f"{line}\n".encode())
            if answer := process.stdout.readline():
                return list(map(float, answer.split()))
            process.wait()
            errors.seek(0)
            raise KubectlFailed(errors.read().decode(errors="replace").strip())

        yield ask
