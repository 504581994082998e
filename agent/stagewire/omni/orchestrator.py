"""Learning from vLLM-Omni's orchestrator which requests are live and which have ended.

Only the orchestrator knows. A stage is not told of an abort once it has finished the request, or
before it has been given it; and one that ends early leaves the chunks before it unread. But a
finish, an abort, an error and the loss of a replica all pass through `_release_request_bindings`.

Two kinds of request are released while their payloads may still be wanted, so they stay live:

- a companion of classifier-free guidance, whose KV cache is read with its parent's;
- one of a duplex session, whose id can be used again until the session's epoch changes.
"""

from __future__ import annotations

import functools
import logging
from collections import deque
from typing import Any, NamedTuple

from stagewire.omni.reporter import Reporter

MODULE = "vllm_omni.engine.orchestrator"

log = logging.getLogger(__name__)


def follow_requests(module: Any) -> None:
    """Have each orchestrator that runs report its requests to the agents."""
    try:
        base = module.OrchestratorBase
        run, release = base.run, base._release_request_bindings
    except AttributeError as error:
        log.warning("with this vLLM-Omni, aborted requests hold room for their ttl: %s", error)
        return
    if hasattr(base, "_stagewire_requests"):
        return

    @functools.wraps(run)
    async def run_and_report(orchestrator: Any) -> None:
        orchestrator._stagewire_requests = requests = _Requests(orchestrator)
        reporter = Reporter(requests.collect)
        try:
            await run(orchestrator)
        finally:
            reporter.stop()

    @functools.wraps(release)
    def note_and_release(orchestrator: Any, request_ids: list[str]) -> None:
        if requests := orchestrator._stagewire_requests:
            requests.note_released(request_ids)
        release(orchestrator, request_ids)

    base._stagewire_requests = None
    base.run, base._release_request_bindings = run_and_report, note_and_release


class _Released(NamedTuple):
    id: str
    fence: Any  # for a duplex session's: which session, and its epoch then


class _Requests:
    """`note_released` runs on the orchestrator's thread, and `collect` on the reporter's."""

    def __init__(self, orchestrator: Any) -> None:
        self._orchestrator = orchestrator
        self._new: deque[_Released] = deque()
        self._released: dict[str, Any] = {}  # and not yet ended, each with its fence

    def note_released(self, ids: list[str]) -> None:
        states = self._orchestrator.request_states
        self._new += [_Released(id_, getattr(states.get(id_), "fence", None)) for id_ in ids]

    def collect(self) -> tuple[list[str], list[str]]:
        """The ids of all live requests, and of those that have ended since the last call."""
        while self._new:
            id_, fence = self._new.popleft()
            self._released[id_] = fence or self._released.get(id_)
        ended = [id_ for id_, fence in self._released.items() if not self._is_wanted(id_, fence)]
        for id_ in ended:
            del self._released[id_]
        return list(self._orchestrator.request_states.copy() | self._released), ended

    def _is_wanted(self, id_: str, fence: Any) -> bool:
        orchestrator = self._orchestrator
        if id_ in orchestrator.request_states or orchestrator._cfg_tracker.is_companion(id_):
            return True
        session = orchestrator.session_manager.get(fence.session_id) if fence else None
        return session is not None and session.epoch <= fence.epoch
