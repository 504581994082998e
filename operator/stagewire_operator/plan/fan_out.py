"""Telling senders whom a request for all of a stage's replicas is for.

It goes to each desired replica number of one revision. That is the latest revision once every one
of its replicas is ready, and until then the revision that has the most.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from stagewire.protocol.control import Routes
from stagewire.protocol.local import Replicas
from stagewire_operator.plan.world import Phase, Pod


def asked_replicas(stage: str, count: int, latest: str, pods: Iterable[Pod]) -> Replicas:
    """`pods` are those of the stage in one set, and `latest` is that set's revision of it."""
    ready: dict[str, set[int]] = defaultdict(set)
    pods = [pod for pod in pods if pod.running and not pod.terminating and pod.plan.replica < count]
    lacking = {pod.plan.replica_id for pod in pods if pod.phase is not Phase.READY}
    for pod in sorted(pods, key=lambda pod: pod.plan.revision_number):
        numbers = ready[pod.plan.revision]
        if pod.plan.replica_id not in lacking:
            numbers.add(pod.plan.replica)
    if len(ready.get(latest, ())) == count or not ready:
        return Replicas(stage, count, latest)
    return Replicas(stage, count, max(ready, key=lambda revision: len(ready[revision])))


def with_replicas(
    routes: Mapping[str, Routes],
    takers: Iterable[Pod],
    sets: Iterable[tuple[Sequence[Pod], Sequence[Replicas]]],
) -> dict[str, Routes]:
    """A pod that is in several `sets` asks the replicas of the first."""
    by_uid = {pod.uid: pod.plan for pod in takers}

    @cache
    def numbered(receivers: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
        plans = [by_uid.get(uid) for uid in receivers]
        return {
            name: tuple(p.replica if p and p.revision == name else -1 for p in plans)
            for name in sorted({plan.revision for plan in plans if plan})
        }

    result: dict[str, Routes] = {}
    for pods, asked in sets:
        for uid in (pod.uid for pod in pods if pod.uid in routes and pod.uid not in result):
            own = routes[uid]
            result[uid] = replace(
                own,
                outbound={
                    stage: replace(each, numbers=numbered(each.receivers))
                    for stage, each in own.outbound.items()
                },
                replicas=tuple(
                    r for r in asked if r.stage in own.outbound or r.stage in own.inbound
                ),
            )
    return dict(routes) | result
