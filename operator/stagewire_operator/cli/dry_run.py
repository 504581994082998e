"""`stagewire check --server`: asking a cluster whether it would admit a pipeline and its pods."""

import contextlib
import uuid
from collections.abc import Iterator

import msgspec

from stagewire_operator.api import InvalidSpec
from stagewire_operator.api.spec import Pipeline
from stagewire_operator.cluster.fitting import Admitted, qos_of
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.cluster.pods import PodBuilder
from stagewire_operator.cluster.settings import AgentImage, OperatorSettings
from stagewire_operator.plan.pods import child_name, first_pods
from stagewire_operator.plan.revisions import revision_for
from stagewire_operator.plan.world import Gang, Image, PodPlan, Secret, World
from stagewire_operator.plugin.kubectl import Kubectl, KubectlFailed

_CREATE = "create", "--dry-run=server", "--validate=strict"
_CHART_DEFAULTS = OperatorSettings(AgentImage("localhost/stagewire:dev", "IfNotPresent"))


def dry_run(kubectl: Kubectl, document: Object, pipeline: Pipeline) -> Iterator[tuple[bool, str]]:
    """Whether each thing is admitted, with what to say of it. Raises KubectlFailed."""
    apply = "apply", "--server-side", "--force-conflicts", "--dry-run=server"
    stored = kubectl.send(document, *apply)
    namespace = stored["metadata"]["namespace"]
    yield True, f"The namespace {namespace} admits the StagePipeline {pipeline.name}."
    if (settings := _settings(kubectl, namespace)) is None:
        yield True, "No operator for it could be read, so the chart's defaults are assumed."
    settings = settings or _CHART_DEFAULTS
    image = Image(settings.image.name, settings.image.pull_policy)
    revision = revision_for(pipeline, World(0.0, {}, image=image, secret=Secret("stagewire")))
    owners = {
        name: {"metadata": {"name": child_name(pipeline.name, name), "uid": str(uuid.uuid4())}}
        for name in revision.hashes
    }
    builder = PodBuilder(stored, owners, [revision], settings)
    ranges = kubectl.find("limitranges", f"--namespace={namespace}")

    def create(pod: Object) -> Object:
        pod["metadata"] |= {"namespace": namespace, "ownerReferences": []}
        spec: Object = kubectl.send({"apiVersion": "v1", "kind": "Pod", **pod}, *_CREATE)["spec"]
        return spec

    for stage, plan in first_pods(pipeline).items():
        try:
            bare = builder.without_sidecars(plan := _in_gang(plan, pipeline), ranges)
            admitted = Admitted(create(bare), bare["spec"]["containers"][0]["name"], ranges)
            yield (
                True,
                f"Stage {stage}: admitted as {qos_of(create(builder.whole(plan, admitted)))}.",
            )
        except (InvalidSpec, KubectlFailed) as error:
            yield False, f"Stage {stage}: refused: {error}"
    yield True, "Each pod was tried by itself, so a quota may still refuse them all together."


def _in_gang(plan: PodPlan, pipeline: Pipeline) -> PodPlan:
    if (settings := pipeline.spec.scheduling) is None:
        return plan
    gang = Gang(plan.replica_id, plan.size, (plan.stage,), settings.provider, settings.queue)
    return msgspec.structs.replace(plan, gang=gang)


def _settings(kubectl: Kubectl, namespace: str) -> OperatorSettings | None:
    """Of the operator that serves the namespace."""
    with contextlib.suppress(KubectlFailed, ValueError):
        selector = "--selector=app.kubernetes.io/name=stagewire"
        for deployment in kubectl.find("deployments", "--all-namespaces", selector):
            containers = deployment["spec"]["template"]["spec"]["containers"]
            variables = (each for c in containers for each in c.get("env", ()) if "value" in each)
            found = OperatorSettings.read({each["name"]: each["value"] for each in variables})
            if namespace in found.watched or not found.watched:
                return found
    return None
