"""Writes the files that follow from the spec's types. Run as `make generate`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from dev import ROOT, schemas
from stagewire_operator.api.crds import pipeline_crd, stage_crd
from stagewire_operator.api.schema import Schema

_NOTICE = "Generated from operator/stagewire_operator/api by `make generate`. Do not edit."

_INTRODUCTION = """\
# Field reference

`kubectl explain stagepipeline.spec` shows the same text. The short names are `spl` and `pst`, and
`kubectl get stagewire` lists both kinds.

- A **size** is a number of bytes, or a quantity such as `64Mi`, `1.5Gi` or `500M`. `64MB` and `64m`
  are refused. A budget can be 1Ti at most.
- A **duration** has a unit: `500ms`, `300s`, `5m`, `1h30m`.
- A **name** is lower-case letters, digits and hyphens, and starts with a letter. The pipeline's
  name is one too, and `<pipeline>-<stage>` can have at most 63 characters.
"""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def generated_files() -> dict[Path, str]:
    files = {}
    reference = f"<!-- {_NOTICE} -->\n{_INTRODUCTION}"
    for crd in (pipeline_crd(), stage_crd()):
        names = crd["spec"]["names"]
        files[ROOT / "crds" / f"{names['plural']}.yaml"] = _yaml(crd)
        # As a template, so that an upgrade updates it; kept, so that an uninstall loses nothing.
        crd["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep"}
        template = "{{- if .Values.crds.install }}\n" + _yaml(crd) + "{{- end }}\n"
        files[ROOT / "charts/stagewire/templates" / f"crd-{names['plural']}.yaml"] = template
        reference += _reference(
            names["kind"], crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        )
    files[ROOT / "docs/fields.md"] = reference
    schema, folder = pipeline_crd()["spec"]["versions"][0]["schema"], ROOT / "integrations"
    files[folder / "stagepipeline.schema.json"] = _json(
        schemas.for_editors(schema["openAPIV3Schema"])
    )
    files[folder / "kustomize/openapi.json"] = _json(schemas.for_kustomize())
    files[folder / "kustomize/references.yaml"] = _yaml(schemas.references())
    return files


def _yaml(crd: dict[str, Any]) -> str:
    return f"# {_NOTICE}\n" + yaml.dump(crd, Dumper=_Dumper, sort_keys=False, width=100)


def _json(schema: Schema) -> str:
    return json.dumps(schema, indent=1) + "\n"


def _reference(kind: str, schema: Schema) -> str:
    text = f"\n## {kind}\n\n{schema['description']}\n"
    text += "\n| Field | Type | Default | Meaning |\n|---|---|---|---|\n"
    for path, field, required in _fields(schema["properties"]["spec"], "spec"):
        default = f"`{field['default']}`" if "default" in field else "required" * required
        text += f"| `{path}` | {_type(field)} | {default} | {field['description']} |\n"
    text += "\n| Status field | Meaning |\n|---|---|\n"
    for path, field, _ in _fields(schema["properties"]["status"], "status"):
        text += f"| `{path}` | {field['description']} |\n"
    return text


def _fields(schema: Schema, path: str) -> Iterator[tuple[str, Schema, bool]]:
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}", field, name in schema.get("required", ())
        if "items" in field:
            yield from _fields(field["items"], f"{path}.{name}[]")
        elif name != "template":
            yield from _fields(field, f"{path}.{name}")


def _type(field: Schema) -> str:
    if "title" in field:
        return str(field["title"].split()[1])
    if "maximum" in field:
        return f"{field['minimum']} to {field['maximum']}"
    return f"list of up to {field['maxItems']}" if "maxItems" in field else str(field["type"])


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.write_text(content)
