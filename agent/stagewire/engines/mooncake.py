"""Mooncake's transfer engine, over TCP or RDMA. It chooses its own ports, on every interface."""

import contextlib
import importlib
import os
import resource
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stagewire.engines.mooncake_builds import advice
from stagewire.engines.npu import call_on
from stagewire.engines.one_sided import Copy, EngineConfig, columns, host_port
from stagewire.errors import EngineUnavailable, ReadFailed
from stagewire.units import MiB, format_size

# It chooses its transport by these and by the cards that it finds, and not by the protocol.
_FORCE_TCP, _FORCE_RDMA = "MC_FORCE_TCP", "MC_FORCE_HCA"
_MAY_USE_TCP = _FORCE_TCP, "MC_USE_TENT", "MC_USE_TEV1"  # each overrides _FORCE_RDMA
_LARGEST_BATCH = 1024  # its TCP transport queues only so many reads for one peer
_NO_BATCH = (1 << 64) - 1  # what some versions give for an unreachable peer; others give 0


def load() -> Any:
    os.environ.setdefault("MC_LOG_LEVEL", "WARNING")
    os.environ.setdefault("MC_TCP_SLICE_SIZE", str(4 * MiB))  # its 64 KiB cost a call each
    with contextlib.suppress(ImportError):
        return importlib.import_module("mooncake.engine").TransferEngine
    cuda = _load_torchs_cuda()
    try:
        return importlib.import_module("mooncake.engine").TransferEngine
    except ImportError as error:
        raise EngineUnavailable(
            f"Mooncake cannot be loaded ({error}); {advice(str(error), cuda)}"
        ) from None


def _load_torchs_cuda() -> str:
    """Returns its version, if any. Only torch finds a CUDA runtime that pip has installed."""
    try:
        return str(importlib.import_module("torch").version.cuda or "")
    except (ImportError, OSError, RuntimeError):
        return ""


class Mooncake:
    may_refuse_itself = False

    def __init__(self, config: EngineConfig) -> None:
        self._device, self._protocol = config.device, config.protocol or "tcp"
        if ":" in config.host:
            os.environ.setdefault("MC_USE_IPV6", "1")
        self._engine = load()()
        host, protocol = host_port(config.host, 0).removesuffix(":0"), self._protocol
        with _no_fallback(protocol):
            code = self._on_device(
                lambda: self._engine.initialize(host, "P2PHANDSHAKE", protocol, config.nics)
            )
        if code:
            raise EngineUnavailable(
                f"Mooncake did not start with {protocol} (error {code})"
                + _start_advice(protocol, config.nics)
            )
        self.register(config.address, config.size)
        self.name = host_port(config.host, self._engine.get_rpc_port())

    def register(self, address: int, size: int) -> None:
        if code := self._on_device(lambda: self._engine.register_memory(address, size)):
            raise EngineUnavailable(
                f"Mooncake cannot register {format_size(size)} of {self._device} memory (error"
                f" {code}){_locking_advice() if self._protocol == 'rdma' else ''}"
            )

    def _on_device(self, call: Callable[[], int]) -> int:
        """A build for NPUs keeps the device of the thread that starts it."""
        return call_on(self._device, call).result() if self._device.startswith("npu") else call()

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
def _no_fallback(protocol: str) -> Iterator[None]:
    """An engine that starts meanwhile uses TCP only if that is the protocol, and then nothing else.

    The program's other engines are not affected. Raises EngineUnavailable.
    """
    if protocol != "tcp" and (found := [name for name in _MAY_USE_TCP if name in os.environ]):
        raise EngineUnavailable(
            f"with {found[0]} set, Mooncake may use TCP in place of {protocol}; unset it, or ask"
            " for the protocol tcp"
        )
    variable = _FORCE_TCP if protocol == "tcp" else _FORCE_RDMA
    was_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[variable]


def _start_advice(protocol: str, nics: str) -> str:
    if protocol == "tcp":
        return ""
    if protocol != "rdma":
        return f"; install a build of it that has {protocol}, or ask for tcp or rdma"
    return (
        f"; it needs an active RDMA card{f' among {nics}' if nics else ''}, which ibv_devinfo would"
        " list. In a pod, set transport.rdmaResource, and install ibverbs-providers in the image"
    )


def _locking_advice() -> str:
    if (limit := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) == resource.RLIM_INFINITY:
        return ""
    return (
        f"; RDMA locks it, and `ulimit -l` allows {format_size(limit)}. Raise that, or run as root"
        " with IPC_LOCK, which transport.rdmaResource adds"
    )
