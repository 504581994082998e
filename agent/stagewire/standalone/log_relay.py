"""Passing an agent's log on to a program's, so that its user hears of payloads that were lost."""

import fcntl
import logging
import os
import re
from pathlib import Path

log = logging.getLogger("stagewire.agent")

_LINE = re.compile(r"\S+ \S+ (DEBUG|INFO|WARNING|ERROR) (.*)")  # after the date and the time


class LogRelay:
    """Follows the log from its present end, even after the agent has deleted the file."""

    def __init__(self, path: Path) -> None:
        self._file = path.open(errors="replace")
        self._file.seek(0, os.SEEK_END)
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def forward(self) -> None:
        for line in self._file.read().splitlines():
            level, text = found.groups() if (found := _LINE.match(line)) else ("ERROR", line)
            log.log(getattr(logging, level), "%s", text)

    def close(self) -> None:
        self.forward()
        self._file.close()
