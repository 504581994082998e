"""The class that vLLM-Omni calls."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from stagewire.core import AS_ARRIVED
from stagewire.errors import (
    AgentUnavailable,
    EngineUnavailable,
    PoolFull,
    ReadFailed,
    StagewireError,
    Timeout,
)
from stagewire.omni.buffers import RawBuffer, as_flat_bytes
from stagewire.omni.keys import is_chunk, is_kv_cache, request_of, token_of
from stagewire.omni.routes import InPod, OnHost
from stagewire.omni.sending import Put, Sender
from stagewire.omni.settings import ConnectorSettings
from stagewire.omni.values import Flattener, rebuild

log = logging.getLogger(__name__)

_COUNTS = "puts", "gets", "bytes_transferred", "errors", "timeouts"
_FIND_SECONDS, _SLOWEST_LINK = 5.0, 20e6  # the wait for a payload that is known to have been put
_KV_POLL_SECONDS = 0.5
_LONGEST_SLEEP = 1.0  # polls must renew their subscriptions
_UNHEALTHY_SECONDS = 60.0  # after an engine has failed to start
_REPEAT_SECONDS = 10.0  # callers poll every millisecond, and an error would fill the log


class StagewireConnector:
    supports_raw_data = True

    _route: InPod | OnHost | None = None  # as it is once closed, or if the constructor has failed

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._lock = threading.Lock()
        self._settings = settings = ConnectorSettings(config)
        self.config, self.stage_id = settings.config, settings.stage_id
        self.sender_host, self.sender_zmq_port = settings.sender_host, settings.sender_port or None
        self._counts = Counter(dict.fromkeys(_COUNTS, 0))
        self._last_error = self._engine_fault = "", 0.0  # each with until when it counts
        route = InPod(settings) if os.environ.get("STAGEWIRE_SOCKET") else OnHost(settings)
        self._route, self.client = route, route.wire.client
        self._welcome = self.client.welcome
        self._sender = Sender(route.wire, settings, self._failed)
        self.host, self.zmq_port = self._welcome.address
        ports = self._welcome.engines.ports
        self.rpc_port = ports[route.wire.rank] if route.wire.rank < len(ports) else self.zmq_port
        self.can_put = True  # a middle stage's role is receiver
        if self.stage_id < 0:
            self.stage_id = self._welcome.ids.get(self._welcome.stage, -1)

    def put(
        self, from_stage: str, to_stage: str, put_key: str, data: Any
    ) -> tuple[bool, int, dict[str, Any] | None]:
        """Send `data`. It waits for room, as a failure would end the request or the stage.

        If the request has ended, it succeeds, and nothing is kept.
        """
        route = self._open()
        try:
            flattener, flat = Flattener(), as_flat_bytes(data)
            body = flattener.flatten(data) if flat is None else flat
            size, is_raw = flattener.size if flat is None else len(flat), flat is not None
            stage, key = route.outbound(from_stage, to_stage, put_key)
            request = token_of(request_of(str(put_key), from_stage, to_stage))
            # In the agent's pool the buffer turns copy-on-write. Nothing protects an engine's pool.
            in_place = isinstance(data, RawBuffer) and not self.client.engine("sender", stage)
            put = Put(stage, key, (is_raw, size, body), size, request, in_place)
            if is_chunk(str(put_key), from_stage, to_stage):
                self._sender.put_chunk(put)
            else:
                self._sender.put(put)
        except StagewireError as error:
            self._failed(error, timed_out=isinstance(error, PoolFull))
            return False, 0, None
        self._count(puts=1, bytes_transferred=size)
        where = {"source_host": self.host, "source_port": self.zmq_port}
        return True, size, {**where, "data_size": size, "is_fast_path": is_raw}

    def get(
        self,
        from_stage: str,
        to_stage: str,
        get_key: str,
        metadata: Mapping[str, Any] | None = None,
    ) -> tuple[Any, int] | None:
        """Waits if `metadata` is what `put` returned. Otherwise it is a poll.

        One thread polls for the chunks of all requests, so that must not wait. A KV cache's caller
        has only the one request, and sleeps for up to half a second after each miss.
        """
        size = metadata.get("data_size") if metadata else None
        if isinstance(size, int):
            timeout = _FIND_SECONDS + size / _SLOWEST_LINK
            return self._get(from_stage, to_stage, get_key, metadata, timeout, is_poll=False)
        timeout = _KV_POLL_SECONDS if is_kv_cache(str(get_key), from_stage, to_stage) else 0.0
        return self._get(from_stage, to_stage, get_key, metadata, timeout, is_poll=True)

    def get_with_deadline(
        self,
        from_stage: str,
        to_stage: str,
        get_key: str,
        metadata: Mapping[str, Any] | None = None,
        *,
        deadline: float,
    ) -> tuple[Any, int] | None:
        timeout = max(0.0, deadline - time.monotonic())
        return self._get(from_stage, to_stage, get_key, metadata, timeout, is_poll=not timeout)

    def cleanup(
        self, request_id: str, from_stage: str | None = None, to_stage: str | None = None
    ) -> None:
        """Withdraw what was put under this key."""
        if (from_stage is None) != (to_stage is None):
            raise ValueError("cleanup takes both from_stage and to_stage, or neither")
        if (route := self._route) is None:
            return
        try:
            if from_stage is None or to_stage is None:
                places = list(route.everywhere(request_id))
            else:
                places = [route.outbound(from_stage, to_stage, request_id)]
            for stage, key in places:
                self._sender.withdraw(stage, key)
        except StagewireError as error:
            if self._route:
                self._failed(error)

    def abandon_get(self, get_key: str) -> None:
        """Does nothing: a subscription lapses when polls stop, and the sender keeps the payload."""

    def reap_consumed(self) -> None:
        """Does nothing: a payload's room is freed on delivery."""

    def get_wakeup_generation(self) -> int:
        """A counter that changes when a key that was polled may have arrived."""
        return self.client.changes if self._route else 0

    def wait_for_change(self, generation: int, *, timeout: float | None) -> bool:
        """Wait for that counter to change, or for a second. Returns False if `timeout` passes."""
        wait = _LONGEST_SLEEP if timeout is None else min(max(timeout, 0.0), _LONGEST_SLEEP)
        deadline = time.monotonic() + wait
        while self._route and self.client.changes == generation and time.monotonic() < deadline:
            self.client.wait_for_change(generation, deadline)
        return self.get_wakeup_generation() != generation or wait != timeout

    def update_sender_info(self, sender_host: str, sender_zmq_port: int) -> None:
        """Add a sender. Earlier ones stay, so a poll finds a key at whichever of them has it."""
        route = self._open()
        self.sender_host, self.sender_zmq_port = sender_host, sender_zmq_port
        route.add_sender(sender_host, sender_zmq_port)

    def get_connection_info(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("host", "zmq_port", "rpc_port", "can_put")}

    def health(self) -> dict[str, Any]:
        welcome, route = self._welcome, self._route
        facts = {
            **self.get_connection_info(),
            **self._counts,
            "protocol": welcome.engines.protocol or "tcp",
            "engines": sorted({end.engine or "Stream" for end in welcome.edges}),
            "pool_device": welcome.engines.device,
            "pool_size": sum(end.stated_budget for end in welcome.edges),
        }
        try:
            if route is None:
                raise AgentUnavailable("the connector is closed")
            if time.monotonic() < self._engine_fault[1]:
                raise EngineUnavailable(self._engine_fault[0])
            figures = route.wire.figures(timeout=1.0)
        except StagewireError as error:
            return {"status": "unhealthy", "error": str(error), **facts}
        ends = *figures.inbound.values(), *figures.outbound.values()
        return {"status": "healthy", "pool_used": sum(end.used for end in ends), **facts}

    def close(self) -> None:
        """On a bare host, waits up to `drain_timeout` for receivers, and logs what is left."""
        if (route := vars(self).pop("_route", None)) is not None:  # one thread wins
            self._sender.flush()
            route.close()

    def __enter__(self) -> StagewireConnector:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _get(
        self,
        source: str,
        target: str,
        key: str,
        metadata: Mapping[str, Any] | None,
        timeout: float,
        *,
        is_poll: bool,
    ) -> tuple[Any, int] | None:
        route = self._open()
        try:
            if metadata:
                route.add_sender(metadata.get("source_host"), metadata.get("source_port"))
            value = route.wire.get(*route.inbound(source, target, key), timeout, device=AS_ARRIVED)
        except ReadFailed as error:  # to the caller it is one more miss
            self._failed(error, timed_out=not is_poll)
            return None
        except Timeout:
            if not is_poll:
                self._count(timeouts=1)
            return None
        except StagewireError as error:
            self._failed(error)
            return None
        match value:
            case tuple((bool(is_raw), int(size), body)):
                value = RawBuffer(body) if is_raw else rebuild(body)
            case _:  # from a stage that uses the wire itself
                (flattener := Flattener()).flatten(value)
                size = flattener.size
        self._count(gets=1, bytes_transferred=size)
        return value, size

    def _open(self) -> InPod | OnHost:
        if (route := self._route) is None:
            raise RuntimeError("the StagewireConnector is closed")
        return route

    def _count(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)

    def _failed(self, error: Exception, timed_out: bool = False) -> None:
        self._count(errors=1, timeouts=timed_out)
        kind, now = type(error).__name__, time.monotonic()
        if isinstance(error, EngineUnavailable):
            self._engine_fault = str(error), now + _UNHEALTHY_SECONDS
        if self._route and (kind != self._last_error[0] or now >= self._last_error[1]):
            self._last_error = kind, now + _REPEAT_SECONDS
            log.error("%s", error)
