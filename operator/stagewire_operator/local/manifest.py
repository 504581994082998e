"""What `stagewire run` takes from its file."""

from dataclasses import dataclass, replace

import msgspec

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.manifest import read_objects, read_pipelines
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.api.template import Container
from stagewire_operator.local.command import first_containers, fixed_count
from stagewire_operator.local.variables import read_sources, used_sources, with_values


@dataclass(frozen=True)
class Manifest:
    pipeline: Pipeline
    containers: dict[str, Container]  # by stage, with only literal variables
    warnings: list[str]

    @classmethod
    def read(cls, data: bytes) -> "Manifest":
        """Raises InvalidSpec."""
        pipeline, *others = read_pipelines(data)
        if others:
            raise InvalidSpec("it has several StagePipelines; run one at a time")
        spec = msgspec.structs.replace(pipeline.spec, suspend=False, scheduling=None)
        pipeline = replace(pipeline, spec=spec)  # those two are for a cluster
        containers, warnings = first_containers(pipeline), []
        running = [stage.name for stage in pipeline.spec.stages if fixed_count(stage)]
        sources = read_sources(
            read_objects(data), used_sources(map(containers.__getitem__, running))
        )
        for stage in running:
            containers[stage], found = with_values(containers[stage], sources)
            warnings += [f"stage {stage}: {each}" for each in found]
        return cls(pipeline, containers, warnings)
