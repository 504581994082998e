"""A pipeline's kept revisions: what each one changed, and the patch that returns to one."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from stagewire_operator.api import PROMOTED_ANNOTATION, RESTART_PREFIX
from stagewire_operator.api.spec import Pipeline, Rollout
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.revisions import (
    as_of,
    fingerprint,
    is_promoted,
    makes_same_pods,
    promotion,
)
from stagewire_operator.plan.world import Revision
from stagewire_operator.plugin.overview import Resource


def changes(before: Revision | None, after: Revision) -> str:
    if before is None:
        return "-"
    old, new = before.hashes, after.hashes
    found = [
        *(f"edited {stage}" for stage in new if old.get(stage, new[stage]) != new[stage]),
        *(f"added {stage}" for stage in new if stage not in old),
        *(f"removed {stage}" for stage in old if stage not in new),
        *([f"agents {after.image.name}"] * (before.image.name != after.image.name)),
        *(["new Secret"] * (before.secret.fingerprint != after.secret.fingerprint)),
    ]
    is_same = fingerprint(before) == fingerprint(after)
    return ", ".join(found) or ("replaced no pod" if is_same else "edited transport")


def previous(pipeline: Resource, revisions: Sequence[Revision]) -> Revision | None:
    """The stable revision beside a canary. Otherwise the latest with other pods that served."""
    if canary := pipeline.status.canary:
        return next((each for each in revisions if each.number == canary.stable_revision), None)
    current, passed = fingerprint(revisions[-1]), abandoned(revisions)
    others = (each for each in revisions[::-1] if fingerprint(each) != current)
    return next((each for each in others if each.number not in passed), None)


def abandoned(revisions: Sequence[Revision]) -> set[int]:
    """The numbers of those after which the pipeline went back to a set that still had its pods."""
    found, last_at = set[int](), dict[str, int]()
    for at, revision in enumerate(revisions):
        between = revisions[last_at.get(revision.pod_set, at) + 1 : at]
        found.update(each.number for each in between)
        last_at[revision.pod_set] = at
    return found


def undo_patch(pipeline: Resource, target: Revision, latest: Revision) -> list[dict[str, Any]]:
    """It fails if the spec has changed meanwhile. It also ends a pause, and needs no canary."""
    spec = as_of(pipeline.spec, target.pipeline.written or target.pipeline.spec)
    if spec.rollout:
        spec = msgspec.structs.replace(spec, rollout=_resumed(spec.rollout))
    marks = {RESTART_PREFIX + stage: mark for stage, mark in target.pipeline.restarts.items()}
    kept = pipeline.metadata.annotations.items()
    annotations = {name: value for name, value in kept if not name.startswith(RESTART_PREFIX)}
    annotations |= marks | {PROMOTED_ANNOTATION: promotion(target, latest)}
    return [
        {"op": "test", "path": "/metadata/generation", "value": pipeline.metadata.generation},
        {"op": "replace", "path": "/spec", "value": msgspec.to_builtins(spec)},
        {"op": "add", "path": "/metadata/annotations", "value": annotations},
    ]


def holds_an_edit(pipeline: Resource, revisions: Sequence[Revision]) -> bool:
    """Whether the spec has an edit that is no revision yet, as in a pause."""
    spec = integration_of(pipeline.spec).with_defaults()
    now = Pipeline(pipeline.metadata.name, spec, 0, {}, dict(_restarts(pipeline)))
    return not makes_same_pods(now, revisions[-1])


def is_observed(pipeline: Resource, revisions: Sequence[Revision]) -> bool:
    """Whether the status tells of the latest edit. An annotation makes no new generation."""
    metadata, status = pipeline.metadata, pipeline.status
    if status.observed_generation != metadata.generation:
        return False
    if not (revisions and status.stages) or (pipeline.spec.rollout or Rollout()).paused:
        return True
    latest = revisions[-1]
    promoted = is_promoted(metadata.annotations.get(PROMOTED_ANNOTATION, ""), revisions)
    is_current = dict(_restarts(pipeline)) == latest.pipeline.restarts
    return is_current and status.revision == latest.number and not (promoted and status.canary)


def _restarts(pipeline: Resource) -> Iterator[tuple[str, str]]:
    for name, mark in pipeline.metadata.annotations.items():
        if name.startswith(RESTART_PREFIX):
            yield name.removeprefix(RESTART_PREFIX), mark


def _resumed(rollout: Rollout) -> Rollout:
    return msgspec.structs.replace(rollout, paused=None)
