"""Installing what Stagewire is compared with, apart from the project's own packages."""

import sys

from dev import CACHE, tools
from dev.shell import run, step

FOLDER = CACHE / "peers"
PACKAGES = [
    "mooncake-transfer-engine-non-cuda==0.3.13",
    "nixl==1.5.1",
    "nixl-cu12==1.5.1",
    "vllm-omni==0.30.0",
]


def install() -> None:
    tools.install_system_packages({"ip": "iproute2", "ibv_devices": "ibverbs-utils"})
    stamp = FOLDER / "installed"
    if not stamp.exists() or stamp.read_text().split() != PACKAGES:
        with step(f"Installing {', '.join(PACKAGES)}"):
            pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"
            run(*pip, "--target", FOLDER, *PACKAGES)
        stamp.write_text("\n".join(PACKAGES))
