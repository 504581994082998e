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
from stagewire.doctor.readiness import read_own
from stagewire.errors import StagewireError
from stagewire.pool.layout import PEERS_EDGE
from stagewire.protocol.local import EngineSetup, Meet, Noted
from stagewire.standalone import OwnAgent, Wish
from stagewire.wire import connect


class Subject(msgspec.Struct, frozen=True):
    engine: str
    device: str
    protocol: str
    host: str


class Finding(NamedTuple):
    what: str
    fault: str = ""


def examine(subject: Subject) -> Iterator[Finding]:
    """It ends at the first fault, as the two processes are then out of step."""
    secret = os.urandom(32)
    with contextlib.ExitStack() as stack:
        try:
            end = stack.enter_context(_end(subject, secret, sends=False))
            if engine := end.wire.ends.outlet(end.peer).engine:
                read_own(engine.station)
        except StagewireError as error:
            yield Finding("It starts", str(error))
            return
        argv, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
        sender = stack.enter_context(subprocess.Popen(argv, stdin=pipe, stdout=pipe))
        stack.callback(sender.kill)
        assert sender.stdin is not None
        assert sender.stdout is not None
        sender.stdin.write(msgspec.json.encode((subject, secret, _port(end))) + b"\n")
        sender.stdin.flush()
        what = "The sender starts"
        try:
            if not (said := _word_of(sender.stdout)).isdigit():
                raise Mismatch(said or "it has crashed")
            _meet(end, subject.host, int(said))
            for check in CHECKS:
                what = check.__doc__ or ""
                check(end)
                end.meet()
                yield Finding(what)
            what = "The transfer rate"
            yield Finding(f"A get of {BUDGET >> 20} MiB runs at {rate(end) / 1e9:.2f} GB/s")
        except (Mismatch, StagewireError) as error:
            sender.kill()
            yield Finding(what, _word_of(sender.stdout) or str(error))


_SAYS = "doctor: "  # the engines print to stdout too


def _word_of(output: Iterator[bytes]) -> str:
    lines = (line.decode(errors="replace").strip() for line in output)
    return next((line.removeprefix(_SAYS) for line in lines if line.startswith(_SAYS)), "")


@contextlib.contextmanager
def _end(subject: Subject, secret: bytes, sends: bool) -> Iterator[End]:
    """The two ranks have a device each, if there are two."""
    rank, by_agents = int(sends), subject.engine == "Stream"
    device = "cpu" if subject.device == "cpu" else str(find_device(subject.device, rank)[0])
    setup = EngineSetup("cpu" if by_agents else subject.device, subject.protocol)
    logging.getLogger("stagewire.agent").disabled = True  # a failed check leaves payloads behind
    agent = OwnAgent(Wish(subject.host, subject.host, 0, secret, BUDGET, subject.engine, setup))
    with contextlib.closing(agent), connect(rank=rank, socket=agent.socket) as wire:
        yield End(wire, PEERS_EDGE, sends, device, moves=by_agents)


def _port(end: End) -> int:
    return end.wire.ends.connections.welcome.address[1]


def _meet(end: End, host: str, port: int) -> None:
    end.wire.ends.connections.call(30.0, lambda on: on.expect(Meet(host, port), Noted))


def _send() -> None:
    line = sys.stdin.buffer.readline()
    subject, secret, port = msgspec.json.decode(line, type=tuple[Subject, bytes, int])
    try:
        with _end(subject, secret, sends=True) as end:
            _meet(end, subject.host, port)
            print(f"{_SAYS}{_port(end)}", flush=True)
            for check in CHECKS:
                check(end)
                end.meet()
            rate(end)
            sys.stdin.read()
    except (Mismatch, StagewireError) as error:
        print(f"{_SAYS}at the sender, {error}", flush=True)


if __name__ == "__main__":
    _send()
