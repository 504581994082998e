"""Yuanrong's transfer engine, between Ascend NPUs.

It starts and registers memory with no NPU at all. Only a read shows whether it works.

A read waits for the peer's answer on a socket with no timeout, and meanwhile no link to any other
peer can be made. So the caller waits only so long, and then the read's sockets are shut down.
"""

import concurrent.futures
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stagewire.addresses import free_port
from stagewire.engines import yuanrong_cpp
from stagewire.engines.disconnect import disconnect
from stagewire.engines.npu import call_on
from stagewire.engines.one_sided import Copy, EngineConfig, columns, host_port
from stagewire.errors import EngineUnavailable, ReadFailed

log = logging.getLogger(__name__)

READ_SECONDS = 30.0  # as Mooncake allows
_STOP_SECONDS = 5.0  # it waits for every read, and for every peer that has connected
_DISCONNECT_SECONDS = 0.25  # a read that loses one connection makes another
_NO_RUNTIME = "library not loaded"  # its code, kNotReady, also stands for a peer that is not


def load() -> Callable[[], Any]:
    """Returns what makes an engine whose calls release the GIL."""
    try:
        from yr import datasystem

        binding: Callable[[], Any] = datasystem.TransferEngine
    except (ImportError, AttributeError) as error:  # the latter names a library that it lacks
        raise EngineUnavailable(
            f"Yuanrong cannot be loaded ({error}); install openyuanrong-datasystem in the stage's"
            " image"
        ) from None
    path = sys.modules[binding.__module__].__file__ or ""
    if not path.endswith(".so") or hasattr(binding, "get_route_policy"):  # these release it
        return binding
    try:
        return yuanrong_cpp.Library(path)
    except AttributeError as error:
        raise EngineUnavailable(
            "with this build of Yuanrong, a silent peer would freeze the program; install"
            f" openyuanrong-datasystem 0.8.1 ({error})"
        ) from None


class Yuanrong:
    may_refuse_itself = True  # its links join two devices

    def __init__(self, config: EngineConfig) -> None:
        self._call = partial(call_on, config.device)
        self._peer_locks: dict[str, threading.Lock] = {}  # reads from one peer must not overlap
        host = _ipv4(config.host)
        self.name = host_port(host, _port(host, config.port))
        self._engine = engine = self._call(load()).result()
        # A pipeline has one protocol, which may be meant for its Mooncake edges.
        protocol = "ascend" if config.protocol in ("", "tcp", "rdma") else config.protocol
        self._require("start", partial(engine.initialize, self.name, protocol, config.device))
        self.register(config.address, config.size)

    def register(self, address: int, size: int) -> None:
        self._require("register its pool", partial(self._engine.register_memory, address, size))

    def read(self, peer: str, copies: Sequence[Copy]) -> None:
        deadline = time.monotonic() + READ_SECONDS
        silent = f"Yuanrong could not read from {peer}: no answer in {READ_SECONDS:g}s"
        lock = self._peer_locks.setdefault(peer, threading.Lock())
        if not lock.acquire(timeout=READ_SECONDS):
            raise ReadFailed(silent)
        try:
            read = self._call(
                partial(self._engine.batch_transfer_sync_read, peer, *columns(copies))
            )
        except BaseException:
            lock.release()
            raise
        read.add_done_callback(lambda _: lock.release())
        try:
            result = read.result(deadline - time.monotonic())
        except concurrent.futures.TimeoutError:
            raise ReadFailed(silent) from None
        finally:
            if not read.done():
                threading.Thread(target=_abort, args=[read, peer], daemon=True).start()
        if result.is_error() and _NO_RUNTIME in result.to_string():
            raise EngineUnavailable(f"Yuanrong has no NPU runtime (CANN): {_reason(result)}")
        if result.is_error():
            raise ReadFailed(f"Yuanrong could not read from {peer}: {_reason(result)}")

    def stop(self) -> None:
        concurrent.futures.wait([self._call(self._engine.finalize)], _STOP_SECONDS)

    def _require(self, action: str, call: Callable[[], Any]) -> None:
        if (result := self._call(call).result()).is_error():
            raise EngineUnavailable(f"Yuanrong could not {action}: {_reason(result)}")


start = Yuanrong


def stop_ends_writes(config: EngineConfig) -> bool:
    """Never: it closes a failed link on another thread, for which it waits only 2 s."""
    return False


def _abort(read: concurrent.futures.Future[Any], peer: str) -> None:
    """Keep disconnecting from the peer until the read has returned."""
    host, _, port = peer.rpartition(":")
    while not read.done():
        disconnect(host, int(port))
        concurrent.futures.wait([read], _DISCONNECT_SECONDS)


def _reason(result: Any) -> str:
    return str(result.to_string()).partition(", file=")[0]


def _ipv4(host: str) -> str:
    """It listens on nothing else, and takes no host name."""
    try:
        return socket.gethostbyname(host)
    except OSError:
        raise EngineUnavailable(
            f"Yuanrong works only over IPv4, and {host} is no such address; give the stage one (in"
            " a pod, by a transport.interface that has only IPv4), or choose another engine"
        ) from None


def _port(host: str, wanted: int) -> int:
    """The rank's own port, or another if that is taken. Yuanrong cannot choose one itself."""
    try:
        return free_port(host, wanted)
    except OSError as error:
        if not wanted:
            raise EngineUnavailable(f"Yuanrong cannot listen on {host}: {error}") from None
    log.info("port %d is taken, so Yuanrong listens on another", wanted)
    return _port(host, 0)
