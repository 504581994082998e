"""OpenAPI schemas, as Kubernetes wants them, from our types."""

from typing import Any

import msgspec

Schema = dict[str, Any]


def schema_of(kind: type) -> Schema:
    """A self-contained schema. A `title` in it says what a value should look like."""
    root = msgspec.json.schema(kind)
    return _structural(root, root.pop("$defs"))


def _structural(node: Schema, definitions: dict[str, Schema]) -> Schema:
    node = dict(node)
    if reference := node.pop("$ref", None):
        definition = _structural(definitions[reference.rpartition("/")[2]], definitions)
        node = {key: definition[key] for key in ("type", "properties", "required")} | node
    elif "properties" in node:
        fields = node["properties"].items()
        node["properties"] = {name: _structural(field, definitions) for name, field in fields}
        return {"required": []} | node
    if choices := node.pop("anyOf", None):
        choices = [choice for choice in choices if choice.get("type") != "null"]
        if len(choices) == 1:
            node = _structural(choices[0], definitions) | node
        else:  # the only other unions are of a number and a string
            for choice in choices:
                node = {key: value for key, value in choice.items() if key != "type"} | node
            node["x-kubernetes-int-or-string"] = True
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    if "additionalProperties" in node:
        node["additionalProperties"] = _structural(node["additionalProperties"], definitions)
    if "enum" in node:
        node["type"] = "string"
    if node.get("type") == "object" and not node.keys() & {"properties", "additionalProperties"}:
        node["x-kubernetes-preserve-unknown-fields"] = True
    if node.get("default") in (None, "", [], {}):
        node.pop("default", None)
    if node.get("required") == []:
        del node["required"]
    return node
