"""The generated config and flags, as vLLM-Omni's own loader and parser read them."""

import dataclasses
import json
import os
import subprocess
import sys
import textwrap

import msgspec
import pytest
import yaml

from dev import ROOT
from dev.remote import Remote
from stagewire.omni.configure import BadBase, configure
from stagewire.omni.inject import inject
from stagewire.protocol.omni import Layout, StageLayout
from stagewire_operator.api.manifest import read_pipelines
from stagewire_operator.api.template import Container
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.environment import site_of
from tests.unit.planning import settled


class Upstream:
    def __init__(self):
        from tests.omni import callers

        self._callers = callers

    def load(self, path, platform):
        """By stage, its settings; and by edge, its connector."""
        try:
            deploy, transfer = self._callers.load_config(str(path), platform)
        except NotImplementedError:  # this config is not for this platform
            return None
        stages = {stage.stage_id: dataclasses.asdict(stage) for stage in deploy.stages}
        return stages, {edge: (spec.name, spec.extra) for edge, spec in transfer.connectors.items()}

    def parse(self, argv):
        return self._callers.parse_arguments(argv).get_explicit_kwargs_dict()

    def round_trip(self):
        """One of its request outputs, with what it adds to it afterwards."""
        from vllm_omni.outputs import OmniRequestOutput

        from stagewire.omni.values import Flattener, rebuild

        output = OmniRequestOutput(request_id="r", final_output_type="audio")
        output.later = (1, 2)
        found = rebuild(Flattener().flatten({"output": output}))["output"]
        return type(found) is OmniRequestOutput, found.final_output_type, found.later


@pytest.fixture(scope="module")
def upstream(peers_folder):
    remote = Remote()
    remote.create(Upstream)
    yield remote
    remote.close()


@pytest.fixture
def write(tmp_path, peers_folder, monkeypatch):
    monkeypatch.syspath_prepend(peers_folder)

    def write(layout):
        (path := tmp_path / "deploy.yaml").write_text(yaml.safe_dump(configure(layout)))
        return path

    return write


@pytest.mark.parametrize(
    ("example", "platform", "placed"),
    [
        ("ascend", "npu", [("0,1", 2, 1), ("0", 1, 1), ("0", 1, 1)]),
        ("nvidia", "cuda", [("0", 1, 1), ("0", 1, 2), ("0", 1, 1)]),
    ],
)
def test_the_examples(upstream, write, example, platform, placed):
    source = (ROOT / f"examples/omni/{example}.yaml").read_bytes()
    (pipeline,), site = read_pipelines(source), settled(yaml.safe_load(source))
    layout = msgspec.convert(site.pods[0].plan.registration.layout, Layout)
    stages, edges = upstream.call("load", write(layout), platform)
    names = "devices", "tensor_parallel_size", "num_replicas"
    assert [tuple(stage[name] for name in names) for stage in stages.values()] == placed
    assert stages[0]["gpu_memory_utilization"] == {"npu": 0.6, "cuda": 0.9}[platform]
    assert edges.keys() == {("0", "1"), ("1", "2")}
    for name, extra in edges.values():
        assert (name, extra["codec_chunk_frames"], extra["host"]) == (
            "StagewireConnector",
            25,
            "auto",
        )
        assert "role" not in extra
    mapping = {"from_tp": 2, "to_tp": 1} if platform == "npu" else None
    assert edges["0", "1"][1].get("rank_mapping") == mapping
    assert edges["0", "1"][1].get("memory_pool_device") == {"npu": "npu"}.get(platform)

    def parsed(plan):
        stage = next(each for each in pipeline.spec.stages if each.name == plan.stage)
        given = stage, Container(name="main"), site_of(plan, "/f", "head")
        return upstream.call("parse", integration_of(pipeline.spec).program(*given).args)

    head, *_, worker = (parsed(pod.plan) for pod in site.pods)
    both = {
        "omni": True,
        "deploy_config": "/f/deploy.yaml",
        "omni_master_port": 20003 + 2 * (platform == "npu"),
    }
    assert head.items() >= (both | {"stage_id": 0, "port": 8000}).items()
    assert worker.items() >= (both | {"stage_id": 2, "headless": True}).items()
    assert (head["omni_master_address"], worker["omni_master_address"]) == (
        worker["omni_replica_address"],
        "head",
    )


