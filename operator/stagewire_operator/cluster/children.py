"""The labels and names of what a pipeline owns, and its Secret, stages and events."""

import base64
import hashlib

from stagewire_operator.api import GROUP, PIPELINE_LABEL, POD_INDEX_LABEL, STAGE_LABEL
from stagewire_operator.api.quantities import timestamp
from stagewire_operator.api.spec import Stage
from stagewire_operator.cluster.kube import PIPELINE, Kind, Object
from stagewire_operator.control.identity import secret_files
from stagewire_operator.plan.events import Event
from stagewire_operator.plan.pods import child_name, peers_name

# A pipeline's name can be reused while its predecessor's pods are still stopping.
PIPELINE_UID_LABEL = f"{GROUP}/pipeline-uid"
# The pipeline's `replicas` when it was last copied, to tell an edit from a re-apply.
DECLARED_REPLICAS = f"{GROUP}/declared-replicas"

_LONGEST_EVENT = 1024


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
    return [_reference(kind, owner) | {"controller": True}]


def owner_uid(child: Object) -> str:
    owners = child["metadata"].get("ownerReferences", ())
    return next((owner["uid"] for owner in owners if owner.get("controller")), "")


def pipeline_uid(child: Object) -> str:
    return str(child["metadata"]["labels"].get(PIPELINE_UID_LABEL, ""))


def peers_service(stage: Object) -> str:
    return peers_name(stage["metadata"]["name"], stage["metadata"]["uid"])


def secret_name(pipeline: Object) -> str:
    return f"{pipeline['metadata']['name']}-stagewire-{pipeline['metadata']['uid'][:8]}"


def fingerprint(secret: bytes) -> str:
    return hashlib.sha256(b"stagewire fingerprint" + secret).hexdigest()[:12]


def build_secret(pipeline: Object, secret: bytes) -> Object:
    return {
        "metadata": {
            "name": secret_name(pipeline),
            "labels": labels(pipeline),
            "ownerReferences": owned_by(PIPELINE, pipeline),
        },
        "immutable": True,
        "data": {
            name: base64.b64encode(data).decode() for name, data in secret_files(secret).items()
        },
    }


def build_stage(pipeline: Object, stage: Stage) -> Object:
    return {
        "metadata": {
            "name": child_name(pipeline["metadata"]["name"], stage.name),
            "labels": labels(pipeline, stage.name),
            "annotations": {DECLARED_REPLICAS: str(stage.replicas)},
            "ownerReferences": owned_by(PIPELINE, pipeline),
        },
        "spec": {"replicas": stage.replicas},
    }


def build_event(pipeline: Object, event: Event, now: float) -> Object:
    metadata = pipeline["metadata"]
    return {
        "metadata": {"name": f"{metadata['name']}.{int(now * 1e6):x}"},  # names sort by time
        "involvedObject": _reference(PIPELINE, pipeline) | {"namespace": metadata["namespace"]},
        "type": event.type,
        "reason": event.reason,
        "message": event.message[:_LONGEST_EVENT],
        "source": {"component": "stagewire"},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }


def _reference(kind: Kind, target: Object) -> Object:
    name, uid = target["metadata"]["name"], target["metadata"]["uid"]
    return {"apiVersion": kind.api_version, "kind": kind.name, "name": name, "uid": uid}
