"""How soon running pods learn of a new sender: by assignment, by annotation, and by ConfigMap.

Each way ends in a file in the pod, which the same program watches. All pods share this clock.
"""

import json
import subprocess
import time
from collections.abc import Iterator
from functools import partial

from bench.control.site import Cluster, Object, cluster, pipeline, template
from bench.samples import Samples
from dev.nscluster import lifecycle
from dev.rig import wait_until

RECEIVERS = 3
_WATCHER = """
import os, re, time
seen, version = set(), None
while True:
    if os.path.exists("{0}") and version != (version := os.stat("{0}").st_ctime_ns):
        for name in set(re.findall(r"p-a-[-\\w]+", open("{0}").read())) - seen:
            seen.add(name)
            print(name, time.time())
    time.sleep(0.005)
"""
# The agent makes its clients' socket right after it has begun to listen for receivers.
_SENDER = (
    "import os, signal; print(os.stat(os.environ['STAGEWIRE_SOCKET']).st_mtime); signal.pause()"
)
_ANNOTATION = {"path": "senders", "fieldRef": {"fieldPath": "metadata.annotations"}}
_VOLUMES: dict[str, Object] = {
    "annotation": {"downwardAPI": {"items": [_ANNOTATION]}},
    "configmap": {"configMap": {"name": "senders"}},
}


def measure(count: int, samples: Samples) -> None:
    with cluster(nodes=2) as site:
        site.install()
        receivers = {
            "replicas": RECEIVERS,
            "template": template(_WATCHER.format("/run/stagewire/assignment.json")),
        }
        site.create(
            pipeline("p", {"replicas": 0, "template": template(_SENDER)}, receivers),
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "senders"}},
            *map(_bystander, _VOLUMES),
        )
        site.kubectl(
            "wait",
            "--for=condition=Ready",
            "spl/p",
            "pod/annotation",
            "pod/configmap",
            "--timeout=120s",
        )
        written: dict[str, dict[str, float]] = {way: {} for way in _VOLUMES}
        for name, addressed, listening in _new_senders(site, 2 * count):
            pods = site.kubectl("get", "pods", "--selector=stagewire.dev/stage=b", "--output=name")
            known = max(_learnt(site, pod, name) for pod in pods.split())
            samples.add(("new sender", "Stagewire", "from its address"), [known - addressed])
            late = max(0.0, known - max(addressed, listening))
            samples.add(("new sender", "Stagewire", "from address and agent"), [late])

            site.kubectl("annotate", "pod/annotation", f"{name}=")
            written["annotation"][name] = time.time()
            time.sleep(1)
            _learnt(site, "annotation", name)
            data = {"senders": " ".join([*written["configmap"], name])}
            site.kubectl("patch", "configmap/senders", "--patch", json.dumps({"data": data}))
            written["configmap"][name] = time.time()
        for way, method in (("annotation", "Pod annotation"), ("configmap", "ConfigMap volume")):
            delays = [_learnt(site, way, name) - at for name, at in written[way].items()]
            samples.add(("new sender", method, "from the write"), delays)
        samples.add(("seconds to Degraded", "Stagewire", "a node is cut off"), [_cut_off(site)])


def _cut_off(site: Cluster) -> float:
    """The seconds until status names the edge, once the operator's other node is dead."""
    (operator,) = site.get("pods", "--selector=app.kubernetes.io/name=stagewire")
    (other,) = {"node1", "node2"} - {operator["spec"]["nodeName"]}
    began = time.time()
    cut = f"{lifecycle.inside(site.folder, 'control')} ip link set {other} down"
    subprocess.run(cut.split(), check=True)
    reason = '{.status.conditions[?(@.type=="Degraded")].reason}=EdgeDisconnected'
    site.kubectl("wait", f"--for=jsonpath={reason}", "stagepipeline/p", "--timeout=120s")
    return time.time() - began


def _bystander(way: str) -> Object:
    pod = template(_WATCHER.format("/told/senders"), volumes=[{"name": "told", **_VOLUMES[way]}])
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "told", "mountPath": "/told"}]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": way}, **pod}


def _new_senders(site: Cluster, count: int) -> Iterator[tuple[str, float, float]]:
    """Each one's name, when a watch showed its address, and when its agent listened."""
    columns = "--output=custom-columns=:metadata.name,:status.podIP"
    watch = site.command(
        "kubectl", "get", "pods", "--selector=stagewire.dev/stage=a", "--watch", columns
    )
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as events:
        assert events.stdout is not None
        seen: set[str] = set()
        try:
            for replicas in range(1, count + 1):
                site.kubectl("scale", "pipelinestage/p-a", f"--replicas={replicas}")
                rows = (row for row in map(str.split, events.stdout) if row)
                name = next(name for name, ip in rows if ip != "<none>" and name not in seen)
                addressed = time.time()
                seen.add(name)
                time.sleep(1)  # with nothing of ours running
                site.kubectl("wait", "--for=condition=Ready", f"pod/{name}")
                yield name, addressed, float(wait_until(partial(site.kubectl, "logs", name)))
        finally:
            events.kill()


def _learnt(site: Cluster, pod: str, name: str) -> float:
    def when() -> str:
        return str(dict(map(str.split, site.kubectl("logs", pod).splitlines())).get(name, ""))

    return float(wait_until(when, f"{pod} to learn of {name}", 180))
