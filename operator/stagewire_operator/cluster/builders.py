"""A pipeline's Secrets, its revisions, its PipelineStages and its events, as objects to create."""

import base64

import msgspec

from stagewire_operator.api import GROUP
from stagewire_operator.api.quantities import timestamp
from stagewire_operator.api.spec import Stage
from stagewire_operator.cluster.added import common, with_added
from stagewire_operator.cluster.children import labels, owned_by, reference, revision_name
from stagewire_operator.cluster.kinds import PIPELINE, Object
from stagewire_operator.control.identity import secret_files
from stagewire_operator.plan.events import Event
from stagewire_operator.plan.pods import child_name
from stagewire_operator.plan.world import Revision

# The pipeline's `replicas` when it was last copied, to tell an edit from a re-apply.
DECLARED_REPLICAS = f"{GROUP}/declared-replicas"

_LONGEST_EVENT = 1024


def build_secret(pipeline: Object, name: str, secret: bytes) -> Object:
    body = {
        "metadata": {
            "name": name,
            "labels": labels(pipeline),
            "ownerReferences": owned_by(PIPELINE, pipeline),
        },
        "immutable": True,
        "data": {
            file: base64.b64encode(data).decode() for file, data in secret_files(secret).items()
        },
    }
    return with_added(body, common(pipeline))


def build_revision(pipeline: Object, revision: Revision) -> Object:
    body = {
        "metadata": {
            "name": revision_name(pipeline, revision.number),
            "labels": labels(pipeline),
            "ownerReferences": owned_by(PIPELINE, pipeline),
        },
        "revision": revision.number,
        "data": msgspec.to_builtins(revision),
    }
    return with_added(body, common(pipeline))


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
    body = {
        "metadata": {"name": f"{metadata['name']}.{int(now * 1e6):x}"},  # names sort by time
        "involvedObject": reference(PIPELINE, pipeline) | {"namespace": metadata["namespace"]},
        "type": event.type,
        "reason": event.reason,
        "message": event.message[:_LONGEST_EVENT],
        "source": {"component": "stagewire"},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }
    return with_added(body, common(pipeline))
