"""The labels and names of what a pipeline owns."""

from stagewire_operator.api import GROUP, PIPELINE_LABEL, POD_INDEX_LABEL, STAGE_LABEL
from stagewire_operator.cluster.kinds import Kind, Object
from stagewire_operator.plan.pods import peers_name

# A pipeline's name can be reused while its predecessor's pods are still stopping.
PIPELINE_UID_LABEL = f"{GROUP}/pipeline-uid"


def selector(pipeline: Object, stage: str) -> dict[str, str]:
    return {PIPELINE_LABEL: pipeline["metadata"]["name"], STAGE_LABEL: stage}


def leaders(pipeline: Object, stage: str) -> dict[str, str]:
    """Selects one pod of each replica."""
    return selector(pipeline, stage) | {POD_INDEX_LABEL: "0"}


def labels(pipeline: Object, stage: str | None = None) -> dict[str, str]:
    return {
        PIPELINE_LABEL: pipeline["metadata"]["name"],
        PIPELINE_UID_LABEL: pipeline["metadata"]["uid"],
        **({STAGE_LABEL: stage} if stage else {}),
    }


def owned_by(kind: Kind, owner: Object) -> list[Object]:
    return [reference(kind, owner) | {"controller": True}]


def owner_uid(child: Object) -> str:
    owners = child["metadata"].get("ownerReferences", ())
    return next((owner["uid"] for owner in owners if owner.get("controller")), "")


def pipeline_uid(child: Object) -> str:
    return str(child["metadata"]["labels"].get(PIPELINE_UID_LABEL, ""))


def peers_service(stage: Object) -> str:
    """The name of a PipelineStage's headless Service."""
    return peers_name(stage["metadata"]["name"], stage["metadata"]["uid"])


def secret_name(pipeline: Object) -> str:
    return f"{pipeline['metadata']['name']}-stagewire-{pipeline['metadata']['uid'][:8]}"


def revision_name(pipeline: Object, number: int) -> str:
    return f"{pipeline['metadata']['name']}-{pipeline['metadata']['uid'][:8]}-{number}"


def reference(kind: Kind, target: Object) -> Object:
    name, uid = target["metadata"]["name"], target["metadata"]["uid"]
    return {"apiVersion": kind.api_version, "kind": kind.name, "name": name, "uid": uid}
