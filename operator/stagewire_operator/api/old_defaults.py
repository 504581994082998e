"""Telling a `false` that a user wrote from one that the first release's CRD filled in.

The API server stores defaults with the resource. Two of those now mean something else than a field
that is left out: `checksum: false` turns checksums off, and `networkPolicy: false` opens an
engine's ports.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.rules import OPEN_PORTS
from stagewire_operator.api.spec import PipelineSpec

_CHECKSUM, _NETWORK_POLICY = "spec.transport.checksum", "spec.networkPolicy"
_HOW_TO_STATE = (
    "The false that it has may be 0.1.0's default; to state false, use kubectl apply, or set it to"
    " true first"
)
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def unstated_fields(document: dict[str, Any]) -> tuple[str, ...]:
    """Which of the two fields are false in a stored resource, with no sign that a user set them."""
    metadata = document["metadata"]
    return tuple(
        field
        for field in (_CHECKSUM, _NETWORK_POLICY)
        if _at(document, field.split(".")) is False and not _is_stated(metadata, field.split("."))
    )


def without_old_defaults(
    spec: PipelineSpec, fields: Collection[str], before: PipelineSpec | None
) -> PipelineSpec:
    """The spec as if `fields` were left out. An edge may keep the engine that it had `before`."""
    if _CHECKSUM in fields and spec.transport:
        spec = replace(spec, transport=replace(spec.transport, checksum=None))
    if _NETWORK_POLICY in fields and before:
        had = {str(edge) for edge in before.edges if edge.engine != "Stream"}
        for index, edge in enumerate(spec.edges):
            if edge.engine != "Stream" and str(edge) not in had:
                raise InvalidSpec(f"spec.edges[{index}].engine: {OPEN_PORTS}. {_HOW_TO_STATE}")
    return spec


def _is_stated(metadata: dict[str, Any], path: list[str]) -> bool:
    fields = ["fieldsV1", *(f"f:{name}" for name in path)]
    for manager in metadata.get("managedFields", ()):
        # An update that creates an object ("." in its fields) also owns the defaults within it.
        by_name = (
            _at(manager, ["operation"]) == "Apply" or _at(manager, [*fields[:-1], "."]) is None
        )
        if by_name and _at(manager, fields) is not None:
            return True
    try:
        applied = msgspec.json.decode(str(metadata.get("annotations", {}).get(_LAST_APPLIED)))
    except msgspec.DecodeError:
        return False
    return _at(applied, path) is False


def _at(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