def test_over_every_config_of_upstreams_only_placement_and_connectors_change(
    upstream, write, peers_folder
):
    ours = {
        "devices",
        "num_replicas",
        "tensor_parallel_size",
        "input_connectors",
        "output_connectors",
    }
    checked = 0
    for base in sorted((peers_folder / "vllm_omni/deploy").glob("*.yaml")):
        for platform in ("cuda", "npu"):
            stages, edges = upstream.call("load", base, platform) or ({}, {})
            if len(stages) < 2:
                continue
            pairs = {(int(a), int(b)) for a, b in edges} | {(0, 1)}
            placed = tuple(StageLayout(id_, 3, 2, 2) for id_ in stages)
            layout = Layout("m", placed, tuple(pairs), base.name)
            new_stages, new_edges = upstream.call("load", write(layout), platform)
            for id_, stage in new_stages.items():
                assert (stage["devices"], stage["num_replicas"]) == ("0,1", 3), base
                assert {k for k in stage if stage[k] != stages[id_][k]} <= ours, base
            assert {name for name, _ in new_edges.values()} == {"StagewireConnector"}
            for edge, (_, extra) in edges.items():
                own = {k: v for k, v in extra.items() if "chunk" in k or "context" in k}
                assert new_edges[edge][1].items() >= own.items(), base
            checked += 1
    assert checked > 100


def test_a_stage_with_its_own_parallel_config_is_left_to_upstreams_inference(upstream, write):
    stages = StageLayout(0, 1, 2, 2), StageLayout(1, 1, 4, 4)
    path = write(Layout("m", stages, ((0, 1),), "hunyuan_image_3_moe"))
    assert "rank_mapping" not in path.read_text()
    assert upstream.call("load", path, "cuda")[0][1]["tensor_parallel_size"] is None


def test_upstreams_request_outputs_are_rebuilt(upstream):
    assert upstream.call("round_trip") == (True, "audio", [1, 2])


TWO = StageLayout(0, 1, 1, 1), StageLayout(1, 1, 1, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is not a file in the stage's image"),
        ("stages: [", "cannot read"),
        ("", "is not a deploy config"),
        ("stages: [{devices: '0'}]", "is not a deploy config"),
        ("base_config: base.yaml", "is its own base_config"),
        ("stages: [{stage_id: 0}, {stage_id: 1}, {stage_id: 2}]", "has a stage 2, and spec.stages"),
        ("stages: [{stage_id: 0}]", "has a stage with id 1, and the base config has none"),
        (
            "stages: [{stage_id: 0, input_connectors: {from_stage_1: x}}, {stage_id: 1}]",
            "has an edge from stage 1 to 0; add it to spec.edges",
        ),
    ],
)
def test_a_base_config_that_does_not_fit_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "base.yaml").write_text(text)
    with pytest.raises(BadBase, match=message):
        configure(Layout("m", TWO, ((0, 1),), str(tmp_path / "base.yaml")))


def test_the_injected_folder_restores_the_images_path_and_finds_the_models_own_config(tmp_path):
    """The image's vLLM-Omni is a double here, as the real lookup needs vLLM and the model."""
    plugin, image = tmp_path / "plugin", tmp_path / "image"
    files = {
        "sitecustomize.py": "import os; os.environ['THEIRS'] = 'ran'",
        "vllm_omni/deploy/own.yaml": "stages: [{stage_id: 0}, {stage_id: 1}]",
        "vllm_omni/config/config_factory.py": """
            class StageConfigFactory:
                default_deploy_config_name = "own.yaml"
                get_pipeline_config = classmethod(lambda cls, model, trust_remote_code: cls)
        """,
    }
    for name, text in files.items():
        (image / name).parent.mkdir(parents=True, exist_ok=True)
        (image / name).write_text(textwrap.dedent(text))
    inject(plugin)
    layout = msgspec.json.encode(Layout("m", TWO, ((0, 1),))).decode()
    env = os.environ | {"PYTHONPATH": str(image), "STAGEWIRE_OMNI_LAYOUT": layout}
    subprocess.run([sys.executable, "-m", "stagewire.omni.configure", plugin], env=env, check=True)
    written = yaml.safe_load((plugin / "deploy.yaml").read_text())
    assert written["base_config"] == str(image / "vllm_omni/deploy/own.yaml")

    source = (
        "import json, os, stagewire, vllm_omni;"
        " print(json.dumps([stagewire.__file__, os.environ['THEIRS'], os.environ['PYTHONPATH']]))"
    )
    said = subprocess.check_output([sys.executable, "-c", source], env={"PYTHONPATH": str(plugin)})
    assert json.loads(said) == [str(plugin / "stagewire/__init__.py"), "ran", f"{plugin}:{image}"]
