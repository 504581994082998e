"""Finding the StagePipelines in a file, reading YAML and JSON as kubectl does."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from stagewire_operator.api import API_VERSION, InvalidSpec
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.spec import Pipeline

_MAX_NODES = 1_000_000  # with aliases expanded; the API server takes far fewer
_YAML = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_YAML}merge":
                if key.value in seen:
                    problem = f"the key {key.value!r} appears twice; keep only one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = f"{_YAML}str"
        return node

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:  # PyYAML would read 22:22 in base 60
            return node.value
        is_int = node.tag.endswith("int")
        return self.construct_yaml_int(node) if is_int else self.construct_yaml_float(node)


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(_YAML + _tag, lambda _, node: node.value)
for _tag in ("int", "float"):
    _Loader.add_constructor(_YAML + _tag, _Loader.construct_number)
_Loader.add_implicit_resolver(
    f"{_YAML}float", re.compile(r"^[0-9.]+[eE][-+]?[0-9]+$"), "0123456789"
)


def read_pipelines(data: bytes) -> list[Pipeline]:
    """Every StagePipeline in a manifest. Documents of other kinds are passed over."""
    try:
        found = [document for document in _objects(_documents(data)) if _is_ours(document)]
        pipelines = [_parse(document, several=len(found) > 1) for document in found]
    except RecursionError:
        raise InvalidSpec("the file is nested too deeply, or an anchor contains itself") from None
    if not pipelines:
        raise InvalidSpec(f"found no document with kind: StagePipeline, apiVersion: {API_VERSION}")
    return pipelines


def _documents(data: bytes) -> list[Any]:
    try:
        return [json.loads(data)]  # YAML would refuse JSON that is indented with tabs
    except ValueError:
        pass
    try:
        return list(yaml.load_all(data, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InvalidSpec(f"{line}not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise InvalidSpec(f"byte {error.position} is not text; save the file as UTF-8") from None
    except ValueError as error:
        raise InvalidSpec(f"not valid YAML: {error}") from None


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, dict):
            _check_size(document)
            if str(document.get("kind")).endswith("List") and type(document.get("items")) is list:
                yield from _objects(document["items"])
            else:
                yield document


def _check_size(document: Any) -> None:
    pending = [document]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, dict | list):
            pending += node.values() if isinstance(node, dict) else node
        if len(pending) > _MAX_NODES:
            break
    raise InvalidSpec(f"the document has over {_MAX_NODES} values once its anchors are expanded")


def _is_ours(document: dict[str, Any]) -> bool:
    kind, version = document.get("kind"), document.get("apiVersion")
    if kind == "StagePipeline" and version != API_VERSION:
        raise InvalidSpec(f"apiVersion: expected {API_VERSION}, found {version!r:.80}")
    if version == API_VERSION and kind not in ("StagePipeline", "PipelineStage"):
        raise InvalidSpec(f"kind: expected StagePipeline, found {kind!r:.80}")
    return kind == "StagePipeline"


def _parse(document: dict[str, Any], several: bool) -> Pipeline:
    try:
        pipeline = parse_pipeline(document)
        if pipeline.template_faults:
            raise InvalidSpec("\n".join(pipeline.template_faults.values()))
        return pipeline
    except InvalidSpec as error:
        metadata = document.get("metadata")
        if several and isinstance(metadata, dict) and "name" in metadata:
            raise InvalidSpec(f"in StagePipeline {metadata['name']}:\n{error}") from None
        raise
