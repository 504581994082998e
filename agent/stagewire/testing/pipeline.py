"""A pipeline whose stages are threads of this process."""

import asyncio
import contextlib
import itertools
import math
import tempfile
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from stagewire.errors import UnknownEdge
from stagewire.pool.layout import EdgeEnd
from stagewire.protocol.control import Outbound, Routes, Sender
from stagewire.protocol.local import EdgeRoles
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

    Each stage has one replica, and each edge has `budget` bytes.
    """

    def __init__(self, *paths: str, budget: int = 16 * MiB) -> None:
        pairs = (pair for path in paths for pair in itertools.pairwise(path.split()))
        self._edges = tuple(dict.fromkeys(pairs))
        if not self._edges or any(sender == receiver for sender, receiver in self._edges):
            raise ValueError(
                f'a path names different stages in turn, as "front a front"; got {paths}'
            )
        self._budget = budget
        self._pods: dict[str, Pod] = {}
        self._wires: dict[str, Wire] = {}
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

    def wire(self, stage: str) -> Wire:
        """That stage's, for a Caller of your own, or for `put` and `get`."""
        if stage not in self._pods:
            raise UnknownEdge(f"there is no stage {stage!r}; the paths name {list(self._pods)}")
        if stage not in self._wires:
            self._wires[stage] = self._cleanup.enter_context(
                connect(socket=self._pods[stage].socket)
            )
        return self._wires[stage]

    def serve(self, stage: str, handler: Handler, **options: Any) -> None:
        """Run a Stage there, with these options, until the pipeline is closed."""
        worker = Stage(handler, wire=self.wire(stage), **{"hang_timeout": math.inf, **options})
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
        for index, stage in enumerate(dict.fromkeys(itertools.chain(*self._edges))):
            ends = (
                *(EdgeEnd("sender", to, self._budget, 1) for by, to in self._edges if by == stage),
                *(
                    EdgeEnd("receiver", by, self._budget, 1)
                    for by, to in self._edges
                    if to == stage
                ),
            )
            pod = Pod(stage, ends, folder / str(index), lambda: self._loop.call_soon(self._assign))
            await pod.listen()
            self._pods[stage] = pod
        self._assign()
        for sender, receiver in self._edges:
            Link(self._pods[sender], self._pods[receiver])
        self._tick()

    async def _close_pods(self) -> None:
        for pod in self._pods.values():
            pod.close()
        await asyncio.sleep(0)  # for their sockets to close

    def _assign(self) -> None:
        """What the operator would."""
        pods, edges = self._pods, self._edges
        served = tuple((by, to) for by, to in edges if by in pods[to].programs.requests_from)
        results = ((by, to) for by, to in edges if by in pods[to].programs.results_from)
        roles = EdgeRoles(served, tuple(edge for edge in results if edge not in served))
        largest = EdgeEnd("sender", "", self._budget, 1).capacity
        for stage, pod in pods.items():
            inbound = {
                by: (Sender(pods[by].uid, by, "", 0, largest),) for by, to in edges if to == stage
            }
            outbound = {to: Outbound(_TTL, (pods[to].uid,)) for by, to in edges if by == stage}
            pod.ledger.assign(Routes(dict(inbound), outbound, tuple(sorted(edges)), roles=roles))

    def _tick(self) -> None:
        for pod in self._pods.values():
            pod.tick()
        self._loop.call_later(_TICK_SECONDS, self._tick)


def _run(worker: Stage, ended: Future[None]) -> None:
    try:
        worker.run()
        ended.set_result(None)
    except BaseException as error:  # noqa: BLE001  (`close` raises it)
        ended.set_exception(error)
