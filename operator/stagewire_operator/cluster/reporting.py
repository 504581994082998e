"""Writing status and events, and only when they have changed."""

import logging
import time
from collections.abc import Iterable

import msgspec

from stagewire_operator.api.status import PipelineStatus
from stagewire_operator.cluster.builders import build_event
from stagewire_operator.cluster.kinds import EVENT, PIPELINE, Object
from stagewire_operator.cluster.kube import ApiError, Namespace
from stagewire_operator.plan.events import Event, status_events
from stagewire_operator.plan.status import blocked
from stagewire_operator.plan.world import Problem

log = logging.getLogger(__name__)


def status_of(resource: Object) -> PipelineStatus:
    try:
        return msgspec.convert(resource.get("status", {}), PipelineStatus)
    except msgspec.ValidationError:
        return PipelineStatus()


async def report(api: Namespace, resource: Object, status: PipelineStatus) -> None:
    previous = status_of(resource)
    if status != previous:
        await api.update(PIPELINE, resource, {"/status": msgspec.to_builtins(status)})
        await emit(api, resource, status_events(previous, status))


async def report_blocked(api: Namespace, resource: Object, problem: Problem) -> None:
    generation = resource["metadata"]["generation"]
    await report(api, resource, blocked(problem, generation, status_of(resource), time.time()))


async def emit(api: Namespace, resource: Object, events: Iterable[Event]) -> None:
    name = f"{api.name}/{resource['metadata']['name']}"
    for event in events:
        log.info("%s: %s: %s", name, event.reason, event.message)
        try:
            await api.create(EVENT, build_event(resource, event, time.time()))
        except ApiError as error:  # the log has it, and the work matters more
            log.warning("%s: cannot record an event: %s", name, error)
