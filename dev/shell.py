"""Running programs, and saying what is going on."""

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from dev import CACHE, ROOT

TOOL_FOLDERS = [CACHE / "tools/bin", CACHE / "downloads"]


class Unavailable(Exception):
    """This machine cannot do it. The message says what is missing, and how to get it."""


def use_cached_tools() -> None:
    """Put the programs that we install first on PATH, and the system's own last."""
    folders = [*map(str, TOOL_FOLDERS), *os.environ["PATH"].split(os.pathsep), "/usr/sbin", "/sbin"]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))


def run(*argv: str | Path, env: dict[str, str] | None = None, cwd: Path = ROOT) -> None:
    subprocess.run(
        argv, check=True, cwd=cwd, env=os.environ | (env or {}), stdin=subprocess.DEVNULL
    )


def succeeds(*argv: str | Path) -> bool:
    try:
        return subprocess.run(argv, capture_output=True, timeout=30).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def note(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def step(text: str) -> Iterator[None]:
    note(text)
    started = time.monotonic()
    yield
    if (seconds := time.monotonic() - started) >= 2:
        print(f"    took {seconds:.0f}s", file=sys.stderr, flush=True)


@contextlib.contextmanager
def alone(name: str) -> Iterator[None]:
    """Waits for any other process of this checkout that is doing the same."""
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
