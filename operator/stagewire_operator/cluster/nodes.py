"""The zone and the rack of each pod's node."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from stagewire_operator.api.scheduling import Topology
from stagewire_operator.cluster.kinds import NODE
from stagewire_operator.cluster.kube import ApiError, Namespace
from stagewire_operator.plan.world import Pod

log = logging.getLogger(__name__)

_KEPT_SECONDS = 60.0


class Nodes:
    def __init__(self, api: Namespace) -> None:
        self._api = api
        self._labels: dict[str, dict[str, str]] = {}  # by node
        self._read_at = -_KEPT_SECONDS
        self._absent: set[str] = set()  # from that list
        self._lock = asyncio.Lock()
        self._is_refused = False

    async def locate(self, pods: Sequence[Pod], topology: Topology) -> list[Pod]:
        """Nodes that cannot be read have no zone, and so all count as near."""
        names = {pod.node for pod in pods if pod.node}
        async with self._lock:
            is_old = time.monotonic() > self._read_at + _KEPT_SECONDS
            if names and (is_old or names - self._labels.keys() - self._absent):
                await self._read()
                self._absent = (set() if is_old else self._absent) | names - self._labels.keys()

        def located(pod: Pod) -> Pod:
            labels = self._labels.get(pod.node, {})
            zone, rack = labels.get(topology.zone, ""), labels.get(topology.rack, "")
            return replace(pod, zone=zone, rack=rack) if zone or rack else pod

        return list(map(located, pods))

    async def _read(self) -> None:
        self._read_at = time.monotonic()
        try:
            listing = await self._api.listing(NODE, metadata_only=True, resourceVersion="0")
        except ApiError as error:
            if not self._is_refused:
                log.warning("offers may cross zones, as the nodes cannot be listed: %s", error)
            self._is_refused = error.is_refusal
        else:
            nodes = (node["metadata"] for node in listing["items"] or ())
            self._labels = {node["name"]: node.get("labels", {}) for node in nodes}
