"""Checking a document against a schema as the API server does, in words that say what to change."""

import difflib
import json
import re
from collections.abc import Iterator
from typing import Any

from stagewire_operator.api.schema import Schema

ANY: Schema = {}

_TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
_TYPE_NAMES = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "boolean": "true or false",
}


def without_nulls(value: Any) -> Any:
    """Drop null fields and turn 2.0 into 2, as the API server does."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return _whole(value)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def violations(value: Any, schema: Schema, path: str) -> Iterator[str]:
    if schema is ANY:
        return
    if not _fits(value := _whole(value), schema):
        yield f"{path}: expected {_expected(schema)}, found {_show(value)}{_advice(value, schema)}"
    elif isinstance(value, dict):
        yield from _field_violations(value, schema, path)
    elif isinstance(value, list):
        yield from _item_violations(value, schema, path)


def _fits(value: Any, schema: Schema) -> bool:
    kinds = (_TYPES[schema["type"]],) if "type" in schema else (int, str)
    if type(value) not in kinds:
        return False
    if isinstance(value, str):
        if "enum" in schema:
            return value in schema["enum"]
        matches = re.fullmatch(schema.get("pattern", "(?s).*"), value)
        return bool(matches) and len(value) <= schema.get("maxLength", len(value))
    if type(value) is int:
        return bool(schema.get("minimum", value) <= value <= schema.get("maximum", value))
    return True


def _expected(schema: Schema) -> str:
    if "enum" in schema:
        return " or ".join(schema["enum"])
    if "title" in schema:
        limit = f" (at most {schema['maxLength']} characters)" if "maxLength" in schema else ""
        return f"{schema['title']}{limit}"
    if "maximum" in schema:
        return f"a whole number from {schema['minimum']} to {schema['maximum']}"
    return _TYPE_NAMES.get(schema["type"], "a whole number")


def _show(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return f"{json.dumps(value, default=str, ensure_ascii=False):.80}"


def _advice(value: Any, schema: Schema) -> str:
    if schema.get("type") != "string" or "enum" in schema:
        return ""
    if isinstance(value, bool):
        return " (quote words such as y, n, yes, no, on and off)"
    return " (put it in quotes)" if isinstance(value, int | float) and "title" not in schema else ""


def _field_violations(value: dict[Any, Any], schema: Schema, path: str) -> Iterator[str]:
    fields, prefix = schema.get("properties", {}), f"{path}." if path else ""
    if len(value) > schema.get("maxProperties", len(value)):
        yield f"{path}: it has {len(value)} keys, and may have {schema['maxProperties']}"
        return
    for name in schema.get("required", ()):
        if value.get(name) is None:
            yield f"{prefix}{name}: this field is required"
    for name, item in value.items():
        if (field := fields.get(name, schema.get("additionalProperties"))) is None:
            if not schema.get("x-kubernetes-preserve-unknown-fields"):
                shown = name if str(name).isprintable() else repr(name)
                yield f"{prefix}{shown}: unknown field; {_suggestion(str(name), [*fields])}"
        elif item is not None:
            yield from violations(item, field, f"{prefix}{name}")


def _suggestion(name: str, fields: list[str]) -> str:
    if name.partition(":")[0] in fields:
        return "put a space after the colon"
    close = difflib.get_close_matches(name, fields, n=1)
    return f"did you mean {close[0]}?" if close else f"there are only {', '.join(fields)}"


def _item_violations(items: list[Any], schema: Schema, path: str) -> Iterator[str]:
    if len(items) < schema.get("minItems", 0):
        yield f"{path}: the list is empty, and needs at least one item"
    if len(items) > schema.get("maxItems", len(items)):
        yield f"{path}: the list has {len(items)} items, and may have {schema['maxItems']}"
        return
    first_with: dict[str, int] = {}
    for index, item in enumerate(items):
        yield from violations(item, schema["items"], f"{path}[{index}]")
        keys = schema.get("x-kubernetes-list-map-keys")
        if keys and isinstance(item, dict) and all(item.get(key) is not None for key in keys):
            identity = ", ".join(f"{key}: {item[key]}" for key in keys)
            if (first := first_with.setdefault(identity, index)) != index:
                yield f"{path}[{index}]: duplicate of {path}[{first}] ({identity}); keep only one"
