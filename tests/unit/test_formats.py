"""What the operator has in common with the agents and objects of every earlier release."""

import ast
import copy
import dataclasses
import json
import re

import msgspec
import pytest
import yaml

from dev import ROOT, releases
from stagewire.protocol import control
from stagewire.protocol.vllm import MODEL_VARIABLE
from stagewire_operator.api import PLAN_ANNOTATION
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.status import PipelineStatus, StageStatus
from stagewire_operator.cluster.children import secret_name
from stagewire_operator.cluster.fitting import Admitted
from stagewire_operator.cluster.observe import observe
from stagewire_operator.cluster.pods import PodBuilder
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.revisions import revision_for
from stagewire_operator.plan.world import Image, Revision, Scale, Secret, World
from tests.unit.planning import SETTINGS

RETIRED = {"evict_after"}  # optional fields, which are no longer sent, and are ignored if they come


def every_format_of(name):
    paths = sorted((ROOT / "tests/formats").glob(f"*/{name}.json"))
    samples = [pytest.param(json.loads(path.read_text()), id=path.parent.name) for path in paths]
    return pytest.mark.parametrize("samples", samples)


def holds(now, then):
    """Fields may have been added since."""
    if isinstance(then, dict):
        kept = then.keys() - RETIRED
        return all(name in now and holds(now[name], then[name]) for name in kept)
    if isinstance(then, list):
        return len(now) >= len(then) and all(map(holds, now, then))
    return now == then


@every_format_of("messages")
def test_control_messages_are_still_read(samples):
    kinds = control.Assignment | control.Report | control.Heartbeat
    for name, sample in samples.items():
        message = msgspec.msgpack.decode(bytes.fromhex(sample["bytes"]), type=kinds)
        assert holds(json.loads(msgspec.json.encode(message)), sample["fields"]), name


@pytest.mark.parametrize("commit", releases.COMMITS.values())
def test_the_crd_fills_in_no_field_that_an_earlier_operator_would_refuse(commit):
    def spec(root):
        (version,) = yaml.safe_load((root / "crds/stagepipelines.yaml").read_text())["spec"][
            "versions"
        ]
        return version["schema"]["openAPIV3Schema"]["properties"]["spec"]

    def new_defaults(now, then):
        now, then = (each.get("items", each).get("properties", {}) for each in (now, then))
        for name, field in now.items():
            if name in then:
                yield from new_defaults(field, then[name])
            elif "default" in field:
                yield name

    assert list(new_defaults(spec(ROOT), spec(releases.source_of(commit)))) == []


def running(body):
    pod = copy.deepcopy(body)
    pod["metadata"] |= {"uid": pod["metadata"]["name"], "creationTimestamp": "2026-01-01T00:00:00Z"}
    ready = [{"type": kind, "status": "True"} for kind in ("Ready", "ContainersReady")]
    pod["spec"]["restartPolicy"] = "Always"
    return observe(pod | {"status": {"phase": "Running", "conditions": ready}}, 0.0)


@every_format_of("pipelines")
def test_stored_pods_stay_and_their_successors_are_built_as_they_were(samples):
    """That covers the stage hash, the agent's config, the pool's size and the commands."""
    for sample in samples:
        resource, pods = sample["pipeline"], list(map(running, sample["pods"]))
        pipeline = parse_pipeline(resource)
        stages = {stage.name: stage for stage in pipeline.spec.stages}
        world = World(
            now=0.0,
            stages={name: Scale(f"uid-{name}", 1) for name in stages},
            image=Image("new", "Always"),
            secret=Secret(secret_name(resource), "f"),
            pods=pods,
            previous=PipelineStatus(
                stages=[StageStatus(name="a", replicas=1, ready_replicas=1, revision="")]
            ),
        )
        steps = plan(pipeline, world)
        assert (steps.create, steps.delete) == ([], [])

        revision = steps.revision
        for stage in stages.values():
            others = [pod for pod in pods if pod.plan.stage != stage.name]
            lost = dataclasses.replace(world, pods=others, revisions=[revision])
            owner = {
                "metadata": {"name": f"{pipeline.name}-{stage.name}", "uid": f"uid-{stage.name}"}
            }
            builder = PodBuilder(resource, {stage.name: owner}, [revision], SETTINGS)
            rebuilt = [
                builder.whole(each, Admitted({"containers": [{"name": ""}]}, ""))
                for each in plan(pipeline, lost).create
                if each.stage == stage.name
            ]
            stored = [b for b, p in zip(sample["pods"], pods, strict=True) if p not in others]
            assert list(map(as_its_programs_see, rebuilt)) == list(map(as_its_programs_see, stored))
            assert holds(list(map(annotated_plan, rebuilt)), list(map(annotated_plan, stored)))


def as_its_programs_see(pod):
    """Without what only the cluster acts on, in which a later release may differ."""
    spec = copy.deepcopy(pod["spec"])
    engine_check = take_engine_check(spec)
    for container in *spec["initContainers"], *spec["containers"]:
        env = container.get("env", ())
        container["env"] = [each for each in env if each["name"] != "NVIDIA_DRIVER_CAPABILITIES"]
        if container["name"] in ("stagewire-agent", "stagewire-node", "stagewire-plugin"):
            container["command"] = container["command"][-1]
            for field in "resources", "securityContext", "startupProbe", "livenessProbe":
                container.pop(field, None)
    if "--omni" in spec["containers"][0].get("args", ()):
        without_additions_for_omni(spec)
    spec["initContainers"].sort(key=lambda each: each["name"] != "stagewire-agent")
    volumes = {each["name"]: each for each in spec.pop("volumes")}
    del volumes["stagewire-pool"]["emptyDir"]["sizeLimit"]
    return spec, volumes, engine_check


def take_engine_check(spec):
    """Its arguments. Only the first container now has devices, and with them it runs the check."""
    main, steps = spec["containers"][0], spec["initContainers"]
    if not main.get("resources"):
        return None
    for step in steps:
        step.pop("resources", None)
    if steps[-1]["name"] == "stagewire-engine":
        return steps.pop()["command"][1:]
    source, *main["command"] = main["command"][main["command"].index("-c") + 1 :]
    return ast.literal_eval(re.search(r"\*(\[.*?\])", source)[1])


def without_additions_for_omni(spec):
    """None of these needs anything of the client, which may be of an earlier release."""
    main = spec["containers"][0]
    main["args"] = re.sub(r" --(stage-)?init-timeout \d+", "", " ".join(main["args"]))
    for field in "startupProbe", "readinessProbe", "livenessProbe", "lifecycle":
        main.pop(field, None)
    spec.pop("enableServiceLinks", None)
    spec["volumes"] = [each for each in spec["volumes"] if each["name"] != "stagewire-shm"]
    for container in main, *spec["initContainers"]:
        for field, name in ("env", MODEL_VARIABLE), ("volumeMounts", "stagewire-shm"):
            container[field] = [each for each in container[field] if each["name"] != name]


def annotated_plan(pod):
    return json.loads(pod["metadata"]["annotations"][PLAN_ANNOTATION])


@every_format_of("revisions")
def test_a_stored_revision_is_still_that_of_its_manifest(samples):
    for sample in samples:
        stored = msgspec.convert(sample["revision"], Revision)
        world = World(0.0, {}, secret=stored.secret, revisions=[stored])
        assert revision_for(parse_pipeline(sample["pipeline"]), world) == stored
