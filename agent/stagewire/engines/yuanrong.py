"""Yuanrong's transfer engine, between Ascend NPUs.

It starts and registers memory with no NPU at all. Only a read shows whether it works.
"""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from stagewire.addresses import free_port
from stagewire.engines.one_sided import Copy, EngineConfig, columns, host_port
from stagewire.errors import EngineUnavailable, ReadFailed

log = logging.getLogger(__name__)

_NO_RUNTIME = "library not loaded"  # its code, kNotReady, also stands for a peer that is not


def load() -> Any:
    try:
        from yr.datasystem import TransferEngine
    except ImportError as error:
        raise EngineUnavailable(
            f"Yuanrong cannot be loaded ({error}); install openyuanrong-datasystem in the stage's"
            " image"
        ) from None
    return TransferEngine


class Yuanrong:
    may_refuse_itself = True  # its links join two devices

    def __init__(self, config: EngineConfig) -> None:
        self._engine = engine = load()()
        self._peer_locks: dict[str, threading.Lock] = {}  # reads from one peer must not overlap
        self.name = host_port(config.host, _port(config))
        # A pipeline has one protocol, which may be meant for its Mooncake edges.
        protocol = "ascend" if config.protocol in ("", "tcp", "rdma") else config.protocol
        _require(engine.initialize(self.name, protocol, config.device), "start")
        self.register(config.address, config.size)

    def register(self, address: int, size: int) -> None:
        _require(self._engine.register_memory(address, size), "register its pool")

    def read(self, peer: str, copies: Sequence[Copy]) -> None:
        with self._peer_locks.setdefault(peer, threading.Lock()):
            result = self._engine.batch_transfer_sync_read(peer, *columns(copies))
        if result.is_error() and _NO_RUNTIME in result.to_string():
            raise EngineUnavailable(f"Yuanrong has no NPU runtime (CANN): {_reason(result)}")
        if result.is_error():
            raise ReadFailed(f"Yuanrong could not read from {peer}: {_reason(result)}")

    def stop(self) -> None:
        self._engine.finalize()


start = Yuanrong


def stop_ends_writes(config: EngineConfig) -> bool:
    """Never: it closes a failed link on another thread, for which it waits only 2 s."""
    return False


def _require(result: Any, action: str) -> None:
    if result.is_error():
        raise EngineUnavailable(f"Yuanrong could not {action}: {_reason(result)}")


def _reason(result: Any) -> str:
    return str(result.to_string()).partition(", file=")[0]


def _port(config: EngineConfig) -> int:
    """The rank's own port, or another if that is taken. Yuanrong cannot choose one itself."""
    try:
        return free_port(config.host, config.port)
    except OSError as error:
        if not config.port:
            raise EngineUnavailable(f"Yuanrong cannot listen on {config.host}: {error}") from None
    log.info("port %d is taken, so Yuanrong listens on another", config.port)
    return _port(config._replace(port=0))
