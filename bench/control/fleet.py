"""A thousand pods on a real API server, with simulated kubelets and agents."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from bench.control.simulated import NODE
from bench.control.site import OPERATOR_ACCOUNT, Cluster, Object, cluster, pipeline, template
from bench.samples import Samples
from dev.remote import cpu_seconds
from dev.rig import wait_until
from stagewire.units import KiB

PODS = 100, 1000
_PER_PIPELINE, _PER_GANG = 20, 5
_SETTLED_SECONDS = 60
POD = template(nodeName=NODE)


def measure(samples: Samples) -> None:
    for pods in PODS:
        with fleet() as site, operator(site, 0) as pid:
            _pipelines(site, pid, pods, samples)
    with fleet() as site, operator(site, 0) as pid:
        _pipelines(site, pid, max(PODS), samples, in_gangs=True)
    with fleet() as site:
        began, count = time.time(), max(PODS)
        site.create(*map(_deployment, range(count // _PER_PIPELINE)))
        samples.add(
            ("seconds to create", "Deployment controller", _case(count)),
            [created(site, count) - began],
        )


def _case(pods: int) -> str:
    return f"{pods:,} simulated pods"


def _pipelines(
    site: Cluster, pid: int, pods: int, samples: Samples, in_gangs: bool = False
) -> None:
    def add(measure: str, value: float) -> None:
        case = _case(pods) + f", in gangs of {_PER_GANG}" * in_gangs
        samples.add((measure, "Stagewire", case), [value])

    half, spec = {"replicas": _PER_PIPELINE // 2, "template": POD}, {}
    if in_gangs:  # which the real scheduler binds
        replicas = _PER_PIPELINE // 2 // _PER_GANG
        half = {"replicas": replicas, "podsPerReplica": _PER_GANG, "template": template()}
        spec = {"scheduling": {"gang": "Replica"}}
    documents = [pipeline(f"p{n}", half, half) for n in range(pods // _PER_PIPELINE)]
    began, cpu = time.time(), cpu_seconds([pid])
    site.create(*(each | {"spec": each["spec"] | spec} for each in documents))
    add("seconds to create", created(site, pods) - began)
    site.kubectl("wait", "--for=condition=Ready", "stagepipelines", "--all", "--timeout=300s")
    add("seconds to wire", time.time() - began)
    add("operator's CPU seconds", cpu_seconds([pid]) - cpu)
    edges = [each["status"]["edges"][0] for each in site.get("stagepipelines")]
    add("links missing", pods * _PER_PIPELINE // 4 - sum(edge["connected"] for edge in edges))

    if pods == max(PODS) and not in_gangs:
        time.sleep(2)  # the last pipeline's event follows its status
        earlier = len(site.writes())
        time.sleep(_SETTLED_SECONDS)
        ours = [w for w in site.writes()[earlier:] if w["user"]["username"] == OPERATOR_ACCOUNT]
        leases = sum(write["objectRef"]["resource"] == "leases" for write in ours)
        add("writes to the Lease in 60 s", leases)
        add("other writes in 60 s", len(ours) - leases)
    fields = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    add("operator's peak MiB", int(fields["VmHWM"].split()[0]) / KiB)


def created(site: Cluster, count: int) -> float:
    """When the API server answered the last request to create a pod."""
    for _ in range(150):
        time.sleep(2)
        pods = [
            w
            for w in site.writes()
            if (w["verb"], w["objectRef"]["resource"]) == ("create", "pods")
            if "subresource" not in w["objectRef"] and "dryRun" not in w["requestURI"]
        ]
        made = [w["stageTimestamp"] for w in pods if w["responseStatus"]["code"] == 201]
        if len(made) >= count:
            return datetime.fromisoformat(max(made)).timestamp()
    raise TimeoutError(f"only {len(made)} of {count} pods were created")


def _deployment(number: int) -> Object:
    labels = {"app": f"d{number}"}
    pod = POD | {"metadata": {"labels": labels}}
    spec = {"replicas": _PER_PIPELINE, "selector": {"matchLabels": labels}, "template": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": f"d{number}"},
        "spec": spec,
    }


@contextlib.contextmanager
def fleet() -> Iterator[Cluster]:
    with cluster(nodes=0) as site:
        site.install("--set=replicaCount=0")
        ready = {"conditions": [{"type": "Ready", "status": "True"}], "capacity": {"pods": 2000}}
        site.create(
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}, "status": ready}
        )
        env = os.environ | {"KUBECONFIG": str(site.folder / "inside")}
        with site.inside("bench.control.simulated", env):
            _wait_for_lease(site, "kube-node-lease")
            yield site


@contextlib.contextmanager
def operator(site: Cluster, number: int) -> Iterator[int]:
    """As a plain process, as there is no kubelet, but with the chart's rights."""
    config = json.loads((site.folder / "inside").read_text())
    config["users"][0]["user"]["token"] = site.kubectl("create", "token", "stagewire").strip()
    (path := site.folder / "operator").write_text(json.dumps(config))
    env = os.environ | {"KUBECONFIG": str(path), "STAGEWIRE_AGENT_IMAGE": "agent"}
    env["STAGEWIRE_HOST"] = f"127.0.0.{1 + number}"
    with site.inside("stagewire_operator.cluster", env) as pid:
        _wait_for_lease(site, "default")
        time.sleep(5)  # for it to finish starting
        yield pid


def _wait_for_lease(site: Cluster, namespace: str) -> None:
    wait_until(lambda: site.get("leases", f"--namespace={namespace}"), f"a Lease in {namespace}")
