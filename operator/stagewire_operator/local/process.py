"""A child process whose output is read by lines, and whose group is killed when it exits."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

from stagewire_operator.local import prctl
from stagewire_operator.local.orphans import kill_group

_LONGEST_LINE = 1 << 16
_OUTPUT_SECONDS = 1.0  # how long to wait for output that something else still holds open


def say(prefix: str, line: str | bytes) -> None:
    """Write one line of the run's output. A closed stdout is ignored, so clean-up goes on."""
    data = line.encode() if isinstance(line, str) else line
    data = f"[{prefix}] ".encode() + data + b"\n"
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]


class Process(asyncio.SubprocessProtocol):
    def __init__(self, write_line: Callable[[bytes], None]) -> None:
        loop = asyncio.get_running_loop()
        self._write_line = write_line
        self._partial_line = b""
        self._exited: asyncio.Future[None] = loop.create_future()
        self._output_ended: asyncio.Future[None] = loop.create_future()
        self._transport: asyncio.SubprocessTransport

    @classmethod
    async def start(
        cls, write_line: Callable[[bytes], None], argv: Sequence[str], env: Mapping[str, str]
    ) -> "Process":
        transport, process = await asyncio.get_running_loop().subprocess_exec(
            lambda: cls(write_line),
            *argv,
            env=env,
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches only us, and we stop things in order
            preexec_fn=lambda: prctl.signal_when_parent_dies(signal.SIGKILL),
        )
        process._transport = transport
        return process

    def signal(self, signum: int) -> None:
        if self._exited.done():
            return
        if signum == signal.SIGKILL:
            kill_group(self._transport.get_pid())
        else:
            self._signal_group(signum)

    async def wait(self) -> int:
        """Wait for it to exit, kill what it left running, and return a shell-style status."""
        await asyncio.shield(self._exited)
        kill_group(self._transport.get_pid())
        await asyncio.wait([self._output_ended], timeout=_OUTPUT_SECONDS)
        self._signal_group(signal.SIGKILL)
        self._transport.close()
        status = self._transport.get_returncode() or 0
        return status if status >= 0 else 128 - status

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > _LONGEST_LINE:
            lines.append(self._partial_line)
            self._partial_line = b""
        for line in lines:
            self._write_line(line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if self._partial_line:
            self._write_line(self._partial_line)
        self._output_ended.set_result(None)

    def process_exited(self) -> None:
        self._exited.set_result(None)

    def _signal_group(self, signum: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._transport.get_pid(), signum)
