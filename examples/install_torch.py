"""Install the CPU build of the torch in requirements.txt, for the Python that runs this.

On Linux the package index has only a CUDA build, of several GB. Run this first, and then
`pip install -r requirements.txt`, which adds torch's own dependencies. The build comes from pip's
own sources if they have it, as a mirror may, and else from TORCH_INDEX_URL, or from PyTorch.
"""

import os
import subprocess
import sys
from pathlib import Path

_PYTORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def main() -> int:
    lines = Path(__file__).with_name("requirements.txt").read_text().splitlines()
    (torch,) = (line for line in lines if line.startswith("torch=="))
    build = "" if sys.platform == "darwin" else "+cpu"  # a Mac has only one
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", torch + build]
    if subprocess.run(pip, capture_output=True).returncode == 0:
        return 0
    index = os.environ.get("TORCH_INDEX_URL") or _PYTORCH_INDEX
    return subprocess.run([*pip, f"--index-url={index}"]).returncode


if __name__ == "__main__":
    sys.exit(main())
