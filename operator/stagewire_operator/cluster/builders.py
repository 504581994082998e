"""A pipeline's Secret, its PipelineStages and its events, as objects to create."""

import base64
import hashlib

from stagewire_operator.api import GROUP
from stagewire_operator.api.quantities import timestamp
from stagewire_operator.api.spec import Stage
from stagewire_operator.cluster.children import labels, owned_by, reference, secret_name
from stagewire_operator.cluster.kube import PIPELINE, Object
from stagewire_operator.control.identity import secret_files
from stagewire_operator.plan.events import Event
from stagewire_operator.plan.pods import child_name

# The pipeline's `replicas` when it was last copied, to tell an edit from a re-apply.
DECLARED_REPLICAS = f"{GROUP}/declared-replicas"

_LONGEST_EVENT = 1024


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
        "involvedObject": reference(PIPELINE, pipeline) | {"namespace": metadata["namespace"]},
        "type": event.type,
        "reason": event.reason,
        "message": event.message[:_LONGEST_EVENT],
        "source": {"component": "stagewire"},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }
