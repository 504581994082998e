"""What the chart tells the operator, through its environment."""

import json
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from stagewire_operator.api.spec import Agent
from stagewire_operator.plan.world import PORT_RANGE


@dataclass(frozen=True)
class AgentImage:
    name: str
    pull_policy: str
    pull_secrets: tuple[str, ...] = ()


@dataclass(frozen=True)
class OperatorSettings:
    image: AgentImage
    agent: Agent = field(default_factory=Agent)  # for all pipelines
    namespace: str = "default"  # the operator's own
    labels: Mapping[str, str] = field(default_factory=dict)  # that select its pods
    lease: str = "stagewire"
    pod: str = ""
    host: str = "127.0.0.1"
    watched: tuple[str, ...] = ()  # namespaces; none means all
    host_ports: range = PORT_RANGE
    resync_seconds: float | None = 60.0

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "OperatorSettings":
        """Raises ValueError."""

        def get(name: str, default: object = "") -> str:
            return environ.get(f"STAGEWIRE_{name}", str(default))

        if not get("AGENT_IMAGE"):
            raise ValueError("STAGEWIRE_AGENT_IMAGE is not set; it names the agents' image")
        first, last = map(int, get("HOST_PORTS", f"{PORT_RANGE[0]}-{PORT_RANGE[-1]}").split("-"))
        if not 0 < first <= last < 1 << 16:
            raise ValueError(f"STAGEWIRE_HOST_PORTS: {first}-{last} is not a range of ports")
        return cls(
            image=AgentImage(
                get("AGENT_IMAGE"),
                get("AGENT_PULL_POLICY", "IfNotPresent"),
                tuple(get("AGENT_PULL_SECRETS").split()),
            ),
            agent=_agent(get("AGENT_SETTINGS", "{}")),
            namespace=get("NAMESPACE", cls.namespace),
            labels=json.loads(get("OPERATOR_LABELS", "{}")),
            lease=get("LEASE", cls.lease),
            pod=get("POD", socket.gethostname()),
            host=get("HOST", cls.host),
            watched=tuple(get("WATCH_NAMESPACES").split()),
            host_ports=range(first, last + 1),
            resync_seconds=float(get("RESYNC_SECONDS", cls.resync_seconds)) or None,
        )


def _agent(text: str) -> Agent:
    """YAML's 0.5 is a number, and a quantity must be text."""
    try:
        return msgspec.convert(json.loads(text, parse_float=str), Agent)
    except msgspec.ValidationError as error:
        raise ValueError(f"the chart's agent: {error}") from None
