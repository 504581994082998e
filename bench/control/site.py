"""A cluster of the benchmark's own, and the ways into it."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from dev import ROOT, images
from dev.nscluster import lifecycle

Object = dict[str, Any]
OPERATOR_ACCOUNT = "system:serviceaccount:default:stagewire"


@dataclass(frozen=True)
class Cluster:
    folder: Path

    def command(self, program: str, *arguments: str) -> list[str]:
        return [program, f"--kubeconfig={self.folder / 'kubeconfig'}", *arguments]

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return subprocess.check_output(self.command("kubectl", *arguments), input=stdin, text=True)

    def get(self, *what: str) -> list[Object]:
        items: list[Object] = json.loads(self.kubectl("get", *what, "--output=json"))["items"]
        return items

    def create(self, *items: Object) -> None:
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self.kubectl("create", "--filename=-", stdin=listed)

    def install(self, *options: str) -> None:
        chart = str(ROOT / "charts/stagewire")
        argv = self.command("helm", "install", "stagewire", chart, "--wait", *options)
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)

    @contextlib.contextmanager
    def inside(self, module: str, env: Mapping[str, str], *arguments: str) -> Iterator[int]:
        """Runs a module on the control plane's network, and yields its process id."""
        network = f"--net=/proc/{lifecycle.init_pid(self.folder, 'control')}/ns/net"
        argv = ["nsenter", network, sys.executable, "-m", module, *arguments]
        with (self.folder / "logs" / f"{module}.log").open("a") as log:
            process = subprocess.Popen(argv, env=env, cwd=ROOT, stdout=log, stderr=log)
        try:
            yield process.pid
        finally:
            process.kill()
            process.wait()

    def writes(self) -> list[Object]:
        """As the API server's audit log has them."""
        *lines, _unfinished = (self.folder / "logs/audit.log").read_bytes().split(b"\n")
        return list(map(msgspec.json.decode, lines))


@contextlib.contextmanager
def cluster(nodes: int) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, Path(parent).name)  # its cgroups are named after it
        try:
            lifecycle.up(folder, nodes)
            if nodes:
                lifecycle.load(folder, images.STAGEWIRE.archive)
            yield Cluster(folder)
        finally:
            lifecycle.down(folder)


def template(source: str = "", **pod: Any) -> Object:
    main = {"name": "main", "image": images.STAGEWIRE.tag, "command": ["python", "-c", source]}
    return {"spec": {"terminationGracePeriodSeconds": 1, "containers": [main], **pod}}


def pipeline(name: str, senders: Object, receivers: Object) -> Object:
    return {
        "apiVersion": "stagewire.dev/v1alpha1",
        "kind": "StagePipeline",
        "metadata": {"name": name},
        "spec": {
            "stages": [{"name": "a", **senders}, {"name": "b", **receivers}],
            "edges": [{"from": "a", "to": "b", "payloadSize": "1Mi"}],
        },
    }
