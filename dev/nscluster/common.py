"""The cluster's addresses, and running the programs that make it up."""

import shlex
import subprocess
import sys
import time
from pathlib import Path

API_HOST = "10.200.0.1"
SERVICE_CIDR, API_SERVICE_IP = "10.96.0.0/16", "10.96.0.1"


def own_command(state: Path, *arguments: object) -> list[str]:
    """This program again, in another role. It must run from the checkout's root."""
    return [sys.executable, "-m", "dev.nscluster", f"--dir={state}", *map(str, arguments)]


def sh(script: str, cwd: Path | None = None) -> str:
    done = subprocess.run(["sh", "-ec", script], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"failed: {script}\n{done.stderr}")
    return done.stdout.strip()


def spawn(state: Path, log: str, command: str) -> None:
    with (state / "logs" / f"{log}.log").open("a") as out:
        subprocess.Popen(shlex.split(command), stdin=subprocess.DEVNULL, stdout=out, stderr=out)


def wait_for(what: str, script: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while subprocess.run(["sh", "-c", script], capture_output=True).returncode:
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {what}; see logs/ in the state folder")
        time.sleep(0.3)


def node_ip(index: int) -> str:
    return f"10.200.0.{10 + index}"


def pod_cidr(index: int) -> str:
    return f"10.244.{index}.0/24"
