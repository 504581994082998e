"""Tests touch the cluster only as a user can: through kubectl and helm."""

import json
import subprocess

from dev import images
from dev.rig import wait_until

OPERATOR_NAMESPACE = "stagewire-system"
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
IDLE = "import signal; signal.signal(signal.SIGTERM, lambda *_: exit()); signal.pause()"


class Refused(Exception):
    pass


def template(source=IDLE, pod=None, **container):
    """A pod template that passes the `restricted` profile."""
    main = {
        "name": "main",
        "image": images.STAGEWIRE.tag,
        "command": ["python", "-c", source],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1234,  # not the agent's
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


def eventually(condition, what="", seconds=120):
    return wait_until(condition, what, seconds)


class Kubectl:
    def __init__(self, cluster, namespace):
        self.namespace = namespace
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

    def make_namespace(self, labels):
        metadata = {"name": self.namespace, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self("wait", "--for=create", "serviceaccount/default")

    def get(self, *what):
        return json.loads(self("get", *what, "--output=json"))

    def pods(self, stage=None, stopping=False):
        found = self.get("pods", "--selector=stagewire.dev/stage" + (f"={stage}" if stage else ""))
        return [p for p in found["items"] if ("deletionTimestamp" in p["metadata"]) == stopping]

    def uids(self, stage=None):
        return {pod["metadata"]["uid"] for pod in self.pods(stage)}

    def conditions(self, name="p"):
        """Those that describe the current spec."""
        pipeline = self.get("stagepipeline", name)
        found = pipeline.get("status", {}).get("conditions", ())
        return {
            c["type"]: c
            for c in found
            if c["observedGeneration"] == pipeline["metadata"]["generation"]
        }

    def wait_settled(self, name="p"):
        """Until it is Ready with nothing under way, and its status names the pods that exist."""

        def settled():
            reasons = [condition["reason"] for condition in self.conditions(name).values()]
            if reasons != ["Connected", "Settled", "Healthy"]:
                return False
            stages = self.get("stagepipeline", name)["status"]["stages"]
            listed = {(pod["name"], pod.get("host")) for s in stages for pod in s.get("pods", ())}
            return listed == {
                (p["metadata"]["name"], p["status"].get("podIP")) for p in self.pods()
            }

        eventually(settled, "the pipeline to settle", 180)

    def run(self, pod, source):
        """Python in a pod's stage container, with `wire` connected."""
        source = f"import stagewire; wire = stagewire.connect(); {source}"
        return self("exec", pod["metadata"]["name"], "--", "python", "-c", source).strip()
