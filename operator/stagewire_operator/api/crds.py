"""The CustomResourceDefinitions. `make generate` writes them to crds/ and into the chart."""

from typing import Any

from stagewire_operator.api import GROUP, VERSION
from stagewire_operator.api.rules import CEL
from stagewire_operator.api.schema import Schema, schema_of
from stagewire_operator.api.spec import PipelineSpec, PipelineStageSpec
from stagewire_operator.api.status import PipelineStageStatus, PipelineStatus

_OPEN = {"x-kubernetes-preserve-unknown-fields": True}
# Just enough to refuse a template with no container. The whole of it would not fit in the
# annotation that plain `kubectl apply` writes.
_TEMPLATE = {
    "required": ["spec"],
    "properties": {
        "metadata": {"type": "object", "description": "The pods' labels and annotations.", **_OPEN},
        "spec": {
            "type": "object",
            "description": "See `kubectl explain pod.spec`.",
            "required": ["containers"],
            "properties": {
                "containers": {
                    "type": "array",
                    "description": "The stage's containers. Each can reach the pod's agent.",
                    "minItems": 1,
                    "items": {"type": "object", **_OPEN},
                }
            },
            **_OPEN,
        },
    },
}
_AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}


def pipeline_crd() -> dict[str, Any]:
    schema = _resource_schema(
        "A model served as stages, and the edges along which they send each other payloads.",
        PipelineSpec,
        PipelineStatus,
    )
    schema["properties"]["metadata"]["properties"] = {"name": {"type": "string", "maxLength": 63}}
    template = _node(schema, "spec.stages.template")
    template |= _TEMPLATE
    del template["x-kubernetes-preserve-unknown-fields"]
    for path, rules in CEL.items():
        _node(schema, path)["x-kubernetes-validations"] = rules
    ready, progressing = (f'.status.conditions[?(@.type=="{x}")]' for x in ("Ready", "Progressing"))
    columns = [
        {"name": "Ready", "type": "string", "jsonPath": f"{ready}.status"},
        {"name": "Replicas", "type": "string", "jsonPath": ".status.readyReplicas"},
        {"name": "Edges", "type": "string", "jsonPath": ".status.connectedEdges"},
        {"name": "Reason", "type": "string", "jsonPath": f"{ready}.reason"},
        {"name": "Progress", "type": "string", "jsonPath": f"{progressing}.reason"},
        {"name": "Message", "type": "string", "jsonPath": f"{ready}.message", "priority": 1},
    ]
    return _crd("StagePipeline", "spl", schema, columns, {})


def stage_crd() -> dict[str, Any]:
    schema = _resource_schema(
        "One stage of a StagePipeline, made by the operator. It owns the stage's pods, and is the"
        " target of `kubectl scale`.",
        PipelineStageSpec,
        PipelineStageStatus,
    )
    columns = [
        {"name": "Desired", "type": "integer", "jsonPath": ".spec.replicas"},
        {"name": "Ready", "type": "integer", "jsonPath": ".status.readyReplicas"},
    ]
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    return _crd("PipelineStage", "pst", schema, columns, {"scale": scale})


def _resource_schema(description: str, spec: type, status: type) -> Schema:
    return {
        "type": "object",
        "description": description,
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": {"description": "What is wanted.", **schema_of(spec)},
            "status": {"description": "What the operator last saw.", **schema_of(status)},
        },
    }


def _node(schema: Schema, path: str) -> Schema:
    for name in filter(None, path.split(".")):
        schema = schema.get("items", schema)["properties"][name]
    return schema


def _crd(
    kind: str,
    short_name: str,
    schema: Schema,
    columns: list[Any],
    subresources: dict[str, Any],
) -> dict[str, Any]:
    plural = f"{kind.lower()}s"
    names = {"kind": kind, "plural": plural, "singular": kind.lower()}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **subresources},
        "additionalPrinterColumns": [*columns, _AGE],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": names | {"shortNames": [short_name], "categories": ["stagewire"]},
            "versions": [version],
        },
    }
