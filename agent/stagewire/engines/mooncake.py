"""Mooncake's transfer engine, over TCP or RDMA. It chooses its own ports, on every interface."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from stagewire.engines.one_sided import Copy, EngineConfig, columns, host_port
from stagewire.errors import EngineUnavailable, ReadFailed
from stagewire.units import MiB

_FORCE_TCP = "MC_FORCE_TCP"
_LARGEST_BATCH = 1024  # its TCP transport queues only so many reads for one peer
_NO_BATCH = (1 << 64) - 1  # what some versions give for an unreachable peer; others give 0


def load() -> Any:
    os.environ.setdefault("MC_LOG_LEVEL", "WARNING")
    os.environ.setdefault("MC_TCP_SLICE_SIZE", str(4 * MiB))  # its 64 KiB cost a call each
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise EngineUnavailable(
            f"Mooncake cannot be loaded ({error}); install mooncake-transfer-engine and"
            " libibverbs in the stage's image"
        ) from None
    return TransferEngine


class Mooncake:
    may_refuse_itself = False

    def __init__(self, config: EngineConfig) -> None:
        protocol = config.protocol or "tcp"
        if ":" in config.host:
            os.environ.setdefault("MC_USE_IPV6", "1")
        self._engine = engine = load()()
        host = host_port(config.host, 0).removesuffix(":0")
        with _tcp_only() if protocol == "tcp" else contextlib.nullcontext():
            code = engine.initialize(host, "P2PHANDSHAKE", protocol, config.nics)
        if code:
            raise EngineUnavailable(f"Mooncake did not start with {protocol} (error {code})")
        self._device = config.device
        self.register(config.address, config.size)
        self.name = host_port(config.host, engine.get_rpc_port())

    def register(self, address: int, size: int) -> None:
        if code := self._engine.register_memory(address, size):
            raise EngineUnavailable(
                f"Mooncake cannot register {self._device} memory (error {code})"
            )

    def read(self, peer: str, copies: Sequence[Copy]) -> None:
        for first in range(0, len(copies), _LARGEST_BATCH):
            if code := self._read_batch(peer, copies[first : first + _LARGEST_BATCH]):
                raise ReadFailed(f"Mooncake could not read from {peer} (error {code})")

    def _read_batch(self, peer: str, copies: Sequence[Copy]) -> int:
        # When one copy fails, the blocking call tries the batch again on another card, and can
        # succeed while other copies of the first try are still writing. The async call tries once.
        if len(copies) == 1:
            return int(self._engine.batch_transfer_sync_read(peer, *columns(copies)))
        batch = self._engine.batch_transfer_async_read(peer, *columns(copies))
        started = 0 < batch < _NO_BATCH
        return int(self._engine.get_batch_transfer_status([batch])) if started else -1

    def stop(self) -> None:
        """Drop the only reference to the engine. It has no stop call, only a destructor."""
        del self._engine


start = Mooncake


def stop_ends_writes(config: EngineConfig) -> bool:
    """True for TCP and RDMA: its destructor joins the TCP thread, and deregisters RDMA memory.

    Other transports, which builds for NPUs choose by themselves, leave it to a vendor's library.
    """
    return config.protocol in ("", "tcp", "rdma") and not config.device.startswith("npu")


@contextlib.contextmanager
def _tcp_only() -> Iterator[None]:
    """Keep an engine that starts meanwhile off RDMA, without affecting the program's others."""
    was_set = _FORCE_TCP in os.environ
    os.environ.setdefault(_FORCE_TCP, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_FORCE_TCP]
