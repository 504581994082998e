"""The spec's types. The CRDs, `stagewire check` and the field reference all come from these.

Rules that span fields are in `rules`.
"""

import dataclasses
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from stagewire_operator.api.fields import (
    MAX_REPLICAS,
    Amount,
    ApiType,
    Duration,
    Labels,
    Name,
    Quantities,
    Replicas,
    Size,
    doc,
    keyed_by,
)
from stagewire_operator.api.quantities import parse_amount
from stagewire_operator.api.scheduling import Colocate, Scheduling, Topology

MAX_STAGES = 32
MAX_EDGES = 128
MAX_PODS = 10_000  # of one pipeline, so that any agent's routes fit in one message
SCRATCH_SIZE = "64Mi"
_RESOURCE = "[a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*"


class Port(ApiType, kw_only=True, frozen=True):
    name: Annotated[
        Name,
        doc(
            "Names the port in the Service, and the variable that holds the number to listen on:"
            " `http` gives STAGEWIRE_PORT_HTTP."
        ),
    ]
    port: Annotated[int, Meta(ge=1, le=65535), doc("The TCP port that the Service offers.")]


class Metadata(ApiType, kw_only=True, frozen=True):
    labels: Annotated[Labels, doc("Labels to add.")] = field(default_factory=dict)
    annotations: Annotated[Labels, doc("Annotations to add.")] = field(default_factory=dict)


class Service(Metadata, kw_only=True, frozen=True):
    type: Annotated[
        Literal["ClusterIP", "NodePort", "LoadBalancer"] | None,
        doc("As in any Service. If it is left out, ClusterIP."),
    ] = None


class Pool(ApiType, kw_only=True, frozen=True):
    size: Annotated[
        Size | None,
        doc(
            "The sum of this stage's budgets, in place of the one computed from its edges. Each"
            " edge keeps its share. Changing it replaces the stage's pods."
        ),
    ] = None
    device: Annotated[
        Literal["cpu", "cuda", "npu"] | None,
        doc(
            "Where each rank keeps the pool for edges with Mooncake or Yuanrong; the ranks divide"
            " those budgets. If it is left out it is npu with Yuanrong, else that of the stage's"
            " accelerator, else cpu. Changing it replaces the pods of a stage with such an edge."
        ),
    ] = None


class Accelerator(ApiType, kw_only=True, frozen=True):
    type: Annotated[
        Literal["Ascend", "NVIDIA"],
        doc("Decides the resource, the environment and the mounts of the first container."),
    ]
    count: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        doc("How many devices each pod gets. If it is left out, one for each rank."),
    ] = None
    resource_name: Annotated[
        str,
        Meta(
            pattern=f"^({_RESOURCE})?$",
            max_length=253,
            title="a resource with its domain, such as huawei.com/ascend-1980",
        ),
        doc("As the nodes advertise it, if not nvidia.com/gpu or huawei.com/Ascend910."),
    ] = ""


class Autoscale(ApiType, kw_only=True, frozen=True):
    min: Annotated[Replicas, doc("The fewest replicas; 0 is allowed.")] = 1
    max: Annotated[int, Meta(ge=1, le=MAX_REPLICAS), doc("The most replicas.")]
    target_backlog: Annotated[
        int,
        Meta(ge=1, le=1_000_000),
        doc(
            "The backlog for each replica: payloads that wait on the stage's inbound edges, senders"
            " that wait for room there, and requests that its pods report as queued or executing."
        ),
    ] = 4
    cooldown: Annotated[
        Duration,
        doc("How long fewer replicas must have been enough before any is removed."),
    ] = "60s"


