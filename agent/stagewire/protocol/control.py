"""Between the operator and an agent: settings at its start, assignments down, reports up."""

from collections.abc import Callable
from typing import Any, Literal
from uuid import UUID

import msgspec

from stagewire.pool.layout import EdgeEnd
from stagewire.protocol import Message
from stagewire.protocol.figures import Figures
from stagewire.protocol.local import EdgeRoles, Edges, EngineSetup, Position, Replicas, Server

IDENTITY_FILE = "tls.pem"  # beside the secret
PORT_IN_USE = 98  # an agent's exit status
HEARTBEAT_SECONDS = 4.0  # the longest that an agent says nothing
MAX_MESSAGE = 16 << 20  # room for the routes of the largest pipeline, in a rollout
OTHER_ZONE = 3  # the greatest distance
MAX_ANNOUNCED = 1 << 18  # keys that one receiver hears of, from all the senders of an edge


class AgentPorts(msgspec.Struct, frozen=True):
    control: int
    data: int
    metrics: int  # and probes


class Transport(msgspec.Struct, frozen=True, omit_defaults=True):
    checksum: bool | None = None  # on what this pod sends; None leaves it to the agent's release
    tls: bool = False  # required of its receivers
    shared_memory: bool = False
    interface: str = ""  # those for data, with commas between, if not the pod's own

    @property
    def interfaces(self) -> list[str]:
        return self.interface.replace(",", " ").split()


class Standalone(msgspec.Struct, frozen=True):
    """For an agent that a program has started for itself, with no operator."""

    advertised: str  # its address for others, as it may listen on all
    ttl: float
    own_user_only: bool = False  # it has no secret of its own, and listens on loopback


class AgentConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is fixed for a pod's life. The agent reads it as JSON from STAGEWIRE_AGENT_CONFIG."""

    pipeline: str
    stage: str
    ports: AgentPorts
    edges: tuple[EdgeEnd, ...]
    drain_timeout: float
    stage_grace: float  # how long the stage may take to stop
    transport: Transport = Transport()
    stage_ports: tuple[int, ...] = ()  # on the host's network, where others may have taken them
    place: Position = Position()
    engines: EngineSetup = EngineSetup()
    ids: dict[str, int] = msgspec.field(default_factory=dict)  # of this stage and its neighbours
    standalone: Standalone | None = None


class Sender(msgspec.Struct, frozen=True):
    uid: str
    pod: str
    host: str
    port: int
    largest: int  # the largest payload that its pool can hold
    tls: bool = False
    near: bool = False  # on this node, and both pods have the host folder


class Location(msgspec.Struct, frozen=True, array_like=True):
    """Of a pod: a hash of each name, or 0 if that is not known."""

    zone: int = 0
    rack: int = 0
    node: int = 0

    def distance(self, other: "Location") -> int:
        if self.node and self.node == other.node:
            return 0
        if self.zone and other.zone and self.zone != other.zone:
            return OTHER_ZONE
        return 1 if self.rack and self.rack == other.rack else 2


class Outbound(msgspec.Struct, frozen=True):
    ttl: float
    receivers: tuple[str, ...]  # UIDs
    announce: int = 0  # tell receivers of each key, while there are at most this many
    turns: tuple[str, ...] | None = None  # with RoundRobin, the receivers that are dealt offers
    # The receivers that may get work, by revision. It is empty if all have the same.
    revisions: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)
    # By revision, the replica number of each of `receivers`; -1 unless it has that, and gets work.
    numbers: dict[str, tuple[int, ...]] = msgspec.field(default_factory=dict)
    shares: dict[str, float] = msgspec.field(default_factory=dict)  # by revision, with a canary
    canary: str = ""  # which of those that is
    location: Location = Location()  # this pod's
    locations: tuple[Location, ...] = ()  # of each of `receivers`, where distance matters


class Roster(msgspec.Struct, frozen=True):
    """For a pod that runs a Caller: where its requests can be."""

    pods: tuple[str, ...] = ()  # the UIDs of those whose agents answer the operator
    checksum: int = 0  # of their restarts and links, so that a change to those is one to this
    replicas: tuple[str, ...] = ()  # the UIDs of its own stage's that run a Caller, in every set


class PendingCancel(msgspec.Struct, frozen=True):
    """A cancellation by id that has not reached some pods by the edges' links."""

    id: int
    key: str
    reason: str
    pods: tuple[str, ...]  # their UIDs
    made_at: float  # Unix time
    age: float  # at least


