"""What the API server asks of any object's metadata."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stagewire_operator.api.validation import ANY, violations

_Texts = Mapping[str, str | None]

_MAX_ANNOTATION_BYTES = 256 << 10
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"((?=[^/]{{1,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_WORD}")
_WORD_LOOKS = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"

_TEXT = {"type": "string"}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}
_NAMESPACE = _TEXT | {
    "title": "a name of lower-case letters, digits and '-'",
    "pattern": f"({_DNS_LABEL})?",
    "maxLength": 63,
}
_SCHEMA = {  # every field of Kubernetes' ObjectMeta
    "type": "object",
    "properties": {"namespace": _NAMESPACE, "labels": _TEXTS, "annotations": _TEXTS}
    | dict.fromkeys(("name", "generateName", "uid", "resourceVersion", "selfLink"), _TEXT)
    | dict.fromkeys(("generation", "finalizers", "ownerReferences", "managedFields"), ANY)
    | dict.fromkeys(("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"), ANY),
}


def metadata_faults(metadata: dict[str, Any]) -> list[str]:
    return [*violations(metadata, _SCHEMA, "metadata")] or spelling_faults(
        metadata.get("labels") or {}, metadata.get("annotations") or {}
    )


def spelling_faults(labels: _Texts, annotations: _Texts) -> list[str]:
    return [*_label_faults(labels), *_annotation_faults(annotations)]


def _label_faults(labels: _Texts) -> Iterator[str]:
    for key, value in labels.items():
        if not _KEY.fullmatch(key):
            yield _bad_key("labels", key)
        elif value and not re.fullmatch(_WORD, value):
            yield (
                f"metadata.labels.{key}: expected {_WORD_LOOKS}, found {value!r:.80};"
                " other text can go in an annotation"
            )


def _annotation_faults(annotations: _Texts) -> Iterator[str]:
    yield from (_bad_key("annotations", k) for k in annotations if not _KEY.fullmatch(k.lower()))
    text = "".join(key + (value or "") for key, value in annotations.items())
    if (size := len(text.encode(errors="replace"))) > _MAX_ANNOTATION_BYTES:
        yield f"metadata.annotations: they have {size} bytes, and may have {_MAX_ANNOTATION_BYTES}"


def _bad_key(field: str, key: str) -> str:
    return (
        f"metadata.{field}: expected a key of {_WORD_LOOKS}, after any prefix such as"
        f" example.com/, found {key!r:.80}"
    )
