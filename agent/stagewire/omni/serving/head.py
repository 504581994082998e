"""How the head takes workers on, and stops sending them requests."""

from __future__ import annotations

import itertools
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from stagewire.omni.serving.worker import DRAINED, STOPPING

_stopping: dict[str, int] = {}  # each such worker's state, by an address that is never used again


def attach_workers_as_they_load(stage_runtime: Any, folder: Path) -> None:
    """Have the head start with whichever worker of each stage has loaded first.

    By itself it waits for the first that registers, for ever if that one dies while it loads. And
    until it has started, it leaves the others unanswered, who give up after five minutes.
    """
    base = stage_runtime.DistStageRuntime
    connect, announcement = base._build_remote_replica, stage_runtime.RegisterRemoteReplicaMessage
    start_server = base._before_initialize_stage_replicas

    def before_replicas(runtime: Any, plans: list[Any]) -> None:
        remote = [plan for plan in plans if plan.replicas[0].launch_mode == "remote"]
        runtime.workers = {plan.stage_id: _Workers(len(plan.replicas)) for plan in remote}
        runtime.can_connect = threading.Event()
        start_server(runtime, plans)
        runtime.can_connect.set()
        for plan in remote:  # it announces none of the replicas that it expects
            for replica in plan.replicas:
                registered(runtime, plan.stage_id, replica.replica_id, None)

    def registered(runtime: Any, stage: int, replica: int, addresses: Any) -> None:
        def attach() -> None:
            runtime.can_connect.wait()
            if number := runtime.workers[stage].add(connect(runtime, stage, replica)):
                # Its own way to announce a worker gives up if requests have filled this queue.
                runtime._request_queue.sync_q.put(announcement(stage_id=stage, replica_id=number))

        threading.Thread(target=attach, name="stagewire-attach", daemon=True).start()

    def first(runtime: Any, plan: Any, timeout: float) -> Any:
        return runtime.workers[plan.metadata.stage_id].expected.get()

    def later(runtime: Any, stage: int, number: int) -> Any:
        return runtime.workers[stage].further.pop(number)

    base._before_initialize_stage_replicas = before_replicas
    base._dispatch_master_register = registered
    base._initialize_remote_replica, base._build_remote_replica = first, later


class _Workers:
    """The head's clients for one stage, numbered in the order in which their workers loaded."""

    def __init__(self, expected: int) -> None:
        self.expected: SimpleQueue[Any] = SimpleQueue()
        self.further: dict[int, Any] = {}
        self._count, self._numbers = expected, itertools.count()

    def add(self, client: Any) -> int | None:
        """Returns its number, unless the head is waiting for it in order to start."""
        if (number := next(self._numbers)) < self._count:
            self.expected.put(client)
            return None
        self.further[number] = client
        return number


def let_workers_drain(stage_pool: Any, folder: Path) -> None:
    """A stopping worker keeps its requests and gets no more. Once drained, it may go unnoticed.

    By itself the head fails each request that has passed through it and is still in a later stage.

    It also has each request wait 10 s for a stage that has no worker, one request after another,
    with aborts and new workers queued behind them. Here, only the first waits.
    """
    base = stage_pool.StagePool
    candidates, unbind, pick = base._collect_serviceable_replicas, base.invalidate_addr, base.pick
    patience, unavailable = base.DISPATCH_WAIT_TIMEOUT_S, stage_pool.StageUnavailableError

    def staying(pool: Any) -> list[tuple[Any, int]]:
        found = [c for c in candidates(pool) if c[0].queue_length not in (STOPPING, DRAINED)]
        if found:
            pool.DISPATCH_WAIT_TIMEOUT_S = patience
        return found

    async def pick_or_fail(pool: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return await pick(pool, *arguments, **keywords)
        except unavailable:
            pool.DISPATCH_WAIT_TIMEOUT_S = 0.0
            raise

    def interrupted(pool: Any, address: str) -> list[str]:
        def has_left(request: str) -> bool:
            state = pool.request_states.get(request)
            return state is not None and pool.stage_id in state.finished_stage_ids

        is_drained = _stopping.get(address) == DRAINED
        return [each for each in unbind(pool, address) if not (is_drained and has_left(each))]

    base._collect_serviceable_replicas, base.invalidate_addr = staying, interrupted
    base.pick, base.request_states = pick_or_fail, {}


def share_request_states(orchestrator: Any, folder: Path) -> None:
    """With each stage's pool, for `let_workers_drain`."""
    base = orchestrator.OrchestratorBase
    run = base.run

    async def share_and_run(head: Any) -> None:
        for pool in head.stage_pools:
            pool.request_states = head.request_states
        await run(head)

    base.run = share_and_run


def note_stopping_workers(hub: Any, folder: Path) -> None:
    """The head reads this list twice a second."""
    listed = hub.OmniCoordClientForHub.get_replica_list

    def noted(client: Any) -> Any:
        found = listed(client)
        for worker in (each for each in found.replicas if each.queue_length in (STOPPING, DRAINED)):
            if worker.input_addr not in _stopping:
                hub.logger.info("A worker of stage %s is stopping", worker.stage_id)
            _stopping[worker.input_addr] = worker.queue_length
        return found

    hub.OmniCoordClientForHub.get_replica_list = noted
