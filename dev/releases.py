"""Earlier releases' source, from git, for upgrade tests and for comparisons."""

import subprocess
import tempfile
from pathlib import Path

from dev import CACHE, ROOT
from dev.shell import Unavailable, alone, succeeds

COMMITS = {1: "a3993d7"}  # by format version, the release that first wrote it


def checkout(revision: str | None) -> Path:
    """The project's folder at any git revision, or the working tree for None."""
    if revision is None:
        return ROOT
    argv = ["git", "rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
    if not (commit := subprocess.run(argv, cwd=ROOT, capture_output=True, text=True).stdout):
        raise Unavailable(f"git has no revision {revision!r}")
    return source_of(commit.strip())  # a branch's name would go stale in the cache


def source_of(commit: str) -> Path:
    """A folder with the whole project as it was at `commit`."""
    folder = CACHE / "releases" / commit
    with alone("releases"):
        if not folder.exists():
            if not succeeds("git", "-C", ROOT, "cat-file", "-e", commit):
                raise Unavailable(
                    f"it needs the commit {commit}; use a git clone, with `git fetch --unshallow`"
                )
            archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
            folder.parent.mkdir(parents=True, exist_ok=True)
            partial = tempfile.mkdtemp(dir=folder.parent)
            subprocess.run(["tar", "-x", "-C", partial], input=archive, check=True)
            Path(partial).rename(folder)
    return folder
