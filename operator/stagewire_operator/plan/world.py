"""What the planner is shown."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec

from stagewire.protocol.control import AgentConfig, Report


class PodPlan(msgspec.Struct, frozen=True):
    """All that was decided for one pod. On a cluster it is kept in the pod's annotation."""

    name: str
    replica: int
    attempt: int
    revision: str
    secret: str  # a fingerprint of the Secret that its agent holds
    agent: AgentConfig
    ports: dict[str, int]  # the stage's own

    @property
    def stage(self) -> str:
        return self.agent.stage

    @property
    def all_ports(self) -> list[tuple[str, int]]:
        return [*msgspec.structs.asdict(self.agent.ports).items(), *self.ports.items()]


class Phase(Enum):
    STARTING = auto()  # or running, but not ready
    READY = auto()
    COMPLETED = auto()  # it exited, and its restart policy says that it is done
    FAILED = auto()  # it will never run again


@dataclass(frozen=True)
class Problem:
    reason: str  # one word
    message: str


@dataclass(frozen=True)
class Pod:
    plan: PodPlan
    uid: str
    owner: str  # the UID of its stage
    phase: Phase
    created: float
    ready_since: float = 0.0
    terminating: bool = False
    host: str = ""
    node: str = ""
    problem: Problem | None = None
    restarts: int = 0

    @property
    def running(self) -> bool:
        """Whether it has an agent, or yet may. A terminating pod does, until it has drained."""
        return self.phase in (Phase.STARTING, Phase.READY)


@dataclass(frozen=True)
class Scale:
    """A stage as it exists: on a cluster, its PipelineStage."""

    uid: str
    replicas: int


@dataclass(frozen=True)
class SharedHost:
    """One host for all pods, whose ports must therefore differ."""

    busy: Container[int] = frozenset()
    first_port: int | None = None  # where to start looking


@dataclass(frozen=True)
class World:
    now: float
    stages: Mapping[str, Scale]
    secret: str = ""
    pods: Sequence[Pod] = ()
    reports: Mapping[str, Report] = field(default_factory=dict)  # by pod UID
    shared_host: SharedHost | None = None  # None: each pod has an address of its own
