"""What `spec.vllmOmni` changes in vLLM-Omni, so that its workers can come and go as pods do.

The injected `sitecustomize` calls `install` in every process, before any of these modules has run.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stagewire.omni.connector import StagewireConnector
from stagewire.omni.importing import when_imported
from stagewire.omni.serving import head, worker
from stagewire.protocol.omni import LOADING_SECONDS

log = logging.getLogger(__name__)

_COORDINATION = "vllm_omni.distributed.omni_coordinator.omni_coord_client"


def _replace_default_connector(factory: Any, folder: Path) -> None:
    """Stages use it where the config names none, and it reaches no other pod."""
    factory.OmniConnectorFactory._registry["SharedMemoryConnector"] = StagewireConnector


def _share_ports(initialization: Any, folder: Path) -> None:
    """Nothing listens on the ports that it gives replicas, which would run out at the 60th."""
    initialization.KV_REPLICA_PORT_STRIDE = 0


def _wait_for_head(startup: Any, folder: Path) -> None:
    startup._DEFAULT_STARTUP_TIMEOUT_S = LOADING_SECONDS


_PATCHES: dict[str, Callable[[Any, Path], None]] = {
    "vllm_omni.distributed.omni_connectors.factory": _replace_default_connector,
    "vllm_omni.distributed.omni_connectors.utils.initialization": _share_ports,
    f"{_COORDINATION}_for_hub": head.note_stopping_workers,
    f"{_COORDINATION}_for_stage": worker.follow_pod,
    "vllm_omni.engine.orchestrator": head.share_request_states,
    "vllm_omni.engine.stage_engine_startup": _wait_for_head,
    "vllm_omni.engine.stage_pool": head.let_workers_drain,
    "vllm_omni.engine.stage_runtime": head.attach_workers_as_they_load,
}


def install(folder: Path) -> None:
    for name in _PATCHES:
        when_imported(name, partial(_patch, folder=folder))


def _patch(module: Any, folder: Path) -> None:
    try:
        _PATCHES[module.__name__](module, folder)
    except AttributeError as error:
        log.warning("this release of vLLM-Omni may not survive the loss of a worker: %s", error)
