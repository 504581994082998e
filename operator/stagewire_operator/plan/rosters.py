"""Telling each Caller where its requests can be, and when one may have been lost.

A roster names the pods that answer the operator. Any change to it, even one to its checksum alone,
makes the Caller look for its requests. The operator also passes on the cancellations by id that
have found no way from one replica of a calling stage to another.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from stagewire.protocol.control import Report, Roster, Routes
from stagewire_operator.plan.world import Pod


def with_rosters(
    routes: Mapping[str, Routes], sets: Iterable[Sequence[Pod]], reports: Mapping[str, Report]
) -> dict[str, Routes]:
    """Only a pod that has run a Caller gets one. A pod in several `sets` has the pods of each."""
    result, replicas = dict(routes), defaultdict[str, set[str]](set)
    all_callers: dict[str, str] = {}  # by UID, the stage
    for members in sets:
        pods = [pod for pod in members if pod.uid in routes and pod.uid in reports]
        callers = [pod for pod in pods if reports[pod.uid].results_from]
        for pod in callers:
            all_callers[pod.uid] = pod.plan.stage
            replicas[pod.plan.stage].add(pod.uid)
        for stage in {pod.plan.stage for pod in callers}:
            roster = _roster(stage, pods, reports, routes)
            for uid in (pod.uid for pod in callers if pod.plan.stage == stage):
                result[uid] = replace(result[uid], roster=_union(result[uid].roster, roster))
    listed = {stage: tuple(sorted(uids)) for stage, uids in replicas.items()}
    cancels = [each for uid in all_callers for each in reports[uid].cancels]
    for uid, stage in all_callers.items():
        roster = replace(result[uid].roster, replicas=listed[stage])
        own = tuple(replace(each, pods=()) for each in cancels if uid in each.pods)
        result[uid] = replace(result[uid], roster=roster, cancels=own)
    return result


def _roster(
    stage: str, pods: Sequence[Pod], reports: Mapping[str, Report], routes: Mapping[str, Routes]
) -> Roster:
    edges = {frozenset((pod.plan.stage, end.stage)) for pod in pods for end in pod.plan.ends}
    reached, ahead = set[str](), {stage}
    while ahead:
        reached |= ahead
        ahead = {each for edge in edges if edge & ahead for each in edge} - reached
    found = [pod for pod in pods if pod.plan.stage in reached]
    states = (_state(pod, reports[pod.uid], routes[pod.uid]) for pod in found)
    checksum = sum(zlib.crc32(state.encode()) for state in states)
    return Roster(tuple(sorted(pod.uid for pod in found if pod.plan.stage != stage)), 1 + checksum)


def _state(pod: Pod, report: Report, routes: Routes) -> str:
    """A sender drops its copies of a request for replicas that are no longer asked."""
    asked = [
        (each, *routes.outbound[each.stage].numbers)
        for each in routes.replicas
        if each.stage in report.asks_all and each.stage in routes.outbound
    ]
    links = sum(map(len, (*report.senders.values(), *report.receivers.values())))
    return f"{pod.uid} {pod.restarts} {links} {report.asking_since} {asked}"


def _union(first: Roster, second: Roster) -> Roster:
    if not first.checksum:
        return second
    return Roster(tuple(sorted({*first.pods, *second.pods})), first.checksum + second.checksum)
