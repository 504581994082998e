"""Finding the StagePipelines in a file."""

from collections.abc import Iterator
from typing import Any

from stagewire_operator.api import API_VERSION, InvalidSpec
from stagewire_operator.api.documents import read_documents
from stagewire_operator.api.metadata import metadata_faults
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.spec import Pipeline

_MAX_NODES = 1_000_000  # with aliases expanded; the API server takes far fewer


def read_pipelines(data: bytes) -> list[Pipeline]:
    """Every StagePipeline in a manifest. Documents of other kinds are passed over."""
    try:
        found = [document for document in _objects(read_documents(data)) if _is_ours(document)]
        pipelines = [_parse(document, several=len(found) > 1) for document in found]
    except RecursionError:
        raise InvalidSpec("the file is nested too deeply, or an anchor contains itself") from None
    if not pipelines:
        raise InvalidSpec(f"found no document with kind: StagePipeline, apiVersion: {API_VERSION}")
    return pipelines


def read_objects(data: bytes) -> list[dict[str, Any]]:
    """All the objects of a manifest that `read_pipelines` has accepted."""
    return list(_objects(read_documents(data)))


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
        raise InvalidSpec(f"apiVersion: expected {API_VERSION}, found {_quoted(version)}")
    if version == API_VERSION and kind not in ("StagePipeline", "PipelineStage"):
        raise InvalidSpec(f"kind: expected StagePipeline, found {_quoted(kind)}")
    return kind == "StagePipeline"


def _quoted(value: Any) -> str:
    return "nothing" if value is None else f"{value!r:.80}"


def _parse(document: dict[str, Any], several: bool) -> Pipeline:
    try:
        pipeline = parse_pipeline(document)
        faults = metadata_faults(document["metadata"])
        if message := "\n".join([*faults, *pipeline.template_faults.values()]):
            raise InvalidSpec("\n".join(dict.fromkeys(message.splitlines())))
        return pipeline
    except InvalidSpec as error:
        metadata = document.get("metadata")
        if several and isinstance(metadata, dict) and "name" in metadata:
            raise InvalidSpec(f"in StagePipeline {metadata['name']}:\n{error}") from None
        raise
