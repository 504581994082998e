"""Telling each Caller where its requests can be, and when one may have been lost.

A roster names the pods that answer the operator. Any change to it, even one to its checksum alone,
makes the Caller look for its requests.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from stagewire.protocol.control import Report, Roster, Routes
from stagewire_operator.plan.world import Pod


def with_rosters(
    routes: Mapping[str, Routes], sets: Iterable[Sequence[Pod]], reports: Mapping[str, Report]
) -> dict[str, Routes]:
    """Only a pod that has run a Caller gets one. A pod in several `sets` has the pods of each."""
    result = dict(routes)
    for members in sets:
        pods = [pod for pod in members if pod.uid in routes and pod.uid in reports]
        callers = [pod for pod in pods if reports[pod.uid].results_from]
        for stage in {pod.plan.stage for pod in callers}:
            roster = _roster(stage, pods, reports)
            for uid in (pod.uid for pod in callers if pod.plan.stage == stage):
                result[uid] = replace(result[uid], roster=_union(result[uid].roster, roster))
    return result


def _roster(stage: str, pods: Sequence[Pod], reports: Mapping[str, Report]) -> Roster:
    edges = {frozenset((pod.plan.stage, end.stage)) for pod in pods for end in pod.plan.ends}
    reached, ahead = set[str](), {stage}
    while ahead:
        reached |= ahead
        ahead = {each for edge in edges if edge & ahead for each in edge} - reached
    found = [pod for pod in pods if pod.plan.stage in reached]
    checksum = sum(zlib.crc32(_state(pod, reports[pod.uid]).encode()) for pod in found)
    return Roster(tuple(sorted(pod.uid for pod in found if pod.plan.stage != stage)), 1 + checksum)


def _state(pod: Pod, report: Report) -> str:
    links = sum(map(len, (*report.senders.values(), *report.receivers.values())))
    return f"{pod.uid} {pod.restarts} {links} {report.asking_since}"


def _union(first: Roster, second: Roster) -> Roster:
    if not first.checksum:
        return second
    return Roster(tuple(sorted({*first.pods, *second.pods})), first.checksum + second.checksum)
