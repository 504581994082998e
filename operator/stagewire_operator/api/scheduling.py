"""The spec's types for gangs and for placement."""

from typing import Annotated, Literal

from msgspec import Meta

from stagewire_operator.api.fields import ApiType, Duration, LabelKey, doc

Provider = Literal["Default", "Volcano", "KAI", "Kueue"]
Domain = Literal["Node", "Rack", "Zone"]  # each lies within the next


class Scheduling(ApiType, kw_only=True, frozen=True):
    gang: Annotated[
        Literal["Replica", "Pipeline"],
        doc(
            "What starts whole or not at all: each replica; or one replica of every stage together,"
            " and then each further one."
        ),
    ]
    timeout: Annotated[
        Duration,
        doc(
            "How long a gang that is partly placed may hold its nodes. Its pods are then deleted,"
            " and it tries again later. Allow for the time that your cluster takes to add a node."
        ),
    ] = "300s"
    provider: Annotated[
        Provider,
        doc("What places the gangs: the default scheduler, or one that you have installed."),
    ] = "Default"
    queue: Annotated[
        str,
        Meta(
            pattern="^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$",
            max_length=63,
            title="a name of lower-case letters, digits, dots and hyphens",
        ),
        doc("The provider's queue. If it is left out, the provider's default."),
    ] = ""


class Colocate(ApiType, kw_only=True, frozen=True):
    within: Annotated[Domain, doc("What the pods are to share.")]
    required: Annotated[
        bool, doc("Whether a pod waits for room there. Otherwise it is only a preference.")
    ] = False


class Topology(ApiType, kw_only=True, frozen=True):
    zone: Annotated[LabelKey, doc("The label that names a node's zone.")] = (
        "topology.kubernetes.io/zone"
    )
    rack: Annotated[LabelKey, doc("The label that names a node's rack.")] = (
        "topology.kubernetes.io/rack"
    )

    def label(self, domain: Domain) -> str:
        return {"Node": "kubernetes.io/hostname", "Rack": self.rack, "Zone": self.zone}[domain]
