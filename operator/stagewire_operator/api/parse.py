"""From a StagePipeline as plain data to one that has passed every rule."""

from typing import Any

import msgspec

from stagewire_operator.api import (
    PROMOTED_ANNOTATION,
    RENEWAL_ANNOTATION,
    RESTART_PREFIX,
    InvalidSpec,
)
from stagewire_operator.api.old_defaults import unstated_fields
from stagewire_operator.api.rules import (
    default_conflicts,
    metadata_violations,
    rule_violations,
    size_violations,
)
from stagewire_operator.api.schema import schema_of
from stagewire_operator.api.spec import Pipeline, PipelineSpec
from stagewire_operator.api.template import Template
from stagewire_operator.api.validation import violations, without_nulls
from stagewire_operator.integrations import integration_of

_OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_SCHEMA = {
    "type": "object",
    "required": ["metadata", "spec"],
    "properties": {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {
            "type": "object",
            "required": ["name"],
            "properties": {
                "name": {"type": "string"},
                "generation": {"type": "integer"},
                "annotations": _OPEN,
                "managedFields": {"type": "array", "items": _OPEN},
            },
            "x-kubernetes-preserve-unknown-fields": True,
        },
        "spec": schema_of(PipelineSpec),
        "status": _OPEN,
    },
}


def parse_pipeline(document: dict[str, Any]) -> Pipeline:
    """Validate a document and apply defaults. Raises InvalidSpec, with a line for each fault."""
    _refuse([*violations(document, _SCHEMA, "")])
    document = without_nulls(document)
    metadata = document["metadata"]
    spec = msgspec.convert(document["spec"], PipelineSpec)
    _refuse([*rule_violations(metadata["name"], spec)])
    written, spec = spec, integration_of(spec).with_defaults()
    _refuse([*size_violations(spec), *default_conflicts(spec), *metadata_violations(spec)])
    template_faults, integration = {}, integration_of(spec)
    for index, stage in enumerate(spec.stages):
        path = f"spec.stages[{index}].template"
        try:
            container = Template.read(stage.template, path).spec.containers[0]
            _refuse([*integration.template_faults(stage, container, f"{path}.spec.containers[0]")])
        except InvalidSpec as fault:
            template_faults[stage.name] = str(fault)
    annotations = metadata.get("annotations", {})
    restarts = {
        name.removeprefix(RESTART_PREFIX): str(mark)
        for name, mark in annotations.items()
        if name.startswith(RESTART_PREFIX)
    }
    return Pipeline(
        name=metadata["name"],
        spec=spec,
        generation=metadata.get("generation", 1),
        template_faults=template_faults,
        restarts=restarts,
        renewal=str(annotations.get(RENEWAL_ANNOTATION, "")),
        unstated=unstated_fields(document),
        promoted=str(annotations.get(PROMOTED_ANNOTATION, "")),
        written=None if written == spec else written,
    )


def _refuse(faults: list[str]) -> None:
    if faults:
        raise InvalidSpec("\n".join(faults))
