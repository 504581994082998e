"""Pods in network namespaces on one bridge, their programs, and what can be done to them."""

import contextlib
import itertools
import math
import os
import platform
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench.soak.reckoning import HANG_SECONDS, LONGEST_FAULT, Log
from dev.rig import Rig, RigPod, wait_until

_numbers = itertools.count(2)  # of namespaces, each of which has that address
_ENDS = "sport", "dport"
_RECVFROM = {"x86_64": "45", "aarch64": "207"}


@dataclass(frozen=True)
class Layout:
    module: str  # of the programs
    roles: Mapping[str, str]  # by stage
    replicas: int
    edges: Sequence[Mapping[str, str | int]]


PAYLOADS = Layout(
    "bench.soak.programs",
    {"a": "send", "b": "receive"},
    3,
    [{"from": "a", "to": "b", "payloadSize": "110Mi", "ttl": "1h"}],
)
_RING = "front", "middle", "last", "front"
REQUESTS = Layout(
    "bench.soak.requests",
    {stage: stage for stage in _RING},
    2,
    [
        {"from": x, "to": y, "payloadSize": "4Mi", "inFlight": 8}
        for x, y in itertools.pairwise(_RING)
    ],
)


@dataclass
class Place:
    """A namespace, and the pod that is in it now."""

    stage: str
    link: str
    host: str
    prefix: list[str]
    pod: RigPod = field(init=False)
    log: Path = Path(os.devnull)
    program: subprocess.Popen[bytes] = field(init=False)


class Site:
    def __init__(
        self, stack: contextlib.ExitStack, layout: Layout, folder: Path, pattern: Path, seed: int
    ) -> None:
        self.layout = layout
        self._folder, self._pattern, self._seeds = folder, pattern, itertools.count(seed << 16)
        self._logs: dict[Path, RigPod] = {}
        self._ended: dict[Path, float] = {}
        self._destroyed: dict[Path, float] = {}  # by the pod's folder
        _ip("link set lo up", "link add soak type bridge", "address add 10.202.0.1/24 dev soak")
        _ip("link set soak up")
        stack.callback(_ip, "link delete soak")
        stages = (stage for stage in layout.roles for _ in range(layout.replicas))
        self.places = [stack.enter_context(_namespace(next(_numbers), each)) for each in stages]
        self.rig = stack.enter_context(contextlib.closing(Rig(layout.edges)))
        for place in self.places:
            place.pod = self.rig.add(place.stage, place.host, place.prefix)
        self.rig.wait_connected(120)
        for place in self.places:
            self.start_program(place)
            stack.callback(self.kill, place)

    def logs(self) -> Iterator[Log]:
        for path, pod in self._logs.items():
            destroyed = self._destroyed.get(pod.folder, math.inf)
            yield Log(path.read_text().splitlines(), self._ended.get(path), destroyed)

    def new_log(self, pod: RigPod) -> Path:
        path = self._folder / f"{len(self._logs)}.log"
        path.touch()
        self._logs[path] = pod
        return path

    def start_program(self, place: Place) -> None:
        earlier, place.log = place.log, self.new_log(place.pod)
        role = self.layout.roles[place.stage]
        arguments = role, place.log, self._pattern, next(self._seeds), earlier
        argv = [sys.executable, "-m", self.layout.module, *map(str, arguments)]
        place.program = subprocess.Popen(argv, env=place.pod.env)
        wait_until(lambda: b"began" in place.log.read_bytes(), "a program to begin", 120)

    def stop(self, place: Place, seconds: float = HANG_SECONDS + 1) -> None:
        place.program.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):  # its log will show a hang
            place.program.wait(seconds)
        self.kill(place)

    def kill(self, place: Place) -> None:
        place.program.kill()
        place.program.wait()
        self._ended.setdefault(place.log, time.monotonic())

    # The faults

    def kill_agent(self, place: Place, rng: random.Random) -> None:
        place.pod.kill()
        time.sleep(rng.uniform(0, 2))
        place.pod.start()

    def kill_program(self, place: Place, rng: random.Random) -> None:
        if place.stage == "b":
            _stop_inside_a_call(place.program)
        self.kill(place)
        self.rig.note_restart(place.pod)
        self.start_program(place)

    def destroy_pod(self, place: Place, rng: random.Random) -> None:
        if place.stage == "b":
            _stop_inside_a_call(place.program)
        self.kill(place)
        self._destroyed[place.pod.folder] = time.monotonic()
        self.rig.remove(place.pod)
        (place.pod.folder / "pool").unlink()
        place.pod = self.rig.add(place.stage, place.host, place.prefix, like=place.pod)
        self.start_program(place)

    def suspend_agent(self, place: Place, rng: random.Random) -> None:
        _suspend(place.pod.process, rng)

    def suspend_program(self, place: Place, rng: random.Random) -> None:
        _suspend(place.program, rng)

    def cut_connections(self, place: Place, rng: random.Random) -> None:
        """Some of those between agents, with a reset."""
        ports = " or ".join(f"{end} = :{p.pod.ports.data}" for p in self.places for end in _ENDS)
        far = "dport" if place.stage == "a" else "sport"  # the one that the kernel chose
        some = f"( {ports} ) and {far} >= :{rng.randrange(40000, 52000)}"
        argv = [*place.prefix, "ss", "--kill", "--tcp", "state", "established", some]
        subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)

    def partition(self, place: Place, rng: random.Random) -> None:
        _ip(f"link set {place.link} nomaster")  # so that packets vanish, with no error
        time.sleep(rng.uniform(1, LONGEST_FAULT))
        _ip(f"link set {place.link} master soak")


def _suspend(process: subprocess.Popen[bytes], rng: random.Random) -> None:
    process.send_signal(signal.SIGSTOP)
    time.sleep(rng.uniform(0.5, LONGEST_FAULT))
    process.send_signal(signal.SIGCONT)


def _stop_inside_a_call(process: subprocess.Popen[bytes]) -> None:
    """Between `take` and its line in the log, a payload is delivered and no log would show it."""
    proc = Path(f"/proc/{process.pid}")

    def stopped_there() -> bool:
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: (proc / "stat").read_text().split()[2] == "T")
        if (proc / "syscall").read_text().split()[0] == _RECVFROM[platform.machine()]:
            return True
        process.send_signal(signal.SIGCONT)
        return False

    wait_until(stopped_there, "a receiver to be in a call", 60)


@contextlib.contextmanager
def _namespace(number: int, stage: str) -> Iterator[Place]:
    hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        link, host = f"pod{number}", f"10.202.0.{number}"
        prefix = ["nsenter", f"--target={holder.pid}", "--net"]
        _ip(f"link add {link} master soak up type veth peer name eth0 netns {holder.pid}")
        for command in ("link set lo up", f"address add {host}/24 dev eth0", "link set eth0 up"):
            subprocess.run([*prefix, "ip", *command.split()], check=True)
        yield Place(stage, link, host, prefix)


def _ip(*commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)
