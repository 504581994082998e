"""A worker's readiness and drain. It has no port, so its probe and its preStop hook use files."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from stagewire.errors import StagewireError
from stagewire.protocol.omni import LOADING_FILE, SERVING_PREFIX, STOPPING_FILE
from stagewire.wire import connect

# Sent as its queue's length, since the head fails every request of a worker that says it is down.
STOPPING, DRAINED = -1, -2
_POLL_SECONDS = 0.5
_POLLS_TO_BE_HEARD = 6  # by the head, and for any request that it had just assigned to come
_STOP_SECONDS = 5.0  # for the kubelet's SIGTERM to reach the server


def follow_pod(coordination: Any, folder: Path) -> None:
    """An engine makes this client once it has loaded, to send the head its heartbeats."""
    base = coordination.OmniCoordClientForStage
    create, send = base.__init__, base._send_event
    create_for_engine = coordination.create_stage_coord_client

    def created(client: Any, *arguments: Any, **keywords: Any) -> None:
        client.stop_state = STOPPING if (folder / STOPPING_FILE).exists() else 0  # as it loaded
        create(client, *arguments, **keywords)
        (serving := folder / f"{SERVING_PREFIX}{os.getpid()}").touch()
        (folder / LOADING_FILE).unlink(missing_ok=True)
        threading.Thread(target=_stop_with_pod, args=(client, serving), daemon=True).start()

    def send_event(client: Any, kind: str) -> None:
        client._queue_length = client.stop_state or client._queue_length
        send(client, kind)

    def counting_sessions(*, queue_length_getter: Any = None, **keywords: Any) -> Any:
        """A scheduler's own count leaves out the requests that wait for their client's input."""
        scheduler = getattr(queue_length_getter, "__self__", None)

        def count() -> Any:
            return queue_length_getter() + getattr(scheduler, "num_waiting_for_streaming_input", 0)

        return create_for_engine(queue_length_getter=queue_length_getter and count, **keywords)

    base.__init__, base._send_event = created, send_event
    coordination.create_stage_coord_client = counting_sessions


def _stop_with_pod(client: Any, serving: Path) -> None:
    while not (serving.with_name(STOPPING_FILE).exists() and client._on_heartbeat):
        time.sleep(_POLL_SECONDS)
    for state in STOPPING, DRAINED:
        client.stop_state, idle = state, 0
        while idle < _POLLS_TO_BE_HEARD:
            idle = 0 if _report(client) or _may_have_unsent() else idle + 1
            time.sleep(_POLL_SECONDS)
    serving.unlink()
    time.sleep(_STOP_SECONDS)
    is_last = not any(serving.parent.glob(f"{SERVING_PREFIX}*"))  # of the pod's engines
    if is_last and (server := multiprocessing.parent_process()):  # a shell may pass on no signal
        os.kill(server.pid or os.getpid(), signal.SIGTERM)


def _report(client: Any) -> int:
    """Returns how many requests its engine has."""
    with client._send_lock:
        if client._closed:
            return 0
        client._on_heartbeat()
        requests: int = client._queue_length
        client._send_event("update")
        return requests


def _may_have_unsent() -> bool:
    """Payloads that the next stage has yet to take. More may wait behind them, in this process."""
    with contextlib.suppress(StagewireError), connect(timeout=_POLL_SECONDS) as wire:
        return wire.figures().unsent > 0
    return True  # the agent is restarting
