"""The planner's input, `World`: the observed pods, revisions and reports of one pipeline."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import msgspec

from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.address import REPLICA_EDGE
from stagewire.protocol.control import AgentConfig, Heartbeat, Report
from stagewire_operator.api.scheduling import Provider
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.api.status import PipelineStatus

FIRST_SET = "0"
PORT_RANGE = range(20000, 30000)  # clear of NodePorts and of ephemeral ports

Awaits = Literal["", "take", "receive"]  # a call; "receive" is a `take` or a `get`


class Image(msgspec.Struct, frozen=True, rename="camel"):
    """The agents' image."""

    name: str = ""
    pull_policy: str = ""


class Secret(msgspec.Struct, frozen=True):
    """Identifies the Secret with which a revision's agents authenticate."""

    name: str = ""
    fingerprint: str = ""
    renewal: str = ""  # the mark of the `renew-secret` that it was made for


class Revision(msgspec.Struct, frozen=True, rename="camel"):
    """One applied manifest, with all that its pods are built from. A ControllerRevision has it."""

    number: int
    pipeline: Pipeline
    hashes: dict[str, str]  # by stage
    image: Image
    default_image: Image  # for as long as `spec.agent.image` is unset
    secret: Secret
    pod_set: str
    shared: dict[str, str]  # as in PodSet
    old_defaults: tuple[str, ...]  # the fields whose `false` no user wrote

    def label(self, stage: str) -> str:
        """The set label of the stage's pods."""
        return self.shared.get(stage, self.pod_set)


class Registration(msgspec.Struct, frozen=True, omit_defaults=True):
    """A pod's part in a pipeline that has a head."""

    layout: Any  # as its integration gives it
    master_port: int  # the head's, at which workers register
    # For a worker, which registers only once:
    head_run: str = ""  # as in Pod.run
    head_name: str = ""  # in DNS, within the namespace


class Gang(msgspec.Struct, frozen=True, omit_defaults=True):
    """The pods that are created and placed together."""

    name: str
    size: int
    stages: tuple[str, ...]
    provider: Provider = "Default"
    queue: str = ""


class Turn(NamedTuple):
    """An unplaced gang's claim on the default scheduler. The least is first."""

    is_waiting: bool  # behind its gate
    created: float
    uid: str  # of one of its pods


class PodPlan(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that was decided for one pod. On a cluster it is kept in the pod's annotation."""

    name: str
    replica: int
    attempt: int
    stage_hash: str = msgspec.field(name="revision")
    secret: str  # a fingerprint of the Secret that its agent holds
    agent: AgentConfig
    ports: dict[str, int]  # the stage's own
    rank_ports: tuple[int, ...] = ()
    host_network: bool = False
    pod_set: str = FIRST_SET
    # In a replica of several pods:
    leader: str = ""  # the first one's name
    leader_port: int = 0
    registration: Registration | None = msgspec.field(default=None, name="omni")
    revision_number: int = 0  # of the Revision that it is built from
    awaits: Awaits = ""  # what its program must call before the pod is ready
    calls: tuple[str, ...] = ()  # for a router, the stages of its servers
    is_server: bool = False  # a router calls it
    gang: Gang | None = None

    @property
    def is_gated(self) -> bool:
        """Whether the pod has our readiness gate, which the operator sets."""
        return bool(self.leader or self.awaits)

    @property
    def is_head(self) -> bool:
        return self.registration is not None and not self.registration.head_run

    @property
    def index(self) -> int:
        return self.agent.place.index

    @property
    def size(self) -> int:
        return self.agent.place.pods

    @property
    def ends(self) -> list[EdgeEnd]:
        """The pod's ends of the edges that the spec declares."""
        return [end for end in self.agent.edges if end.stage != REPLICA_EDGE]

    @property
    def replica_id(self) -> str:
        """An id that the pods of this replica share, and that their successors do not."""
        return self.leader or self.name

    @property
    def stage(self) -> str:
        return self.agent.stage

    @property
    def revision(self) -> str:
        """As agents name it. It is the same for the pods of a stage that were built alike."""
        return f"{self.pod_set}/{self.stage_hash}"

    @property
    def all_ports(self) -> list[tuple[str, int]]:
        head = self.registration
        return [
            *msgspec.structs.asdict(self.agent.ports).items(),
            *self.ports.items(),
            *((f"rank{rank}", port) for rank, port in enumerate(self.rank_ports)),
            *([("leader", self.leader_port)] if self.leader == self.name else []),
            *([("master", head.master_port)] if head and self.is_head else []),
        ]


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
    """A pod as it was observed."""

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
    crash: Problem | None = None  # how a stage's container last failed, though it may run again
    gate: bool | None = None  # the state of our readiness gate; None if it has none
    lost: bool = False  # terminating on a node that does not answer, which may be for ever
    starts: int = 0  # how often its first container has been started again
    stop_began: float = 0.0  # if it is terminating
    loading: bool = False  # its containers are ready, but its program has not asked for work
    image: Image = field(default_factory=Image)
    unready: bool = False  # a readiness probe or a gate of its template does not pass
    initializing: str = ""  # the template's init container that is running
    zone: str = ""  # these two are its node's
    rack: str = ""
    # In a gang:
    unplaced: bool = False  # its programs are held back
    opened: float = 0.0  # since when the scheduler may place it; 0 behind our gate
    bound_at: float = 0.0

    @property
    def is_gated_by_others(self) -> bool:
        return self.problem is not None and self.problem.reason == "SchedulingGated"

    @property
    def run(self) -> str:
        """An id of the current run of the pod's program, which changes with each restart."""
        return f"{self.uid}/{self.starts}"

    @property
    def running(self) -> bool:
        """Whether its agent runs or is about to. That includes a pod that is draining."""
        return self.phase in (Phase.STARTING, Phase.READY) and not self.lost


@dataclass(frozen=True)
class Scale:
    """A stage as it exists: on a cluster, its PipelineStage."""

    uid: str
    replicas: int


@dataclass(frozen=True)
class SharedHost:
    """The network that pods with hostNetwork share, in which all their ports must differ."""

    busy: Container[int] = frozenset()  # taken by others than this pipeline
    first_port: int | None = None  # where to start looking; by default it follows from a pod's name
    ports: range = PORT_RANGE
    by_all: bool = True  # whether or not they ask for it, as in `stagewire run`


@dataclass(frozen=True)
class World:
    """Everything that a plan may depend on, beside the spec."""

    now: float
    stages: Mapping[str, Scale]
    namespace: str = ""
    image: Image = field(default_factory=Image)  # the chart's
    secret: Secret = field(default_factory=Secret)  # for new pods
    old_secrets: Container[str] = frozenset()  # the fingerprints of others whose values are known
    revisions: Sequence[Revision] = ()  # oldest first
    pods: Sequence[Pod] = ()
    reports: Mapping[str, Report] = field(default_factory=dict)  # these two by pod UID
    heartbeats: Mapping[str, Heartbeat] = field(default_factory=dict)
    shared_host: SharedHost = SharedHost(by_all=False)
    turns: Sequence[Turn] = ()  # of other pipelines
    previous: PipelineStatus = field(default_factory=PipelineStatus)

    def has_secret(self, fingerprint: str) -> bool:
        return fingerprint == self.secret.fingerprint or fingerprint in self.old_secrets
