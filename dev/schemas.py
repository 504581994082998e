"""The StagePipeline's schema in the forms that editors and kustomize take."""

from typing import Any

from stagewire_operator.api import API_VERSION, GROUP, VERSION
from stagewire_operator.api.schema import Schema

_KIND = "StagePipeline"
_POD = "spec/stages/template/spec"
_CONTAINERS = f"{_POD}/containers", f"{_POD}/initContainers"
# By kind, the fields of a pod's spec that name one; and those of a container.
_REFERENCES = {
    "ConfigMap": (
        ["volumes/configMap/name", "volumes/projected/sources/configMap/name"],
        ["env/valueFrom/configMapKeyRef/name", "envFrom/configMapRef/name"],
    ),
    "Secret": (
        [
            "volumes/secret/secretName",
            "volumes/projected/sources/secret/name",
            "imagePullSecrets/name",
        ],
        ["env/valueFrom/secretKeyRef/name", "envFrom/secretRef/name"],
    ),
    "ServiceAccount": (["serviceAccountName"], []),
    "PersistentVolumeClaim": (["volumes/persistentVolumeClaim/claimName"], []),
    "PriorityClass": (["priorityClassName"], []),
}
# The lists of a template that a patch merges, with their keys.
_CONTAINER_LISTS = {"env": "name", "ports": "containerPort", "volumeMounts": "mountPath"}


def for_editors(schema: Schema) -> Schema:
    """JSON Schema. A field that the API server would refuse is an error."""
    plain = _plain(schema)
    plain["properties"] |= {
        "apiVersion": {"const": API_VERSION},
        "kind": {"const": _KIND},
        "metadata": {"type": "object"},
        "status": {"type": "object"},
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": _KIND, **plain}


def for_kustomize() -> Schema:
    """Only which lists a patch merges, and by what."""
    container = {name: _merged([key]) for name, key in _CONTAINER_LISTS.items()}
    pod = {name: _merged(["name"], container) for name in ("containers", "initContainers")}
    pod |= {name: _merged(["name"]) for name in ("volumes", "imagePullSecrets")}
    stage = {"ports": _merged(["name"]), "template": _object({"spec": _object(pod)})}
    spec = {"stages": _merged(["name"], stage), "edges": _merged(["from", "to"])}
    kinds = [{"group": GROUP, "version": VERSION, "kind": _KIND}]
    whole = _object({"spec": _object(spec)}) | {"x-kubernetes-group-version-kind": kinds}
    return {"definitions": {f"dev.stagewire.{VERSION}.{_KIND}": whole}}


def references() -> dict[str, Any]:
    """kustomize's configuration: where a pipeline names other objects, and images."""

    def fields(paths: list[str]) -> list[dict[str, str]]:
        return [{"kind": _KIND, "path": path} for path in paths]

    named = {
        kind: [f"{_POD}/{path}" for path in own] + [f"{c}/{p}" for c in _CONTAINERS for p in each]
        for kind, (own, each) in _REFERENCES.items()
    }
    return {
        "nameReference": [{"kind": kind, "fieldSpecs": fields(at)} for kind, at in named.items()],
        "images": fields(["spec/agent/image"]),
    }


def _plain(node: Schema) -> Schema:
    found = {key: value for key, value in node.items() if not key.startswith("x-kubernetes-")}
    if node.get("x-kubernetes-int-or-string"):
        found["type"] = ["integer", "string"]
    for key in found.keys() & {"items", "additionalProperties"}:
        found[key] = _plain(node[key])
    if "properties" in node:
        found["properties"] = {name: _plain(each) for name, each in node["properties"].items()}
        found["additionalProperties"] = node.get("x-kubernetes-preserve-unknown-fields", False)
    return found


def _object(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties}


def _merged(keys: list[str], item: dict[str, Schema] | None = None) -> Schema:
    return {
        "type": "array",
        "items": _object(item or {}),
        "x-kubernetes-patch-strategy": "merge",
        "x-kubernetes-patch-merge-key": keys[0],
        "x-kubernetes-list-map-keys": keys,
    }
