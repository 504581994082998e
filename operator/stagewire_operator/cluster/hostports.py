"""The host ports that all pipelines hold, so that no two pods with hostNetwork share one.

Pods' annotations are the record. But passes over different pipelines run concurrently, so the ports
of pods that are being created are reserved here, until every listing that could miss them is over.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence

from stagewire_operator.api import HOST_NETWORK_LABEL
from stagewire_operator.cluster.kinds import POD
from stagewire_operator.cluster.kube import Namespace
from stagewire_operator.cluster.observe import plan_of
from stagewire_operator.plan.world import PodPlan


class HostPorts:
    def __init__(self, namespaces: Sequence[Namespace]) -> None:
        self._namespaces = namespaces
        self._reserved: set[int] = set()
        self._listings: dict[object, set[int]] = {}  # for each `busy` in progress, its ports

    async def busy(self) -> set[int]:
        """The ports in use. The caller must then plan and `reserve` without awaiting."""
        busy = self._listings[token := object()] = set(self._reserved)
        try:
            listings = await asyncio.gather(
                *(
                    api.listing(POD, metadata_only=True, labelSelector=HOST_NETWORK_LABEL)
                    for api in self._namespaces
                )
            )
        finally:
            del self._listings[token]
        plans = (plan_of(pod) for listing in listings for pod in listing["items"] or ())
        return busy | _ports(filter(None, plans))

    @contextlib.contextmanager
    def reserve(self, pods: Iterable[PodPlan]) -> Iterator[None]:
        """Count these pods' ports as busy while the pods are being created."""
        ports = _ports(pods)
        for busy in (self._reserved, *self._listings.values()):
            busy |= ports
        try:
            yield
        finally:
            self._reserved -= ports


def _ports(pods: Iterable[PodPlan]) -> set[int]:
    return {port for pod in pods if pod.host_network for _, port in pod.all_ports}
