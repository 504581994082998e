"""What a scheduler tells its agent and learns from it, away from the engine's thread."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from functools import partial

from stagewire import core
from stagewire.core import DEFAULT_TIMEOUT, Driver
from stagewire.errors import StagewireError
from stagewire.protocol import local
from stagewire.protocol.figures import Figures
from stagewire.wire import Wire, connect

REPORT_SECONDS = 1.0
_STOP_SECONDS = 5.0  # for the kubelet's SIGTERM to reach the API server


class Reporter:
    def __init__(self, wire: Wire, ranks: int, load: Callable[[], tuple[int, int]]) -> None:
        """`load` counts the queued and the executing requests. It is called on another thread."""
        self._wire, self._ranks, self._load = wire, ranks, load
        self._stopped = threading.Event()
        self._figures = self._exchange()
        threading.Thread(target=self._run, name="stagewire-load", daemon=True).start()

    def receiver_ranks(self, stage: str) -> tuple[int, ...]:
        """The tensor-parallel sizes of that stage's replicas, of those that have said."""
        return self._figures.outbound[stage].ranks

    def warn(self, reason: str, message: str) -> None:
        """Have the operator record an event."""
        self._wire.client.spawn(partial(_warn, local.Warn(reason, core.brief(message))))

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not (self._stopped.wait(REPORT_SECONDS) or self._figures.released):
            with contextlib.suppress(StagewireError):
                self._figures = self._exchange()
        if not self._stopped.wait(_STOP_SECONDS) and (server := multiprocessing.parent_process()):
            # A shell that wraps vLLM may pass on no signal, and a pod's grace period is minutes.
            os.kill(server.pid or os.getpid(), signal.SIGTERM)

    def _exchange(self) -> Figures:
        """The load is sent each time, as an agent that has restarted has forgotten it."""
        self._wire.client.call(
            local.Load("vllm", *self._load(), ranks=self._ranks), DEFAULT_TIMEOUT
        )
        return self._wire.figures()


def refusal(what: str, advice: str) -> ValueError:
    """The error with which to stop the engine. vLLM buries it in its log, so it is an event too."""
    message = f"StagewireKVConnector cannot serve {what}; {advice}"
    with contextlib.suppress(StagewireError), connect(timeout=1.0) as wire:
        wire.client.call(local.Warn("KVCacheUnsupported", core.brief(message)), 1.0)
    return ValueError(message)


async def _warn(warning: local.Warn, io: Driver) -> None:
    with contextlib.suppress(StagewireError):
        await io.call(warning, DEFAULT_TIMEOUT, local.Done)
