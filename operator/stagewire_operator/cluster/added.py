"""The labels and annotations that a user has us put on what we create.

Each object records which those are, so that one that leaves the spec is removed, and no other is.
"""

from stagewire_operator.api import GROUP
from stagewire_operator.cluster.kinds import Object

_RECORD = f"{GROUP}/added"
_FIELDS = "labels", "annotations"


def common(pipeline: Object) -> Object:
    found: Object = pipeline.get("spec", {}).get("commonMetadata", {})
    return found


def combined(first: Object, second: Object) -> Object:
    """The second's win."""
    return {field: first.get(field, {}) | second.get(field, {}) for field in _FIELDS}


def with_added(body: Object, wanted: Object) -> Object:
    """For an object that is about to be created. What it has already comes first."""
    metadata, found = body["metadata"], changes(body["metadata"], wanted)
    return body | {"metadata": metadata | {f: metadata.get(f, {}) | found[f] for f in found}}


def changes(metadata: Object, wanted: Object) -> Object:
    """A merge patch for the metadata, which may be empty. It leaves others' keys as they are."""
    recorded = metadata.get("annotations", {}).get(_RECORD)
    ours, found, keys = set((recorded or "").split()), dict[str, Object](), []
    for field in _FIELDS:
        has, wants = metadata.get(field, {}), wanted.get(field, {})
        values = {key: None for key in has if f"{field}:{key}" in ours}
        values |= {k: v for k, v in wants.items() if k not in has or k in values or has[k] == v}
        keys += [f"{field}:{key}" for key in wants if key not in has or f"{field}:{key}" in ours]
        found[field] = {key: value for key, value in values.items() if has.get(key) != value}
    if (record := " ".join(sorted(keys)) or None) != recorded:
        found["annotations"][_RECORD] = record
    return {field: values for field, values in found.items() if values}
