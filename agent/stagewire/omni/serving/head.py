"""How the head takes workers on, and stops sending them requests."""

from __future__ import annotations

import itertools
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from stagewire.omni.serving.worker import DRAINED, STOPPING

_drained: set[str] = set()  # by address, which the head never gives out again


def attach_workers_as_they_load(stage_runtime: Any, folder: Path) -> None:
    """Have the head start with whichever worker of each stage has loaded first.

    By itself it waits for the first that registers, for ever if that one dies while it loads. And
    until it has started, it leaves the others unanswered, who give up after five minutes.
    """
    base = stage_runtime.DistStageRuntime
    connect, announce = base._build_remote_replica, base._dispatch_master_register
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
                announce(runtime, stage, number, addresses)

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
    """
    base = stage_pool.StagePool
    candidates, unbind = base._collect_serviceable_replicas, base.invalidate_addr

    def staying(pool: Any) -> list[tuple[Any, int]]:
        return [
            each for each in candidates(pool) if each[0].queue_length not in (STOPPING, DRAINED)
        ]

    def interrupted(pool: Any, address: str) -> list[str]:
        requests: list[str] = unbind(pool, address)
        return [] if address in _drained else requests

    base._collect_serviceable_replicas, base.invalidate_addr = staying, interrupted


def note_drained_workers(hub: Any, folder: Path) -> None:
    """The head reads this list twice a second."""
    listed = hub.OmniCoordClientForHub.get_replica_list

    def noted(client: Any) -> Any:
        found = listed(client)
        _drained.update(each.input_addr for each in found.replicas if each.queue_length == DRAINED)
        return found

    hub.OmniCoordClientForHub.get_replica_list = noted
