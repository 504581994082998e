"""One program's share in an agent: joining it, keeping it running, and leaving it."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import multiprocessing.util
import os
import shutil
import threading
import time
import uuid
import weakref
from dataclasses import replace
from pathlib import Path
from typing import IO

from stagewire.errors import AgentUnavailable
from stagewire.protocol.local import SOCKET_NAME
from stagewire.standalone import launch
from stagewire.standalone.folder import (
    LOG,
    MEMBERS,
    folder_lock,
    is_locked,
    is_private,
    is_running,
    make_private,
)
from stagewire.standalone.launch import AddressTaken, StandaloneConfig
from stagewire.standalone.log_relay import LogRelay

log = logging.getLogger(__name__)

_MEMORY_FOLDER = Path("/dev/shm")
_DIGEST_LENGTH = 16
_ENDING_SECONDS = 10.0  # for an agent to end, once its drain is over
_POLL_SECONDS, _WATCH_SECONDS = 0.05, 1.0


class StandaloneAgent:
    """Joins the agent at an address, and starts it if none runs.

    A program that exits without calling `close` still waits as `close` does.
    """

    def __init__(self, config: StandaloneConfig) -> None:
        try:
            self._member = _join(config)
        except AddressTaken as reason:
            log.warning(
                "port %d %s; peers can find this program only by metadata", config.port, reason
            )
            self._member = _join(replace(config, port=0))
        weakref.finalize(self, self._member.leave).atexit = False

    @property
    def socket(self) -> Path:
        return self._member.folder / SOCKET_NAME

    def close(self) -> None:
        """Leave the agent. The last program to leave waits until it has drained and exited."""
        self._member.leave_and_wait()


class _Member:
    """A membership, with a thread that restarts the agent if it dies, and forwards its log.

    It is apart from StandaloneAgent so that the thread does not keep that from being collected.
    """

    def __init__(self, folder: Path, membership: IO[str]) -> None:
        self.folder = folder
        self._membership = membership
        self._drain_timeout = launch.config_of(folder).drain_timeout
        self._relay = LogRelay(folder / LOG)
        self._left = threading.Event()
        # Unlike atexit, this also runs in the children of multiprocessing. With this priority it
        # runs after a process has waited for its own children, and for its engines' readers.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=-1)
        self._thread = threading.Thread(target=self._run, name="stagewire-member", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        self._membership.close()
        self._left.set()

    def leave_and_wait(self) -> None:
        self.leave()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._left.wait(_WATCH_SECONDS):
                with folder_lock(self.folder):
                    self._keep_running()
                self._relay.forward()
            self._await_end()
        except FileNotFoundError:  # the agent has ended
            self._at_exit.cancel()
        finally:
            self._relay.close()

    def _exit(self) -> None:
        """Leave, and then wait again: the other members may have been our own forked children."""
        self.leave_and_wait()
        with contextlib.suppress(FileNotFoundError):
            self._relay = LogRelay(self.folder / LOG)
            with contextlib.closing(self._relay):
                self._await_end()

    def _await_end(self) -> None:
        """Wait until the agent has ended, and then raise FileNotFoundError.

        Returns early if another program uses the agent.
        """
        deadline = time.monotonic() + self._drain_timeout + _ENDING_SECONDS
        while time.monotonic() < deadline:
            with folder_lock(self.folder):
                if is_locked(self.folder / MEMBERS):
                    return
                if not self._keep_running():
                    shutil.rmtree(self.folder)
            self._relay.forward()
            time.sleep(_POLL_SECONDS)
        log.error("the agent in %s does not end; its payloads may be lost", self.folder)

    def _keep_running(self) -> bool:
        try:
            if not is_running(self.folder):
                launch.start(self.folder)
        except AgentUnavailable as error:
            log.error("%s", error)
            return False
        return True


def _join(config: StandaloneConfig) -> _Member:
    if not os.access(_MEMORY_FOLDER, os.W_OK, effective_ids=True):
        raise AgentUnavailable(
            f"the agent's pool lives in {_MEMORY_FOLDER}; mount a writable tmpfs there"
        )
    folder = _folder_for(config)
    while True:
        with contextlib.suppress(FileNotFoundError):  # an agent that is ending took the folder
            make_private(folder)
            with folder_lock(folder), contextlib.ExitStack() as undo:
                membership = undo.enter_context((folder / MEMBERS).open("a"))
                if is_running(folder) or is_locked(folder / MEMBERS):
                    launch.require_same_access(folder, config)
                else:
                    undo.callback(shutil.rmtree, folder)
                    launch.prepare(folder, config)
                fcntl.flock(membership, fcntl.LOCK_SH)
                if not is_running(folder):
                    launch.start(folder)
                member = _Member(folder, membership)
                undo.pop_all()
                return member


def running_agents() -> list[tuple[Path, int]]:
    """This user's, in this network namespace: each one's socket, and the inode of its folder."""
    found = []
    for folder in _MEMORY_FOLDER.glob(f"{_prefix()}{'?' * _DIGEST_LENGTH}"):
        with contextlib.suppress(FileNotFoundError):  # it has just ended
            if is_private(status := folder.lstat()) and (folder / SOCKET_NAME).exists():
                found.append((folder / SOCKET_NAME, status.st_ino))
    return found


def _folder_for(config: StandaloneConfig) -> Path:
    name = f"{config.host}-{config.port}-{config.engine}" if config.port else os.urandom(16).hex()
    digest = uuid.uuid5(uuid.NAMESPACE_URL, name).hex[:_DIGEST_LENGTH]
    return _MEMORY_FOLDER / f"{_prefix()}{digest}"


def _prefix() -> str:
    return f"stagewire-{os.getuid()}-{Path('/proc/thread-self/ns/net').stat().st_ino}-"
