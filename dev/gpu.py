"""`make gpu`: the CUDA tests, and then the benchmark between devices. It installs nothing."""

import importlib.util
import subprocess
import sys

from dev import ROOT

# By the name that each is imported with.
_PACKAGES = {
    **{name: name for name in ("click", "cryptography", "h11", "hypothesis", "msgspec", "numpy")},
    **{name: name for name in ("psutil", "pytest", "rich", "torch", "uvloop", "xxhash")},
    "prometheus_client": "prometheus-client",
    "pytest_timeout": "pytest-timeout",
    "watchfiles": "watchfiles",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
}


def main() -> int | str:
    if missing := [name for each, name in _PACKAGES.items() if not importlib.util.find_spec(each)]:
        return f"{sys.executable} lacks {' '.join(missing)}; install those, or set PYTHON"
    import torch

    from dev import loopback

    if not torch.cuda.is_available():
        return f"the torch {torch.__version__} of {sys.executable} finds no GPU; or set PYTHON"
    loopback.enter()  # without which Mooncake is left out
    files = [path for path in ROOT.glob("tests/*/test_*.py") if "mark.gpu" in path.read_text()]
    tests = subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu", *sorted(files)])
    return tests.returncode or subprocess.run([sys.executable, "-m", "bench.devices"]).returncode


if __name__ == "__main__":
    sys.exit(main())
