"""Telling weights apart by samples of their files. Two models can each be mounted at /model."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

_SAMPLES, _SAMPLE_BYTES = 128, 256  # from each file
# Only the first kind that a folder has counts, in the order in which vLLM prefers them.
_MISTRAL = "consolidated*.safetensors"
_KINDS = (
    *("model*.safetensors", "*.safetensors", "*.gguf"),
    *("*model*.bin", "*.bin", "*.pt", "*.pth", "*.tensors"),
)
_IN_A_SNAPSHOT = "config.json", "params.json"


def model_digest(model: Any, load: Any) -> str:
    """Of vLLM's ModelConfig and LoadConfig. Weights that are streamed have only their name."""
    name = model.model_weights or model.model
    path = Path(name)
    if not path.exists() and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        cache = load.download_dir, model.revision
        found = (try_to_load_from_cache(name, each, *cache) for each in _IN_A_SNAPSHOT)
        path = next((Path(each).parent for each in found if isinstance(each, str)), path)
    kinds = (_MISTRAL, *_KINDS) if load.load_format in ("auto", "mistral") else _KINDS
    files = [] if load.load_format == "dummy" else _files(path, kinds)
    return _sample(files) or f"{name[-200:]} at {model.revision}, as {load.load_format}"


class Adapters:
    """One engine's LoRA adapters. vLLM does not say when it read their files.

    So files that have changed since the engine started never match those that have not, and an
    adapter whose files change after its first request matches nothing.
    """

    def __init__(self) -> None:
        self._started = time.time()
        self._seen: dict[tuple[int, str], tuple[float, str]] = {}

    def digest(self, lora: Any) -> str:
        """Of a LoRARequest. One from the hub goes by its name there."""
        try:
            return f"{lora.lora_name} {self._contents(lora) or lora.lora_path}"
        except OSError:
            return secrets.token_hex()

    def _contents(self, lora: Any) -> str:
        if not (folder := Path(lora.lora_path).expanduser()).is_dir():
            return ""
        files = [*_files(folder, _KINDS), *folder.glob("adapter_config.json")]
        changed = max(each.st_ctime for each in (folder.lstat(), *map(Path.stat, files)))
        key = lora.lora_int_id, lora.lora_path
        if key not in self._seen or lora.load_inplace:
            self._seen[key] = changed, f"{_sample(files)} {changed > self._started}"
        first_changed, contents = self._seen[key]
        return contents if changed == first_changed else secrets.token_hex()


def _files(path: Path, kinds: tuple[str, ...]) -> list[Path]:
    if path.is_file():
        return [path]
    found = (sorted(filter(Path.is_file, path.glob(kind))) for kind in kinds)
    return next(filter(None, found), [])


def _sample(files: list[Path]) -> str:
    samples = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for number in range(_SAMPLES):
                file.seek(size * number // _SAMPLES)
                samples.update(file.read(_SAMPLE_BYTES))
    return samples.hexdigest()[:12] if files else ""
