"""Keeping one command running."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable

from stagewire_operator.local.process import Process, say

_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 30.0
_CANNOT_RUN = 127


class Supervisor:
    def __init__(self, label: str) -> None:
        self._label = label
        self._process: Process | None = None
        self._task: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()

    def start(
        self,
        argv: list[str],
        env: dict[str, str],
        should_restart: Callable[[int], bool],
        on_exit: Callable[[int], None],
    ) -> None:
        """Run `argv`, again while `should_restart(status)`, and then call `on_exit(status)`."""
        self._task = asyncio.create_task(self._keep_running(argv, env, should_restart, on_exit))

    def signal(self, signum: int) -> None:
        if self._process:
            self._process.signal(signum)

    async def stop(self, grace: float) -> None:
        self._stopping.set()
        if self._task:
            self.signal(signal.SIGTERM)
            await asyncio.wait([self._task], timeout=grace)
            while not self._task.done():  # it may be only now starting its process
                self.signal(signal.SIGKILL)
                await asyncio.wait([self._task], timeout=0.1)

    async def _keep_running(
        self,
        argv: list[str],
        env: dict[str, str],
        should_restart: Callable[[int], bool],
        on_exit: Callable[[int], None],
    ) -> None:
        backoff = _FIRST_BACKOFF
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                self._process = await Process.start(self._label, argv, env)
                status = await self._process.wait()
            except (OSError, ValueError) as error:
                say("stagewire", f"{self._label} cannot run {argv[0]!r}: {error}")
                status = _CANNOT_RUN
            if self._stopping.is_set():
                return
            if not should_restart(status):
                say("stagewire", f"{self._label} exited with status {status}")
                on_exit(status)
                return
            if time.monotonic() - started > _LONGEST_BACKOFF:
                backoff = _FIRST_BACKOFF
            say(
                "stagewire",
                f"{self._label} exited with status {status}; restarting in {backoff:g}s",
            )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
