"""What differs for pydantic's types. A program that has not imported it has none of them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any, get_args, get_origin

from stagewire.errors import UnsupportedValue

_LIBRARIES = "pydantic", "pydantic_core", "annotated_types"
_NO_SCHEMAS = {"default", "metadata", "serialization"}  # among the keys of a core schema


def is_model(kind: Any) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", ())
    return isinstance(kind, type) and issubclass(kind, base)


def validates_itself(kind: Any) -> bool:
    """Whether it is a model, or one of pydantic's dataclasses."""
    return is_model(kind) or hasattr(kind, "__pydantic_validator__")


def is_pydantic_annotation(kind: Any) -> bool:
    """Whether only pydantic knows what it means, as with HttpUrl, JsonValue and PositiveInt."""
    is_annotated = get_origin(kind) is Annotated
    parts = get_args(kind)[1:] if is_annotated else [kind]
    modules = (str(getattr(each, "__module__", "")).partition(".")[0] for each in parts)
    return any(module in _LIBRARIES for module in modules) and not validates_itself(kind)


# Sending


@lru_cache(maxsize=1024)
def parsed_fields(kind: Any) -> frozenset[str]:
    """Those that hold what validation has made of another form, as Json and Base64Bytes do.

    The receiver validates again, so these are sent in that form.
    """
    schema = kind.__pydantic_core_schema__
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    own = definitions.get(schema.get("schema", {}).get("schema_ref"), schema)
    while own["type"] not in ("model-fields", "dataclass-args") and not own.get("root_model"):
        if (own := own.get("schema")) is None:  # the class has written its own schema
            return frozenset()
    fields = {"root": own["schema"]} if own.get("root_model") else own["fields"]
    named = fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields)
    return frozenset(name for name, field in named if _is_parsed(field, definitions))


def serialized(value: Any, names: set[str] | None = None) -> Any:
    """As validation takes it."""
    serializer = value.__pydantic_serializer__
    try:
        return serializer.to_python(value, include=names, round_trip=True, by_alias=False)
    except ValueError as error:
        raise UnsupportedValue(f"a {type(value).__name__} could not be sent: {error}") from None


def _is_parsed(field: Any, definitions: dict[str, Any]) -> bool:
    nodes = list(_nodes_in(field, definitions))
    kinds = {node["type"] for node in nodes}
    has_validator = any(kind.startswith("function-") for kind in kinds)
    return "json" in kinds or (has_validator and any(map(_has_serializer, nodes)))


def _has_serializer(node: dict[str, Any]) -> bool:
    """Not counting those with which pydantic rebuilds a container."""
    function = node.get("serialization", {}).get("function")
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return function is not None and not module.startswith("pydantic._internal")


def _nodes_in(schema: Any, definitions: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Of a core schema. A model within it sees to its own fields."""
    pending, seen = [schema], set[int]()
    while pending:
        if isinstance(node := pending.pop(), (list, tuple)):
            pending += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            if not isinstance(node.get("type"), str):  # fields, or a union's members, by name
                pending += node.values()
                continue
            yield node
            if not validates_itself(node.get("cls")):
                pending.append(definitions.get(node.get("schema_ref", "")))
                pending += (node[key] for key in node.keys() - _NO_SCHEMAS)


# Receiving


class Invalid(Exception):
    def __init__(self, reason: str, path: list[object]) -> None:
        super().__init__(reason)
        self.path = path


class Validator:
    def __init__(self, kind: Any) -> None:
        """Raises TypeError if pydantic cannot validate it."""
        try:
            import pydantic
        except ImportError:
            raise TypeError(f"only pydantic can check {kind}; install it") from None
        self._error, self._is_bare = pydantic.ValidationError, not validates_itself(kind)
        # Tensors need this config, which pydantic refuses for a record unless that is in a list.
        config = pydantic.ConfigDict(arbitrary_types_allowed=True) if self._is_bare else None
        self._adapter = pydantic.TypeAdapter(list[kind] if self._is_bare else kind, config=config)
        fields = getattr(kind, "__pydantic_fields__", {})
        aliases = {
            alias
            for name, field in fields.items()
            for alias in _aliases(field.validation_alias)
            if alias != name
        }
        self._names = None if aliases.isdisjoint(fields) else frozenset(fields)

    def __call__(self, value: Any) -> Any:
        """Raises Invalid. A model is sent by its names, one of which may be another's alias."""
        is_by_name = self._names and isinstance(value, dict) and self._names.issubset(value)
        given = [value] if self._is_bare else value
        try:
            found = self._adapter.validator.validate_python(
                given, by_name=True, by_alias=False if is_by_name else None
            )
        except self._error as error:
            first = max(error.errors(), key=lambda each: len(_place(given, each)))
            path = _place(given, first)[self._is_bare :]
            raise Invalid(f"is not valid: {first['msg']}", path) from None
        return found[0] if self._is_bare else found


def _aliases(alias: Any) -> Sequence[object]:
    """The keys at the top of the value that a validation alias reads."""
    choices = getattr(alias, "choices", [alias])
    return [getattr(each, "path", [each])[0] for each in choices]


def _place(value: Any, error: Any) -> list[object]:
    """The steps of its location that are in the value. Others name a union's member, say."""
    path: list[object] = []
    steps, is_absent = error["loc"], error["type"] == "missing"
    for step in steps[:-1] if is_absent else steps:
        is_index = isinstance(value, (list, tuple)) and step in range(len(value))
        if is_index or (isinstance(value, dict) and step in value):
            path.append(step)
            value = value[step]
    return [*path, steps[-1]] if is_absent else path
