"""Lets vLLM-Omni's real connector code, config loader and command line load without vLLM.

Every module of vLLM, and every other one of vLLM-Omni, becomes an empty stand-in.
"""

import argparse
import importlib.abc
import importlib.machinery
import logging
import sys
import types

_REAL = tuple(
    f"vllm_omni.{name}"
    for name in (
        *("config.stage_config", "config.yaml_util", "data_entry_keys"),
        *("distributed.omni_connectors", "entrypoints.cli.serve", "entrypoints.stage_utils"),
        *("outputs", "plugins", "utils.tracking_parser"),
        *("worker.omni_connector_model_runner_mixin", "worker.payload_span"),
        *("worker_v2.delivery", "worker_v2.omni_data_plane"),
    )
)
_MISSING = "uvloop", "transformers"


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _StandIn(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") or f"{self.__name__}.{name}" in _REAL:
            raise AttributeError(name)
        setattr(self, name, made := _Anything(name, (), {"__module__": self.__name__}))
        return made


def _no_group(*_):
    raise AssertionError("there is no process group")


def _vllm_arguments(parser):
    """Those of vLLM's own that a pod is given."""
    parser.add_argument("model_tag", nargs="?")
    parser.add_argument("--headless", action="store_true")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser


_no = types.SimpleNamespace(is_dummy_run_request_id=lambda _: False, is_unspecified=lambda: False)
_MEMBERS = {
    "vllm.logger": {"init_logger": logging.getLogger},
    "vllm.envs": {"VLLM_PLUGINS": None},
    "vllm.platforms": {"current_platform": _no},
    "vllm.utils.argparse_utils": {"FlexibleArgumentParser": argparse.ArgumentParser},
    "vllm.entrypoints.launchers.cli_args": {
        "make_arg_parser": _vllm_arguments,
        "validate_parsed_serve_args": lambda _: None,
    },
    "vllm.entrypoints.serve.utils.api_utils": {"VLLM_SUBCMD_PARSER_EPILOG": ""},
    "vllm.distributed.parallel_state": dict.fromkeys(
        ("get_tp_group", "get_tensor_model_parallel_rank", "get_tensor_model_parallel_world_size"),
        _no_group,
    ),
    "vllm_omni.distributed.omni_coordinator": {"LoadBalancingPolicy": str},
    "vllm_omni.diffusion.request": {"OmniDiffusionRequest": _no},
    "vllm_omni.diffusion.registry": {"resolve_native_single_file": lambda _: None},
    "vllm_omni.diffusion.utils.hf_utils": {"is_diffusion_model": lambda _: False},
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in ("vllm", "vllm_omni", *_MISSING) or name.startswith(_REAL):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        if any(real.startswith(f"{name}.") for real in _REAL):  # only its __init__ is left out
            found = importlib.machinery.PathFinder.find_spec(name, path)
            spec.submodule_search_locations = found.submodule_search_locations
        return spec

    def create_module(self, spec):
        return _StandIn(spec.name)

    def exec_module(self, module):
        vars(module).update(_MEMBERS.get(module.__name__, {}))


def install():
    sys.meta_path.insert(0, _Finder())
