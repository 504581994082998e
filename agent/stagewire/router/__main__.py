"""The router's process, and the loop that tells it of its workers."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.client import HTTPException

import msgspec
import zmq

from stagewire.errors import StagewireError
from stagewire.protocol import local, vllm
from stagewire.protocol.local import Server
from stagewire.router import helper
from stagewire.router.workers import Workers, address_of
from stagewire.wire import connect

# A round is three steps and a pause. The router is sure to keep a worker for only 4 s.
_STEP_SECONDS, _PAUSE_SECONDS = 1.0, 0.5
_TYPES = {vllm.PREFILL: "P", vllm.DECODE: "D"}


class Router:
    def __init__(self) -> None:
        self._wire = connect()
        self._workers = Workers()
        self._listed: Sequence[Server] = ()
        self._probes = ThreadPoolExecutor(64)
        names = vllm.API_KEY, vllm.WORKERS_PREFIX + vllm.API_KEY
        self._helper = helper.Helper(next(filter(None, map(os.environ.get, names)), ""))
        self._host = os.environ.get(vllm.LISTEN_VARIABLE) or _any_address()
        self._metrics_port = int(os.environ["STAGEWIRE_PORT_PROMETHEUS"])

    def run(self, arguments: Sequence[str]) -> int:
        """It starts once it has workers, so that it never listens and cannot serve."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        print("waiting for a ready pod of prefill, and one of decode", flush=True)
        while {server.stage for server in self._reachable()} < _TYPES.keys():
            time.sleep(_PAUSE_SECONDS)
        self._check_key()
        with socket.create_server((helper.HOST, 0)) as spare:
            discovery = f"{helper.HOST}:{spare.getsockname()[1]}"
        registrations = zmq.Context().socket(zmq.DEALER)
        registrations.linger = 0
        registrations.connect(f"tcp://{discovery}")
        process = self._start(discovery, arguments)
        # On SIGTERM it takes no more connections, and exits when its requests have ended.
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, lambda *_: process.terminate())
        while True:
            self._register(registrations)
            self._report_load()
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(_PAUSE_SECONDS)

    def _check_key(self) -> None:
        """Or it would be ready, and every request refused."""
        servers = self._reachable()
        accepting = {server.stage for server in servers if self._accepts_key(server)}
        for stage in sorted({server.stage for server in servers} - accepting):
            sys.exit(
                f"{stage} wants an API key that the router lacks; give both stages one"
                f" {vllm.API_KEY}, by env or envFrom, or set it for the router too"
            )

    def _accepts_key(self, server: Server) -> bool:
        with contextlib.suppress(OSError, HTTPException):
            asked = server.host, server.port, "/v1/models", _STEP_SECONDS, self._helper.api_key
            return helper.fetch(*asked)[0] != HTTPStatus.UNAUTHORIZED
        return True

    def _start(self, discovery: str, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
        key, kubeconfig = self._helper.api_key, os.memfd_create("kubeconfig")
        os.write(kubeconfig, self._helper.kubeconfig.encode())
        flags = {
            "--host": f"[{self._host}]" if ":" in self._host else self._host,
            "--port": os.environ["STAGEWIRE_PORT_HTTP"],
            "--prometheus-host": self._host,
            "--prometheus-port": self._metrics_port,
            "--vllm-discovery-address": discovery,
            "--service-discovery-port": self._helper.server_port,
            "--prefill-selector": "=".join(helper.SELECTOR),
        }
        argv = [
            *(
                sys.executable,
                "-m",
                "stagewire.router.launch",
                key and f"{self._helper.url}/authorize",
            ),
            *arguments,
            *("--vllm-pd-disaggregation", "--service-discovery"),
            *(str(word) for flag in flags.items() for word in flag),
        ]
        env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        env |= {"KUBECONFIG": f"/proc/self/fd/{kubeconfig}", "OPENAI_API_KEY": key}
        return subprocess.Popen(argv, env=env, pass_fds=[kubeconfig])

    def _reachable(self) -> list[Server]:
        """The router retries nothing, and a crash takes longer to reach the routes."""
        with contextlib.suppress(StagewireError):
            reply = self._wire.client.call(local.ListServers(self._workers.in_use), _STEP_SECONDS)
            assert isinstance(reply, local.Servers)
            self._listed = reply.servers
        answers = self._probes.map(_is_listening, self._listed)
        return [server for server, is_up in zip(self._listed, answers, strict=True) if is_up]

    def _register(self, registrations: zmq.Socket[bytes]) -> None:
        servers = self._helper.workers = self._reachable()
        for server in servers:
            address = address_of(server)
            message = {
                "type": _TYPES[server.stage],
                "http_address": address,
                "zmq_address": address,
            }
            with contextlib.suppress(zmq.Again):
                registrations.send(msgspec.msgpack.encode(message), zmq.DONTWAIT)
        self._workers.registered(servers, time.monotonic())

    def _report_load(self) -> None:
        began, host = time.monotonic(), {"0.0.0.0": helper.HOST, "::": "::1"}.get(self._host)
        with contextlib.suppress(OSError, HTTPException, StagewireError):
            _, metrics = helper.fetch(
                host or self._host, self._metrics_port, "/metrics", _STEP_SECONDS
            )
            self._workers.observe(metrics.decode(), began)
            self._wire.client.call(local.Load("", 0, self._workers.open_requests), 0.0)


def _any_address() -> str:
    return "::" if ":" in os.environ["STAGEWIRE_HOST"] else "0.0.0.0"


def _is_listening(server: Server) -> bool:
    try:
        socket.create_connection((server.host, server.port), _STEP_SECONDS).close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    sys.exit(Router().run(sys.argv[1:]))
