"""Keeping one command running."""

import asyncio
import contextlib
import signal
import time
from collections import deque
from collections.abc import Callable

from stagewire_operator.local.process import Process, say
from stagewire_operator.local.shortages import OomKills, shortage_at_exit, shortage_behind

_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 30.0
_CANNOT_RUN = 127
_LAST_LINES = 5  # of a process that has failed, in which to look for the cause


class Supervisor:
    def __init__(self, label: str, hold_output: bool = False) -> None:
        """With `hold_output`, nothing is shown until `show_output` is called."""
        self.shortage = ""  # what the last process failed for lack of, with the remedy
        self._label = label
        self._held: list[tuple[str, bytes | str]] | None = [] if hold_output else None
        self._last_lines: deque[bytes] = deque(maxlen=_LAST_LINES)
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

    def show_output(self) -> None:
        held, self._held = self._held or [], None
        for prefix, line in held:
            say(prefix, line)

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
            status = await self._run_once(argv, env)
            if self._stopping.is_set():
                return
            if self.shortage:
                self._say("stagewire", f"{self._label}: {self.shortage}")
            if not should_restart(status):
                self._say("stagewire", f"{self._label} exited with status {status}")
                on_exit(status)
                return
            if time.monotonic() - started > _LONGEST_BACKOFF:
                backoff = _FIRST_BACKOFF
            self._say(
                "stagewire",
                f"{self._label} exited with status {status}; restarting in {backoff:g}s",
            )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    async def _run_once(self, argv: list[str], env: dict[str, str]) -> int:
        self._last_lines.clear()
        oom_kills = OomKills()
        try:
            self._process = await Process.start(self._write_line, argv, env)
            status = await self._process.wait()
        except (OSError, RuntimeError, ValueError) as error:  # the second is for lack of a thread
            self._say("stagewire", f"{self._label} cannot run {argv[0]!r}: {error}")
            self.shortage = shortage_behind(error)
            return _CANNOT_RUN
        said = b"\n".join(self._last_lines).decode(errors="replace")
        self.shortage = oom_kills.explain(status) or shortage_at_exit(status, said)
        return status

    def _write_line(self, line: bytes) -> None:
        self._last_lines.append(line)
        self._say(self._label, line)

    def _say(self, prefix: str, line: bytes | str) -> None:
        if self._held is None:
            say(prefix, line)
        else:
            self._held.append((prefix, line))
