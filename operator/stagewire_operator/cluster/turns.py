"""The unplaced gangs of all pipelines, which take turns at the default scheduler."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from stagewire_operator.api import UNPLACED_LABEL
from stagewire_operator.cluster.children import pipeline_uid
from stagewire_operator.cluster.kinds import POD
from stagewire_operator.cluster.kube import Namespace
from stagewire_operator.cluster.observe import observe
from stagewire_operator.plan.gangs import turn_of, unplaced_gangs
from stagewire_operator.plan.world import Pod, Turn


class Turns:
    def __init__(self, namespaces: Sequence[Namespace]) -> None:
        self._namespaces = namespaces
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def of_others(self, pipeline: str) -> AsyncIterator[list[Turn]]:
        """Until the block ends, no other pipeline creates a gang or lets one through."""
        async with self._lock:
            by_pipeline: dict[str, list[Pod]] = {}
            for api in self._namespaces:
                for found in await api.find(POD, labelSelector=UNPLACED_LABEL):
                    if (uid := pipeline_uid(found)) != pipeline and (
                        pod := observe(found, time.time())
                    ):
                        by_pipeline.setdefault(uid, []).append(pod)
            gangs = (gang for pods in by_pipeline.values() for gang in unplaced_gangs(pods))
            yield list(filter(None, map(turn_of, gangs)))
