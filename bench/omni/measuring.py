"""From one stage's call until the next stage has the chunks or the KV cache, by each connector."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from bench import report
from bench.methods import mooncake
from bench.network import RECEIVER_HOST, SENDER_HOST
from bench.omni.loading import make_stage
from bench.pairs import Site
from bench.payloads import Case
from bench.samples import Samples, Turns, take_turns
from bench.targets import OURS, Target
from dev import ROOT, vllm_cpu
from dev.remote import Remote
from stagewire.protocol.omni import CONNECTOR_NAME
from stagewire.units import KiB, MiB

# Each with how often a turn times it. A burst is one chunk for each of so many requests.
_CHUNKS = {
    Case("4 KiB chunk", 4 * KiB, 1): 100,
    Case("4 KiB chunks of 16 requests", 4 * KiB, 16): 30,
    Case("16 MiB chunk", 16 * MiB, 1): 8,
}
_CACHES = {
    Case("16 MiB KV cache", 16 * MiB, 1, tensors=64): 8,
    Case("186 MB KV cache", 56 * 3248 * KiB, 1, tensors=56): 7,  # the first two fault in pages
}
_CASES = [case.name for case in (*_CHUNKS, *_CACHES)]
_FIRST_PORT = 10_000
_MEASURE = "send to receive"


class _Connector(NamedTuple):
    name: str
    extra: Mapping[str, Any] = {}
    env: Mapping[str, str] = {}
    one_host: bool = False
    spinning: str = ""  # the names of the sender's threads that are to run at the lowest priority


_MOONCAKE = _Connector(
    "MooncakeTransferEngineConnector",
    # It would pin a pool on "cpu", which takes CUDA.
    {"protocol": "tcp", "memory_pool_device": "cpu:0", "memory_pool_size": 512 * MiB},
    mooncake.TUNED,
)
_SHARED = _Connector("SharedMemoryConnector", one_host=True)
_CONNECTORS = {
    OURS: _Connector(CONNECTOR_NAME),
    _MOONCAKE.name: _MOONCAKE,
    f"{_MOONCAKE.name}, idle priority": _MOONCAKE._replace(spinning="mooncake-sender"),
    _SHARED.name: _SHARED,
}


def install() -> None:
    vllm_cpu.install()


def measure(site: Site, count: int, samples: Samples) -> None:
    pairs = [_Pair(site, name) for name in _CONNECTORS]
    take_turns([pair.turns() for pair in pairs], count, samples)


def targets() -> Iterator[Target]:
    def lead(peer: str, case: str, samples: Samples) -> float:
        settings = (name for name, each in _CONNECTORS.items() if each.name == peer)
        best = min(samples.median(_MEASURE, name, case) for name in settings)
        return best / samples.median(_MEASURE, OURS, case)

    for case, peer in itertools.product(_CASES, (_MOONCAKE.name, _SHARED.name)):
        yield Target(f"{case}: speed ÷ `{peer}`", "≥", 1, partial(lead, peer, case))


def markdown(samples: Samples) -> str:
    def row(name: str) -> list[str]:
        medians = (samples.median(_MEASURE, name, case) for case in _CASES)
        return [name, *(report.amount(_MEASURE, each) for each in medians)]

    return report.section("vLLM-Omni's callers: p50", ["", *_CASES], map(row, _CONNECTORS))


class _Pair:
    _numbers = itertools.count()

    def __init__(self, site: Site, name: str) -> None:
        """Its processes go on loading after this returns."""
        self._name, self._connector = name, (connector := _CONNECTORS[name])
        pods = site.rig() if name == OURS else []
        port = _FIRST_PORT + 1000 * list(_CONNECTORS).index(name)
        self._stages: list[Remote] = []
        for number, host in enumerate([SENDER_HOST, RECEIVER_HOST]):
            env = vllm_cpu.environment() | {**connector.env, "VLLM_LOGGING_LEVEL": "CRITICAL"}
            env |= {"PYTHONPATH": f"{ROOT / 'agent'}:{ROOT}", "PYTHONWARNINGS": "ignore"}
            env |= {"STAGEWIRE_SOCKET": str(pods[number].socket)} if pods else {}
            prefix = [] if number or connector.one_host else site.there
            site.stack.callback((stage := Remote(prefix, env, str(vllm_cpu.PYTHON))).close)
            extra = {**connector.extra, "host": host, "zmq_port": port}
            stage.start(make_stage, number, site.pattern, connector.name, extra)
            self._stages.append(stage)
        self._sender, self._receiver = self._stages

    def turns(self) -> Turns:
        for stage in self._stages:
            stage.result()
        self._receiver.call("meet", self._sender.call("addresses"))
        self._pause(True)
        ways = (_CHUNKS, self._chunks), (_CACHES, self._cache)
        return {
            case.name: partial(self._turn, way, case, count)
            for cases, way in ways
            for case, count in cases.items()
        }

    def _turn(self, way: Callable[[Case], float], case: Case, count: int, samples: Samples) -> None:
        with self._running():
            samples.add((_MEASURE, self._name, case.name), [way(case) for _ in range(count)])
            if self._connector.spinning:  # they exist once the first round has used them
                self._sender.call("lower_priority", self._connector.spinning)

    def _chunks(self, case: Case) -> float:
        numbers = list(itertools.islice(self._numbers, case.burst))
        self._receiver.start("receive_chunks", case, numbers)
        self._sender.start("send_chunks", case, numbers, reply=False)
        return float(self._receiver.result() - self._sender.call("began"))

    def _cache(self, case: Case) -> float:
        """The next stage is given the request once the first has finished it."""
        sending = self._sender.call("send_cache", case, number := next(self._numbers))
        return float(sending + self._receiver.call("receive_cache", case, number))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._pause(False)
        yield
        self._pause(True)

    def _pause(self, paused: bool) -> None:
        for stage in self._stages:
            stage.pause(paused)
