"""The unplaced gangs of all pipelines, which take turns at the default scheduler.

They are listed once. From then on each pass records its own pipeline's, from the pods that it reads
anyway, and the pipeline whose turn has come is woken. So a turn costs the same however many wait.

A pipeline keeps its turn only while its passes carry out its gang's steps, whatever may stop them.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from weakref import WeakValueDictionary

from stagewire_operator.api import PIPELINE_LABEL, UNPLACED_LABEL
from stagewire_operator.cluster.kinds import POD, Key, Object
from stagewire_operator.cluster.kube import ApiError, Namespace
from stagewire_operator.cluster.observe import observe
from stagewire_operator.plan.gangs import turn_of, unplaced_gangs
from stagewire_operator.plan.world import Turn

_STALL_SECONDS = 30.0  # longer than a few retries of a pass


class Turns:
    def __init__(self, namespaces: Sequence[Namespace], wake: Callable[[Key], None]) -> None:
        self._unlisted, self._wake = list(namespaces), wake
        self._listing = asyncio.Lock()
        self._creating = WeakValueDictionary[str, asyncio.Lock]()
        self._turns: dict[Key, Turn] = {}  # each pipeline's first
        self._deadlines: dict[Key, float] = {}  # after which a pipeline's turn no longer counts
        self._opening: set[Key] = set()  # whose turns count meanwhile, whatever their deadlines

    async def load(self) -> None:
        """Learn what an earlier leader left. A pass calls this before it reads its pods."""
        async with self._listing:
            while self._unlisted:
                by_pipeline = defaultdict(list)
                for pod in await _unplaced_pods(self._unlisted[-1]):
                    metadata = pod["metadata"]
                    key = Key(metadata["namespace"], metadata["labels"][PIPELINE_LABEL])
                    by_pipeline[key].append(pod)
                self._unlisted.pop()
                for key, pods in by_pipeline.items():
                    self.record(key, pods)
                    self._wake(key)  # its pods may be gone before a watch has seen them

    def record(self, key: Key, found: Iterable[Object]) -> None:
        """`found` has the pipeline's pods."""
        unplaced = (pod for pod in found if UNPLACED_LABEL in pod["metadata"]["labels"])
        pods = filter(None, (observe(pod, time.time()) for pod in unplaced))
        before = self._turns.pop(key, None)
        if turn := min(filter(None, map(turn_of, unplaced_gangs(pods))), default=None):
            self._turns[key] = turn
        else:
            self._deadlines.pop(key, None)
        if before and before != turn:
            self._wake_first()

    def expect_progress(self, key: Key) -> None:
        """A pass begins. Unless it or a retry soon calls `progressed`, other gangs go ahead."""
        if key in self._turns:
            self._deadlines.setdefault(key, time.monotonic() + _STALL_SECONDS)

    def progressed(self, key: Key) -> None:
        """A pass has carried out all its gang's steps. Only waiting wins back no lost turn."""
        if key in self._deadlines and not (self._turns[key].is_waiting and self._has_lapsed(key)):
            del self._deadlines[key]

    def withdraw(self, key: Key) -> None:
        """A gang that has been given up holds up no other, even if its pods may not be deleted."""
        if key in self._turns and not self._has_lapsed(key):
            self._deadlines[key] = 0.0
            self._wake_first()

    def of_others(self, key: Key) -> list[Turn]:
        """The caller must then plan, and enter `opening` to open a gang, without awaiting."""
        return [self._turns[other] for other in self._competing() - {key}]

    @contextlib.contextmanager
    def opening(self, key: Key) -> Iterator[None]:
        """The pipeline's gang is being let through."""
        self._turns[key] = self._turns[key]._replace(is_waiting=False)
        self._opening.add(key)
        try:
            yield
        finally:
            self._opening.remove(key)

    def creating(self, namespace: str) -> asyncio.Lock:
        """Held while a gang is created, so that two never take half of a quota each."""
        return self._creating.setdefault(namespace, asyncio.Lock())

    def _competing(self) -> set[Key]:
        lapsed = set(filter(self._has_lapsed, self._deadlines))
        return self._turns.keys() - (lapsed - self._opening)

    def _has_lapsed(self, key: Key) -> bool:
        return key in self._deadlines and self._deadlines[key] <= time.monotonic()

    def _wake_first(self) -> None:
        if keys := self._competing():
            self._wake(min(keys, key=self._turns.__getitem__))


async def _unplaced_pods(api: Namespace) -> list[Object]:
    try:
        return await api.find(POD, labelSelector=f"{PIPELINE_LABEL},{UNPLACED_LABEL}")
    except ApiError as error:
        if not error.is_refusal:
            raise
        return []  # as when the namespace has been deleted, and our Role with it
