"""Finding the StagePipelines in a file."""

from collections.abc import Iterator
from typing import Any

from stagewire.units import MiB, format_size
from stagewire_operator.api import API_VERSION, InvalidSpec
from stagewire_operator.api.documents import read_documents
from stagewire_operator.api.metadata import metadata_faults
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.spec import Pipeline

# As JSON, with aliases expanded. etcd takes 1.5Mi, and a pipeline needs the rest for its status.
_LARGEST_PIPELINE, _LARGEST_OTHER = 1 * MiB, 4 * MiB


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


def _check_size(document: dict[str, Any]) -> None:
    """It stops counting at the limit, as a few anchors can stand for gigabytes."""
    most = _LARGEST_PIPELINE if document.get("kind") == "StagePipeline" else _LARGEST_OTHER
    size, pending = 0, list[Any]([document])
    while pending and size <= most:
        if isinstance(node := pending.pop(), dict | list):
            pending += [*node, *node.values()] if isinstance(node, dict) else node
            size += 1 + len(node) * (1 + isinstance(node, dict))
        else:
            size += len(str(node).encode(errors="replace")) + 2 * isinstance(node, str)
    if size > most:
        raise InvalidSpec(
            f"the document is over {format_size(most)} once its anchors are expanded, which a"
            " cluster could not store; move long texts to ConfigMaps"
        )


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
