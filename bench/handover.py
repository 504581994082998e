"""Real vLLM: from prefill's end until the blocks are in decode's cache, with each KV connector."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench import report
from bench.methods import mooncake, nixl
from bench.network import RECEIVER_HOST, SENDER_HOST
from bench.pairs import Site
from bench.samples import Samples, take_turns
from bench.targets import OURS, Target
from dev import CACHE, ROOT, peers, vllm_cpu
from dev.rig import wait_until

_PEERS_FOLDER = CACHE / "vllm-peers"
_SHARED_TOKENS = {"100 tokens": 0, "1,892 tokens": 1792}  # each prompt also has 100 of its own
_IDLE_SECONDS = 10.0
_SETTLING_SECONDS = 0.2
_STOP_SECONDS = 30.0
_FLAGS = (
    *("--dtype=float32", "--enforce-eager", "--max-model-len=2048"),
    *("--kv-cache-memory-bytes=256M", "--scheduler-cls=bench.vllm_hooks.TimedScheduler"),
)


class _Connector(NamedTuple):
    config: Mapping[str, Any]
    env: Mapping[str, str]
    protocol: str = "nixl"  # as vllm-router calls it


_CONNECTORS = {
    OURS: _Connector(
        {"kv_connector": "StagewireKVConnector", "kv_connector_module_path": "stagewire.vllm"}, {}
    ),
    "NixlConnector": _Connector({"kv_connector": "NixlConnector"}, nixl.TUNED),
    "MooncakeConnector": _Connector(
        {
            "kv_connector": "MooncakeConnector",
            "kv_connector_module_path": "bench.vllm_hooks",
            "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
        },
        mooncake.TUNED,
        "mooncake",
    ),
}
_PEERS = [name for name in _CONNECTORS if name != OURS]


def install() -> None:
    vllm_cpu.install()
    peers.install(*peers.NIXL, folder=_PEERS_FOLDER)


def measure(site: Site, count: int, samples: Samples) -> None:
    folder = Path(site.stack.enter_context(tempfile.TemporaryDirectory()))
    services = [_Service(site, name, folder, 8000 + 10 * n) for n, name in enumerate(_CONNECTORS)]
    for service in services:
        service.wait_until_ready()
    answers = {service.name: service.ask(_prompt(1792, seed=0)) for service in services}
    if len(set(answers.values())) > 1:
        raise AssertionError(f"the connectors gave different answers: {answers}")
    take_turns(
        [{case: partial(each.hand_over, case) for case in _SHARED_TOKENS} for each in services],
        3 * count,
        samples,
    )
    take_turns([{"idle": service.idle} for service in services], -(-count // 3), samples)


def targets() -> Iterator[Target]:
    def lead(others: Sequence[str], measure: str, case: str, samples: Samples) -> float:
        best = min(samples.median(measure, peer, case) for peer in others)
        return best / samples.median(measure, OURS, case)

    for case in _SHARED_TOKENS:
        yield Target(
            f"Speed ÷ the better peer's, {case}", "≥", 1.3, partial(lead, _PEERS, "hand-over", case)
        )
    for peer in _PEERS:
        yield Target(f"{peer}'s idle CPU ÷ ours", "≥", 1, partial(lead, [peer], "cores", "idle"))


def markdown(samples: Samples) -> str:
    def row(name: str) -> list[str]:
        times = (
            f"{1000 * samples.median('hand-over', name, case):.1f} ms" for case in _SHARED_TOKENS
        )
        return [name, *times, f"{100 * samples.median('cores', name, 'idle'):.2f}%"]

    header = ["", *_SHARED_TOKENS, "Idle, of a core"]
    return report.section("vLLM's hand-over: p50", header, map(row, _CONNECTORS))


class _Service:
    """Prefill in the sender's namespace, and decode and vllm-router in the receiver's."""

    def __init__(self, site: Site, name: str, folder: Path, port: int) -> None:
        self.name, self._site, self._folder, self._port = name, site, folder, port
        self._log, connector = folder / name, _CONNECTORS[name]
        self._log.touch()
        pods = site.rig() if name == OURS else []
        self._agents = [psutil.Process(pod.process.pid) for pod in pods]
        self._servers: list[psutil.Process] = []
        self._urls = [f"http://{SENDER_HOST}:{port + 1}", f"http://{RECEIVER_HOST}:{port + 2}"]
        for at, (role, host) in enumerate([("producer", SENDER_HOST), ("consumer", RECEIVER_HOST)]):
            paths = ROOT / "agent", ROOT, _PEERS_FOLDER
            env = vllm_cpu.environment() | {**connector.env, "VLLM_HOST_IP": host}
            env |= {"PYTHONPATH": ":".join(map(str, paths)), "HANDOVER_LOG": str(self._log)}
            env |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": host}
            env |= {"STAGEWIRE_SOCKET": str(pods[at].socket)} if pods else {}
            config = json.dumps({**connector.config, "kv_role": f"kv_{role}"})
            argv = ["vllm", "serve", vllm_cpu.MODEL, *_FLAGS, f"--kv-transfer-config={config}"]
            argv += [f"--host={host}", f"--port={port + 1 + at}"]
            # Prefill's prefix cache keeps the rounds short. Decode has none, so every block moves.
            argv = [*argv, "--no-enable-prefix-caching"] if at else [*site.there, *argv]
            self._start(argv, env, role)

    def wait_until_ready(self) -> None:
        for url in self._urls:
            wait_until(partial(self._answers, url), f"{self.name} at {url}", 900, pause=1)
        # NixlConnector pins each worker to the last core, where the two would take turns.
        for process in self._engines():
            for thread in process.threads():
                os.sched_setaffinity(thread.id, os.sched_getaffinity(0))
        protocol = _CONNECTORS[self.name].protocol
        argv = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
        argv += ["--prefill", self._urls[0], "8998" if protocol == "mooncake" else "none"]
        argv += ["--decode", self._urls[1], "--kv-connector", protocol, "--log-level=warning"]
        argv += [f"--port={self._port}", f"--prometheus-port={self._port + 3}"]
        self._start(argv, os.environ, "router")
        wait_until(partial(self._answers, f"http://127.0.0.1:{self._port}"), "the router", 60)
        self._signal(signal.SIGSTOP)

    def ask(self, prompt: Sequence[int], tokens: int = 8) -> str:
        body = {"model": vllm_cpu.MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with self._running(), urllib.request.urlopen(request, timeout=300) as response:
            return str(json.load(response)["choices"][0]["text"])

    def hand_over(self, case: str, samples: Samples) -> None:
        self._log.write_text("")
        self.ask(_prompt(_SHARED_TOKENS[case], random.random()), tokens=1)
        noted = dict(map(str.split, self._log.read_text().splitlines()))
        if noted.keys() != {"prefilled", "received"}:
            raise AssertionError(f"{self.name} did not hand the cache over: {noted}")
        samples.add(
            ("hand-over", self.name, case), [float(noted["received"]) - float(noted["prefilled"])]
        )

    def idle(self, samples: Samples) -> None:
        """The CPU of both servers' processes, and of our agents."""
        clocks = [(~each.pid << 3) | 2 for each in self._engines() + self._agents]  # each one's own
        with self._running():
            before = sum(map(time.clock_gettime, clocks))
            time.sleep(_IDLE_SECONDS)
            used = sum(map(time.clock_gettime, clocks)) - before
        samples.add(("cores", self.name, "idle"), [used / _IDLE_SECONDS])

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """It is stopped outside its turns, as an idle NixlConnector takes a core at each end."""
        self._signal(signal.SIGCONT)
        time.sleep(_SETTLING_SECONDS)
        yield
        time.sleep(_SETTLING_SECONDS)
        self._signal(signal.SIGSTOP)

    def _signal(self, signum: int) -> None:
        for server in self._servers:
            os.killpg(server.pid, signum)

    def _engines(self) -> list[psutil.Process]:
        return [each for root in self._servers[:2] for each in (root, *root.children(True))]

    def _answers(self, url: str) -> bool:
        if any(process.status() == psutil.STATUS_ZOMBIE for process in self._servers):
            logs = (path.read_text()[-3000:] for path in self._folder.glob(f"{self.name}.*"))
            raise AssertionError(f"a server with {self.name} has exited:\n{''.join(logs)}")
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
        return False

    def _start(self, argv: list[str], env: Mapping[str, str], role: str) -> None:
        with (self._folder / f"{self.name}.{role}").open("w") as log:
            process = subprocess.Popen(
                argv, env=env, stdout=log, stderr=log, start_new_session=True
            )
        self._site.stack.callback(_stop, process)
        self._servers.append(psutil.Process(process.pid))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """It is asked first, as vLLM that is killed leaves its queues in /dev/shm."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGCONT)
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _prompt(shared: int, seed: float) -> list[int]:
    common, own = random.Random(0), random.Random(seed + 1)
    return [*common.choices(range(100, 40000), k=shared), *own.choices(range(100, 40000), k=100)]
