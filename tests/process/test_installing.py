"""Stagewire as a stranger gets it: in a fresh environment, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dev import ROOT, vllm_cpu
from dev.rig import wait_until
from dev.shell import alone
from stagewire import __version__
from tests.docs import TUTORIAL, files_in
from tests.vllm.servers import Run, Server

ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*argv, cwd):
    done = subprocess.run(argv, cwd=cwd, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["git", "wheel"])
def venv(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = folder / "source"
    ignored = (ROOT / ".gitignore").read_text().replace("/", "").split()
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
    pip = sys.executable, "-m", "pip", "--quiet"
    if request.param == "wheel":
        run(*pip, "wheel", "--no-deps", source, cwd=folder)
        url = next(folder.glob("*.whl")).as_uri()
    else:
        who = "-c user.name=test -c user.email=test@localhost"
        run("sh", "-ec", f"git init -q; git add .; git {who} commit -qm All", cwd=source)
        url = f"git+file://localhost{source}"  # pip 23 wants a host after a name
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    install = "--python", folder / "venv/bin/python", "install", "--no-compile"
    run(*pip, *install, f"stagewire[vllm] @ {url}", cwd=folder)
    shutil.rmtree(source)
    return folder / "venv"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("venv", ["git"], indirect=True)  # from which pip builds the same wheel
def test_it_runs_the_vllm_example_with_real_vllm(own_network, venv, real_vllm, tmp_path):
    shutil.copy(ROOT / "examples/vllm/cpu.yaml", tmp_path)
    env = vllm_cpu.environment()
    env = {name: env[name] for name in env.keys() - {"PYTHONPATH", "VLLM_API_KEY"}}
    argv = [venv / "bin/stagewire", "run", "cpu.yaml"]
    with alone("vllm-servers"), (log := tmp_path / "log").open("w") as output:
        process = subprocess.Popen(argv, cwd=tmp_path, env=env, stdout=output, stderr=output)
        try:
            ending = re.compile(r": ready at |exited with|^Error:", re.MULTILINE)
            wait_until(lambda: ending.search(log.read_text()), "vLLM", 600, 1)
            assert ": ready at http://127.0.0.1:8000/v1" in log.read_text()
            question = {"role": "user", "content": "What is the capital of France?"}
            reply = Server(8000, vllm_cpu.MODEL).post(
                "/v1/chat/completions", messages=[question], max_tokens=8
            )
            assert "Paris" in reply["choices"][0]["message"]["content"]
            decode = Run(process, log, vllm_cpu.MODEL).server("decode")
            wait_until(lambda: any(decode.prompt_tokens()))
            assert decode.prompt_tokens() == [0, reply["usage"]["prompt_tokens"]]
        finally:
            process.terminate()
            process.wait()
            print(log.read_text()[-20_000:])


@pytest.mark.timeout(400)
def test_it_runs_a_pipeline_without_torch_and_with_it(venv, tmp_path):
    scripts = venv / "bin"
    (packages,) = venv.glob("lib/*/site-packages")
    assert all(
        (packages / name / "py.typed").exists() for name in ("stagewire", "stagewire_operator")
    )
    assert __version__ in run(scripts / "stagewire", "--version", cwd=tmp_path)
    assert "Validate FILE" in run(scripts / "stagewire", "--help", cwd=tmp_path)
    assert "restart" in run(scripts / "kubectl-stagewire", "--help", cwd=tmp_path)

    for name, text in files_in(TUTORIAL).items():
        (tmp_path / name).write_text(text)
    pipeline = scripts / "stagewire", "run", "pipeline.yaml", "--until", "consume"
    assert not list(packages.glob("torch*"))
    assert "batch-2: 3000000 bytes" in run(*pipeline, cwd=tmp_path)

    (packages / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    sends = "import stagewire, torch; stagewire.connect().put('consume', 'k', torch.ones(999999))"
    (tmp_path / "produce.py").write_text(sends)
    gets = "import stagewire; print(stagewire.connect().get('produce', 'k', 90).sum(), stagewire)"
    (tmp_path / "consume.py").write_text(gets)
    assert f"tensor(999999.) <module 'stagewire' from '{packages}" in run(*pipeline, cwd=tmp_path)
