"""A worker's readiness and drain. It has no port, so its probe and its preStop hook use files."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from stagewire.protocol.omni import LOADING_FILE, SERVING_FILE, STOPPING_FILE

STOPPING = -1  # as its queue's length. The head fails the requests of a worker that says it is down
_POLL_SECONDS = 0.5
_IDLE_POLLS = 6  # for the head to hear of it, and for requests that it had just assigned to come
_STOP_SECONDS = 5.0  # for the kubelet's SIGTERM to reach the server


def follow_pod(coordination: Any, folder: Path) -> None:
    """An engine makes this client once it has loaded, to send the head its heartbeats."""
    base = coordination.OmniCoordClientForStage
    create, send = base.__init__, base._send_event

    def created(client: Any, *arguments: Any, **keywords: Any) -> None:
        create(client, *arguments, **keywords)
        (folder / SERVING_FILE).touch()
        (folder / LOADING_FILE).unlink(missing_ok=True)
        threading.Thread(target=_drain, args=(client, folder), daemon=True).start()

    def send_event(client: Any, kind: str) -> None:
        if (folder / STOPPING_FILE).exists():
            client._queue_length = STOPPING
        send(client, kind)

    base.__init__, base._send_event = created, send_event


def _drain(client: Any, folder: Path) -> None:
    while not (folder / STOPPING_FILE).exists():
        time.sleep(_POLL_SECONDS)
    idle = 0
    while idle < _IDLE_POLLS:
        with client._send_lock:
            if client._closed:
                break
            client._on_heartbeat()  # counts its requests
            idle = 0 if client._queue_length else idle + 1
            client._send_event("update")
        time.sleep(_POLL_SECONDS)
    (folder / SERVING_FILE).unlink(missing_ok=True)
    time.sleep(_STOP_SECONDS)
    if server := multiprocessing.parent_process():  # a shell around it may pass on no signal
        os.kill(server.pid or os.getpid(), signal.SIGTERM)
