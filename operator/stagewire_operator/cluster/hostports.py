"""The host ports that all pipelines hold, so that no two pods with hostNetwork share one.

Pods' annotations are the record. But passes over different pipelines run side by side, so what one
has planned is also noted here, until every listing that could lack it has ended.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence

from stagewire_operator.api import HOST_NETWORK_LABEL
from stagewire_operator.cluster.kube import POD, Namespace
from stagewire_operator.cluster.observe import plan_of
from stagewire_operator.plan.world import PodPlan


class HostPorts:
    def __init__(self, namespaces: Sequence[Namespace]) -> None:
        self._namespaces = namespaces
        self._promised: set[int] = set()
        self._lookers: dict[object, set[int]] = {}

    async def busy(self) -> set[int]:
        """Plan and `promise` with no await in between."""
        busy = self._lookers[looker := object()] = set(self._promised)
        try:
            listings = await asyncio.gather(
                *(
                    api.listing(POD, metadata_only=True, labelSelector=HOST_NETWORK_LABEL)
                    for api in self._namespaces
                )
            )
        finally:
            del self._lookers[looker]
        plans = (plan_of(pod) for listing in listings for pod in listing["items"] or ())
        return busy | _ports(filter(None, plans))

    @contextlib.contextmanager
    def promise(self, pods: Iterable[PodPlan]) -> Iterator[None]:
        """For as long as they are being created."""
        ports = _ports(pods)
        for busy in (self._promised, *self._lookers.values()):
            busy |= ports
        try:
            yield
        finally:
            self._promised -= ports


def _ports(pods: Iterable[PodPlan]) -> set[int]:
    return {port for pod in pods if pod.host_network for _, port in pod.all_ports}
