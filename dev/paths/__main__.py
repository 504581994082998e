"""`python -m dev.paths`."""

import contextlib
import json
import socket
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from dev import releases
from dev.paths import programs
from dev.remote import Remote
from dev.rig import Rig
from dev.shell import Unavailable

_WARM_UP = 40
_PAUSE = 0.02  # so that the work that an operation defers is done, and not shared with the next


class Function(NamedTuple):
    file: str
    name: str
    message: str  # the type that it was given, if it frames messages


Calls = dict[Function, float]  # in one operation, on average
Operation = Callable[[int], object]


def _put_and_get(a: Remote, b: Remote) -> Operation:
    a.create(programs.Transferring)
    b.create(programs.Transferring)
    return lambda number: (a.call("put", str(number)), b.call("get", str(number)))


def _request(a: Remote, b: Remote) -> Operation:
    b.create(programs.echo)
    a.create(programs.Calling)
    return lambda _: a.call("ask")


_PATHS = {
    "A 4 KiB put -> get": (["ab"], _put_and_get),
    "An echoed request": (["ab", "ba"], _request),
}


@click.command()
@click.argument("revision", required=False)
@click.option("--count", default=200, type=click.IntRange(1), help="Operations to average over.")
@click.option("--verbose", is_flag=True, help="List the calls by function, most first.")
def main(revision: str | None, count: int, verbose: bool) -> None:
    """Count what a payload and a request cross, in both programs and both agents.

    REVISION is a git revision, in place of the working tree.
    """
    try:
        project = releases.checkout(revision)
    except Unavailable as reason:
        raise click.ClickException(str(reason)) from None
    for title, (edges, prepare) in _PATHS.items():
        with _pipeline(project, edges) as (a, b, collect):
            calls = _average(prepare(a, b), collect, count)
        print(f"{title}: {summary(calls)}")
        for function in sorted(calls, key=lambda each: -calls[each]) if verbose else ():
            if abs(calls[function]) >= 0.05:
                print(f"{calls[function]:8.1f}  {' '.join(function)}".rstrip())
    for folder in ("agent", "operator"):
        files = list((project / folder).rglob("*.py"))
        lines = sum(file.read_bytes().count(b"\n") for file in files)
        print(f"{folder}/: {lines:,} lines in {len(files)} files")


def summary(calls: Calls) -> str:
    """A file is on the path if at least every other operation makes a call in it."""
    by_file: dict[str, float] = defaultdict(float)
    by_name: dict[str, float] = defaultdict(float)
    for function, count in calls.items():
        by_file[function.file] += count
        if function.message != "Ping":
            by_name[function.name.rpartition(".")[2]] += count
    local, remote = by_name["frame"], by_name["link_frame"]
    files = sum(count >= 0.5 for count in by_file.values())
    # The first release framed messages between agents with `frame` too.
    split = f" ({local:.1f} on unix sockets, {remote:.1f} between agents)" if remote else ""
    return (
        f"{files} files, {sum(calls.values()):.0f} calls, "
        f"{local + remote:.1f} messages{split}, {by_name['ring']:.1f} rings"
    )


@contextlib.contextmanager
def _pipeline(
    project: Path, edges: Sequence[str]
) -> Iterator[tuple[Remote, Remote, Callable[[], Counter[Function]]]]:
    """Yields each stage's worker, and what collects the counts since it was last called."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = {
            "PYTHONPATH": f"{Path(__file__).with_name('startup')}:{project / 'agent'}",
            "STAGEWIRE_PATHS_PACKAGE": str(project / "agent/stagewire"),
            "STAGEWIRE_PATHS_FOLDER": str(folder),
        }
        rig = Rig([{"from": edge[0], "to": edge[1], "payloadSize": "1Mi"} for edge in edges])
        stack.callback(rig.close)
        pods = [rig.add(stage, prefix=["env", *map("=".join, env.items())]) for stage in "ab"]
        rig.wait_reported()
        a, b = (
            stack.enter_context(
                contextlib.closing(Remote([], env | {"STAGEWIRE_SOCKET": str(pod.socket)}))
            )
            for pod in pods
        )
        pids = [a.pid, b.pid, *(pod.process.pid for pod in pods)]
        yield a, b, lambda: sum((_counts(folder / str(pid)) for pid in pids), Counter())


def _counts(address: Path) -> Counter[Function]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(address))
        with connection.makefile() as answer:
            return Counter({Function(*key): count for key, count in json.load(answer)})


def _average(operation: Operation, collect: Callable[[], Counter[Function]], count: int) -> Calls:
    """The calls for each operation, less those that the processes make in as long when idle."""

    def run(numbers: range) -> Counter[Function]:
        for number in numbers:
            operation(number)
            time.sleep(_PAUSE)
        return collect()

    run(range(_WARM_UP))
    started = time.monotonic()
    calls = run(range(_WARM_UP, _WARM_UP + count))
    time.sleep(time.monotonic() - started)
    calls.subtract(collect())
    return {function: total / count for function, total in calls.items()}


if __name__ == "__main__":
    main()
