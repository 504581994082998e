"""Writes a pod's deploy config. It runs in the stage's own image, where the base config lies.

python -m stagewire.omni.configure FOLDER
"""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

import msgspec
import yaml

from stagewire.omni.overlay import Config, inherit, mismatches, overlay
from stagewire.protocol.omni import (
    CONFIG_FILE,
    IMAGE_PATH_FILE,
    LAYOUT_VARIABLE,
    LOADING_FILE,
    Layout,
)

_LONGEST_CHAIN = 16


class BadBase(Exception):
    """The message says what to change."""


def main(folder: str) -> None:
    layout = msgspec.json.decode(os.environ[LAYOUT_VARIABLE], type=Layout)
    try:
        config = configure(layout, int(os.environ["STAGEWIRE_STAGE_ID"]))
    except BadBase as error:
        sys.exit(f"spec.vllmOmni.baseConfig: {error}")
    # The stage's containers have PYTHONPATH set, which hides the image's. This one does not.
    Path(folder, IMAGE_PATH_FILE).write_text(os.environ.get("PYTHONPATH", ""))
    Path(folder, CONFIG_FILE).write_text(yaml.safe_dump(config, sort_keys=False))
    Path(folder, LOADING_FILE).touch()


def configure(layout: Layout, own: int) -> Config:
    """`own` is the id of this pod's stage."""
    path = _find(layout)
    try:
        base = inherit(_chain(path))
        if faults := list(mismatches(layout, base)):
            raise BadBase("; ".join(faults))
        return overlay(layout, base, str(path), own)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise BadBase(f"{path} is not a deploy config of vLLM-Omni ({error!r})") from None


def _find(layout: Layout) -> Path:
    package = importlib.util.find_spec("vllm_omni")  # without importing it, which takes long
    folders = [
        Path(each, "deploy") for each in (package and package.submodule_search_locations) or ()
    ]
    name = layout.base_config or _default_config(layout)
    candidates = [Path(name), *(folder / n for folder in folders for n in (name, f"{name}.yaml"))]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.absolute()
    where = f", nor in {folders[0]}" if folders else ", and vLLM-Omni is not installed there"
    raise BadBase(f"{name} is not a file in the stage's image{where}")


def _default_config(layout: Layout) -> str:
    advice = "name one of the files in vllm_omni/deploy"
    try:
        from vllm_omni.config.config_factory import StageConfigFactory

        pipeline = StageConfigFactory.get_pipeline_config(layout.model, layout.trust_remote_code)
    except Exception as error:  # noqa: BLE001  (another project's code, and the model's)
        raise BadBase(f"{advice}, as the model's cannot be looked up ({error!r})") from None
    if pipeline is None or not pipeline.default_deploy_config_name:
        raise BadBase(f"{advice}, as vLLM-Omni has none for {layout.model}")
    return str(pipeline.default_deploy_config_name)


def _chain(path: Path) -> list[Config]:
    chain: list[Config] = []
    while len(chain) < _LONGEST_CHAIN:
        try:
            chain.insert(0, yaml.safe_load(path.read_bytes()))
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise BadBase(f"cannot read {path}: {' '.join(str(error).split())}") from None
        if not chain[0].get("base_config"):
            return chain
        path = path.parent / chain[0]["base_config"]
    raise BadBase(f"{path} is its own base_config")


if __name__ == "__main__":
    main(sys.argv[1])
