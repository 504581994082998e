"""An agent for programs on a bare host, where no operator has made one.

Programs that ask for the same address share an agent, as a pod's do, so they cannot clash over its
port. The first starts it, any restarts it if it dies, and it ends when the last has gone.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import stat
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import msgspec

from stagewire.addresses import free_port
from stagewire.client.connection import Connections
from stagewire.errors import AgentUnavailable
from stagewire.pool.layout import PEERS_EDGE, EdgeEnd, with_engine
from stagewire.protocol.control import (
    MEMBERS_FILE,
    ORPHAN_SECONDS,
    AgentConfig,
    AgentPorts,
    Standalone,
)
from stagewire.protocol.local import SOCKET_NAME, EngineSetup
from stagewire.shared.locks import Locks

log = logging.getLogger(__name__)

_START_SECONDS = 120.0  # it fills its pool first
_LEAVING_SECONDS = 2.0  # for an agent to end, once it has no programs
_LOOK_SECONDS, _WATCH_SECONDS = 0.05, 1.0
_SECRET, _ENVIRONMENT, _LOG = "secret", "environment.json", "log"


@dataclass(frozen=True)
class Wish:
    host: str  # to listen on
    advertised: str
    port: int  # with 0, any; and then the agent is this program's alone
    secret: bytes = field(repr=False)
    budget: int  # in each direction
    engine: str = "Stream"
    setup: EngineSetup = field(default_factory=EngineSetup)
    ttl: float = 300.0
    evict_after: float = ORPHAN_SECONDS


class _Foreign(Exception):
    """The address is another's."""


class OwnAgent:
    """One program's membership."""

    def __init__(self, wish: Wish) -> None:
        try:
            self._join(wish)
        except _Foreign as reason:
            log.warning(
                "port %d %s; peers can find this program only by metadata", wish.port, reason
            )
            self._join(replace(wish, port=0))
        self._left = threading.Event()
        watcher = threading.Thread(target=_revive, args=(self._folder, self._left), daemon=True)
        watcher.start()
        self._leave = weakref.finalize(self, _leave, self._membership, self._left)

    @property
    def socket(self) -> Path:
        return self._folder / SOCKET_NAME

    def close(self) -> None:
        """The last to leave waits for it to end, so that its port and memory are free."""
        self._leave()
        deadline = time.monotonic() + _LEAVING_SECONDS
        with contextlib.suppress(FileNotFoundError):
            while time.monotonic() < deadline:
                with _turn(self._folder), (self._folder / MEMBERS_FILE).open() as members:
                    if not _is_alone(members):
                        return
                    if not _is_running(self._folder):
                        _empty(self._folder)
                        self._folder.rmdir()
                time.sleep(_LOOK_SECONDS)

    def _join(self, wish: Wish) -> None:
        self._folder = folder = _folder_for(wish)
        while True:
            with contextlib.suppress(FileNotFoundError):  # an agent that is ending took the folder
                _make_private(folder)
                with _turn(folder), contextlib.ExitStack() as undo:
                    self._membership = undo.enter_context((folder / MEMBERS_FILE).open("a"))
                    fresh = not _is_running(folder) and _is_alone(self._membership)
                    fcntl.flock(self._membership, fcntl.LOCK_SH)
                    own = os.fstat(self._membership.fileno())
                    if not os.path.samestat(own, (folder / MEMBERS_FILE).stat()):
                        continue
                    if fresh:
                        undo.callback(folder.rmdir)
                        undo.callback(_empty, folder)
                        _prepare(folder, wish)
                    elif (folder / _SECRET).read_bytes() != wish.secret:
                        raise _Foreign("is used with another token")
                    if not _is_running(folder):
                        _start(folder)
                    undo.pop_all()
                    return


def _leave(membership: IO[str], left: threading.Event) -> None:
    left.set()
    membership.close()


def _revive(folder: Path, left: threading.Event) -> None:
    """A new agent carries on from the pool."""
    while not left.wait(_WATCH_SECONDS):
        try:
            with _turn(folder):
                if not left.is_set() and not _is_running(folder):
                    _start(folder)
        except FileNotFoundError:
            return
        except AgentUnavailable as error:
            log.error("%s", error)


