"""Sets: the pods that serve requests together.

No edge joins two sets, so a request stays in the one that first took it. Each revision names its
set, and each pod carries that name as a label. A set may also use another's entry stages, whose
pods then belong to both and keep the label that they have.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from stagewire_operator.plan.graph import Pair
from stagewire_operator.plan.replicas import Replica, replicas_by_stage
from stagewire_operator.plan.world import Phase, Pod, Revision, World


@dataclass(frozen=True, eq=False)
class PodSet:
    name: str
    shared: Mapping[str, str]  # by stage, the label of pods that were made for another set
    revisions: Sequence[Revision]  # oldest first; none for pods that are older than the history
    replicas: Mapping[str, list[Replica]]  # by stage

    @cached_property
    def pods(self) -> list[Pod]:
        return [pod for stage in self.replicas.values() for each in stage for pod in each.pods]

    @cached_property
    def stages(self) -> set[str]:
        return {*(self.revisions[-1].hashes if self.revisions else ()), *self.replicas}

    @cached_property
    def edges(self) -> set[Pair]:
        """The edges that its pods were built with."""
        return {
            (pod.plan.stage, end.stage) if end.role == "sender" else (end.stage, pod.plan.stage)
            for pod in self.pods
            for end in pod.plan.ends
        }

    @property
    def first_revision(self) -> int:
        """The number of the earliest that is known."""
        own = (pod.plan.revision_number for pod in self.pods if pod.plan.pod_set == self.name)
        return min([*own, *(each.number for each in self.revisions)], default=0)

    def label(self, stage: str) -> str:
        return self.shared.get(stage, self.name)

    def shares(self, stage: str, other: "PodSet") -> bool:
        return other is not self and other.label(stage) == self.label(stage)

    def live(self, stage: str) -> list[Replica]:
        return [each for each in self.replicas.get(stage, ()) if not each.stopping]

    def ready(self, stage: str) -> int:
        """How many of the stage's replicas serve, or have done their work."""
        served = Phase.READY, Phase.COMPLETED
        return len({each.number for each in self.live(stage) if each.phase in served})

    @cached_property
    def proven_revision(self) -> Revision | None:
        """The revision for an old set's replacement pods: the latest that most ready pods run."""

        def matches(revision: Revision) -> int:
            ready = (pod.plan for pod in self.pods if pod.phase is Phase.READY)
            return sum(revision.hashes.get(plan.stage) == plan.stage_hash for plan in ready)

        return max(reversed(self.revisions), key=matches, default=None)


def live_sets(revisions: Sequence[Revision], world: World) -> list[PodSet]:
    """The latest revision's set, the one that serves, and then each other one that has pods."""
    by_set: dict[str, list[Revision]] = defaultdict(list)
    for revision in revisions:
        by_set[revision.pod_set].append(revision)
    unclaimed = {(pod.plan.stage, pod.plan.pod_set) for pod in world.pods}
    newest_first = [pod.plan.pod_set for pod in sorted(world.pods, key=lambda pod: -pod.created)]
    if not revisions and len(unclaimed) == len(dict(unclaimed)) > 0:  # they fit in one set
        shared = {stage: label for stage, label in unclaimed if label != newest_first[0]}
        return [_gather(newest_first[0], shared, [], replicas_by_stage(world))]

    names = [revision.pod_set for revision in reversed(revisions)]
    always = [*names[:1], *(by_set.keys() & {world.previous.serving_set})]
    found, replicas = [], replicas_by_stage(world)
    for name in dict.fromkeys([*always, *names, *newest_first]):
        shared = by_set[name][-1].shared if by_set[name] else {}
        members = {(stage, label) for stage, label in unclaimed if label == shared.get(stage, name)}
        has_own = any(label == name for _, label in members)
        if name in always or has_own or (members and name in world.previous.retiring_sets):
            found.append(_gather(name, shared, by_set[name], replicas))
            unclaimed -= members
    return found


def _gather(
    name: str,
    shared: Mapping[str, str],
    revisions: Sequence[Revision],
    replicas: Mapping[str, list[Replica]],
) -> PodSet:
    members = {
        stage: [each for each in found if each.plan.pod_set == shared.get(stage, name)]
        for stage, found in replicas.items()
    }
    return PodSet(name, shared, revisions, {stage: own for stage, own in members.items() if own})
