"""Writing a pod's deploy config. tests/vllm has it read by vLLM-Omni."""

import json
import os
import subprocess
import sys
import textwrap

import msgspec
import pytest
import yaml

from stagewire.omni.configure import BadBase, configure
from stagewire.omni.inject import inject
from stagewire.protocol.omni import Layout, StageLayout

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
        (
            "stages: [{stage_id: 2, input_connectors: {from_stage_1: x}}]",
            "has a stage 2, and spec.stages",
        ),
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
        configure(Layout("m", TWO, ((0, 1),), str(tmp_path / "base.yaml")), 0)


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
    env |= {"STAGEWIRE_STAGE_ID": "0"}
    subprocess.run([sys.executable, "-m", "stagewire.omni.configure", plugin], env=env, check=True)
    written = yaml.safe_load((plugin / "deploy.yaml").read_text())
    assert written["base_config"] == str(image / "vllm_omni/deploy/own.yaml")

    source = (
        "import json, os, stagewire, vllm_omni;"
        " print(json.dumps([stagewire.__file__, os.environ['THEIRS'], os.environ['PYTHONPATH']]))"
    )
    said = subprocess.check_output([sys.executable, "-c", source], env={"PYTHONPATH": str(plugin)})
    assert json.loads(said) == [str(plugin / "stagewire/__init__.py"), "ran", f"{plugin}:{image}"]
