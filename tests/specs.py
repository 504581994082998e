"""Manifests for tests, and one table of cases that `check` and the API server must agree on."""

TEMPLATE = {"spec": {"containers": [{"name": "main", "image": "app"}]}}
NEW = {"spec": {"containers": [{"name": "main", "image": "new"}]}}
ON_HOST = {"spec": TEMPLATE["spec"] | {"hostNetwork": True}}


def stage(name, **fields):
    return {"name": name, "template": TEMPLATE, **fields}


def edge(sender="a", receiver="b", **fields):
    return {"from": sender, "to": receiver, **fields}


def manifest(stages=None, edges=None, name="p", **spec):
    spec["stages"] = [stage("a"), stage("b")] if stages is None else stages
    spec["edges"] = [edge()] if edges is None else edges
    header = {"apiVersion": "stagewire.dev/v1alpha1", "kind": "StagePipeline"}
    return {**header, "metadata": {"name": name}, "spec": spec}


def with_edge(**fields):
    return manifest(edges=[edge(**fields)])


def with_stage(**fields):
    return manifest([stage("a") | fields], [])


def with_metadata(**fields):
    return manifest() | {"metadata": {"name": "p", **fields}}


def vllm(prefill=None, decode=None, others=(), edges=(), args=(), **spec):
    stages = [stage("prefill") | (prefill or {}), stage("decode") | (decode or {}), *others]
    return manifest(stages, list(edges), vllm={"model": "org/m", "args": list(args)}, **spec)


_MANY = [f"s{index}" for index in range(32)]
_ALL_PAIRS = [edge(x, y) for x in _MANY for y in _MANY]

ACCEPTED = {
    "defaults": manifest(),
    "no edges": with_stage(replicas=0),
    "a cycle and a loop": manifest(edges=[edge(), edge("b", "a"), edge("a", "a")]),
    "sizes": manifest(edges=[edge(payloadSize="1.5Gi"), edge("b", "a", payloadSize=4096)]),
    "decimal size": with_edge(payloadSize="500M"),
    "durations": manifest(edges=[edge(ttl="1h30m")], drainTimeout="0s"),
    "labels": with_metadata(labels={"app": "x"}, annotations={"a.b/c": "1"}),
    "labels at their limits": with_metadata(
        labels={f"{'d' * 253}/{'K' * 63}": "v" * 63, "a_b.c": ""}, annotations={"A.b/c": "x y"}
    ),
    "nulls": with_edge(ttl=None, inFlight=None),
    "pool and ports": with_stage(pool={"size": "1Gi"}, ports=[{"name": "http", "port": 80}]),
    "unknown template fields": with_stage(template={"spec": TEMPLATE["spec"] | {"future": 1}}),
    "transport": manifest(transport={"sameNode": "SharedMemory", "checksum": True, "tls": True}),
    "autoscale": with_stage(autoscale={"min": 0, "max": 1, "targetBacklog": 2, "cooldown": "0s"}),
    "several pods and ranks": with_stage(podsPerReplica=2, ranks=8),
    "dispatch": with_edge(dispatch="RoundRobin"),
    "scratch": with_stage(scratchSize="1Gi"),
    "no surge": manifest(rollout={"maxSurge": 0}),
    "percentages": manifest(rollout={"maxSurge": "0%", "maxUnavailable": "25%"}),
    "lockstep": manifest(rollout={"strategy": "Lockstep", "maxUnavailable": 0}, networkPolicy=True),
    "interface": manifest(transport={"interface": "ens5f0.100"}),
    "engines": manifest(
        [stage("a", pool={"device": "npu"}), stage("b", pool={"size": "1Gi"}), stage("c")],
        [edge(engine="Yuanrong"), edge("b", "c", engine="Mooncake")],
        transport={"protocol": "rdma"},
        networkPolicy=False,
    ),
    "RDMA cards": manifest(
        edges=[edge(engine="Mooncake")],
        transport={"protocol": "rdma", "rdmaResource": "rdma/hca_shared_devices_a"},
        networkPolicy=True,
    ),
    "accelerator": with_stage(accelerator={"type": "Ascend", "resourceName": "huawei.com/a-1"}),
    "readiness": with_stage(readyWhen="AskingForWork"),
    "agent image": manifest(agent={"image": "example.com:5000/stagewire@sha256:0a"}),
    "ids": manifest([stage("a", id=7), stage("b")]),
    "vllmOmni": manifest(
        [stage("a", replicas=2), stage("b")], [], vllmOmni={"model": "org/m", "head": "b"}
    ),
    "vllm": vllm({"replicas": 2}, {"autoscale": {"max": 3}}, [stage("router"), stage("client")]),
    "a canary": manifest(rollout={"canary": "5%", "paused": True}, suspend=True),
    "gangs": manifest(scheduling={"gang": "Pipeline", "provider": "Kueue", "queue": "a.b"}),
    "placement": manifest(
        [stage("a", colocate={"within": "Node", "required": True}), stage("b")],
        [edge(colocate={"within": "Rack"})],
        topology={"rack": "example.com/leaf"},
    ),
    "the agent's settings": manifest(
        agent={"resources": {"limits": {"cpu": 2, "memory": "1.5Gi"}}, "securityContext": {"a": 1}}
    ),
    "metadata to add": manifest(
        [stage("a", service={"type": "NodePort", "labels": {"a": "b"}}), stage("b")],
        commonMetadata={"labels": {"team": "x"}, "annotations": {"a.b/c": "any text"}},
    ),
    "most pods": with_stage(replicas=1000, podsPerReplica=10),
    "longest names": manifest([stage("s" * 31)], [], name="p" * 31),
    "most stages and edges": manifest([stage(name) for name in _MANY], _ALL_PAIRS[-128:]),
}

