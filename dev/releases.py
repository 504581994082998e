"""Earlier releases' source, from git, for the tests that upgrade from them."""

import subprocess
import tempfile
from pathlib import Path

from dev import CACHE, ROOT
from dev.shell import alone

COMMITS = {1: "a3993d7"}  # by format version, the release that first wrote it


def source_of(commit: str) -> Path:
    """A folder with the whole project as it was at `commit`."""
    folder = CACHE / "releases" / commit
    with alone("releases"):
        if not folder.exists():
            archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
            folder.parent.mkdir(parents=True, exist_ok=True)
            partial = tempfile.mkdtemp(dir=folder.parent)
            subprocess.run(["tar", "-x", "-C", partial], input=archive, check=True)
            Path(partial).rename(folder)
    return folder
