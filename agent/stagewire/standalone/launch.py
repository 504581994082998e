"""Configuring the agent's process, and starting it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from stagewire.addresses import free_port
from stagewire.core import Client
from stagewire.errors import AgentUnavailable
from stagewire.pool.layout import PEERS_EDGE, EdgeEnd, with_engine
from stagewire.protocol.control import AgentConfig, AgentPorts, Standalone
from stagewire.protocol.local import SOCKET_NAME, EngineSetup, Ping
from stagewire.standalone.folder import LOG, MEMBERS

_START_SECONDS = 120.0  # it fills its pool first
_PORT_SECONDS = 2.0  # for an agent that is ending to let go of the port
_POLL_SECONDS = 0.05
_SECRET, _ENVIRONMENT = "secret", "environment.json"


@dataclass(frozen=True)
class StandaloneConfig:
    """What a program asks of its agent."""

    host: str  # to listen on
    advertised: str
    port: int  # with 0, any; and then the agent is this program's alone
    secret: bytes = field(repr=False)
    budget: int  # in each direction
    engine: str = "Stream"
    setup: EngineSetup = field(default_factory=EngineSetup)
    ttl: float = 300.0
    drain_timeout: float = 0.0
    own_user_only: bool = False


class AddressTaken(Exception):
    """Another process, or an agent that admits other peers, holds the address."""


def prepare(folder: Path, config: StandaloneConfig) -> None:
    """Write the secret and the environment from which any member can start the agent."""
    for path in folder.iterdir():  # left by programs that were killed together with their agent
        if path.name != MEMBERS:
            path.unlink()
    inbound = EdgeEnd("receiver", PEERS_EDGE, config.budget, 1, share=True)
    ends = inbound, msgspec.structs.replace(inbound, role="sender")
    agent = AgentConfig(
        pipeline="standalone",
        stage=PEERS_EDGE,
        ports=AgentPorts(control=0, data=_claim_port(config), metrics=0),
        edges=tuple(with_engine(end, config.engine) for end in ends),
        drain_timeout=config.drain_timeout,
        stage_grace=30.0,
        engines=config.setup,
        standalone=Standalone(config.advertised, config.ttl, config.own_user_only),
    )
    environment = {
        "STAGEWIRE_AGENT_CONFIG": msgspec.json.encode(agent).decode(),
        "STAGEWIRE_HOST": config.host,
        "STAGEWIRE_POD_UID": str(uuid.uuid4()),
        "STAGEWIRE_SECRET_FILE": str(folder / _SECRET),
        "STAGEWIRE_SOCKET": str(folder / SOCKET_NAME),
    }
    (folder / _SECRET).write_bytes(config.secret)
    (folder / _ENVIRONMENT).write_text(json.dumps(environment))


def config_of(folder: Path) -> AgentConfig:
    environment = json.loads((folder / _ENVIRONMENT).read_text())
    return msgspec.json.decode(environment["STAGEWIRE_AGENT_CONFIG"], type=AgentConfig)


def require_same_access(folder: Path, config: StandaloneConfig) -> None:
    """Raises AddressTaken unless the running agent admits the same peers as `config` would."""
    if (folder / _SECRET).read_bytes() != config.secret:
        raise AddressTaken("is used with another token")
    if (running := config_of(folder).standalone) and running.own_user_only != config.own_user_only:
        raise AddressTaken("is used with another setting of `insecure`")


def _claim_port(config: StandaloneConfig) -> int:
    try:
        free_port(config.host)
    except OSError as error:
        raise AgentUnavailable(
            f"cannot listen on {config.host} ({error.strerror}); give an address of this machine"
        ) from None
    deadline = time.monotonic() + _PORT_SECONDS
    while True:
        try:
            return free_port(config.host, config.port)
        except OSError as error:
            if time.monotonic() > deadline:
                raise AddressTaken(f"cannot be had ({error.strerror})") from None
        time.sleep(_POLL_SECONDS)


def start(folder: Path) -> None:
    """Start the agent, and wait until it answers. Raises AgentUnavailable."""
    path = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    )
    env = {**os.environ, **json.loads((folder / _ENVIRONMENT).read_text()), "PYTHONPATH": path}
    with (folder / LOG).open("a") as output:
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
    while process.returncode is None and time.monotonic() < deadline:
        with contextlib.suppress(AgentUnavailable):
            Client(folder / SOCKET_NAME).call(Ping(), _POLL_SECONDS)
            return
    process.kill()
    last = (folder / LOG).read_text().strip().rpartition("\n")[2]
    raise AgentUnavailable(f"the agent did not start: {last or 'it said nothing'}")