# With what `check` must say.
REFUSED = {
    "unknown receiver": (
        with_edge(receiver="bb"),
        "spec.edges[0].to: unknown stage 'bb'; did you mean b?",
    ),
    "vllm with other names": (manifest(vllm={"model": "m"}), "needs a stage named prefill, and"),
    "vllm and vllmOmni": (vllm(vllmOmni={"model": "m"}), "vllm or vllmOmni, not both"),
    "vllm across pods": (vllm({"podsPerReplica": 2}), "stages[0]: with vllm, prefill, decode and"),
    "vllm from zero": (vllm(decode={"autoscale": {"min": 0, "max": 1}}), "stages[1]: with vllm"),
    "vllm asking for work": (vllm(decode={"readyWhen": "AskingForWork"}), "stages[1]: with vllm"),
    "vllm with a long name": (vllm(name="p" * 56), "at most 63 characters"),
    "unknown sender": (with_edge(sender="z"), "spec.edges[0].from: unknown stage 'z'"),
    "duplicate stage": (manifest([stage("a"), stage("a")], []), "spec.stages[1]: duplicate"),
    "duplicate edge": (manifest(edges=[edge(), edge(ttl="1s")]), "[1]: duplicate of spec.edges[0]"),
    "no stages": (manifest([], []), "spec.stages: the list is empty"),
    "too many stages": (manifest([stage(n) for n in [*_MANY, "x"]], []), "may have 32"),
    "too many edges": (manifest([stage(n) for n in _MANY], _ALL_PAIRS[:129]), "may have 128"),
    "64MB": (with_edge(payloadSize="64MB"), "payloadSize: expected a size in bytes, such as 64Mi"),
    "64m": (with_edge(payloadSize="64m"), "spec.edges[0].payloadSize"),
    "zero size": (with_edge(payloadSize=0), "spec.edges[0].payloadSize"),
    "zero quantity": (with_edge(payloadSize="0Mi"), "spec.edges[0].payloadSize"),
    "fractional bytes": (with_edge(payloadSize=1.5), "spec.edges[0].payloadSize"),
    "bare duration": (with_edge(ttl=300), "ttl: expected a duration with a unit, such as 300s"),
    "quoted bare duration": (manifest(drainTimeout="300"), "spec.drainTimeout"),
    "zero ttl": (with_edge(ttl="0s"), "spec.edges[0].ttl"),
    "nothing in flight": (with_edge(inFlight=0), "inFlight: expected a whole number from 1"),
    "misspelt field": (with_edge(inflight=2), "inflight: unknown field; did you mean inFlight?"),
    "misspelt metadata": (with_metadata(label={}), "metadata.label: unknown field; did you mean"),
    "a number for a label": (with_metadata(labels={"v": 2}), "metadata.labels.v: expected text"),
    "a model for a label": (with_metadata(labels={"m": "org/m"}), "labels.m: expected up to 63"),
    "long label": (with_metadata(labels={"m": "v" * 64}), "metadata.labels.m: expected up to 63"),
    "long prefix": (with_metadata(labels={f"{'d' * 254}/k": ""}), "labels: expected a key"),
    "capitals in a prefix": (with_metadata(labels={"A.b/c": "x"}), "labels: expected a key"),
    "a space in a key": (with_metadata(annotations={"my note": ""}), "annotations: expected a key"),
    "vast annotation": (with_metadata(annotations={"a": "x" * 2**18}), "may have 262144"),
    "negative replicas": (with_stage(replicas=-1), "spec.stages[0].replicas"),
    "quoted replicas": (with_stage(replicas="2"), "spec.stages[0].replicas"),
    "capitals": (with_stage(name="Prefill"), "spec.stages[0].name: expected a name"),
    "dotted pipeline": (manifest(name="a.b"), "metadata.name"),
    "long names": (manifest([stage("s" * 32)], [], name="p" * 31), "at most 63 characters"),
    "unknown sameNode": (
        manifest(transport={"sameNode": "shm"}),
        "spec.transport.sameNode: expected Network or SharedMemory",
    ),
    "quoted tls": (
        manifest(transport={"tls": "true"}),
        "spec.transport.tls: expected true or false",
    ),
    "min over max": (with_stage(autoscale={"min": 3, "max": 2}), "autoscale: min is more than max"),
    "unknown dispatch": (with_edge(dispatch="Random"), "dispatch: expected Pull or RoundRobin"),
    "no max": (with_stage(autoscale={"min": 0}), "autoscale.max: this field is required"),
    "no pods": (with_stage(podsPerReplica=0), "podsPerReplica: expected a whole number from 1"),
    "no move": (manifest(rollout={"maxSurge": "0%", "maxUnavailable": 0}), "spec.rollout: with"),
    "quoted surge": (manifest(rollout={"maxSurge": "1"}), "maxSurge: expected an amount"),
    "negative surge": (manifest(rollout={"maxSurge": -1}), "maxSurge: expected an amount"),
    "unknown strategy": (manifest(rollout={"strategy": "Recreate"}), "Lockstep or Rolling"),
    "interface with a space": (manifest(transport={"interface": "eth 0"}), "transport.interface"),
    "unknown engine": (with_edge(engine="NIXL"), "engine: expected Mooncake or Stream or Yuanrong"),
    "tls with an engine": (
        manifest(edges=[edge(engine="Mooncake")], transport={"tls": True}, networkPolicy=True),
        "spec.edges[0].engine: Mooncake and Yuanrong cannot encrypt",
    ),
    "an engine with no networkPolicy": (with_edge(engine="Mooncake"), "set spec.networkPolicy"),
    "a space in an image": (manifest(agent={"image": "a b"}), "agent.image: expected an image"),
    "Yuanrong on a GPU": (
        manifest(
            [stage("a"), stage("b", pool={"device": "cuda"})],
            [edge(engine="Yuanrong")],
            networkPolicy=True,
        ),
        "spec.stages[1].pool.device: Yuanrong moves only NPU memory",
    ),
    "RDMA cards over TCP": (
        manifest(
            edges=[edge(engine="Mooncake")], transport={"rdmaResource": "a/b"}, networkPolicy=True
        ),
        "spec.transport: rdmaResource needs transport.protocol: rdma",
    ),
    "RDMA cards for Stream": (
        manifest(transport={"protocol": "rdma", "rdmaResource": "a/b"}),
        "and an edge with engine: Mooncake",
    ),
    "RDMA cards with no domain": (
        manifest(transport={"rdmaResource": "hca"}),
        "rdmaResource: expected a resource with its domain",
    ),
    "unknown accelerator": (with_stage(accelerator={"type": "TPU"}), "expected Ascend or NVIDIA"),
    "resource with no domain": (
        with_stage(accelerator={"type": "NVIDIA", "resourceName": "gpu"}),
        "resourceName: expected a resource with its domain",
    ),
    "same id": (manifest([stage("a", id=1), stage("b", id=1)]), "two stages have the same id"),
    "no model": (manifest(vllmOmni={}), "spec.vllmOmni.model: this field is required"),
    "a flag for a model": (manifest(vllmOmni={"model": "--help"}), "spec.vllmOmni.model"),
    "unknown head": (manifest(vllmOmni={"model": "m", "head": "z"}), "head: unknown stage 'z'"),
    "two heads": (
        manifest([stage("a", replicas=2), stage("b")], vllmOmni={"model": "m"}),
        "spec.stages[0].replicas: vLLM-Omni's head can have only one",
    ),
    "vllmOmni with autoscale": (
        manifest([stage("a"), stage("b", autoscale={"max": 2})], vllmOmni={"model": "m"}),
        "spec.stages[1]: vllmOmni goes with neither autoscale",
    ),
    "too many pods": (with_stage(autoscale={"max": 200}, podsPerReplica=64), "have 10,000 pods"),
    "a canary of all": (manifest(rollout={"canary": "100%"}), "canary: expected a share from 1%"),
    "a canary as a number": (manifest(rollout={"canary": 10}), "canary: expected a share from 1%"),
    "a canary with no room": (manifest(rollout={"canary": "9%", "maxSurge": 0}), "cannot be 0"),
    "no gang": (manifest(scheduling={}), "spec.scheduling.gang: this field is required"),
    "no time": (manifest(scheduling={"gang": "Replica", "timeout": "0s"}), "a timeout of zero"),
    "a queue with no provider": (manifest(scheduling={"gang": "Replica", "queue": "q"}), "queues"),
    "unknown domain": (with_edge(colocate={"within": "Row"}), "expected Node or Rack or Zone"),
    "half a core": (manifest(agent={"resources": {"limits": {"cpu": 0.5}}}), "expected a quantity"),
    "no template": (with_stage(template=None), "spec.stages[0].template: this field is required"),
    "no container": (with_stage(template={"spec": {"containers": []}}), "template.spec.containers"),
    "spec left out": (with_stage(template=TEMPLATE["spec"]), "template.containers: unknown field"),
    "same port twice": (with_stage(ports=[{"name": n, "port": 80} for n in "ab"]), "same number"),
    "port out of range": (with_stage(ports=[{"name": "x", "port": 70000}]), "ports[0].port"),
}
