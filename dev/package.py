"""`make package`: a release's wheel and chart. It publishes nothing.

python -m dev.package REPOSITORY [TAG]
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dev import ROOT, tools
from dev.shell import Unavailable, run, step, use_cached_tools
from stagewire import __version__

_REPOSITORY = re.compile(r"[a-z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)+")
_IMAGE = "image:\n  repository: localhost/stagewire\n  tag: dev\n"  # in the chart's values


def package(repository: str, tag: str, folder: Path) -> None:
    """Make `folder` anew. The chart's image is this version's in `repository`."""
    if not _REPOSITORY.fullmatch(repository):
        raise ValueError(
            f"REPOSITORY is {repository!r}; give the image's, in lower case and with no tag,"
            " such as registry.example.com/team/stagewire"
        )
    if tag not in ("", f"v{__version__}"):
        raise ValueError(f"the tag is {tag}, but agent/stagewire/version.py has {__version__}")
    use_cached_tools()
    tools.install_from_conda(helm="kubernetes-helm")
    shutil.rmtree(folder, ignore_errors=True)
    with step("Building the wheel"):
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT)
    with step("Packaging the chart"), tempfile.TemporaryDirectory() as work:
        chart = shutil.copytree(ROOT / "charts/stagewire", Path(work, "stagewire"))
        before, after = (chart / "values.yaml").read_text().split(_IMAGE)
        image = f'image:\n  repository: {repository}\n  tag: "{__version__}"\n'
        (chart / "values.yaml").write_text(before + image + after)
        versions = f"--version={__version__}", f"--app-version={__version__}"
        run("helm", "package", chart, *versions, "--destination", folder)


if __name__ == "__main__":
    repository, tag, *_ = *sys.argv[1:], "", ""
    try:
        package(repository, tag, ROOT / "dist/release")
    except (Unavailable, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot package the release: {error}")