class Stage(ApiType, kw_only=True, frozen=True):
    name: Annotated[Name, doc("What edges, and `put` and `get` in other stages, call this stage.")]
    replicas: Annotated[
        Replicas,
        doc(
            "How many replicas run this stage; 0 is allowed. It is copied to the stage's"
            " PipelineStage only when it changes, so a count set by `kubectl scale` or `autoscale`"
            " survives a re-apply."
        ),
    ] = 1
    template: Annotated[
        dict[str, Any],
        doc(
            "An ordinary pod template, to which the agent is added as a sidecar. Changing it"
            " replaces the stage's pods."
        ),
    ]
    ports: Annotated[
        list[Port],
        Meta(max_length=16),
        doc(
            "The stage's own servers, offered by the Service `<pipeline>-<stage>`. Changing them"
            " replaces the stage's pods.",
            **keyed_by("name"),
        ),
    ] = field(default_factory=list)
    service: Annotated[
        Service | None, doc("Settings for that Service. Changing them replaces no pod.")
    ] = None
    pool: Annotated[Pool | None, doc("Overrides the size and the place of each pod's pool.")] = None
    accelerator: Annotated[
        Accelerator | None, doc("The devices for each pod. Changing it replaces the stage's pods.")
    ] = None
    id: Annotated[
        Annotated[int, Meta(ge=0, le=1023)] | None,
        doc(
            "Its number, for callers that number stages, as vLLM-Omni does. If it is left out, its"
            " position from 0. Changing it replaces the pods of this stage and its neighbours."
        ),
    ] = None
    ranks: Annotated[
        int,
        Meta(ge=1, le=64),
        doc(
            "How many worker processes your command starts in each pod. With more than one, or"
            " with Yuanrong, each is assigned a port, in STAGEWIRE_RANK_PORTS. With vllmOmni, 1"
            " stands for accelerator.count; with vllm, for the sizes in its flags, or else its"
            " devices. Changing it replaces the stage's pods."
        ),
    ] = 1
    pods_per_replica: Annotated[
        int,
        Meta(ge=1, le=64),
        doc(
            "How many pods form one replica. They become ready together and are restarted together,"
            " and the Service leads to the first. Changing it replaces the stage's pods."
        ),
    ] = 1
    colocate: Annotated[
        Colocate | None,
        doc("Keep each replica's pods together. Changing it replaces the stage's pods."),
    ] = None
    scratch_size: Annotated[
        Size,
        doc(
            "Each pod's memory for rank queues and signals. It is charged to the containers that"
            " use it. With podsPerReplica, the pool also grows by twice this, to pass batches on."
            " Changing it replaces the stage's pods."
        ),
    ] = SCRATCH_SIZE
    autoscale: Annotated[
        Autoscale | None,
        doc("Scale on waiting work. Do not also aim a HorizontalPodAutoscaler at the stage."),
    ] = None
    ready_when: Annotated[
        Literal["Running", "AskingForWork"] | None,
        doc(
            "When a pod whose probes pass is ready: at once, or when its program first asks for"
            " work, by a `Stage` or `take`. If it is left out, only the successors to a replica"
            " that asked must ask. Changing it replaces no pod."
        ),
    ] = None


class Edge(ApiType, kw_only=True, frozen=True):
    sender: Annotated[Name, doc("The stage that puts or offers.")] = field(name="from")
    receiver: Annotated[Name, doc("The stage that gets or takes.")] = field(name="to")
    payload_size: Annotated[
        Size,
        doc(
            "The size of a typical large payload. Every pod at either end gets a budget of"
            " payloadSize x inFlight, and one payload may use all of it. Changing it replaces the"
            " pods of both stages."
        ),
    ] = "64Mi"
    in_flight: Annotated[
        int,
        Meta(ge=1, le=65536),
        doc(
            "How many payloads of payloadSize a sender can hold before `put` waits for a receiver."
            " Changing it replaces the pods of both stages."
        ),
    ] = 4
    ttl: Annotated[
        Duration,
        doc(
            "How long a payload waits for a receiver before it is dropped and reported. A change"
            " reaches running pods at once."
        ),
    ] = "300s"
    dispatch: Annotated[
        Literal["Pull", "RoundRobin"],
        doc(
            "Who gets an offer: the first replica to take it, or each ready replica in turn. A"
            " change reaches running pods at once."
        ),
    ] = "Pull"
    engine: Annotated[
        Literal["Stream", "Mooncake", "Yuanrong"],
        doc(
            "What moves payloads of more than 64Ki. Stream runs in the agents and needs nothing"
            " installed. The others run in the stages, can reach device memory, and have ports that"
            " are not authenticated, so the manifest must state networkPolicy. Changing it replaces"
            " every pod."
        ),
    ] = "Stream"
    colocate: Annotated[
        Colocate | None,
        doc("Keep the pods of both ends together. Changing it replaces the pods that it concerns."),
    ] = None

    def __str__(self) -> str:
        return f"{self.sender} -> {self.receiver}"


