"""A container's command line and environment, as the kubelet would work them out."""

import re
from collections.abc import Mapping

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.spec import Pipeline, Stage
from stagewire_operator.api.template import Container, Template
from stagewire_operator.integrations import integration_of

_REFERENCE = re.compile(r"\$\$|\$\(([^()]+)\)")


def fixed_count(stage: Stage) -> int:
    """A stage's replicas in a local run. Nothing scales, so an autoscaled one gets at least 1."""
    if limits := stage.autoscale:
        return min(max(stage.replicas, limits.min, 1), limits.max)
    return stage.replicas


def first_containers(pipeline: Pipeline) -> dict[str, Container]:
    """Each stage's first container. Raises InvalidSpec if one has no command."""
    containers, integration = {}, integration_of(pipeline.spec)
    for index, stage in enumerate(pipeline.spec.stages):
        container = containers[stage.name] = Template.read(stage.template).spec.containers[0]
        if fixed_count(stage) and not (container.command or integration.runs(stage.name)):
            raise InvalidSpec(
                f"spec.stages[{index}].template.spec.containers[0].command is missing or misspelt;"
                " `stagewire run` does not open images, so it needs the command spelt out"
            )
    return containers


def resolve(container: Container, ours: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The argv and the variables, with $(NAME) expanded. Any from `valueFrom` are left out."""
    variables = dict(ours)
    for variable in container.env:
        if variable.value_from is None:
            variables[variable.name] = _expand(variable.value, variables)
    return [_expand(word, variables) for word in container.command + container.args], variables


def _expand(text: str, variables: Mapping[str, str]) -> str:
    return _REFERENCE.sub(
        lambda found: variables.get(found[1], found[0]) if found[1] else "$", text
    )
