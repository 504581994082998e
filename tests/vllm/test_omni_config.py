"""The generated config and flags, as vLLM-Omni's own loader and parser read them."""

import dataclasses
import importlib.util
from pathlib import Path

import msgspec
import pytest
import yaml

from dev import ROOT
from stagewire.omni.configure import configure
from stagewire.omni.values import Flattener, rebuild
from stagewire.protocol.omni import LOADING_SECONDS, Layout, StageLayout
from stagewire_operator.api.manifest import read_pipelines
from stagewire_operator.api.template import Container
from stagewire_operator.integrations import Site, integration_of

pytest.importorskip("vllm_omni")

from vllm_omni.config import stage_config
from vllm_omni.distributed.omni_connectors.utils import initialization
from vllm_omni.engine.stage_init_utils import get_stage_connector_spec
from vllm_omni.entrypoints.cli.serve import OmniServeCommand
from vllm_omni.outputs import OmniRequestOutput
from vllm_omni.utils.tracking_parser import TrackingArgumentParser

SHIPPED = Path(importlib.util.find_spec("vllm_omni").origin).with_name("deploy")
PLACEMENT = {"devices", "num_replicas", "tensor_parallel_size"}
WIRING = {"input_connectors", "output_connectors"}
ADDRESSING = {
    *("type", "host", "zmq_port", "rpc_port", "sender_host", "sender_zmq_port", "rank_mapping"),
    *("protocol", "device_name", "memory_pool_size", "memory_pool_device"),
    *("from_stage", "to_stage", "outgoing"),
}


def load(path, platform):
    """By stage, its settings; and the connectors."""
    deploy = stage_config._apply_platform_overrides(stage_config.load_deploy_config(path), platform)
    resolved = stage_config.resolve_deploy_yaml(path)
    transfer = initialization.load_omni_transfer_config(config_dict=resolved)
    return {stage.stage_id: dataclasses.asdict(stage) for stage in deploy.stages}, transfer


def role_and_settings(transfer, stage):
    """Of its connector for chunks, and of that for KV caches."""
    kv, *ends = initialization.resolve_omni_kv_config_for_stage(transfer, stage)
    both = get_stage_connector_spec(transfer, stage, True).get("extra"), kv
    return ends, [each and {k: each[k] for k in each.keys() - ADDRESSING} for each in both]


@pytest.fixture
def write(tmp_path):
    def write(layout, own=0):
        (path := tmp_path / "deploy.yaml").write_text(yaml.safe_dump(configure(layout, own)))
        return path

    return write


@pytest.mark.parametrize(
    ("example", "platform", "placed"),
    [("ascend", "npu", [("0,1", 2), ("0", 1), ("0", 1)]), ("nvidia", "cuda", [("0", 1)] * 3)],
)
def test_the_examples(write, example, platform, placed):
    (pipeline,) = read_pipelines((ROOT / f"examples/omni/{example}.yaml").read_bytes())
    omni = integration_of(pipeline.spec)
    layout = omni.layout(is_local=False)
    stages, transfer = load(write(msgspec.convert(layout, Layout)), platform)
    assert [(each["devices"], each["tensor_parallel_size"]) for each in stages.values()] == placed
    assert stages[0]["gpu_memory_utilization"] == {"npu": 0.6, "cuda": 0.9}[platform]
    first = transfer.connectors["0", "1"].extra
    assert first.get("rank_mapping") == {"npu": {"from_tp": 2, "to_tp": 1}}.get(platform)
    assert first.get("memory_pool_device") == {"npu": "npu"}.get(platform)

    def parsed(stage):
        site = Site({"http": 8000}, "/f", "", "head", 20003, layout)
        parser, command = TrackingArgumentParser(), OmniServeCommand()
        command.subparser_init(parser.add_subparsers())
        words = omni.program(stage, Container(name="main"), site).args
        return parser.parse_args(["serve", *words]).get_explicit_kwargs_dict()

    head, _, worker = map(parsed, pipeline.spec.stages)
    both = {"omni": True, "deploy_config": "/f/deploy.yaml", "omni_master_port": 20003}
    waits = dict.fromkeys(["init_timeout", "stage_init_timeout"], LOADING_SECONDS)
    assert head.items() >= (both | waits | {"stage_id": 0, "port": 8000}).items()
    assert worker.items() >= (both | {"stage_id": 2, "headless": True}).items()
    assert worker["omni_master_address"] == "head"


def test_in_every_config_of_upstreams_each_stage_keeps_its_role_and_settings(write):
    checked = 0
    for base in sorted(SHIPPED.glob("*.yaml")):
        sections = stage_config.resolve_deploy_yaml(base).get("platforms") or ()
        for platform in "cuda", *sections:
            try:
                stages, transfer = load(base, platform)
            except NotImplementedError:  # this config is not for this platform
                continue
            chain = {(id_ - 1, id_) for id_ in stages if id_}  # as a manifest with no edges has
            edges = chain | {(int(a), int(b)) for a, b in transfer.connectors}
            placed = tuple(StageLayout(id_, 1, 2, 2) for id_ in stages)
            for id_, before in stages.items():
                path = write(Layout("m", placed, tuple(edges), base.name), id_)
                new_stages, new_transfer = load(path, platform)
                changed = {key for key, value in new_stages[id_].items() if value != before[key]}
                assert changed <= PLACEMENT | WIRING, base
                assert (new_stages[id_]["devices"], new_stages[id_]["num_replicas"]) == ("0,1", 1)
                assert role_and_settings(new_transfer, id_) == role_and_settings(transfer, id_)
                names = {each.name for each in new_transfer.connectors.values()}
                assert names <= {"StagewireConnector", "SharedMemoryConnector"}  # which we replace
                checked += 1
    assert checked > 200


def test_the_head_does_not_check_a_workers_size_against_its_own_gpus(write):
    stages = StageLayout(0, 1, 1, 1), StageLayout(1, 1, 4, 4), StageLayout(2, 1, 1, 1)
    path = write(Layout("m", stages, ((0, 1), (1, 2)), "qwen2_5_omni"))
    head, worker, _ = (each["engine_extras"] for each in load(path, "cuda")[0].values())
    assert "distributed_executor_backend" not in head
    assert worker["distributed_executor_backend"] == "mp"


def test_a_stage_with_its_own_parallel_config_is_left_to_upstreams_inference(write):
    stages = StageLayout(0, 1, 2, 2), StageLayout(1, 1, 4, 4)
    path = write(Layout("m", stages, ((0, 1),), "hunyuan_image_3_moe"))
    assert "rank_mapping" not in path.read_text()
    assert load(path, "cuda")[0][1]["tensor_parallel_size"] is None


def test_upstreams_request_outputs_are_rebuilt():
    output = OmniRequestOutput(request_id="r", final_output_type="audio")
    output.later = (1, 2)  # it adds such attributes afterwards
    found = rebuild(Flattener().flatten({"output": output}))["output"]
    assert (type(found), found.final_output_type, found.later) == (type(output), "audio", [1, 2])
