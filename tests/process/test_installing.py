"""Stagewire as a stranger gets it: in a fresh environment, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dev import ROOT
from stagewire import __version__
from tests.docs import TUTORIAL, files_in

ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*argv, cwd):
    done = subprocess.run(argv, cwd=cwd, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(400)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_runs_a_pipeline_without_torch_and_with_it(origin, tmp_path):
    source, scripts = tmp_path / "source", tmp_path / "venv/bin"
    ignored = (ROOT / ".gitignore").read_text().replace("/", "").split()
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
    pip = sys.executable, "-m", "pip", "--quiet"
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", source, cwd=tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
    else:
        who = "-c user.name=test -c user.email=test@localhost"
        run("sh", "-ec", f"git init -q; git add .; git {who} commit -qm All", cwd=source)
        wanted = f"git+file://{source}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(*pip, "--python", scripts / "python", "install", "--no-compile", wanted, cwd=tmp_path)
    shutil.rmtree(source)

    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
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
