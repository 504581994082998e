"""The kinds of object that the operator handles, all as plain dicts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from stagewire_operator.api import API_VERSION

Object = dict[str, Any]


class Key(NamedTuple):
    """Names a pipeline."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str

    def path(self, namespace: str, name: str = "") -> str:
        """The URL path. An empty `namespace` means all namespaces."""
        root = "/api" if self.api_version == "v1" else "/apis"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


PIPELINE = Kind(API_VERSION, "StagePipeline", "stagepipelines")
STAGE = Kind(API_VERSION, "PipelineStage", "pipelinestages")
POD = Kind("v1", "Pod", "pods")
SERVICE = Kind("v1", "Service", "services")
SECRET = Kind("v1", "Secret", "secrets")
EVENT = Kind("v1", "Event", "events")
REVISION = Kind("apps/v1", "ControllerRevision", "controllerrevisions")
BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
LIMIT_RANGE = Kind("v1", "LimitRange", "limitranges")
ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
NODE = Kind("v1", "Node", "nodes")