def _folder_for(wish: Wish) -> Path:
    network = Path("/proc/self/ns/net").stat().st_ino
    name = f"{network}-{wish.host}-{wish.port}-{wish.engine}" if wish.port else os.urandom(16).hex()
    memory = Path("/dev/shm")
    parent = memory if memory.is_dir() else Path(tempfile.gettempdir())
    return parent / f"stagewire-{os.getuid()}-{uuid.uuid5(uuid.NAMESPACE_URL, name).hex[:16]}"


def _make_private(folder: Path) -> None:
    """Its name can be foreseen, so another user may have been there first."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o77:
        raise AgentUnavailable(f"{folder} is not this user's own; remove it")


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(folder)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile has the descriptor too
        os.close(descriptor)


def _is_alone(members: IO[str]) -> bool:
    try:
        fcntl.flock(members, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_running(folder: Path) -> bool:
    try:
        locks = Locks(folder)
    except FileNotFoundError:
        return False
    with contextlib.closing(locks):
        return not locks.become_agent()


def _empty(folder: Path, keep: str = "") -> None:
    for path in folder.iterdir():
        if path.name != keep:
            path.unlink()


def _prepare(folder: Path, wish: Wish) -> None:
    _empty(folder, keep=MEMBERS_FILE)  # of programs that were killed together with their agent
    inbound = EdgeEnd("receiver", PEERS_EDGE, wish.budget, 1, share=True)
    ends = inbound, msgspec.structs.replace(inbound, role="sender")
    config = AgentConfig(
        pipeline="standalone",
        stage=PEERS_EDGE,
        ports=AgentPorts(control=0, data=_claim_port(wish), metrics=0),
        edges=tuple(with_engine(end, wish.engine) for end in ends),
        drain_timeout=0.0,
        stage_grace=30.0,
        engines=wish.setup,
        standalone=Standalone(wish.advertised, wish.ttl, wish.evict_after),
    )
    environment = {
        "STAGEWIRE_AGENT_CONFIG": msgspec.json.encode(config).decode(),
        "STAGEWIRE_HOST": wish.host,
        "STAGEWIRE_POD_UID": str(uuid.uuid4()),
        "STAGEWIRE_SECRET_FILE": str(folder / _SECRET),
        "STAGEWIRE_SOCKET": str(folder / SOCKET_NAME),
    }
    (folder / _SECRET).write_bytes(wish.secret)
    (folder / _ENVIRONMENT).write_text(json.dumps(environment))


def _claim_port(wish: Wish) -> int:
    try:
        free_port(wish.host)
    except OSError as error:
        raise AgentUnavailable(
            f"cannot listen on {wish.host} ({error.strerror}); give an address of this machine"
        ) from None
    deadline = time.monotonic() + _LEAVING_SECONDS
    while True:
        try:
            return free_port(wish.host, wish.port)
        except OSError as error:
            if time.monotonic() > deadline:
                raise _Foreign(f"cannot be had ({error.strerror})") from None
        time.sleep(_LOOK_SECONDS)


def _start(folder: Path) -> None:
    path = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
    )
    env = {**os.environ, **json.loads((folder / _ENVIRONMENT).read_text()), "PYTHONPATH": path}
    with (folder / _LOG).open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "stagewire.agent"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=env,
            start_new_session=True,  # it may outlive this program, and must outlive its Ctrl-C
        )
    threading.Thread(target=process.wait, name="stagewire-agent", daemon=True).start()
    deadline = time.monotonic() + _START_SECONDS
    with contextlib.closing(Connections(folder / SOCKET_NAME)) as connections:
        while process.returncode is None and time.monotonic() < deadline:
            with contextlib.suppress(AgentUnavailable):
                return connections.call(_LOOK_SECONDS, lambda _: None)
    process.kill()
    last = (folder / _LOG).read_text().strip().rpartition("\n")[2]
    raise AgentUnavailable(f"the agent did not start: {last or 'it said nothing'}")
