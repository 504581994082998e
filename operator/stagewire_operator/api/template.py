"""The parts of a pod template that Stagewire reads or adds to. The rest passes through unread."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from stagewire_operator.api import REPLICA_ID_MARK, RESERVED_NAMES, InvalidSpec
from stagewire_operator.api.metadata import spelling_faults

_FIXES = {  # by how msgspec's message begins
    "Expected `str`": "put the value in quotes",
    "Expected `array`, got `str`": "write it as a list, such as [python, main.py]",
    "Invalid enum value": "choose Always, OnFailure or Never",
}


class _Part(Struct, rename="camel", kw_only=True):
    pass


class Variable(_Part, omit_defaults=True):
    name: str
    value: str = ""
    value_from: dict[str, Any] | None = None


class ContainerPort(_Part):
    container_port: int
    name: str = ""
    protocol: str = "TCP"


class Named(_Part):
    name: str


class Mount(Named):
    mount_path: str = ""


class Resources(_Part):
    limits: dict[str, Any] = field(default_factory=dict)
    requests: dict[str, Any] = field(default_factory=dict)


class Container(_Part):
    name: str
    image: str = ""
    command: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    env: list[Variable] = field(default_factory=list)
    env_from: list[dict[str, Any]] = field(default_factory=list)
    lifecycle: dict[str, dict[str, Any] | str] = field(default_factory=dict)
    liveness_probe: dict[str, Any] | None = None
    readiness_probe: dict[str, Any] | None = None
    startup_probe: dict[str, Any] | None = None
    ports: list[ContainerPort] = field(default_factory=list)
    volume_mounts: list[Mount] = field(default_factory=list)
    resources: Resources = field(default_factory=Resources)


class PodSpec(_Part):
    containers: Annotated[list[Container], Meta(min_length=1)]
    init_containers: list[Container] = field(default_factory=list)
    volumes: list[Named] = field(default_factory=list)
    image_pull_secrets: list[Named] = field(default_factory=list)
    readiness_gates: list[dict[str, Any]] = field(default_factory=list)
    tolerations: list[dict[str, Any]] = field(default_factory=list)
    host_network: bool = False
    restart_policy: Literal["Always", "OnFailure", "Never"] = "Always"
    termination_grace_period_seconds: Annotated[int, Meta(ge=0)] = 30


class Metadata(_Part):
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)


class Template(_Part):
    spec: PodSpec
    metadata: Metadata = field(default_factory=Metadata)

    @classmethod
    def read(cls, template: dict[str, Any], path: str = "template") -> "Template":
        if unknown := template.keys() - {"metadata", "spec"}:
            raise InvalidSpec(
                f"{path}.{min(unknown)}: unknown field; a template has only metadata and spec"
            )
        try:
            parsed = msgspec.convert(template, cls)
        except msgspec.ValidationError as error:
            what, _, where = str(error).partition(" - at `$")
            fix = next((f"; {fix}" for start, fix in _FIXES.items() if what.startswith(start)), "")
            raise InvalidSpec(f"{path}{where.rstrip('`')}: {what}{fix}") from None
        labels = {k: v.replace(REPLICA_ID_MARK, "id") for k, v in parsed.metadata.labels.items()}
        if faults := spelling_faults(labels, parsed.metadata.annotations):
            raise InvalidSpec(f"{path}.{faults[0]}")
        names = {container.name for container in parsed.all_containers}
        names |= {volume.name for volume in parsed.spec.volumes}
        if taken := names & RESERVED_NAMES:
            raise InvalidSpec(f"{path}.spec: the name {min(taken)} is Stagewire's; choose another")
        return parsed

    @property
    def all_containers(self) -> list[Container]:
        return [*self.spec.init_containers, *self.spec.containers]
