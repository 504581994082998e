"""How a connector reaches its peers: through its pod's agent, or through one of its own."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator

from stagewire.addresses import is_local, is_loopback
from stagewire.errors import UnknownEdge
from stagewire.omni.settings import TOKEN_ADVICE, ConnectorSettings, host_or_none
from stagewire.pool.layout import PEERS_EDGE
from stagewire.protocol.local import AddSender
from stagewire.standalone import StandaloneAgent
from stagewire.wire import connect

_REMIND_SECONDS = 30.0  # the agent forgets a sender that it neither reaches nor hears of
_open: weakref.WeakSet[OnHost] = weakref.WeakSet()


class InPod:
    """Uses the pod's agent. The operator supplies every route, so addresses are ignored."""

    def __init__(self, settings: ConnectorSettings) -> None:
        self.wire = connect(rank=settings.rank)
        self._welcome = self.wire.client.welcome
        self._names = {str(number): name for name, number in self._welcome.ids.items()}

    def outbound(self, from_stage: str, to_stage: str, key: str) -> tuple[str, str]:
        """The stage and the key for the wire."""
        return self._name(to_stage), key

    def inbound(self, from_stage: str, to_stage: str, key: str) -> tuple[str, str]:
        return self._name(from_stage), key

    def everywhere(self, key: str) -> Iterator[tuple[str, str]]:
        return ((end.stage, key) for end in self._welcome.edges if end.role == "sender")

    def add_sender(self, host: object, port: object) -> None:
        """Does nothing: the agent already knows every sender."""

    def close(self) -> None:
        self.wire.close(0)

    def _name(self, stage: str) -> str:
        if (name := self._names.get(stage := str(stage), stage)) not in self._welcome.ids:
            known = ", ".join(f"{name} ({number})" for number, name in self._names.items())
            raise UnknownEdge(
                f"this pod has no edge with stage {stage}, and knows only {known}; check the"
                " pipeline's edges, and each stage's id"
            )
        return name


class OnHost:
    """Uses a standalone agent. All stages share one edge, so each key names its two stages."""

    def __init__(self, settings: ConnectorSettings) -> None:
        self._settings = settings
        self._pairs: set[tuple[str, str]] = set()
        self._met: dict[tuple[str, int], float] = {}
        config = settings.agent_config()
        if config.setup.device != "cpu":  # fail now, and not at the first large payload
            from stagewire.devices.accelerator import find_device

            find_device(config.setup.device, settings.rank)
        self._agent = StandaloneAgent(config)
        try:
            self.wire = connect(rank=settings.rank, socket=self._agent.socket)
            _open.add(self)
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
            port = self.wire.client.welcome.address[1]
            self._dial(host, port)  # for the other stages of this host
            self.add_sender(settings.sender_host, settings.sender_port or settings.port)
        except BaseException:
            self._agent.close()
            raise

    def outbound(self, from_stage: str, to_stage: str, key: str) -> tuple[str, str]:
        self._pairs.add((from_stage, to_stage))
        return self.inbound(from_stage, to_stage, key)

    def inbound(self, from_stage: str, to_stage: str, key: str) -> tuple[str, str]:
        return PEERS_EDGE, f"{key}@{from_stage}_{to_stage}"

    def everywhere(self, key: str) -> Iterator[tuple[str, str]]:
        return (self.inbound(*pair, key) for pair in list(self._pairs))

    def add_sender(self, host: object, port: object) -> None:
        """Have the agent connect to a sender.

        vLLM-Omni works out ports by a formula that only its own connectors follow, so the
        configured port is tried as well as the one that is named.
        """
        if (name := host_or_none(host)) is None or not port:
            return
        address, now = (name, int(str(port))), time.monotonic()
        if now < self._met.get(address, 0.0):
            return
        if not 0 < address[1] <= 0xFFFF:
            raise ValueError(f"the sender's port is {port}; a port is from 1 to 65535")
        if not self._settings.may_leave_host and not is_loopback(name):
            if not is_local(name):
                raise ValueError(f"the sender is on another machine, {name}; {TOKEN_ADVICE}")
            name = "127.0.0.1"
        for each in {address[1], self._settings.sender_port, self._settings.port} - {0}:
            self._dial(name, each)
        self._met = {known: until for known, until in self._met.items() if now < until}
        self._met[address] = now + _REMIND_SECONDS

    def close(self) -> None:
        self.wire.close(0)
        _open.discard(self)
        if all(other.wire.client.socket != self.wire.client.socket for other in list(_open)):
            self.wire.client.stop_engines()
        self._agent.close()

    def _dial(self, host: str, port: int) -> None:
        self.wire.client.call(AddSender(host, port), 10.0)
