"""A pipeline's revisions, as ControllerRevisions."""

import msgspec

from stagewire_operator.cluster import builders, children
from stagewire_operator.cluster.kinds import REVISION, Object
from stagewire_operator.cluster.reads import Reader
from stagewire_operator.plan.planner import Plan
from stagewire_operator.plan.world import Revision


class History:
    def __init__(self, reader: Reader, resource: Object) -> None:
        self._reader = reader
        self._resource = resource
        self._stored: dict[int, Object] = {}  # by number

    async def read(self) -> list[Revision]:
        """The stored revisions, oldest first."""
        uid, found = self._resource["metadata"]["uid"], await self._reader.children(REVISION)
        self._stored = {
            each["revision"]: each for each in found if children.pipeline_uid(each) == uid
        }
        return [msgspec.convert(self._stored[n]["data"], Revision) for n in sorted(self._stored)]

    async def write(self, plan: Plan) -> None:
        """Store the plan's revision and delete obsolete ones.

        A revision is named by its number, so the server refuses one planned from a stale list.
        """
        api = self._reader.api
        if plan.revision.number not in self._stored:
            self._reader.invalidate(REVISION)
            # `data` is immutable, byte for byte. Unless it is normalized, every patch of the owners
            # is refused, and `kubectl delete --cascade=orphan` never ends.
            body = builders.build_revision(self._resource, plan.revision)
            await api.create_normalized(REVISION, body)
        for revision in plan.obsolete:
            self._reader.invalidate(REVISION)
            metadata = self._stored[revision.number]["metadata"]
            await api.delete(REVISION, metadata["name"], metadata["uid"])
