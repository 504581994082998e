"""What a router is told of its servers, and when a stopping server is no longer in use.

A router calls only the ready pods of its own set, so it pairs no two revisions.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from stagewire.protocol.control import Report, Routes
from stagewire.protocol.local import Server
from stagewire_operator.integrations.base import API_PORT
from stagewire_operator.plan.sets import PodSet
from stagewire_operator.plan.world import Phase, Pod


def with_servers(
    routes: Mapping[str, Routes], sets: Iterable[PodSet], reports: Mapping[str, Report]
) -> dict[str, Routes]:
    result = dict(routes)
    for pod_set in sets:
        running = sorted((pod for pod in pod_set.pods if pod.running), key=lambda pod: pod.uid)
        routers = [pod for pod in running if pod.plan.calls]
        for router in routers:
            servers = (
                Server(pod.uid, pod.plan.stage, pod.host, pod.plan.ports[API_PORT])
                for pod in running
                if pod.plan.is_server and pod.phase is Phase.READY and not pod.terminating
            )
            result[router.uid] = replace(result[router.uid], servers=tuple(servers))
        for pod in running:
            if pod.plan.is_server:
                is_used = any(_may_call(each, pod, reports.get(each.uid)) for each in routers)
                result[pod.uid] = replace(result[pod.uid], in_use=is_used or not pod.terminating)
    return result


def _may_call(router: Pod, server: Pod, report: Report | None) -> bool:
    if report is None or report.using is None:
        return router.phase is Phase.READY and not router.terminating
    listed = report.assignment.routes.servers if report.assignment else ()
    return server.uid in report.using or any(each.uid == server.uid for each in listed)
