"""What differs for pydantic's types. A program that has not imported it has none of them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, get_origin

from stagewire.errors import UnsupportedValue

_LIBRARIES = "pydantic", "pydantic_core", "annotated_types"
_PARSERS = {
    *("Json", "EncodedBytes", "EncodedStr", "GetPydanticSchema", "ValidateAs"),
    *("BeforeValidator", "PlainValidator", "WrapValidator"),
}
_NO_CONSTRAINTS = {"Discriminator", "Tag", "PlainSerializer", "WrapSerializer"}
_NO_SCHEMAS = {"default", "metadata", "serialization"}  # among the keys of a core schema


def is_model(kind: Any) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", ())
    return isinstance(kind, type) and issubclass(kind, base)


def validates_itself(kind: Any) -> bool:
    """Whether it is a model, or one of pydantic's dataclasses."""
    return is_model(kind) or hasattr(kind, "__pydantic_validator__")


def is_pydantic_type(kind: Any) -> bool:
    """Whether it is one of those that pydantic defines, such as HttpUrl and JsonValue."""
    return not get_origin(kind) and _is_from_library(kind) and not validates_itself(kind)


def constraints_in(metadata: Sequence[Any]) -> tuple[Any, ...]:
    """pydantic's, of an Annotated type. None where it also parses, as a value is sent parsed."""
    found = [part for each in metadata for part in getattr(each, "metadata", [each])]
    named = [(type(each).__name__, each) for each in found if _is_from_library(type(each))]
    if any(name in _PARSERS for name, _ in named):
        return ()
    return tuple(each for name, each in named if name not in _NO_CONSTRAINTS)


def _is_from_library(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] in _LIBRARIES


# Sending


class ParsedFields:
    """A class's fields that may hold what validation has made of another form, as Json's do.

    The receiver validates again. So a value that this would change is sent in that other form.
    """

    def __init__(self, kind: Any) -> None:
        schema, core = kind.__pydantic_core_schema__, sys.modules["pydantic_core"]
        definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        own = definitions.get(schema.get("schema", {}).get("schema_ref"), schema)
        self.validators: dict[str, Any] = {}
        for name, field in _field_schemas(own).items():
            if _may_be_parsed(field, definitions):
                whole = core.core_schema.definitions_schema(field, [*definitions.values()])
                self.validators[name] = core.SchemaValidator(whole)

    def to_send(self, model: Any, name: str, value: Any) -> Any:
        """Raises UnsupportedValue."""
        with contextlib.suppress(Exception):  # from a validator that takes only the other form
            if self.validators[name].validate_python(value) == value:
                return value
        is_root = getattr(model, "__pydantic_root_model__", False)
        reason = "it is excluded, or the model has a serializer of its own"
        try:
            found = model.__pydantic_serializer__.to_python(
                model, include=None if is_root else {name}, round_trip=True, by_alias=False
            )
            if not model.__pydantic_decorators__.model_serializers and (is_root or name in found):
                return found if is_root else found[name]
        except ValueError as error:
            reason = str(error)
        raise UnsupportedValue(
            f"the field {name!r} of {type(model).__name__} has to be serialized, and cannot be, as"
            f" {reason}; say how to send the model with stagewire.register_type"
        )


parsed_fields: Callable[[Any], ParsedFields] = lru_cache(maxsize=1024)(ParsedFields)


def _field_schemas(own: Any) -> dict[str, Any]:
    while own["type"] not in ("model-fields", "dataclass-args"):
        if own.get("root_model"):
            return {"root": own["schema"]}
        if (own := own.get("schema")) is None:  # the class has written its own schema
            return {}
    fields = own["fields"]
    named = fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields)
    return {name: field["schema"] for name, field in named}


def _may_be_parsed(field: Any, definitions: dict[str, Any]) -> bool:
    nodes = list(_nodes_in(field, definitions))
    kinds = {node["type"] for node in nodes}
    has_validator = any(kind.startswith("function-") for kind in kinds)
    return "json" in kinds or (has_validator and any(map(_has_serializer, nodes)))


def _has_serializer(node: dict[str, Any]) -> bool:
    """Not counting those with which pydantic rebuilds a container or a URL."""
    function = node.get("serialization", {}).get("function")
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return function is not None and not module.startswith(("pydantic._", "pydantic.networks"))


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
