"""Reaching the cluster through the user's own kubectl, and so with the user's own rights."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from stagewire.protocol.figures import Sightings
from stagewire_operator.api import AGENT_CONTAINER, PIPELINE_LABEL, SECRET_VOLUME, STAGE_LABEL
from stagewire_operator.cluster.children import PIPELINE_UID_LABEL
from stagewire_operator.plan.world import Revision
from stagewire_operator.plugin.overview import Resource
from stagewire_operator.plugin.tracing import AgentTrace

_EXEC_SECONDS = 30
AT_ONCE = 16  # pods to ask
_AGENT = "python", "-m", "stagewire.agent", "--"


class KubectlFailed(Exception):
    """kubectl has failed. The message is its own."""


class Kubectl:
    def __init__(self, options: list[str]) -> None:
        self.argv = ["kubectl", *options]

    def __call__(
        self, *arguments: str, timeout: float | None = None, stdin: bytes | None = None
    ) -> bytes:
        argv = [*self.argv, *arguments]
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

    def in_agent(self, pod: str, *arguments: str) -> list[str]:
        """The command that runs the agent's command line in that pod, with our input."""
        where = pod, f"--container={AGENT_CONTAINER}"
        return [*self.argv, "exec", "--stdin", *where, "--", *_AGENT, *arguments]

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
        with ThreadPoolExecutor(AT_ONCE) as threads:
            return list(threads.map(ask, pods))
