"""Each method, set up as a sender's and a receiver's process."""

import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.ends import Receiving, Sending
from bench.methods import bare, mooncake, nixl, omni, ours, query
from bench.network import DEVICES, RECEIVER_HOST, SENDER_HOST
from bench.payloads import Case
from bench.samples import Samples, Turn
from dev.remote import Remote
from dev.rig import Rig, RigPod


@dataclass(frozen=True)
class Method:
    module: ModuleType
    env: Mapping[str, str] = field(default_factory=dict)
    sender_arguments: tuple[Any, ...] = ()
    receiver_arguments: tuple[Any, ...] = ()
    one_host: bool = False  # both ends in one network namespace
    transport: Mapping[str, Any] = field(default_factory=dict)  # Stagewire's
    engine: str = "Stream"


# A rig sees only which ports are busy in this namespace, so each has a stretch of its own.
_FIRST_PORTS = itertools.cycle(range(20000, 30000, 250))
_UNCHECKED = {"checksum": False}  # to compare with the peers, none of which checks anything
_SHARED = {"sameNode": "SharedMemory"}
METHODS = {
    "Stagewire": Method(ours),
    "Stagewire, unchecked": Method(ours, transport=_UNCHECKED),
    "Stagewire, TLS": Method(ours, transport={"tls": True}),
    "Stagewire over Mooncake": Method(ours, mooncake.QUIET, engine="Mooncake"),
    "Stagewire over Mooncake, unchecked": Method(
        ours, mooncake.QUIET, transport=_UNCHECKED, engine="Mooncake"
    ),
    "One socket": Method(bare, receiver_arguments=(1,)),
    "Two sockets": Method(bare, receiver_arguments=(2,)),
    "Two sockets, tuned": Method(bare, sender_arguments=(True,), receiver_arguments=(2,)),
    "Mooncake": Method(mooncake, mooncake.QUIET),
    "Mooncake, tuned": Method(mooncake, mooncake.TUNED, receiver_arguments=(True,)),
    "NIXL": Method(nixl, nixl.DEFAULT, receiver_arguments=(True,)),
    "NIXL, tuned": Method(nixl, nixl.TUNED, receiver_arguments=(False,)),
    "Query-read-cleanup": Method(query, mooncake.QUIET),
    "Stagewire, same node": Method(ours, transport=_SHARED),
    "Stagewire, same node, empty": Method(ours, sender_arguments=(True,), transport=_SHARED),
    "NIXL, one host": Method(nixl, nixl.ON_HOST, receiver_arguments=(False,), one_host=True),
    "SharedMemoryConnector": Method(omni, one_host=True),
}
# The rest are only for a capped link.
MANY_SOCKETS = {
    f"{count} sockets": Method(bare, sender_arguments=(False, count), receiver_arguments=(count,))
    for count in (16, 32, 64)
}
STRIPED_PEERS = {
    "Mooncake, 16 lanes": Method(mooncake, mooncake.STRIPED, (), (True, mooncake.LANES)),
    "NIXL, 16 agents": Method(nixl, nixl.TUNED, (), (False, 16)),
}
TWO_INTERFACES = "Stagewire, two interfaces"
_EVERY = METHODS | MANY_SOCKETS | STRIPED_PEERS
_EVERY[TWO_INTERFACES] = Method(ours, transport={"interface": ",".join(DEVICES)})


