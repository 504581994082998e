"""Reaching the cluster through the user's own kubectl, and so with the user's own rights."""

import contextlib
import http.client
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from stagewire.protocol.figures import Figures, Sightings
from stagewire_operator.api import AGENT_CONTAINER, PIPELINE_LABEL, SECRET_VOLUME, STAGE_LABEL
from stagewire_operator.api.status import PodStatus
from stagewire_operator.cluster.children import PIPELINE_UID_LABEL
from stagewire_operator.plan.world import Revision
from stagewire_operator.plugin.overview import Resource, Sample
from stagewire_operator.plugin.tracing import AgentTrace

_ANSWER_SECONDS = 5
_EXEC_SECONDS = 30
_AT_ONCE = 16
_AGENT = "python", "-m", "stagewire.agent", "--"


class KubectlFailed(Exception):
    """kubectl has failed. The message is its own."""


class Kubectl:
    def __init__(self, options: list[str]) -> None:
        self._argv = ["kubectl", *options]

    def __call__(
        self, *arguments: str, timeout: float | None = None, stdin: bytes | None = None
    ) -> bytes:
        argv = [*self._argv, *arguments]
        try:
            done = subprocess.run(argv, input=stdin, capture_output=True, timeout=timeout)
        except FileNotFoundError:
            raise KubectlFailed("kubectl is not on the PATH") from None
        except subprocess.TimeoutExpired:
            raise KubectlFailed(f"no answer within {timeout}s") from None
        if done.returncode:
            raise KubectlFailed(done.stderr.decode(errors="replace").strip())
        return done.stdout

    def pipeline(self, name: str) -> Resource:
        found = self("get", f"stagepipelines.stagewire.dev/{name}", "--output=json")
        return msgspec.json.decode(found, type=Resource)

    def find(self, *arguments: str) -> list[dict[str, Any]]:
        return list(msgspec.json.decode(self("get", *arguments, "--output=json"))["items"])

    def send(self, document: object, *arguments: str) -> dict[str, Any]:
        """Run a command such as `create` on the document. Returns the server's answer."""
        found = self(
            *arguments, "--filename=-", "--output=json", stdin=msgspec.json.encode(document)
        )
        return dict(msgspec.json.decode(found))

    def revisions(self, pipeline: Resource) -> list[Revision]:
        """Oldest first."""
        selector = f"--selector={PIPELINE_UID_LABEL}={pipeline.metadata.uid}"
        found = sorted(
            self.find("controllerrevisions", selector), key=lambda each: each["revision"]
        )
        return [msgspec.convert(each["data"], Revision) for each in found]

    def patch(self, pipeline: str, kind: str, patch: object) -> None:
        self._patch(f"stagepipelines.stagewire.dev/{pipeline}", kind, patch)

    def secret_users(self, pipeline: str) -> dict[str, list[dict[str, str]]]:
        """By the name of each of its Secrets, references to the pods that mount it."""
        found = self("get", "pods", f"--selector={PIPELINE_LABEL}={pipeline}", "--output=json")
        users: dict[str, list[dict[str, str]]] = {}
        for pod in msgspec.json.decode(found)["items"]:
            identity = {field: pod["metadata"][field] for field in ("name", "uid")}
            for volume in pod["spec"].get("volumes", ()):
                if volume["name"] == SECRET_VOLUME:
                    reference = {"apiVersion": "v1", "kind": "Pod", **identity}
                    users.setdefault(volume["secret"]["secretName"], []).append(reference)
        return users

    def set_owners(self, resource: str, owners: list[dict[str, str]]) -> None:
        self._patch(resource, "merge", {"metadata": {"ownerReferences": owners}})

    def _patch(self, resource: str, kind: str, patch: object) -> None:
        with tempfile.TemporaryDirectory() as folder:  # it may be too long for an argument
            (path := Path(folder, "patch.json")).write_bytes(msgspec.json.encode(patch))
            self("patch", resource, f"--type={kind}", f"--patch-file={path}")

    @contextlib.contextmanager
    def sampler(self) -> Iterator[Callable[[Resource], dict[str, Sample | str]]]:
        """Yields a function that returns, by pod, its agent's figures or why there are none."""
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(_AT_ONCE) as threads:
            path = f"{folder}/api"
            argv = [*self._argv, "proxy", f"--unix-socket={path}"]
            output: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(argv, **output) as proxy:

                def sample(pipeline: Resource) -> dict[str, Sample | str]:
                    pods = [p for stage in pipeline.status.stages for p in stage.pods if p.host]
                    found = threads.map(partial(_sample, path, pipeline.metadata.namespace), pods)
                    return dict(zip((pod.name for pod in pods), found, strict=True))

                try:
                    if not (proxy.stdout and proxy.stdout.readline()):
                        raise KubectlFailed("`kubectl proxy` did not start")
                    yield sample
                finally:
                    proxy.kill()

    def in_agent(self, pod: str, *arguments: str) -> list[str]:
        """The command that runs the agent's command line in that pod, with our input."""
        where = pod, f"--container={AGENT_CONTAINER}"
        return [*self._argv, "exec", "--stdin", *where, "--", *_AGENT, *arguments]

    def trace(self, pipeline: str, key: str) -> list[AgentTrace]:
        """Ask every agent about a key. It uses `exec`, as the metrics port never shows keys."""

        def ask(pod: dict[str, Any]) -> AgentTrace:
            metadata = pod["metadata"]
            answer = AgentTrace(metadata["name"], metadata["uid"], metadata["labels"][STAGE_LABEL])
            command = *_AGENT, "trace", key
            try:
                where = answer.pod, f"--container={AGENT_CONTAINER}"
                output = self("exec", *where, "--", *command, timeout=_EXEC_SECONDS)
                answer.sightings = msgspec.json.decode(output, type=Sightings)
            except (KubectlFailed, msgspec.DecodeError) as error:
                answer.failure = str(error)
            return answer

        selector = f"--selector={PIPELINE_LABEL}={pipeline},{STAGE_LABEL}"
        pods = msgspec.json.decode(self("get", "pods", selector, "--output=json"))["items"]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(ask, pods))


def _sample(proxy: str, namespace: str, pod: PodStatus) -> Sample | str:
    port = dict(each.split() for each in reversed(pod.ports.split(", ")))["metrics"]
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.settimeout(_ANSWER_SECONDS)
        connection.sock.connect(proxy)
        connection.request(
            "GET", f"/api/v1/namespaces/{namespace}/pods/{pod.name}:{port}/proxy/figures"
        )
        response = connection.getresponse()
        if response.status == 403:
            return "you may not get pods/proxy"
        if response.status != 200:
            return f"no figures ({response.reason})"
        return Sample(time.monotonic(), msgspec.json.decode(response.read(), type=Figures))
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        return f"no figures ({error})"
    finally:
        connection.close()