class Routes(msgspec.Struct, frozen=True):
    """Everything that one agent should know of its peers, by the stage at the other end.

    A pod that is missing is gone for good. An edge that is missing was deleted.
    """

    inbound: dict[str, tuple[Sender, ...]] = msgspec.field(default_factory=dict)
    outbound: dict[str, Outbound] = msgspec.field(default_factory=dict)
    edges: Edges = ()  # by which a Stage finds the way to a request's caller
    paused: tuple[str, ...] = ()  # the sending stages whose offers it must not claim
    roles: EdgeRoles = EdgeRoles()  # by which a Stage tells a loop from another calling stage
    servers: tuple[Server, ...] = ()  # for a router
    in_use: bool = False  # for a server: a router may still send it a request
    revision: str = ""  # this pod's
    roster: Roster = Roster()
    replicas: tuple[Replicas, ...] = ()  # of the stages with which it has an edge
    cancels: tuple[PendingCancel, ...] = ()


class Assignment(Message, tag="Assignment"):
    uid: str  # whom it is for: addresses are reused
    number: int
    routes: Routes
    term: int = 0  # of the leader that sent it

    @classmethod
    def read(cls, data: bytes, decode: Callable[..., Any]) -> "Assignment":
        """As it is sent or saved. Raises msgspec.DecodeError."""
        try:
            found: Assignment = decode(data, type=cls)
            for senders in found.routes.inbound.values():
                for sender in senders:
                    UUID(sender.uid)
            for outbound in found.routes.outbound.values():
                for uid in outbound.receivers:
                    UUID(uid)
        except (ValueError, RecursionError) as error:
            raise msgspec.DecodeError(str(error)) from None
        return found

    @property
    def version(self) -> tuple[int, int]:
        """An agent accepts only an assignment with a higher version than the one that it holds."""
        return self.term, self.number

    def summary(self) -> "Assignment":
        """All that the operator needs to hear of it."""
        return Assignment(self.uid, self.number, Routes(servers=self.routes.servers), self.term)


class Losses(msgspec.Struct, frozen=True):
    """Running counts for one outbound edge, since the agent's process started."""

    expired: int = 0
    abandoned: int = 0
    repeated: int = 0
    corrupted: int = 0
    removed: int = 0  # with their edge
    late: int = 0  # requests that passed their deadline unclaimed


class Warnings(msgspec.Struct, frozen=True):
    """Those of one reason that a pod's programs have given, since the agent's process started."""

    count: int
    latest: str


class HandlerFault(msgspec.Struct, frozen=True):
    """Most of a pod's recent requests have failed in its handler, or that has hung."""

    error: str
    is_hung: bool = False


BackPressure = Literal["pressure", "window", "expiry", "deadline", "size", "unserved"]


class Report(Message, tag="Report"):
    """An agent's links, losses and assignment. It is sent when one of them changes."""

    uid: str
    assignment: Assignment | None
    senders: dict[str, tuple[str, ...]]  # by stage, the UIDs connected now
    receivers: dict[str, tuple[str, ...]]
    errors: dict[str, str]  # by UID, why a sender is not connected
    losses: dict[str, Losses]
    # By receiving stage.
    back_pressure: dict[str, BackPressure] = msgspec.field(default_factory=dict, name="strains")
    version: str = ""
    data_host: str = ""  # its addresses on transport.interface
    serial: int = 0  # counts the reports that this process has sent
    protocol: int = 1  # its data protocol; agents of the first report nothing below, nor pause
    asking_since: float = 0.0  # Unix time of its program's first `take`; 0 if there is none
    refused_protocol: int = 0  # that of its program, if that differs from its own
    requests_from: tuple[str, ...] = ()  # the sources of every Stage that the pod has run
    results_from: tuple[str, ...] = ()  # and of every Caller
    joins_from: tuple[str, ...] = ()  # and of every Stage with `join`
    quorums_from: tuple[str, ...] = ()  # and of those with a quorum
    asks_all: tuple[str, ...] = ()  # the stages to all of whose replicas it has sent a request
    cancels: tuple[PendingCancel, ...] = ()
    has_reported_load: bool = False  # any of its programs, since the agent's process started
    warnings: dict[str, Warnings] = msgspec.field(default_factory=dict)  # by reason
    using: tuple[str, ...] | None = None  # the servers that its router may call; None if unknown
    handler_fault: HandlerFault | None = None
    oversize: dict[str, int] = msgspec.field(default_factory=dict)  # for each cause that is "size"


class Heartbeat(Message, tag="Pulse"):
    """An agent's current figures, sent at most once a second."""

    uid: str
    figures: Figures
    idle: bool  # it has had nothing to send, to do or to hand over for a while
    serial: int = 0  # the last report's, which shows whether that was lost
