"""Targets for what users and vLLM-Omni write: commands, deploy configs and keys."""

import contextlib
import tempfile
from pathlib import Path

import yaml

from dev.fuzz.draws import Draws
from stagewire.omni.configure import BadBase, configure
from stagewire.omni.keys import is_kv_cache, request_of, token_of
from stagewire.protocol.omni import Layout, StageLayout
from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.template import Template
from stagewire_operator.integrations import Site, integration_of

_WORDS = [
    *("vllm", "vllm-omni", "serve", "sh", "-c", "--", "exec", "export", "eval", "m", "python"),
    *("--port", "-tp", "--usp", "--model", "--omni", "2", "8091", "-", "", "A=1", "$A", "$(A)"),
    *('"$@"', "'", '"', "\\", "$(", ")", "${", "}", ";", "|", "&", "#", "\n", ">", "`"),
    *("localhost", "localhost:$A/health", ":8091/", "${A:-1}"),
]
_KEYS = [
    *("stages", "stage_id", "connectors", "extra", "platforms", "engine_args", "runtime", "edges"),
    *("input_connectors", "output_connectors", "from_stage_0", "to_stage_1", "from", "to", "cuda"),
    *("omni_kv_config", "base_config", "parallel_config", "data_parallel_size"),
]
_LAYOUT = (StageLayout(0, 1, 1, 1), StageLayout(1, 1, 2, 2)), ((0, 1),)


def _word(draws: Draws) -> str:
    if not draws.below(8):
        return draws.take(draws.below(12)).decode(errors="replace")
    return " ".join(draws.one_of(_WORDS) for _ in range(draws.one_of([1, 1, 1, 3, 9])))


def commands(data: bytes) -> None:
    draws = Draws(data)
    command, args, shared = ([_word(draws) for _ in range(draws.below(6))] for _ in range(3))
    other = {draws.one_of(["exec", "httpGet", "tcpSocket"]): {"port": _tree(draws)}}
    probes = {"readinessProbe": {"exec": {"command": args}}, "livenessProbe": other}
    main = {"name": "main", "command": command, "args": args, **probes}
    template = {"spec": {"containers": [main]}}
    spec = {
        draws.one_of(["vllm", "vllmOmni"]): {"model": "m", "args": shared},
        "stages": [{"name": name, "template": template} for name in ("prefill", "decode")],
    }
    with contextlib.suppress(InvalidSpec):
        pipeline = parse_pipeline({"metadata": {"name": "p"}, "spec": spec})
        for stage in pipeline.spec.stages:
            if stage.name not in pipeline.template_faults:
                container = Template.read(stage.template).spec.containers[0]
                integration_of(pipeline.spec).program(stage, container, Site({"http": 1}, "/f"))


def _tree(draws: Draws, depth: int = 0) -> object:
    match draws.below(4 if depth < 6 else 1):
        case 0:
            return draws.one_of([0, 1, 2, None, True, "", "x", *_KEYS])
        case 1:
            return [_tree(draws, depth + 1) for _ in range(draws.below(3))]
    return {draws.one_of(_KEYS): _tree(draws, depth + 1) for _ in range(draws.below(4))}


def deploy_configs(data: bytes) -> None:
    draws = Draws(data)
    stages = [{"stage_id": id_, draws.one_of(_KEYS): _tree(draws, 3)} for id_ in (0, 1)]
    config = {"stages": stages, draws.one_of(_KEYS): _tree(draws)}
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(BadBase):
        (path := Path(folder, "base.yaml")).write_bytes(draws.spoilt(yaml.dump(config).encode()))
        yaml.safe_dump(configure(Layout("m", *_LAYOUT, str(path)), 0))


def omni_keys(data: bytes) -> None:
    key = data.decode(errors="surrogateescape")
    is_kv_cache(key, "0", "1")
    request = request_of(key, "0", "1")
    assert request in key
    assert token_of(request) > 0
