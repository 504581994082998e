"""Throwaway two-node clusters, of either kind. Each has its own kubeconfig, never the user's."""

import hashlib
import os
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

from dev import ROOT, tools
from dev.images import Image, docker_works
from dev.nscluster import lifecycle
from dev.nscluster.node import CGROUPS
from dev.shell import Unavailable, alone, note, run, step, succeeds, use_cached_tools

_KIND_CONFIG = """\
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes: [{role: control-plane}, {role: worker}, {role: worker}]
"""


class Cluster(ABC):
    kind: str

    def __init__(self, purpose: str) -> None:
        checkout = hashlib.sha256(bytes(ROOT)).hexdigest()[:6]
        self.name = f"stagewire-{purpose}-{checkout}"
        self.folder = Path(tempfile.gettempdir(), f"{self.name}-{self.kind}").resolve()
        self.kubeconfig = self.folder / "kubeconfig"

    @abstractmethod
    def prepare(self) -> None:
        """Install what it needs, or raise Unavailable."""

    @abstractmethod
    def down(self) -> None:
        """Remove it, if it is there."""

    @abstractmethod
    def _create(self) -> None: ...

    @abstractmethod
    def _load(self, archive: Path) -> None: ...

    def up(self) -> None:
        """Start it, unless it is running."""
        if self.kubeconfig.exists() and succeeds(
            "kubectl", "--kubeconfig", self.kubeconfig, "get", "ns"
        ):
            note(f"The cluster {self.name} is already running")
            return
        self.down()
        with step(f"Starting the two-node cluster {self.name}"):
            self._create()

    def load(self, image: Image) -> bool:
        """Put a built image on every node. False if it was there already."""
        stamp = self.folder / f"{image.name}.digest"
        if stamp.exists() and stamp.read_text() == image.digest():
            return False
        with step(f"Loading {image.tag} onto the nodes"):
            self._load(image.archive)
        stamp.write_text(image.digest())
        return True


class Kind(Cluster):
    kind = "kind"

    def prepare(self) -> None:
        if not docker_works():
            raise Unavailable("no Docker engine answers; install Docker and join its group")
        tools.install_kind()

    def down(self) -> None:
        if self.folder.exists():
            run("kind", "delete", "cluster", "--name", self.name, "--kubeconfig", self.kubeconfig)
            shutil.rmtree(self.folder)

    def _create(self) -> None:
        self.folder.mkdir(mode=0o700)
        config = self.folder / "kind.yaml"
        config.write_text(_KIND_CONFIG)
        where = ["--name", self.name, "--kubeconfig", str(self.kubeconfig)]
        run("kind", "create", "cluster", *where, "--config", config, "--wait", "5m")

    def _load(self, archive: Path) -> None:
        run("kind", "load", "image-archive", archive, "--name", self.name)


class Namespaces(Cluster):
    kind = "namespaces"

    def prepare(self) -> None:
        if sys.platform != "linux" or os.geteuid() != 0:
            raise Unavailable("it needs root on Linux; use sudo")
        if (CGROUPS / "cgroup.controllers").exists():
            raise Unavailable("it needs cgroup v1, and this machine has only v2")
        if not succeeds("unshare", "--net", "--mount", "--pid", "--fork", "true"):
            raise Unavailable("this machine does not allow new namespaces")
        tools.install_kubernetes()
        tools.install_system_packages(tools.FOR_NAMESPACES)

    def down(self) -> None:
        lifecycle.down(self.folder)

    def _create(self) -> None:
        lifecycle.up(self.folder, nodes=2)

    def _load(self, archive: Path) -> None:
        lifecycle.load(self.folder, archive)


KINDS: tuple[type[Cluster], ...] = (Kind, Namespaces)


def choose(purpose: str) -> Cluster:
    """The first kind of cluster that this machine can run, or the one that CLUSTER names."""
    use_cached_tools()
    wanted = os.environ.get("CLUSTER")
    if wanted and wanted not in ("kind", "namespaces", "none"):
        sys.exit(f"CLUSTER={wanted} is not one of kind, namespaces and none")
    reasons = []
    for kind in KINDS:
        cluster = kind(purpose)
        try:
            if wanted and wanted != cluster.kind:
                raise Unavailable(f"CLUSTER={wanted}")
            with alone("tools"):
                cluster.prepare()
        except Unavailable as error:
            reasons.append(f"not {cluster.kind}: {error}")
        else:
            note(f"Cluster: {cluster.kind} ({'; '.join(reasons) or 'Docker works'})")
            return cluster
    raise Unavailable("; ".join(reasons))
