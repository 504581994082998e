"""The `sitecustomize` of an injected folder, which every Python process of the container runs.

It gives back the image's own PYTHONPATH: a pod can only replace that variable, and Ascend images
need theirs to find CANN. With `spec.vllm`, it also has vLLM's arguments completed.
"""

import importlib
import os
import sys
from pathlib import Path


def _restore(folder: Path) -> None:
    saved = folder / "image-pythonpath"
    current = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    wanted = saved.read_text().split(os.pathsep) if saved.exists() else []
    if missing := [entry for entry in wanted if entry and entry not in current]:
        os.environ["PYTHONPATH"] = os.pathsep.join([*current, *missing])
        after = sys.path.index(str(folder)) + 1
        sys.path[after:after] = missing


def _run_image_sitecustomize(folder: Path) -> None:
    ours, at = sys.modules.pop(__name__), sys.path.index(str(folder))
    del sys.path[at]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.path.insert(at, str(folder))
        sys.modules.setdefault(__name__, ours)


def _complete_arguments() -> None:
    if "STAGEWIRE_VLLM_MODEL" in os.environ:
        program = sys.orig_argv[-len(sys.argv)]  # sys.argv does not name a module yet
        if Path(program).name.startswith("vllm"):
            importlib.import_module("stagewire.vllm.arguments").complete(program)


if __name__ == "sitecustomize":
    _restore(Path(__file__).parent)
    if host := os.environ.get("STAGEWIRE_HOST"):  # a pod with `envFrom` is not given this
        os.environ.setdefault("VLLM_HOST_IP", host)
    _complete_arguments()
    _run_image_sitecustomize(Path(__file__).parent)
