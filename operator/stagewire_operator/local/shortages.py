"""Naming the resource that has run short, with the remedy, from how a process failed."""

import re
import signal
from pathlib import Path

SMALLER_POOLS = "lower the edges' payloadSize or inFlight"
MORE_SHARED_MEMORY = (
    f"{SMALLER_POOLS}, or enlarge it with `sudo mount -o remount,size=SIZE /dev/shm`"
    " or Docker's --shm-size"
)
MORE_MEMORY = f"close other programs, run fewer replicas, or {SMALLER_POOLS}"
MORE_DESCRIPTORS = "raise `ulimit -n`, or run fewer replicas"
MORE_PROCESSES = "raise `ulimit -u` or the container's limit on PIDs, or run fewer replicas"
MORE_PORTS = "stop what holds them, which `ss -tanp` lists, or run fewer replicas"

_SHARED_MEMORY_IS_FULL = f"/dev/shm is full; {MORE_SHARED_MEMORY}"
_COUNTERS = Path("/proc/vmstat")
# By what an error's message has in it. The first that matches counts.
_SHORTAGES = {
    "Too many open files in system": "the system is out of open files; raise sysctl fs.file-max",
    "Too many open files": f"out of file descriptors; {MORE_DESCRIPTORS}",
    "File too large": "a file is larger than `ulimit -f` allows; raise that",
    "Cannot allocate memory|^MemoryError|failed to map segment": (
        f"out of memory; raise any `ulimit -v`, {MORE_MEMORY}"
    ),
    "(?:/dev/shm|shared memory).*No space left|No space left.*/dev/shm": (_SHARED_MEMORY_IS_FULL),
    "can't start new thread|(?s:^(?=.*(fork|thread)).*Resource temporarily unavailable)": (
        f"out of processes or threads; {MORE_PROCESSES}; `ulimit -v` also limits threads"
    ),
    "(?i:address already in use)|holds port": (
        "a port is in use; stop what holds it, which `ss -tlnp` lists, or declare it in the"
        " stage's ports and listen on $STAGEWIRE_PORT_<NAME>"
    ),
}


def shortage_in(message: str) -> str:
    """What the message says has run short, with the remedy. Empty if it is about anything else."""
    found = (said for words, said in _SHORTAGES.items() if re.search(words, message, re.MULTILINE))
    return next(found, "")


def shortage_at_exit(status: int, last_lines: str) -> str:
    """The same for a process that has exited."""
    if status == 128 + signal.SIGBUS:
        return f"SIGBUS, which most often means that {_SHARED_MEMORY_IS_FULL}"
    return shortage_in(last_lines) if status else ""


def shortage_behind(error: BaseException) -> str:
    """The same for an error of this process, which gets EAGAIN only from a fork."""
    source = "fork" if isinstance(error, BlockingIOError) else type(error).__name__
    return shortage_in(f"{source}: {error}")


class OomKills:
    """Tells the kernel's SIGKILL from anyone else's, by its count of such kills."""

    def __init__(self) -> None:
        self._before = self._count()

    def explain(self, status: int) -> str:
        """Empty unless a process that began with this object was killed for lack of memory."""
        if status == 128 + signal.SIGKILL and self._count() != self._before:
            return f"out of memory, so the kernel killed it; {MORE_MEMORY}"
        return ""

    @staticmethod
    def _count() -> list[str]:
        try:
            return re.findall(r"oom_kill (\d+)", _COUNTERS.read_text())
        except OSError:
            return []
