"""Tests touch the cluster only as a user can: through kubectl and helm."""

import json
import subprocess
import sys
from pathlib import Path

from dev import ROOT, images
from dev.rig import wait_until
from stagewire_operator.api import API_VERSION
from tests.cluster.reading import Refused, read

OPERATOR_NAMESPACE = "stagewire-system"
OPERATORS = "app.kubernetes.io/name=stagewire"
CHART = ROOT / "charts/stagewire"
IDLE = "import signal; signal.signal(signal.SIGTERM, lambda *_: exit()); signal.pause()"


def template(source=IDLE, pod=None, **container):
    """A pod template that passes the `restricted` profile."""
    main = {
        "name": "main",
        "image": images.STAGEWIRE.tag,
        "command": ["python", "-c", source],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1234,  # not the image's
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {
        "spec": {
            "terminationGracePeriodSeconds": 3,
            "containers": [main | container],
            **(pod or {}),
        }
    }


def stage(name, **fields):
    return {"name": name, "template": template(), **fields}


def edge(sender="a", receiver="b", **fields):
    return {"from": sender, "to": receiver, "payloadSize": "2Mi", **fields}


def name_of(thing):
    return thing["metadata"]["name"]


def on_node(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def eventually(condition, what="", seconds=120):
    return wait_until(condition, what, seconds, pause=0.3)


def _conditions(pipeline):
    found = pipeline.get("status", {}).get("conditions", ())
    generation = pipeline["metadata"]["generation"]
    return {c["type"]: c for c in found if c["observedGeneration"] == generation}


class Kubectl:
    def __init__(self, cluster, namespace):
        self.namespace = namespace
        self._cluster = cluster
        self._where = [f"--kubeconfig={cluster.kubeconfig}", f"--namespace={namespace}"]

    def __call__(self, *arguments, stdin=None, program="kubectl"):
        argv = [program, *self._where, *arguments]
        done = subprocess.run(argv, input=stdin or "", capture_output=True, text=True)
        if done.returncode:
            raise Refused(done.stderr)
        return done.stdout

    def helm(self, *arguments):
        return self(*arguments, program="helm")

    def apply(self, document, *options):
        return self("apply", "--filename=-", *options, stdin=json.dumps(document))

    def plugin(self, *arguments):
        argv = [Path(sys.executable).with_name("kubectl-stagewire"), *arguments[:1], *self._where]
        return subprocess.run([*argv, *arguments[1:]], capture_output=True, text=True)

    def install_chart(self, *values, chart=CHART):
        """With no periodic resync, so that no test can depend on it."""
        settings = [f"--set={value}" for value in ("resyncSeconds=0", *values)]
        self.helm("upgrade", "--install", "stagewire", chart, "--reset-values", *settings)

    def operators(self):
        return self._list("pods", labelSelector=OPERATORS)

    def leader(self):
        return self.get("lease", "stagewire")["spec"]["holderIdentity"].partition("_")[0]

    def kill(self, pod, container):
        # Nothing in a container can send its first process SIGKILL; the kernel does, at this limit.
        kill = "import resource; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))"
        self("exec", pod, f"--container={container}", "--", "python", "-c", kill)

    def evict(self, pod):
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name_of(pod)},
        }
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name_of(pod)}/eviction"
        self("create", "--raw", path, "--filename=-", stdin=json.dumps(eviction))

    def nodes(self):
        nodes = self.get("nodes")["items"]
        return [node["metadata"]["name"] for node in nodes if not node["spec"].get("taints")]

    def degraded(self, name="p"):
        condition = self.conditions(name).get("Degraded", {})
        return (
            f"{condition['reason']}: {condition['message']}"
            if condition.get("status") == "True"
            else ""
        )

    def events(self, reason):
        found = self._list("events", fieldSelector=f"reason={reason}")
        return [event["message"] for event in found]

    def make_namespace(self, profile="restricted"):
        labels = {"pod-security.kubernetes.io/enforce": profile}
        metadata = {"name": self.namespace, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self("wait", "--for=create", "serviceaccount/default")

    def get(self, *what):
        return json.loads(self("get", *what, "--output=json"))

    def pods(self, stage=None, stopping=False):
        found = self._list(
            "pods", labelSelector="stagewire.dev/stage" + (f"={stage}" if stage else "")
        )
        return [p for p in found if ("deletionTimestamp" in p["metadata"]) == stopping]

    def uids(self, stage=None):
        return {pod["metadata"]["uid"] for pod in self.pods(stage)}

    def conditions(self, name="p"):
        """Those that describe the current spec."""
        return _conditions(self._pipeline(name))

    def wait_settled(self, name="p", seconds=180):
        """Until it is Ready with nothing under way, and its status names the pods that exist."""

        def settled():
            pipeline = self._pipeline(name)  # once: both must be of the same status
            reasons = [condition["reason"] for condition in _conditions(pipeline).values()]
            if reasons != ["Connected", "Settled", "Healthy"]:
                return False
            stages = pipeline["status"]["stages"]
            listed = {(pod["name"], pod.get("host")) for s in stages for pod in s.get("pods", ())}
            return listed == {
                (name_of(p), p["status"].get("podIP"))
                for p in self.pods()
                if p["metadata"]["labels"]["stagewire.dev/pipeline"] == name
            }

        eventually(settled, "the pipeline to settle", seconds)

    def run(self, pod, source):
        """Python in a pod's stage container, with `wire` connected."""
        source = f"import stagewire; wire = stagewire.connect(); {source}"
        return self("exec", pod["metadata"]["name"], "--", "python", "-c", source).strip()

    def _list(self, kind, **selectors):
        path = f"/api/v1/namespaces/{self.namespace}/{kind}"
        return read(self._cluster, path, **selectors)["items"]

    def _pipeline(self, name):
        path = f"/apis/{API_VERSION}/namespaces/{self.namespace}/stagepipelines/{name}"
        return read(self._cluster, path)
