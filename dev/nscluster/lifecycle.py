"""Starting, entering and stopping a cluster, from outside it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dev import ROOT
from dev.nscluster.common import own_command, wait_for
from dev.nscluster.control import write_credentials
from dev.nscluster.node import CGROUPS, build_pause_image, cgroup_roots


def init_pid(state: Path, name: str) -> int | None:
    """The process that is PID 1 of a node, or of the control plane, as the host numbers it."""
    role = ["_control"] if name == "control" else ["_node", name]
    wanted = own_command(state, *role)[1:]
    for process in Path("/proc").glob("[0-9]*"):
        try:
            argv = (process / "cmdline").read_text().split("\0")
        except (OSError, UnicodeDecodeError):
            continue
        if argv[1 : 1 + len(wanted)] == wanted:
            return int(process.name)
    return None


def inside(state: Path, name: str) -> str:
    pid = init_pid(state, name) or sys.exit(f"{name} is not running")
    return f"nsenter --target {pid} --net --mount --pid --uts --ipc"


def up(state: Path, nodes: int) -> None:
    if (CGROUPS / "cgroup.controllers").exists():
        sys.exit("this machine has only cgroup v2, which this script does not handle; use kind")
    if state.exists():
        sys.exit(f"{state} exists; run 'down' first")
    (state / "logs").mkdir(parents=True)
    state.chmod(0o700)
    (state / "cgroups").write_text(Path("/proc/self/cgroup").read_text())
    listener = socket.create_server(("127.0.0.1", 0))
    write_credentials(state, listener.getsockname()[1])
    if nodes:
        build_pause_image(state)
    isolate = "unshare --net --mount --pid --uts --ipc --fork --mount-proc"
    control = own_command(state, "_control", nodes, listener.fileno())
    with (state / "logs/control.log").open("w") as log:
        subprocess.Popen(
            [*isolate.split(), *control],
            cwd=ROOT,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    listener.close()
    kubectl = f"kubectl --kubeconfig={state}/kubeconfig --request-timeout=10s"
    wait_for("the control plane", f"{kubectl} get serviceaccount default")
    for i in range(1, nodes + 1):
        wait_for(f"node{i}", f"{kubectl} wait --for=condition=Ready node/node{i} --timeout=5s")


def down(state: Path) -> None:
    if not (state / "cgroups").exists():
        return
    if pid := init_pid(state, "control"):
        os.kill(pid, signal.SIGKILL)  # the end of PID 1 ends its whole namespace
        wait_for("the cluster to stop", f"! test -e /proc/{pid}/ns/net")
    for root in cgroup_roots(state).values():
        wait_for("its cgroups", f"! test -d {root} || find {root} -depth -type d -delete", 30)
    shutil.rmtree(state)


def load(state: Path, archive: Path) -> None:
    def import_on(node: Path) -> None:
        command = f"{inside(state, node.name)} ctr -n k8s.io images import -"
        with archive.open("rb") as image:
            subprocess.run(command.split(), stdin=image, stdout=subprocess.DEVNULL, check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(import_on, state.glob("node*")))
