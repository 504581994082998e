"""What a one-sided engine must do: let peers read this process's memory, and read theirs.

Keys, leases, budgets and retries are not its concern.
"""

import importlib
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, cast

# By name. In the order to load them: the other way round, their libraries crash the process.
_MODULES = {"Mooncake": "mooncake", "Yuanrong": "yuanrong"}


class EngineConfig(NamedTuple):
    """Where an engine is to run, and the memory that it is to register."""

    host: str
    port: int  # 0 for any; an engine may also choose its own
    protocol: str  # empty for its default
    device: str  # "cpu", or such as "npu:3"
    nics: str
    address: int
    size: int


class Copy(NamedTuple):
    """One read, from a peer's address `there` to our address `here`."""

    here: int  # both lie in registered memory
    there: int
    size: int


class Engine(Protocol):
    name: str  # what peers pass to `read`
    may_refuse_itself: bool  # a failure to read from its own name proves nothing

    def register(self, address: int, size: int) -> None:
        """Register more memory on the same device. Raises EngineUnavailable."""

    def read(self, peer: str, copies: Sequence[Copy]) -> None:
        """Make all the copies, as one batch. It is thread-safe, and writes nothing once it returns.

        Raises ReadFailed, after which bytes may still arrive; or EngineUnavailable, if no read from
        any peer can work.
        """

    def stop(self) -> None: ...


class EngineModule(Protocol):
    """An engine's module. `load` and `start` raise EngineUnavailable."""

    def load(self) -> object:
        """Import its library."""

    def start(self, config: EngineConfig) -> Engine: ...

    def stop_ends_writes(self, config: EngineConfig) -> bool:
        """Whether it is certain that no failed read writes anything after `stop` has returned."""


def load(kind: str, others: Collection[str] = ()) -> EngineModule:
    """Import an engine's library, and those of `others`, which this process may start later."""
    modules = {name: importlib.import_module(f"{__package__}.{m}") for name, m in _MODULES.items()}
    for name, module in modules.items():
        if name == kind or name in others:
            module.load()
    return cast(EngineModule, modules[kind])


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def columns(copies: Sequence[Copy]) -> list[list[int]]:
    """The copies as three lists: our addresses, the peer's addresses, and the sizes."""
    return [list(column) for column in zip(*copies, strict=True)]
