"""One node: its cgroups, its private view of the machine, and its daemons."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

from dev.nscluster.common import API_HOST, node_ip, own_command, pod_cidr, sh, spawn, wait_for

PAUSE_IMAGE = "localhost/pause:local"
CGROUPS = Path("/sys/fs/cgroup")
# What the kubelet would write host-wide. Each node sees a private file in its place.
KERNEL_TUNABLES = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def build_pause_image(state: Path) -> None:
    buildah = f"buildah --root {state}/buildah --runroot {state}/buildah-run --storage-driver vfs"
    sh(f"""c=$({buildah} from scratch)
           {buildah} copy $c {shutil.which("catatonit")} /pause
           {buildah} config --entrypoint '["/pause", "-P"]' --user 65535 $c
           {buildah} commit -q $c docker-archive:{state}/pause.tar:{PAUSE_IMAGE}""")


def cgroup_roots(state: Path) -> dict[str, Path]:
    """The cluster's cgroup in each v1 hierarchy: below the caller's, so its limits still hold."""
    roots = {}
    for line in (state / "cgroups").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers:
            mount = CGROUPS / controllers.removeprefix("name=")
            roots[controllers] = mount / own.lstrip("/") / f"nscluster-{state.name}"
    return roots


def join_cgroup(group: Path) -> None:
    for level in (group.parent, group):
        level.mkdir(exist_ok=True)
        if (level / "cpuset.cpus").exists():
            for name in ("cpuset.cpus", "cpuset.mems"):
                (level / name).write_text((level.parent / name).read_text())
    (group / "cgroup.procs").write_text("0")


def reap_forever() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        signal.pause()


def enter_node(state: Path, name: str) -> None:
    for root in cgroup_roots(state).values():
        join_cgroup(root / name)
    isolate = f"nsenter --net=/run/netns/{name} unshare --cgroup --mount --pid --uts --ipc --fork"
    argv = [*isolate.split(), "--mount-proc", *own_command(state, "_node", name)]
    os.execvp(argv[0], argv)


def run_node(state: Path, name: str) -> None:
    index, home = int(name.removeprefix("node")), state / name
    socket.sethostname(name)
    sh(f"mount -t sysfs sysfs /sys; mount -t tmpfs cgroups {CGROUPS}")
    for controllers in cgroup_roots(state):
        mount = CGROUPS / controllers.removeprefix("name=")
        options = f"none,{controllers}" if "=" in controllers else controllers
        sh(f"mkdir {mount}; mount -t cgroup -o {options} cgroup {mount}")
    for folder in ("/var/lib", "/var/log"):
        sh(f"mkdir -p {home}{folder}; mount --bind {home}{folder} {folder}")
    sh("mount -t tmpfs run /run; mount -t tmpfs shm /dev/shm; mount --make-rshared /")
    for tunable, value in KERNEL_TUNABLES.items():
        stand_in = home / tunable.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        sh(f"mount --bind {stand_in} /proc/sys/{tunable}")

    (home / "cni").mkdir(exist_ok=True)
    ipam = {"type": "host-local", "subnet": pod_cidr(index), "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True}
    plugins = [bridge | {"ipam": ipam}, {"type": "portmap", "capabilities": {"portMappings": True}}]
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}
    (home / "cni/pods.conflist").write_text(json.dumps(network))
    (home / "containerd.toml").write_text(f"""version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{home}/cni" }}
""")
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": f"{state}/ca.crt"}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "cgroupDriver": "cgroupfs",
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "clusterDNS": [API_HOST],
        "clusterDomain": "cluster.local",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
    }
    (home / "kubelet.json").write_text(json.dumps(kubelet))

    identity = f"--kubeconfig={state}/inside --hostname-override={name}"
    spawn(state, f"{name}-containerd", f"containerd --config {home}/containerd.toml")
    wait_for("containerd", f"ctr -n k8s.io images import {state}/pause.tar")
    spawn(
        state,
        f"{name}-kubelet",
        f"kubelet {identity} --config={home}/kubelet.json --node-ip={node_ip(index)}",
    )
    spawn(
        state,
        f"{name}-proxy",
        f"kube-proxy {identity} --oom-score-adj=0 --conntrack-max-per-core=0",
    )
    reap_forever()