@dataclass(frozen=True)
class Site:
    """Starts agents and workers, which end with `stack`."""

    there: list[str]  # put before a command, runs it in the senders' namespace
    pattern: Path
    stack: contextlib.ExitStack
    env: Mapping[str, str] = field(default_factory=dict)  # for every agent and worker
    brief: bool = False  # shorter turns, for comparisons

    def length(self, usual: int) -> int:
        """How many operations a turn has here."""
        return usual // 4 if self.brief else usual

    def worker(self, env: Mapping[str, str] | None = None, there: bool = False) -> Remote:
        remote = Remote(self.there if there else [], {**self.env, **(env or {})})
        self.stack.callback(remote.close)
        return remote

    def agents(self, names: Sequence[str], edges: Sequence[Any], **spec: Any) -> list[RigPod]:
        """One for each of the named stages, on loopback."""
        rig = self._new_rig(edges, **spec)
        pods = [rig.add(stage, prefix=self._with_env) for stage in names]
        rig.wait_reported(120)
        return pods

    def rig(
        self,
        senders: int = 1,
        receivers: int = 1,
        payload_size: str = "256Mi",
        operator: bool = True,
        engine: str = "Stream",
        **spec: Any,
    ) -> list[RigPod]:
        """The agents of an edge a -> b, senders first."""
        edge = {
            "from": "a",
            "to": "b",
            "payloadSize": payload_size,
            "inFlight": 3,
            "engine": engine,
        }
        rig = self._new_rig([edge], **spec)
        pods = [rig.add("a", SENDER_HOST, self.there + self._with_env) for _ in range(senders)]
        pods += [rig.add("b", RECEIVER_HOST, self._with_env) for _ in range(receivers)]
        rig.wait_reported(120)
        if not operator:
            rig.stop_operator()
        return pods

    @property
    def _with_env(self) -> list[str]:
        return ["env", *map("=".join, self.env.items())]

    def _new_rig(self, edges: Sequence[Any], **spec: Any) -> Rig:
        rig = Rig(edges, first_port=next(_FIRST_PORTS), **spec)
        return self.stack.enter_context(contextlib.closing(rig))


class Pair:
    _numbers = itertools.count()

    def __init__(self, site: Site, name: str, pods: list[RigPod] | None = None) -> None:
        """`pods` has a Stagewire sender first and a receiver last. By default they are new."""
        method = _EVERY[name]
        if pods is None:
            has_agents = method.module is ours
            pods = site.rig(transport=method.transport, engine=method.engine) if has_agents else []
        self.name, self.pods = name, pods
        envs = [{**method.env, "STAGEWIRE_SOCKET": str(p.socket)} for p in pods] or [{**method.env}]
        self.sender = site.worker(envs[0], there=not method.one_host)
        self.receiver = site.worker(envs[-1])
        self.pids = [self.sender.pid, self.receiver.pid, *(pod.process.pid for pod in pods)]

        module = method.module
        self.receiver.start(importlib.import_module, module.__name__, reply=False)  # meanwhile
        self.sender.create(
            Sending, site.pattern, module.Sender, SENDER_HOST, *method.sender_arguments
        )
        where = RECEIVER_HOST, self.sender.call("address")
        self.receiver.create(
            Receiving, site.pattern, module.Receiver, *where, *method.receiver_arguments
        )
        self._pause(True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Workers are stopped between their turns, as some peers spin when idle."""
        self._pause(False)
        try:
            yield
        finally:
            self._pause(True)

    def turn(self, measure: Callable[..., None], *arguments: object) -> Turn:
        """Calls `measure(self, *arguments, samples)` with the workers running."""

        def run(samples: Samples) -> None:
            with self.running():
                measure(self, *arguments, samples)

        return run

    def numbers(self, count: int) -> range:
        """For payloads that differ from all recent ones."""
        first, *_ = itertools.islice(self._numbers, count)
        return range(first, first + count)

    def gets(self, case: Case) -> list[float]:
        """The seconds for each of a burst that has been put."""
        numbers = self.numbers(case.burst)
        tickets, _ = self.sender.call("put", case, numbers)
        seconds: list[float] = self.receiver.call("get", numbers, tickets)
        self.receiver.call("check", case)
        return seconds

    def hand_over(self, case: Case, count: int, pause: float = 0.002) -> list[float]:
        """The seconds from each `put` to the return of a `get` that began `pause` before."""
        ends = []
        for number in self.numbers(count):
            self.receiver.start("wait_for", number)
            self.sender.start("put_soon", case, number, pause, reply=False)
            ends.append(self.receiver.result())
        return [end - start for start, end in zip(self.sender.call("starts"), ends, strict=True)]

    def _pause(self, paused: bool) -> None:
        self.sender.pause(paused)
        self.receiver.pause(paused)
