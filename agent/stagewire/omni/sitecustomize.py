"""The `sitecustomize` of an injected folder, which every Python process of the container runs.

It gives back the image's own PYTHONPATH: a pod can only replace that variable, and Ascend images
need theirs to find CANN. It also has vLLM's arguments completed, and vLLM-Omni patched.
"""

import importlib
import os
import sys
from pathlib import Path
from typing import Any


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


class _OmniWatch:
    """A finder that finds nothing. Only a process that imports vLLM-Omni loads our patches."""

    def __init__(self, folder: Path) -> None:
        self._folders = [folder]

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith("vllm_omni.") and self._folders:
            importlib.import_module("stagewire.omni.serving").install(self._folders.pop())


def _prepare_omni(folder: Path) -> None:
    sys.meta_path.insert(0, _OmniWatch(folder))
    if "--headless" in sys.argv:  # the folder outlasts a container's restart
        (folder / "loading").touch()
        for marker in *folder.glob("serving-*"), folder / "stopping":
            marker.unlink(missing_ok=True)
    if ":" in os.environ.get("STAGEWIRE_HOST", ""):
        _allow_ipv6(importlib.import_module("zmq"))


def _allow_ipv6(zmq: Any) -> None:
    """vLLM-Omni does not set this option on its own sockets."""
    create = zmq.Context.__init__

    def created(context: Any, *arguments: Any, **keywords: Any) -> None:
        create(context, *arguments, **keywords)
        context.setsockopt(zmq.IPV6, 1)

    zmq.Context.__init__ = created


if __name__ == "sitecustomize":
    _restore(Path(__file__).parent)
    if host := os.environ.get("STAGEWIRE_HOST"):  # a pod with `envFrom` is not given this
        os.environ.setdefault("VLLM_HOST_IP", host)
    _complete_arguments()
    if Path(__file__).with_name("deploy.yaml").exists():
        _prepare_omni(Path(__file__).parent)
    _run_image_sitecustomize(Path(__file__).parent)
