"""A pipeline whose stages are threads of this process."""

import asyncio
import contextlib
import itertools
import math
import tempfile
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from stagewire.errors import UnknownEdge
from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.control import Outbound, Roster, Routes, Sender
from stagewire.protocol.local import EdgeRoles, Edges, Replicas
from stagewire.stage.calling.caller import Caller
from stagewire.stage.calling.calls import Call
from stagewire.stage.serving.config import Handler
from stagewire.stage.serving.stage import Stage
from stagewire.testing.pods import Link, Pod
from stagewire.units import MiB
from stagewire.wire import Wire, connect

T = TypeVar("T")

DEFAULT_DEADLINE = 30.0
_TICK_SECONDS = 0.25
_STOP_SECONDS = 5.0
_TTL = 300.0


def call(handler: Handler, payload: Any = None, **options: Any) -> Any:
    """The value with which `handler` answers one request; merged, if it yields.

    `options` are those of `Caller.submit`, and `batch_size`.
    """
    with Pipeline("caller handler caller") as pipeline:
        pipeline.serve("handler", handler, batch_size=options.pop("batch_size", None))
        return pipeline.submit(payload, **options).result().value


class Pipeline:
    """Each path, such as "front a b front", names stages that have an edge from one to the next.

    Each stage has one replica, unless `replicas` gives it more. Each edge has `budget` bytes.
    """

    def __init__(
        self, *paths: str, budget: int = 16 * MiB, replicas: Mapping[str, int] | None = None
    ) -> None:
        pairs = (pair for path in paths for pair in itertools.pairwise(path.split()))
        self._edges = tuple(dict.fromkeys(pairs))
        if not self._edges or any(sender == receiver for sender, receiver in self._edges):
            raise ValueError(
                f'a path names different stages in turn, as "front a front"; got {paths}'
            )
        self._counts = dict.fromkeys(itertools.chain(*self._edges), 1)
        if not all(name in self._counts and count > 0 for name, count in (replicas or {}).items()):
            raise ValueError(f"replicas gives 1 or more to stages of the paths; got {replicas}")
        self._counts |= replicas or {}
        self._budget = budget
        self._copied: Edges = ()  # as last assigned
        self._pods: dict[str, list[Pod]] = {}
        self._wires: dict[Pod, Wire] = {}
        self._workers: dict[Stage, Future[None]] = {}
        self._caller: Caller | None = None
        self._loop = asyncio.SelectorEventLoop()
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stagewire-")))
            (thread := threading.Thread(target=self._loop.run_forever, daemon=True)).start()
            stack.callback(self._loop.close)
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            stack.callback(lambda: self._on_loop(self._close_pods()))
            self._on_loop(self._start_pods(folder))
            self._cleanup = stack.pop_all()

    def wire(self, stage: str, replica: int = 0) -> Wire:
        """That stage's, for a Caller of your own, or for `put` and `get`."""
        if stage not in self._pods:
            raise UnknownEdge(f"there is no stage {stage!r}; the paths name {list(self._pods)}")
        if replica not in range(count := self._counts[stage]):
            raise ValueError(f"stage {stage} has the replicas 0 to {count - 1}, and no {replica!r}")
        if (pod := self._pods[stage][replica]) not in self._wires:
            self._wires[pod] = self._cleanup.enter_context(connect(socket=pod.socket))
        return self._wires[pod]

    def serve(
        self, stage: str, handler: Handler, *, replica: int | None = None, **options: Any
    ) -> None:
        """Run a Stage in each replica, or in one, with these options until the pipeline closes."""
        for number in range(self._counts.get(stage, 1)) if replica is None else [replica]:
            wire = self.wire(stage, number)
            worker = Stage(handler, wire=wire, **{"hang_timeout": math.inf, **options})
            ended = self._workers[worker] = Future[None]()
            threading.Thread(target=_run, args=(worker, ended), daemon=True).start()

    def submit(self, payload: Any = None, **options: Any) -> Call:
        """As `Caller.submit`, from the first stage of the first path. `timeout` defaults to 30."""
        self._caller = self._caller or Caller(wire=self.wire(self._edges[0][0]))
        return self._caller.submit(payload, **{"timeout": DEFAULT_DEADLINE, **options})

    def close(self) -> None:
        """Cancels the requests in progress. Raises what has ended a Stage, if anything has."""
        with self._cleanup:
            if self._caller:
                self._caller.close(0)
            workers, self._workers, self._caller = self._workers, {}, None
            for worker in workers:
                worker.stop()
            for ended in wait(workers.values(), _STOP_SECONDS).done:
                ended.result()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start_pods(self, folder: Path) -> None:
        for index, (stage, count) in enumerate(self._counts.items()):
            ends = (
                *(EdgeEnd("sender", to, self._budget, 1) for by, to in self._edges if by == stage),
                *(
                    EdgeEnd("receiver", by, self._budget, 1)
                    for by, to in self._edges
                    if to == stage
                ),
            )
            self._pods[stage] = []
            for number in range(count):
                pod = Pod(stage, ends, folder / f"{index}-{number}", self._assign_soon)
                await pod.listen()
                self._pods[stage].append(pod)
        self._assign()
        for sender, receiver in self._edges:
            for pair in itertools.product(self._pods[sender], self._pods[receiver]):
                Link(*pair)
        self._tick()

    async def _close_pods(self) -> None:
        for pod in itertools.chain(*self._pods.values()):
            pod.close()
        await asyncio.sleep(0)  # for their sockets to close

    def _assign_soon(self) -> None:
        self._loop.call_soon(self._assign)

    def _assign(self) -> None:
        """What the operator would."""
        pods, edges = self._pods, self._edges

        def read_by(kind: str) -> Edges:
            return tuple(
                (by, to)
                for by, to in edges
                if any(by in getattr(p.programs, kind) for p in pods[to])
            )

        served = read_by("requests_from")
        results = tuple(edge for edge in read_by("results_from") if edge not in served)
        joins, quorums = read_by("joins_from"), read_by("quorums_from")
        self._copied = self._copied_edges()
        roles = EdgeRoles(served, results, joins, quorums, self._copied)
        largest = EdgeEnd("sender", "", self._budget, 1).capacity
        uids = {stage: tuple(pod.uid for pod in pods[stage]) for stage in pods}
        for stage in pods:
            routes = Routes(
                {
                    by: tuple(Sender(uid, by, "", 0, largest) for uid in uids[by])
                    for by, to in edges
                    if to == stage
                },
                {
                    to: Outbound(_TTL, uids[to], numbers={"": tuple(range(len(uids[to])))})
                    for by, to in edges
                    if by == stage
                },
                tuple(sorted(edges)),
                roles=roles,
                roster=Roster(replicas=uids[stage]),
                replicas=tuple(Replicas(name, count, "") for name, count in self._counts.items()),
            )
            for pod in pods[stage]:
                pod.ledger.assign(routes)

    def _copied_edges(self) -> Edges:
        pods = self._pods
        return tuple(e for e in self._edges if any(e[1] in p.ledger.asks_all for p in pods[e[0]]))

    def _tick(self) -> None:
        if self._copied_edges() != self._copied:
            self._assign()
        for pod in itertools.chain(*self._pods.values()):
            pod.tick()
        self._loop.call_later(_TICK_SECONDS, self._tick)


def _run(worker: Stage, ended: Future[None]) -> None:
    try:
        worker.run()
        ended.set_result(None)
    except BaseException as error:  # noqa: BLE001  (`close` raises it)
        ended.set_exception(error)
