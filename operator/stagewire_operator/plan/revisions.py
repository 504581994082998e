"""What an applied manifest becomes: its agents' image, and the set that its pods join.

Every request must be served by the stages of one applied manifest. If a manifest differs from all
that a set runs in a single stage, which a request passes once, then any path through old and new
pods is one manifest's, and the stage is replaced within the set. Any other edit makes a new set.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from stagewire_operator.api.old_defaults import without_old_defaults
from stagewire_operator.api.spec import Pipeline, PipelineSpec
from stagewire_operator.integrations import integration_of
from stagewire_operator.plan.flush import must_wait
from stagewire_operator.plan.graph import graph_of
from stagewire_operator.plan.readiness import has_protocol_1_agents
from stagewire_operator.plan.sets import PodSet, live_sets
from stagewire_operator.plan.sizing import digest, stage_hash, transport_of
from stagewire_operator.plan.world import FIRST_SET, Image, Phase, Revision, World

HISTORY = 10  # revisions that are kept; and as many that changed pods, and those that sets need
_OF_AGENTS = "agent", "transport"
_LIVE = "rollout", "suspend", "scheduling", "common_metadata"


def in_effect(pipeline: Pipeline, revisions: Sequence[Revision]) -> Pipeline:
    """The pipeline to plan for. While it is paused, an edit that would replace pods is left out."""
    if not (pipeline.rollout.paused and revisions):
        return pipeline
    if makes_same_pods(pipeline, revisions[-1]):
        return pipeline
    built = revisions[-1].pipeline
    spec = as_of(pipeline.spec, built.spec)
    kept = {name: getattr(pipeline, name) for name in ("generation", "promoted", "unstated")}
    return dataclasses.replace(built, spec=spec, **kept)


def makes_same_pods(pipeline: Pipeline, revision: Revision) -> bool:
    hashes = {stage.name: stage_hash(pipeline, stage) for stage in pipeline.spec.stages}
    spec = without_old_defaults(pipeline.spec, revision.old_defaults, None)
    same_agents = all(getattr(spec, f) == getattr(revision.pipeline.spec, f) for f in _OF_AGENTS)
    return hashes == revision.hashes and same_agents


def as_of(spec: PipelineSpec, earlier: PipelineSpec) -> PipelineSpec:
    """A spec that makes the earlier one's pods, with all else as it is now."""
    now = {stage.name: stage for stage in spec.stages}
    stages = [
        replace(stage, replicas=own.replicas, autoscale=own.autoscale, service=own.service)
        for stage in earlier.stages
        for own in [now.get(stage.name, stage)]
    ]
    live = {field: getattr(spec, field) for field in _LIVE}
    return replace(earlier, stages=stages, network_policy=_policy(spec, earlier), **live)


def _policy(spec: PipelineSpec, earlier: PipelineSpec) -> bool | None:
    """One with an engine must state it."""
    return earlier.network_policy if spec.network_policy is None else spec.network_policy


def fingerprint(revision: Revision) -> str:
    """It is the same for revisions whose pods differ in nothing but their Secret."""
    image, _, unchecked = _agent_settings(revision)
    return digest([revision.hashes, image, unchecked])[:10]


def promotion(target: Revision, latest: Revision) -> str:
    """The mark by which `target`'s pods need no canary, until an edit after `latest` has others."""
    return f"{fingerprint(target)}-{latest.number}"


def is_promoted(mark: str, revisions: Sequence[Revision]) -> bool:
    wanted, _, number = mark.rpartition("-")
    later = [each for each in revisions if not number.isdecimal() or each.number > int(number)]
    return all(fingerprint(each) == wanted for each in [*later, revisions[-1]])


def revision_for(pipeline: Pipeline, world: World) -> Revision:
    """The revision to run: a new one if the manifest has changed, or else the latest.

    It is also the latest while an edit waits for a flush. Raises InvalidSpec.
    """
    last = world.revisions[-1] if world.revisions else None
    pipeline, old_defaults = _effective(pipeline, last, world)
    hashes = {stage.name: stage_hash(pipeline, stage) for stage in pipeline.spec.stages}
    default_image = _default_image(pipeline, hashes, last, world)
    wanted = Revision(
        number=last.number if last else 0,
        pipeline=pipeline,
        hashes=hashes,
        image=_image(pipeline, default_image, last, world),
        default_image=default_image,
        secret=world.secret,
        pod_set=last.pod_set if last else FIRST_SET,
        shared=last.shared if last else {},
        old_defaults=old_defaults,
    )
    if wanted == last:
        return wanted
    wanted = replace(wanted, number=wanted.number + 1)
    same_pods = (
        (last.hashes, _agent_settings(last)) == (hashes, _agent_settings(wanted))
        if last
        else not world.pods
    )
    return wanted if same_pods else _with_set(wanted, live_sets(world.revisions, world), world)


def obsolete(revisions: Sequence[Revision], older_sets: Sequence[PodSet]) -> list[Revision]:
    needed = {each.name for each in older_sets}
    latest = {fingerprint(revision): revision.number for revision in revisions}
    kept = sorted(latest.values())[-HISTORY:]
    return [
        revision
        for revision in revisions[:-HISTORY]
        if revision.pod_set not in needed and revision.number not in kept
    ]


def _effective(
    pipeline: Pipeline, last: Revision | None, world: World
) -> tuple[Pipeline, tuple[str, ...]]:
    """The pipeline without what no pod depends on, and its fields that hold an old default."""
    if last:
        old_defaults = tuple(field for field in pipeline.unstated if field in last.old_defaults)
    else:  # only a pipeline that was planned for, but has no revision, can be that old
        old_defaults = pipeline.unstated if world.previous.conditions or world.pods else ()
    spec = without_old_defaults(pipeline.spec, old_defaults, last.pipeline.spec if last else None)
    bare = dataclasses.replace(
        pipeline, spec=spec, generation=0, renewal="", unstated=(), promoted=""
    )
    return bare, old_defaults


