"""What a worker knows of joins: those that it is collecting, and those that have gone on."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from stagewire.protocol.notices import JoinedElsewhere, LateWork
from stagewire.stage.serving.job import Job
from stagewire.stage.serving.joining import Join

_MOST_REMEMBERED = 16384  # requests
_MOST_EACH = 64  # joins of one request


class Joins:
    """All of it runs on the progress thread."""

    def __init__(self) -> None:
        self._collecting: dict[tuple[str, int], list[Join]] = {}  # that any input can start
        self._late: OrderedDict[Hashable, list[LateWork]] = OrderedDict()  # by request

    def arrived(self, job: Job) -> bool:
        """False if another job of its request has taken its input."""
        for notice in self._late.get(_identity(job), ()) if self._late else ():
            job.heed(notice)
        if (join := job.inputs.join) and join.starts_anywhere and job.is_open:
            others = self._collecting.setdefault((job.origin.id, job.origin.token), [])
            if any(other.take(job.inputs.first) for other in others):
                return False
            others.append(join)
            join.namesakes = others
        return True

    def prepared(self, job: Job) -> None:
        """Or it has ended."""
        if others := self._collecting.get(key := (job.origin.id, job.origin.token)):
            for join in [
                each for each in others if each is job.inputs.join or not each.is_collecting
            ]:
                others.remove(join)
                join.namesakes = ()
            if not others:
                del self._collecting[key]

    def give_way(self, notice: JoinedElsewhere) -> None:
        for join in self._collecting.get((notice.key, notice.request), ()):
            join.give_way()

    def went_on(self, notice: LateWork, own: Job | None = None) -> None:
        """Remember it, for what comes later. A plain offer has no token, so it needs its job."""
        if identity := _identity(own) if own else notice.request:
            known = self._late.setdefault(identity, [])
            known[:] = [*(each for each in known if each != notice), notice][-_MOST_EACH:]
        if len(self._late) > _MOST_REMEMBERED:
            self._late.popitem(last=False)


def _identity(job: Job) -> Hashable:
    return job.origin.token or job.origin.forks
