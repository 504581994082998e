"""vLLM-Omni's SharedMemoryConnector, which works within one host only."""

import importlib
import os
import sys
import types
from multiprocessing import resource_tracker
from typing import Any

from bench import methods
from bench.payloads import Value
from dev import peers

_CONNECTORS = "vllm_omni.distributed.omni_connectors"
# Their __init__ files import all of vLLM, none of which the connector uses.
_EMPTIED = ["vllm_omni", "vllm_omni.entrypoints", _CONNECTORS.rpartition(".")[0], _CONNECTORS]
_STAND_INS = {
    "vllm": [],
    "vllm.outputs": ["CompletionOutput", "RequestOutput"],
    "vllm_omni.config.yaml_util": ["to_dict"],
    "vllm_omni.platforms": ["current_omni_platform"],
}


def _connector() -> Any:
    for name in (*_EMPTIED, f"{_CONNECTORS}.connectors", f"{_CONNECTORS}.utils"):
        package = sys.modules[name] = types.ModuleType(name)
        package.__path__ = [str(peers.FOLDER / name.replace(".", "/"))]
    for name, members in _STAND_INS.items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update({member: type(member, (), {}) for member in members})
    # The reader unlinks each segment, which the writer's tracker would report as a leak.
    vars(resource_tracker).update(register=lambda *_: None, unregister=lambda *_: None)
    module = importlib.import_module(f"{_CONNECTORS}.connectors.shm_connector")
    return module.SharedMemoryConnector({})


class Sender(methods.Sender):
    def __init__(self, host: str) -> None:
        self._connector = _connector()

    def put(self, key: str, value: Value) -> Any:
        return self._connector.put("0", "1", _name(key), value)[2]


class Receiver(methods.Receiver):
    def __init__(self, host: str, address: None) -> None:
        self._connector = _connector()

    def get(self, key: str, ticket: Any) -> Value:
        value: Value = self._connector.get("0", "1", _name(key), ticket)[0]
        return value


def _name(key: str) -> str:
    return f"stagewire-bench-{os.getppid()}-{key}"
