"""Runs tests/vllm with the Python that has real vLLM, where there is only loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from dev import ROOT, vllm_cpu
from dev.shell import alone


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("tests/vllm/test_*.py")))
def test_with_real_vllm(real_vllm, own_network, name):
    env = vllm_cpu.environment() | {
        "PYTHONPATH": f"{ROOT / 'agent'}:{ROOT / 'operator'}",
        "STAGEWIRE": str(Path(sys.executable).with_name("stagewire")),
    }
    argv = [vllm_cpu.PYTHON, "-m", "pytest", "-q", "--timeout=600", f"tests/vllm/{name}"]
    with alone("vllm-servers"):  # a parallel run has no memory for the cluster's as well
        assert subprocess.run([*argv, "-p", "no:cacheprovider"], cwd=ROOT, env=env).returncode == 0