class Transport(ApiType, kw_only=True, frozen=True):
    same_node: Annotated[
        Literal["Network", "SharedMemory"],
        doc(
            "How payloads of 256Ki or more travel between pods of one node. With SharedMemory the"
            " receiver maps the sender's memory, copy-on-write. That needs a hostPath and an init"
            " container that runs as root, so the namespace must allow privileged pods."
        ),
    ] = "Network"
    checksum: Annotated[
        bool | None,
        doc(
            "Check each payload that crosses the network. A mismatch is fetched again; the third"
            " raises PayloadLost, and is reported in an event. If it is left out, it is on."
        ),
    ] = None
    tls: Annotated[
        bool,
        doc("Use TLS 1.3 between agents, verified both ways by a certificate from the operator."),
    ] = False
    interface: Annotated[
        str,
        Meta(
            pattern="^([-A-Za-z0-9_.:]{1,15}( ?, ?[-A-Za-z0-9_.:]{1,15}){0,7})?$",
            max_length=144,
            title="a name such as eth1, or up to eight with commas between",
        ),
        doc(
            "The network interface for payloads, when it is not the one with the pod's address;"
            " or several, as in eth0,net1, over which large payloads are spread."
            " Every pod must have them all."
        ),
    ] = ""
    protocol: Annotated[
        Literal["tcp", "rdma", "ascend"] | None,
        doc(
            "The engines' protocol. If it is left out: tcp for Mooncake, and ascend for Yuanrong."
            " Neither falls back to TCP. Stream always uses TCP."
        ),
    ] = None
    rdma_resource: Annotated[
        Annotated[
            str,
            Meta(
                pattern=f"^{_RESOURCE}$",
                max_length=253,
                title="a resource with its domain, such as rdma/hca",
            ),
        ]
        | None,
        doc(
            "The RDMA cards, as the nodes advertise them. The first container of each stage with a"
            " Mooncake edge gets one, unless it states a number, and IPC_LOCK, so the namespace"
            " must allow privileged pods. It needs protocol: rdma."
        ),
    ] = None


Model = Annotated[
    str,
    Meta(pattern="^[^-\\s]\\S*$", max_length=1024, title="a name or a path, with no spaces"),
    doc("What `vllm serve` is given: a name on the hub, or a path in the pods."),
]


class Vllm(ApiType, kw_only=True, frozen=True):
    model: Model
    args: Annotated[
        list[str],
        Meta(max_length=256),
        doc("More arguments for `vllm serve`, in both stages. A template's own come after these."),
    ] = field(default_factory=list)


class VllmOmni(ApiType, kw_only=True, frozen=True):
    model: Model
    base_config: Annotated[
        str,
        Meta(max_length=1024),
        doc(
            "The deploy config to build on: a path in the stages' image, or the name of a file in"
            " its vllm_omni/deploy. If it is left out, the one that vLLM-Omni has for the model."
        ),
    ] = ""
    head: Annotated[
        Name | None,
        doc(
            "The stage that serves the API, on its port `http`, which is 8000 unless it declares"
            " one. It has one replica. If it is left out, the first stage."
        ),
    ] = None
    args: Annotated[
        list[str], Meta(max_length=256), doc("More arguments for `vllm serve`, in every stage.")
    ] = field(default_factory=list)


class Rollout(ApiType, kw_only=True, frozen=True):
    strategy: Annotated[
        Literal["Rolling", "Lockstep"],
        doc(
            "Rolling replaces a few replicas at a time, and after an edit to one stage only that"
            " stage's. Lockstep starts a whole new set of pods, switches the Services to it, and"
            " retires the old set. Either way, each request is served by one manifest's stages."
        ),
    ] = "Rolling"
    max_surge: Annotated[
        Amount,
        doc(
            "How many replicas of a stage may run beyond its count; a percentage is rounded up."
            " With 0, old pods are stopped first. Under Lockstep, any other value is a whole set."
        ),
    ] = 1
    max_unavailable: Annotated[
        Amount | None,
        doc(
            "How many replicas of a stage may be out of service under Rolling; a percentage is"
            " rounded down. If it is left out it is 0, or 1 with a maxSurge of 0."
        ),
    ] = None
    canary: Annotated[
        Annotated[str, Meta(pattern="^[1-9][0-9]?%$", title="a share from 1% to 99%")] | None,
        doc(
            "Stop each rollout when the new revision of the whole graph serves this share of the"
            " requests, beside all the old pods. Remove it, or run `kubectl stagewire rollout"
            " promote`, to go on."
        ),
    ] = None
    paused: Annotated[
        bool | None,
        doc("Hold a rollout where it is, and begin none. Scaling and repairs go on."),
    ] = None

    @property
    def share(self) -> float:
        """Of the requests, for a canary; 0 if there is to be none."""
        return parse_amount(self.canary or 0, 1)


class Resources(ApiType, kw_only=True, frozen=True):
    requests: Annotated[Quantities, doc("By resource.")] = field(default_factory=dict)
    limits: Annotated[Quantities, doc("By resource.")] = field(default_factory=dict)


