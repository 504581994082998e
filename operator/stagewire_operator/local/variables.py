"""A container's `envFrom` and `valueFrom`, from the ConfigMaps and Secrets in the same file."""

import base64
import binascii
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.template import Container, Variable

T = TypeVar("T")
Sources = Mapping[tuple[str, str], dict[str, str]]  # by kind and name

_KINDS = {"configMap": "ConfigMap", "secret": "Secret"}  # by how a reference's field begins


class _Reference(msgspec.Struct):
    name: str
    key: str = ""
    optional: bool = False


class _Metadata(msgspec.Struct):
    name: str = ""


class _Source(msgspec.Struct, rename="camel"):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    data: dict[str, str | None] | None = None
    string_data: dict[str, str | None] | None = None


def read_sources(documents: Iterable[dict[str, Any]], used: set[tuple[str, str]]) -> Sources:
    """The `used` ones. Of two with one name, the later counts, as for `kubectl apply`."""
    found = {}
    for document in documents:
        kind, metadata = str(document.get("kind")), document.get("metadata")
        name = str(metadata.get("name")) if isinstance(metadata, dict) else ""
        if (kind, name) in used:
            source = _convert(document, _Source, f"{kind} {name}")
            data = {key: value or "" for key, value in (source.data or {}).items()}
            if kind == "Secret":
                data = {
                    key: _decoded(value, f"Secret {name}: data.{key}")
                    for key, value in data.items()
                }
                data |= {key: value or "" for key, value in (source.string_data or {}).items()}
            found[kind, name] = data
    return found


def used_sources(containers: Iterable[Container]) -> set[tuple[str, str]]:
    entries = (
        entry
        for container in containers
        for entry in (*container.env_from, *(each.value_from or {} for each in container.env))
    )
    return {(kind, found.name) for entry in entries for kind, found in _references(entry)}


def with_values(container: Container, sources: Sources) -> tuple[Container, list[str]]:
    """The container with only literal variables, and a warning for each that had to be left out."""
    env, warnings = [], []
    for entry in container.env_from:
        for kind, found in _references(entry):
            data, prefix = sources.get((kind, found.name)), str(entry.get("prefix") or "")
            env += [_literal(prefix + key, value) for key, value in (data or {}).items()]
            if data is None and not found.optional:
                warnings.append(f"envFrom names {kind} {found.name}, which is not in this file")
    for variable in container.env:
        if variable.value_from is None:
            env.append(variable)
        elif not (references := list(_references(variable.value_from))):
            warnings.append(f"{variable.name} is not set: only a cluster has its valueFrom")
        elif (value := _look_up(*references[0], sources)) is not None:
            env.append(_literal(variable.name, value))
        elif not (found := references[0][1]).optional:
            where = f"{references[0][0]} {found.name} with the key {found.key}"
            warnings.append(f"{variable.name} is not set: this file has no {where}")
    return replace(container, env=env, env_from=[]), warnings


def _look_up(kind: str, reference: _Reference, sources: Sources) -> str | None:
    return sources.get((kind, reference.name), {}).get(reference.key)


def _references(entry: Mapping[str, Any]) -> Iterator[tuple[str, _Reference]]:
    for start, kind in _KINDS.items():
        for field in (f"{start}Ref", f"{start}KeyRef"):
            if entry.get(field) is not None:
                yield kind, _convert(entry[field], _Reference, field)


def _literal(name: str, value: str) -> Variable:
    """The kubelet expands no $(NAME) in such a value."""
    if "\0" in value:
        raise InvalidSpec(f"the value of {name} has a NUL byte, which no variable can hold")
    return Variable(name=name, value=value.replace("$", "$$"))


def _decoded(value: str, where: str) -> str:
    try:
        data = base64.b64decode("".join(value.splitlines()), validate=True)
    except (binascii.Error, ValueError):
        raise InvalidSpec(f"{where} is not base64; put plain text under stringData") from None
    return data.decode(errors="surrogateescape")


def _convert(value: object, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fix = "; put the value in quotes" if str(error).startswith("Expected `str") else ""
        raise InvalidSpec(f"{where}: {error}{fix}") from None
