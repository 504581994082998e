"""Running the conformance suite between two processes, each with an agent of its own."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from stagewire.devices.accelerator import find_device
from stagewire.doctor.conformance import BUDGET, CHECKS, End, Mismatch, rate
from stagewire.errors import StagewireError
from stagewire.pool.layout import PEERS_EDGE
from stagewire.protocol.local import AddSender, EngineSetup
from stagewire.standalone import StandaloneAgent, StandaloneConfig
from stagewire.wire import connect


class Target(msgspec.Struct, frozen=True):
    engine: str
    device: str
    protocol: str
    host: str


class Result(NamedTuple):
    what: str
    fault: str = ""


def run_checks(target: Target) -> Iterator[Result]:
    """Yield each check's result. It stops at a failure, which leaves the processes out of step."""
    if target.engine == "Stream" and target.protocol not in ("", "tcp"):
        yield Result("It starts", f"Stream uses only TCP; for {target.protocol}, name an --engine")
        return
    secret = os.urandom(32)
    with contextlib.ExitStack() as stack:
        try:
            end = stack.enter_context(_end(target, secret, sends=False))
            if engine := end.wire.client.engine("sender", end.peer):
                engine.self_test()
        except StagewireError as error:
            yield Result("It starts", str(error))
            return
        argv, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
        sender = stack.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe))
        stack.callback(sender.kill)
        assert sender.stdin is not None
        assert sender.stdout is not None
        sender.stdin.write(msgspec.json.encode((target, secret, _port(end))) + b"\n")
        sender.stdin.flush()
        what = "The sender starts"
        try:
            if not (message := _read_message(sender.stdout)).isdigit():
                raise Mismatch(message or "it has crashed")
            _meet(end, target.host, int(message))
            for check in CHECKS:
                what = check.__doc__ or ""
                check(end)
                end.barrier()
                yield Result(what)
            what = "The transfer rate"
            yield Result(f"A get of {BUDGET >> 20} MiB runs at {rate(end) / 1e9:.2f} GB/s")
        except (Mismatch, StagewireError) as error:
            sender.kill()
            yield Result(what, _read_message(sender.stdout) or str(error))


_PREFIX = "doctor: "  # the engines print to stdout too


def _read_message(output: Iterator[bytes]) -> str:
    lines = (line.decode(errors="replace").strip() for line in output)
    return next((line.removeprefix(_PREFIX) for line in lines if line.startswith(_PREFIX)), "")


@contextlib.contextmanager
def _end(target: Target, secret: bytes, sends: bool) -> Iterator[End]:
    """Start an agent and connect to it. The two ends use different devices, if there are two."""
    rank, by_agents = int(sends), target.engine == "Stream"
    device = "cpu" if target.device == "cpu" else str(find_device(target.device, rank)[0])
    setup = EngineSetup("cpu" if by_agents else target.device, target.protocol)
    logging.getLogger("stagewire.agent").disabled = True  # a failed check leaves payloads behind
    agent = StandaloneAgent(
        StandaloneConfig(target.host, target.host, 0, secret, BUDGET, target.engine, setup)
    )
    with contextlib.closing(agent), connect(rank=rank, socket=agent.socket) as wire:
        yield End(wire, PEERS_EDGE, sends, device, moves=by_agents)


def _port(end: End) -> int:
    return end.wire.client.welcome.address[1]


def _meet(end: End, host: str, port: int) -> None:
    end.wire.client.call(AddSender(host, port), 30.0)


def _send() -> None:
    line = sys.stdin.buffer.readline()
    target, secret, port = msgspec.json.decode(line, type=tuple[Target, bytes, int])
    try:
        with _end(target, secret, sends=True) as end:
            _meet(end, target.host, port)
            print(f"{_PREFIX}{_port(end)}", flush=True)
            for check in CHECKS:
                check(end)
                end.barrier()
            rate(end)
            sys.stdin.read()
    except (Mismatch, StagewireError) as error:
        print(f"{_PREFIX}at the sender, {error}", flush=True)


if __name__ == "__main__":
    _send()
