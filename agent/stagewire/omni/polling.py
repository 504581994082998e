"""Waking vLLM-Omni's chunk transfer adapter as soon as a chunk has come.

After a round of polls that found nothing, it would sleep for a whole millisecond.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from typing import Any

from stagewire.omni.connector import StagewireConnector

MODULE = "vllm_omni.distributed.omni_connectors.transfer_adapter.base"
_BETWEEN_POLLS = 0.01  # seconds. A longer wait is for a request to poll for


def wake_on_arrival(module: Any) -> None:
    base = module.OmniTransferAdapterBase
    if hasattr(poll := base.recv_loop, "__wrapped__"):
        return

    @functools.wraps(poll)
    def poll_until_woken(adapter: Any) -> None:
        with contextlib.suppress(AttributeError):  # another version of it keeps its sleep
            if isinstance(adapter.connector, StagewireConnector):
                adapter._recv_cond = _Arrivals(adapter)
        poll(adapter)

    base.recv_loop = poll_until_woken


class _Arrivals(threading.Condition):
    """A wait between two rounds of polls also ends when a chunk comes."""

    def __init__(self, adapter: Any) -> None:
        super().__init__(adapter._recv_cond._lock)
        self._client = adapter.connector.client
        self._seen = self._client.changes  # before the latest round of polls

    def wait(self, timeout: float | None = None) -> bool:
        if timeout and timeout <= _BETWEEN_POLLS:
            self.release()
            try:
                self._client.wait_for_change(self._seen, time.monotonic() + timeout)
            finally:
                self.acquire()
        else:
            super().wait(timeout)
        self._seen = self._client.changes
        return True

    def notify(self, n: int = 1) -> None:
        super().notify(n)
        self._client.end_waits()
