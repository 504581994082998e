"""An object in a process of its own, which may be in another network namespace."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from dev.peers import FOLDER

# Keeping a burst in order to check it must not cost page faults that a real stage would not have.
_STEADY = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 28),
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
}


class Remote:
    def __init__(
        self,
        prefix: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        python: str = sys.executable,
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*prefix, python, "-m", __name__, str(theirs.fileno())],
                env={**os.environ, **_STEADY, **(env or {})},
                pass_fds=[theirs.fileno()],
            )
        self.pid = self._process.pid
        self._connection = Connection(ours.detach())

    def create(self, make: Callable[..., object], *arguments: object) -> None:
        self.start(make, *arguments)
        self.result()

    def call(self, method: str, *arguments: object) -> Any:
        self.start(method, *arguments)
        return self.result()

    def start(
        self, method: str | Callable[..., object], *arguments: object, reply: bool = True
    ) -> None:
        """With no reply, this process is not woken while something is being timed."""
        with self._alive():
            self._connection.send((method, arguments, reply))

    def has_result(self) -> bool:
        return self._connection.poll()

    def result(self) -> Any:
        with self._alive():
            failure, value = self._connection.recv()
        if failure:
            raise RuntimeError(f"a worker failed:\n{failure}")
        return value

    def pause(self, paused: bool) -> None:
        self._process.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    @contextlib.contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            raise RuntimeError(f"a worker exited with status {self._process.wait()}") from None


def cpu_seconds(pids: Sequence[int]) -> float:
    """Of all their threads, in user space and in the kernel."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # clock_getcpuclockid(3)


def _serve(connection: Connection) -> None:
    target = None
    while True:
        method, arguments, reply = connection.recv()
        try:
            if callable(method):
                target, value = method(*arguments), None
                gc.freeze()  # nor collections that walk all of torch
            else:
                value = getattr(target, method)(*arguments)
        except Exception:
            connection.send((traceback.format_exc(), None))
            raise
        if reply:
            connection.send((None, value))


if __name__ == "__main__":
    sys.path.append(str(FOLDER))
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, KeyboardInterrupt):
        os._exit(0)
