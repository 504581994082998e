"""Telling weights apart by samples of their files. Two models can each be mounted at /model."""

from __future__ import annotations

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

_SAMPLES, _SAMPLE_BYTES = 128, 256  # from each file
# Only the first kind that a folder has counts, as one cache may hold more formats than another.
_KINDS = "model*.safetensors", "*.safetensors", "*.gguf", "*.bin", "*.pt", "*.pth", "*.tensors"
_IN_A_SNAPSHOT = "config.json", "params.json"


def model_digest(model: Any, load: Any) -> str:
    """Of vLLM's ModelConfig and LoadConfig. Weights that are streamed have only their name."""
    name = model.model_weights or model.model
    files = [] if load.load_format == "dummy" else _files(name, load.download_dir, model.revision)
    return _sample(files) or f"{name[-200:]} at {model.revision}, as {load.load_format}"


def adapter_digest(lora: Any) -> str:
    """Of a LoRARequest. Its files are read once, as vLLM reads them, unless it is loaded again."""
    read = _adapter.__wrapped__ if lora.load_inplace else _adapter
    return read(lora.lora_name, lora.lora_int_id, lora.lora_path)


@functools.lru_cache(4096)
def _adapter(name: str, number: int, path: str) -> str:
    """One from the hub goes by its name there, as vLLM may not have downloaded it yet."""
    try:
        folder = Path(path).expanduser()
        files = (
            [*_files(str(folder)), *folder.glob("adapter_config.json")] if folder.is_dir() else []
        )
        return f"{name} {_sample(files) or path}"
    except OSError:  # vLLM fails the request, or has it in memory; the engine must go on
        return f"{name} {path}"


def _files(name: str, cache: str | None = None, revision: str | None = None) -> list[Path]:
    """`name` is that of a file, a folder or a model on the hub."""
    folder = Path(name)
    if folder.is_file():
        return [folder]
    if not folder.exists() and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        found = (try_to_load_from_cache(name, each, cache, revision) for each in _IN_A_SNAPSHOT)
        folder = next((Path(path).parent for path in found if isinstance(path, str)), folder)
    return next(filter(None, (sorted(folder.glob(kind)) for kind in _KINDS)), [])


def _sample(files: list[Path]) -> str:
    samples = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for number in range(_SAMPLES):
                file.seek(size * number // _SAMPLES)
                samples.update(file.read(_SAMPLE_BYTES))
    return samples.hexdigest()[:12] if files else ""
