"""The status's types. Status holds slow facts only, so a settled pipeline is never written to."""

from typing import Annotated, Literal

from msgspec import field

from stagewire_operator.api.fields import ApiType, doc, keyed_by


class Condition(ApiType, kw_only=True, frozen=True):
    type: Annotated[str, doc("Ready, Progressing or Degraded.")]
    status: Annotated[Literal["True", "False"], doc("Whether the condition holds.")]
    reason: Annotated[str, doc("Why, in one word.")]
    message: Annotated[str, doc("Why, and where.")]
    observed_generation: Annotated[int, doc("The generation of the spec that this describes.")]
    last_transition_time: Annotated[str, doc("When `status` last changed.", format="date-time")]


class PodStatus(ApiType, kw_only=True, frozen=True):
    name: Annotated[str, doc("The pod's name.")]
    state: Annotated[
        str,
        doc(
            "WaitingForTurn, WaitingForGang, WaitingForRoom, Starting, Init:<container>, Loading,"
            " Ready, Draining, Lost, Completed, or what is wrong."
        ),
    ]
    problem: Annotated[str, doc("What is wrong.")] = ""
    restarts: Annotated[int, doc("How often its containers have been restarted.")] = 0
    node: Annotated[str, doc("The node that runs it.")] = ""
    host: Annotated[str, doc("The address at which other agents reach it.")] = ""
    data_host: Annotated[str, doc("Its addresses on transport.interface.")] = ""
    agent_version: Annotated[str, doc("The release of Stagewire that its agent runs.")] = ""
    ports: Annotated[str, doc("Its agent's ports, and the stage's own.")]
    pool: Annotated[str, doc("The size of its shared memory.")]
    engine_pool: Annotated[str, doc("The budget that each rank registers with engines.")] = ""


class Backoff(ApiType, kw_only=True, frozen=True):
    attempts: Annotated[int, doc("How many of its gangs in a row could not be placed.")]
    until: Annotated[str, doc("When it tries again.")]
    cause: Annotated[str, doc("What kept the last one from being placed.")]


class StageStatus(ApiType, kw_only=True, frozen=True):
    name: Annotated[str, doc("The stage's name.")]
    replicas: Annotated[int, doc("How many replicas are wanted.")]
    ready_replicas: Annotated[int, doc("How many of them are ready.")]
    revision: Annotated[str, doc("A hash of all that its pods depend on.")]
    proven_revision: Annotated[
        str, doc("Until a replica of `revision` has served, the hash of the last that did.")
    ] = ""
    outgoing_revision: Annotated[
        str, doc("While its rollout is paused, the hash of the pods that were being replaced.")
    ] = ""
    service: Annotated[str, doc("The Service for its ports.")] = ""
    reason: Annotated[str, doc("The problem in one word.")] = ""
    problem: Annotated[str, doc("What could not be done for it, or how its handler fails.")] = ""
    pods: Annotated[
        list[PodStatus], doc("Its pods. In a very large pipeline, those that need attention first.")
    ] = field(default_factory=list)
    unlisted_pods: Annotated[str, doc("How many more there are, in each state.")] = ""
    backoff: Annotated[Backoff | None, doc("Why it is not trying to place a gang just now.")] = None


class EdgeStatus(ApiType, kw_only=True, frozen=True):
    edge: Annotated[str, doc("The sending and the receiving stage.")]
    budget: Annotated[str, doc("The room for payloads at each sender.")]
    engine: Annotated[str, doc("Its engine, unless that is Stream.")] = ""
    connected: Annotated[int, doc("The sender-receiver pairs in which both agents report a link.")]
    pairs: Annotated[int, doc("The pairs that there should be.")]
    state: Annotated[str, doc("Connected, Connecting, Disconnected, or Idle with a stage at zero.")]
    cross_zone: Annotated[
        str, doc("The bytes that its running senders have delivered to other zones.")
    ] = ""
    reason: Annotated[str, doc("The problem in one word.")] = ""
    problem: Annotated[str, doc("What is wrong, and what to change.")] = ""


