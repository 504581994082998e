"""Installing what Stagewire works with or is compared with, apart from its own packages."""

import sys
from pathlib import Path

from dev import CACHE, tools
from dev.shell import run, step

FOLDER = CACHE / "peers"
MOONCAKE = "mooncake-transfer-engine-non-cuda==0.3.13"
OLDEST_MOONCAKE = "mooncake-transfer-engine-non-cuda==0.3.12.post1"  # that vLLM accepts
YUANRONG = "openyuanrong-datasystem==0.8.1"
VLLM_OMNI = "vllm-omni==0.30.0"
NIXL = "nixl==1.5.1", "nixl-cu12==1.5.1"


def install(*packages: str, folder: Path = FOLDER) -> None:
    """Without their dependencies."""
    if {MOONCAKE, OLDEST_MOONCAKE} & {*packages}:
        tools.install_system_packages({"ip": "iproute2", "ibv_devices": "ibverbs-utils"})
    if missing := [package for package in packages if not (folder / package).exists()]:
        with step(f"Installing {', '.join(missing)}"):
            pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"
            run(*pip, "--target", folder, *missing)
        for package in missing:
            (folder / package).touch()