def _default_image(
    pipeline: Pipeline, hashes: dict[str, str], last: Revision | None, world: World
) -> Image:
    """The chart's image as of the pipeline's creation, or of its last whole restart."""
    marks = {stage: pipeline.restarts.get(stage) for stage in hashes}
    whole = len(set(marks.values())) == 1 and all(marks.values())
    if last:
        restarted = all(last.pipeline.restarts.get(stage) != marks[stage] for stage in marks)
        if restarted and (undone := _last_with(marks, world.revisions)):
            return undone.default_image
        return world.image if whole and restarted else last.default_image
    restarted = all(hashes.get(pod.plan.stage) != pod.plan.stage_hash for pod in world.pods)
    return world.image if whole and restarted else _image_of_pods(world)


def _last_with(marks: dict[str, str | None], revisions: Sequence[Revision]) -> Revision | None:
    found = (r for r in revisions[::-1] if {s: r.pipeline.restarts.get(s) for s in marks} == marks)
    return next(found, None)


def _image_of_pods(world: World) -> Image:
    ready = [pod for pod in world.pods if pod.phase is Phase.READY and not pod.terminating]
    counts = Counter(pod.image for pod in ready or world.pods)
    return max(counts, key=counts.__getitem__, default=world.image)


def _image(pipeline: Pipeline, default: Image, last: Revision | None, world: World) -> Image:
    name = pipeline.spec.agent and pipeline.spec.agent.image
    if not name:
        return default
    before = last.image if last else default
    return before if before.name == name else Image(name, world.image.pull_policy)


def _agent_settings(revision: Revision) -> tuple[str, str, bool]:
    """The settings that all agents of a set share, and that no stage's hash covers."""
    unchecked = transport_of(revision.pipeline.spec).checksum is False
    return revision.image.name, revision.secret.fingerprint, unchecked


def _with_set(wanted: Revision, live: list[PodSet], world: World) -> Revision:
    """Choose the revision's set: a live one that it may join, or a new one."""
    previous, pipeline = world.previous, wanted.pipeline
    graph, integration = graph_of(pipeline, world), integration_of(pipeline.spec)
    edited = {
        each: _edited_stages(each, wanted)
        for each in sorted(live, key=lambda each: each.name != previous.serving_set)
        if _has_same_agents(each, wanted, world)
    }
    usable = [each for each in edited if each.name not in previous.retiring_sets]
    if pipeline.rollout.strategy == "Lockstep":
        usable = []

    def fits(pod_set: PodSet) -> bool:
        stage, *more = edited[pod_set]
        # Pods that have registered with a head serve only that one, and go with it.
        alone = not (more or graph.is_on_loop(stage) or stage == integration.head)
        is_shared = any(pod_set.shares(stage, other) for other in live)
        return alone and not (is_shared or pipeline.rollout.canary)

    def joining(pod_set: PodSet) -> Revision:
        return replace(wanted, pod_set=pod_set.name, shared=dict(pod_set.shared))

    if unchanged := next((each for each in edited if not edited[each]), None):
        return joining(unchanged)
    for pod_set in filter(fits, usable):
        if not any(must_wait(stage, pod_set, graph, world) for stage in edited[pod_set]):
            return joining(pod_set)
        if pod_set is live[0]:
            return pod_set.revisions[-1]

    # A shared entry offers to both sets, so each must be able to pause, which its agents report.
    # A framework's stages make no offers.
    can_share = bool(world.reports) and not (has_protocol_1_agents(world) or integration.field)
    if pipeline.rollout.canary and previous.all_replica_edges:  # such a request has one revision
        can_share = False
    entries = graph.shareable_entries if can_share else set()
    donors = (s for s in usable if edited[s].isdisjoint(entries) and _has_same_engines(s, wanted))
    donor = next(donors, None)
    return replace(
        wanted,
        pod_set=digest([wanted.number, wanted.hashes, _agent_settings(wanted)])[:8],
        shared={stage: donor.label(stage) for stage in sorted(entries)} if donor else {},
    )


def _edited_stages(pod_set: PodSet, wanted: Revision) -> set[str]:
    """The stages that differ from the set's latest revision, or from a pod that still runs."""
    latest = pod_set.revisions[-1].hashes if pod_set.revisions else wanted.hashes
    running = {(pod.plan.stage, pod.plan.stage_hash) for pod in pod_set.pods if pod.running}
    differing = (latest.items() ^ wanted.hashes.items()) | (running - wanted.hashes.items())
    return {stage for stage, _ in differing}


def _has_same_agents(pod_set: PodSet, wanted: Revision, world: World) -> bool:
    if pod_set.revisions:
        return _agent_settings(pod_set.revisions[-1]) == _agent_settings(wanted)
    secrets = {pod.plan.secret for pod in pod_set.pods if pod.running}
    same_image = _image_of_pods(world).name == wanted.image.name
    return same_image and secrets <= {wanted.secret.fingerprint}


def _has_same_engines(pod_set: PodSet, wanted: Revision) -> bool:
    def engines(revision: Revision) -> set[tuple[str, str]]:
        edges = revision.pipeline.spec.edges
        return {(str(edge), edge.engine) for edge in edges if edge.engine != "Stream"}

    return bool(pod_set.revisions) and engines(pod_set.revisions[-1]) == engines(wanted)