class Outcomes(ApiType, kw_only=True, frozen=True):
    requests: Annotated[int, doc("How many the stage's handlers have finished.")]
    errors: Annotated[int, doc("How many of those failed in them.")]
    cancelled: Annotated[int, doc("How many nobody wanted any more, as after a timeout.")]
    unfinished: Annotated[int, doc("How many are queued or executing now.")]
    mean_latency: Annotated[str, doc("Of a call to a handler.")] = ""
    p95_latency: Annotated[str, doc("A bound that 95% of those calls met.")] = ""


class StageComparison(ApiType, kw_only=True, frozen=True):
    name: Annotated[str, doc("The stage's name.")]
    stable: Annotated[Outcomes, doc("In the old revision's pods.")]
    canary: Annotated[Outcomes, doc("In the new revision's pods.")]


class CanaryStatus(ApiType, kw_only=True, frozen=True):
    stable_revision: Annotated[int, doc("The number of the revision that an abort returns to.")]
    share: Annotated[str, doc("Of the requests, the share that goes to the new revision now.")]
    stages: Annotated[
        list[StageComparison], doc("The two revisions' results, over the same time.")
    ] = field(default_factory=list)


class PipelineStatus(ApiType, kw_only=True, frozen=True):
    observed_generation: Annotated[int, doc("The generation of the spec that this describes.")] = 0
    conditions: Annotated[
        list[Condition],
        doc(
            "Ready: every replica is ready and every edge is connected. Progressing: pods"
            " are being started, replaced or removed. Degraded: something is wrong.",
            **keyed_by("type"),
        ),
    ] = field(default_factory=list)
    ready_replicas: Annotated[str, doc("Ready replicas, out of those wanted.")] = ""
    connected_edges: Annotated[str, doc("Connected edges, out of those that should be.")] = ""
    url: Annotated[str, doc("With vllm or vllmOmni, the base URL of the API.")] = ""
    revision: Annotated[int, doc("The number of the ControllerRevision that has this spec.")] = 0
    agent_image: Annotated[str, doc("The image of that revision's agents.")] = ""
    canary: Annotated[CanaryStatus | None, doc("While a rollout is held as a canary.")] = None
    serving_set: Annotated[str, doc("The set of pods that the Services lead to.")] = ""
    current_set: Annotated[str, doc("The set that follows the spec.")] = ""
    retiring_sets: Annotated[list[str], doc("The sets that only finish the work they have.")] = (
        field(default_factory=list)
    )
    switched_at: Annotated[str, doc("When a set last began to retire.")] = ""
    flushing_stages: Annotated[
        list[str], doc("The stages that may still hold requests which a replaced stage served.")
    ] = field(default_factory=list)
    flushing_since: Annotated[str, doc("When the last of those requests had reached them.")] = ""
    request_edges: Annotated[list[str], doc("The edges that a `Stage` was last seen to serve.")] = (
        field(default_factory=list)
    )
    result_edges: Annotated[list[str], doc("Those that only a `Caller` was last seen to read.")] = (
        field(default_factory=list)
    )
    all_replica_edges: Annotated[
        list[str], doc("Those that have carried a request to all replicas, which now switch whole.")
    ] = field(default_factory=list)
    stages: Annotated[list[StageStatus], doc("What each stage was assigned.")] = field(
        default_factory=list
    )
    edges: Annotated[list[EdgeStatus], doc("How each edge is connected.")] = field(
        default_factory=list
    )


class PipelineStageStatus(ApiType, kw_only=True, frozen=True, omit_defaults=False):
    replicas: Annotated[
        int, doc("How many replicas there are, not counting those that are stopping.")
    ]
    ready_replicas: Annotated[int, doc("How many of them are ready.")]
    selector: Annotated[str, doc("Selects the first pod of each replica, for autoscalers.")]
