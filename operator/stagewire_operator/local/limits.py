"""Checking that the machine has room for a run's agents, before any of them starts."""

import contextlib
import os
import resource
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from stagewire.pool.layout import pool_size
from stagewire.units import MiB, format_size, round_up
from stagewire_operator.local import RunFailed, shortages
from stagewire_operator.local.folder import MEMORY_FOLDER
from stagewire_operator.plan.world import PodPlan

# What a run uses at the least, beside its pools and its programs.
_AGENT_MEMORY = 24 * MiB
_DESCRIPTORS, _DESCRIPTORS_PER_POD = 32, 6  # of this process, which has one for each port too
_THREADS, _THREADS_PER_POD = 2, 10
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_NO_LIMIT = OSError, ValueError  # a cgroup has no such file, or it says "max"


def raise_descriptor_limit() -> None:
    """To the hard limit, as a container runtime does. Programs inherit it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def require_room(pods: Sequence[PodPlan]) -> None:
    """Raises RunFailed."""
    pools = sum(pool_size(pod.agent.edges) for pod in pods)
    space = shutil.disk_usage(MEMORY_FOLDER)
    if space.total and pools > space.free:  # a tmpfs with no limit reports a size of 0
        raise RunFailed(
            f"the pools need {_size(pools)} of {MEMORY_FOLDER}, which has"
            f" {_size(space.free)} free; {shortages.MORE_SHARED_MEMORY}"
        )
    memory = pools + len(pods) * _AGENT_MEMORY
    if memory > (available := min(_memory_left())):
        raise RunFailed(
            f"the agents and their pools need {_size(memory)} of memory, and"
            f" {_size(available)} is available; {shortages.MORE_MEMORY}"
        )
    descriptors = _DESCRIPTORS + sum(_DESCRIPTORS_PER_POD + len(pod.all_ports) for pod in pods)
    if descriptors > (most := resource.getrlimit(resource.RLIMIT_NOFILE)[0]):
        raise RunFailed(
            f"the run needs {descriptors} file descriptors, and may have {most};"
            f" {shortages.MORE_DESCRIPTORS}"
        )
    threads = _THREADS + len(pods) * _THREADS_PER_POD
    if threads > (left := min(_threads_left(), default=threads)):
        raise RunFailed(
            f"the run needs {threads} more processes and threads, and may have {max(left, 0)};"
            f" {shortages.MORE_PROCESSES}"
        )


def _size(count: int) -> str:
    return format_size(round_up(count, MiB) if count > MiB else count)


def _memory_left() -> Iterator[int]:
    yield psutil.virtual_memory().available + psutil.swap_memory().free
    for cgroup in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(*_NO_LIMIT):
                yield int((cgroup / name).read_text())


def _threads_left() -> Iterator[int]:
    most, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    if most != resource.RLIM_INFINITY and user != 0:  # it counts all of a user's, but not root's
        found = (each.info for each in psutil.process_iter(["uids", "num_threads"]))
        mine = (each for each in found if each["uids"] and each["uids"].real == user)
        yield most - sum(each["num_threads"] or 0 for each in mine)
    for cgroup in _cgroups("pids"):
        with contextlib.suppress(*_NO_LIMIT):
            most, used = (int((cgroup / f"pids.{name}").read_text()) for name in ("max", "current"))
            yield most - used


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in version 1 or 2."""
    with contextlib.suppress(FileNotFoundError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", controller):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in (own, *own.parents))
