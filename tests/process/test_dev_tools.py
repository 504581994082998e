import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from dev import ROOT
from dev.shell import Unavailable
from dev.tools import download


def test_a_download_is_unpacked_only_if_it_matches_its_checksum(tmp_path):
    (tmp_path / "program").write_text("contents")
    archive, checksum, target = tmp_path / "r.tar.gz", tmp_path / "sum", tmp_path / "bin/helm"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(tmp_path / "program", "linux-amd64/helm")
    checksum.write_text("0" * 64)
    with pytest.raises(Unavailable, match="checksum"):
        download(archive.as_uri(), checksum.as_uri(), target)
    assert not target.exists()
    checksum.write_text(f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  r.tar.gz\n")
    download(archive.as_uri(), checksum.as_uri(), target)
    assert target.read_text() == "contents"


LACKING = """
import pytest
from dev.shell import Unavailable
@pytest.fixture(scope="session")
def tool():
    raise Unavailable("it needs a tool; get it so")
@pytest.mark.parametrize("number", range(3))
def test_in_a_fixture(tool, number): pass
def test_in_its_body():
    raise Unavailable("it needs a tool; get it so")
"""


@pytest.mark.parametrize(
    ("strict", "status", "summary"),
    [("", 0, "SKIPPED [4] it needs a tool; get it so\n4 skipped"), ("1", 1, "1 failed, 3 errors")],
)
def test_what_a_machine_lacks_is_one_line_or_in_our_ci_a_failure(tmp_path, strict, status, summary):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_lacking.py").write_text(LACKING)
    env = os.environ | {"CI": "true", "SKIP_NOTHING": strict, "PYTHONPATH": str(ROOT)}
    env.pop("PYTEST_ADDOPTS", None)
    argv = [sys.executable, "-m", "pytest", "-q", "-c", ROOT / "pyproject.toml", "--rootdir=.", "."]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert summary in done.stdout
    assert done.returncode == status


@pytest.mark.parametrize("cpu_build_in", ["default", "pytorch"])
def test_the_examples_get_the_cpu_build_of_torch(tmp_path, cpu_build_in):
    """Both indexes are folders. The default one always has a build that would load CUDA."""
    shutil.copy(ROOT / "examples/install_torch.py", tmp_path)
    (tmp_path / "requirements.txt").write_text("torch==1.2\n")
    for index, version in (("default", "1.2"), (cpu_build_in, "1.2+cpu")):
        (folder := tmp_path / index / "torch").mkdir(parents=True, exist_ok=True)
        name = f"torch-{version}-py3-none-any.whl"
        with zipfile.ZipFile(folder / name, "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{info}/RECORD", "")
        with (folder / "index.html").open("a") as page:
            page.write(f'<!DOCTYPE html><a href="{name}">{name}</a>')
    env = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_TARGET": tmp_path / "site",
        "PIP_INDEX_URL": (tmp_path / "default").as_uri(),
        "TORCH_INDEX_URL": (tmp_path / "pytorch").as_uri(),
    }
    subprocess.run([sys.executable, tmp_path / "install_torch.py"], env=env, check=True)
    assert [path.name for path in tmp_path.glob("site/*")] == ["torch-1.2+cpu.dist-info"]