class Agent(ApiType, kw_only=True, frozen=True):
    image: Annotated[
        str,
        Meta(
            pattern="^\\S*$", max_length=1024, title="an image such as example.com/stagewire:0.2.0"
        ),
        doc(
            "The agents' image, of the same release as the package in the stages' images. If it is"
            " left out, the chart's as of the pipeline's creation, or of its last whole `kubectl"
            " stagewire restart`. Changing it replaces every pod."
        ),
    ] = ""
    resources: Annotated[
        Resources | None,
        doc(
            "As for any container. Each value overrides the chart's, and the one that follows from"
            " the edges and the template. Changing it replaces every pod."
        ),
    ] = None
    security_context: Annotated[
        dict[str, Any] | None,
        doc(
            "As for any container. Each field overrides the chart's, and the one that follows from"
            " the template. Changing it replaces every pod."
        ),
    ] = None


class PipelineSpec(ApiType, kw_only=True, frozen=True):
    stages: Annotated[
        list[Stage],
        Meta(min_length=1, max_length=MAX_STAGES),
        doc("The programs that make up the pipeline.", **keyed_by("name")),
    ]
    edges: Annotated[
        list[Edge],
        Meta(max_length=MAX_EDGES),
        doc(
            "Who may send to whom. Edges may fan in, fan out and form cycles. Adding or removing"
            " one replaces the pods of both stages.",
            **keyed_by("from", "to"),
        ),
    ] = field(default_factory=list)
    drain_timeout: Annotated[
        Duration,
        doc(
            "How long a stopping pod goes on serving payloads that no receiver has yet. It is added"
            " to each pod's grace period, so changing it replaces every pod."
        ),
    ] = "300s"
    transport: Annotated[
        Transport | None,
        doc("How payloads travel. Changing it replaces every pod that it concerns."),
    ] = None
    agent: Annotated[Agent | None, doc("The sidecar that moves payloads.")] = None
    rollout: Annotated[Rollout | None, doc("How pods are replaced. Changing it replaces none.")] = (
        None
    )
    suspend: Annotated[
        bool | None,
        doc("Stop every pod, once it has passed its work on. Replica counts are remembered."),
    ] = None
    scheduling: Annotated[
        Scheduling | None, doc("Start pods in gangs. A change applies to pods made from then on.")
    ] = None
    topology: Annotated[
        Topology | None, doc("The nodes' labels, for `colocate` and for finding the nearest peer.")
    ] = None
    common_metadata: Annotated[
        Metadata | None,
        doc(
            "For all that is made for this pipeline. A template's or a Service's own come first."
            " Changing it replaces no pod."
        ),
    ] = None
    network_policy: Annotated[
        bool | None,
        doc(
            "Give each stage a NetworkPolicy that admits only its receivers, the operator, and"
            " anyone at its own and its metrics ports. If it is left out it is off, but with"
            " Mooncake or Yuanrong it must be stated. Changing it replaces no pod."
        ),
    ] = None
    vllm: Annotated[
        Vllm | None,
        doc(
            "Run the stages prefill and decode as vLLM, from an unmodified image. Their edge and a"
            " stage named router are added, unless they are declared. The default payloadSize"
            " stands for 128Ki for each token of --max-model-len, up to 2Gi. Changing it replaces"
            " the pods of all three."
        ),
    ] = None
    vllm_omni: Annotated[
        VllmOmni | None,
        doc(
            "Run the stages as vLLM-Omni's, from an unmodified image. With no edges, each stage"
            " sends to the next. An edge with the default payloadSize and inFlight gets a budget of"
            " 2Gi. Changing it replaces every pod."
        ),
    ] = None

    @property
    def ids(self) -> dict[str, int]:
        return {s.name: at if s.id is None else s.id for at, s in enumerate(self.stages)}

    @property
    def omni_head(self) -> str | None:
        """The stage that vLLM-Omni's others register with."""
        return (self.vllm_omni.head or self.stages[0].name) if self.vllm_omni else None


class PipelineStageSpec(ApiType, kw_only=True, frozen=True):
    replicas: Annotated[
        Replicas, doc("How many replicas run this stage. Set it with `kubectl scale`.")
    ] = 1


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A StagePipeline whose stages and edges have passed every rule."""

    name: str
    spec: PipelineSpec
    generation: int
    # By stage. The API server does not look inside templates, and one bad one stops no other stage.
    template_faults: dict[str, str]
    restarts: dict[str, str]  # by stage, the mark of the last `kubectl stagewire restart`
    renewal: str = ""  # the mark of the last `kubectl stagewire renew-secret`
    unstated: tuple[str, ...] = ()  # see `old_defaults`
    promoted: str = ""  # the mark of the last `kubectl stagewire rollout promote` or `undo`
    # The spec before an integration added its defaults, if that differs.
    written: PipelineSpec | None = dataclasses.field(default=None, compare=False)

    @property
    def rollout(self) -> Rollout:
        return self.spec.rollout or Rollout()

    @property
    def topology(self) -> Topology:
        return self.spec.topology or Topology()
