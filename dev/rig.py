"""Real agent processes under the real planner, with no stage programs: for tests and benchmarks."""

import asyncio
import dataclasses
import os
import random
import secrets
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

import stagewire
from stagewire.protocol.control import Heartbeat, Report, Routes
from stagewire.protocol.local import SOCKET_NAME, EdgeRoles, Replicas
from stagewire_operator.api.parse import parse_pipeline
from stagewire_operator.api.spec import Stage
from stagewire_operator.control.hub import Hub, Term, control_context
from stagewire_operator.local.ports import PortsInUse
from stagewire_operator.local.runner import write_secret
from stagewire_operator.plan.environment import agent_environment
from stagewire_operator.plan.events import Event
from stagewire_operator.plan.fan_out import asked_replicas, with_replicas
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.roles import observed_roles, with_declared
from stagewire_operator.plan.rosters import with_rosters
from stagewire_operator.plan.routes import routes_for, with_revisions, with_roles
from stagewire_operator.plan.sizing import stage_hash, transport_of
from stagewire_operator.plan.world import (
    FIRST_SET,
    PORT_RANGE,
    Phase,
    Pod,
    PodPlan,
    Scale,
    SharedHost,
    World,
)

T = TypeVar("T")

_TEMPLATE = {"spec": {"containers": [{"name": "main"}]}}


def wait_until(
    condition: Callable[[], T], what: str = "", seconds: float = 30, pause: float = 0.002
) -> T:
    """The first true result of `condition`. `pause` is the first between two tries."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what or condition} after {seconds}s")
        time.sleep(pause)
        pause = min(1.5 * pause, seconds / 300)
    return result


class RigPod:
    def __init__(
        self, planned: PodPlan, secret_file: Path, host: str, prefix: Sequence[str], node: str
    ) -> None:
        self.pod = Pod(
            planned, str(uuid.uuid4()), planned.stage, Phase.READY, 0.0, host=host, node=node
        )
        self.uid, self.host, self.ports = self.pod.uid, host, planned.agent.ports
        self.folder = secret_file.parent / self.uid[:8]
        self.folder.mkdir()
        self.socket = self.folder / SOCKET_NAME
        self.env = {
            **os.environ,
            **agent_environment(
                planned, str(self.socket), str(secret_file), str(secret_file.parent)
            ),
            "STAGEWIRE_HOST": host,
            "STAGEWIRE_POD_UID": self.uid,
        }
        self._prefix = prefix
        self._wire: stagewire.Wire | None = None
        self.start()

    @property
    def wire(self) -> stagewire.Wire:
        self._wire = self._wire or stagewire.connect(socket=self.socket)
        return self._wire

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def start(self) -> None:
        with (self.folder / "log").open("a") as log:
            argv = [*self._prefix, sys.executable, "-m", "stagewire.agent"]
            self.process = subprocess.Popen(argv, env=self.env, stderr=log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def restart(self) -> None:
        self.kill()
        self.start()

    def close(self) -> None:
        if self._wire:
            self._wire.close()
        self.kill()


class Rig:
    """Plays the operator, on a thread of its own."""

    def __init__(
        self,
        edges: Sequence[Mapping[str, Any]],
        stages: Mapping[str, Mapping[str, Any]] | None = None,
        first_port: int | None = None,
        **spec: Any,
    ) -> None:
        names = dict.fromkeys(edge[end] for edge in edges for end in ("from", "to"))
        spec["stages"] = [
            {"name": n, "template": _TEMPLATE, **(stages or {}).get(n, {})} for n in names
        ]
        spec |= {"edges": list(edges), "networkPolicy": False}
        self.pipeline = parse_pipeline({"metadata": {"name": "rig"}, "spec": spec})
        self.secret = secrets.token_bytes(32)
        self.pods: list[RigPod] = []  # those that agents are told of
        self.started: list[RigPod] = []
        # Applied to each agent's routes, to send its traffic through a proxy, say.
        self.reroute: Callable[[Routes], Routes] = lambda routes: routes
        self._events: list[Event] = []
        self._folder = tempfile.TemporaryDirectory(prefix="rig-stagewire-", dir="/dev/shm")
        self._secret_file = write_secret(Path(self._folder.name), self.secret)
        self._host = SharedHost(
            PortsInUse(), first_port or random.SystemRandom().choice(PORT_RANGE)
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._context = control_context()
        self._hub = Hub(self._context, {"": self.secret}, self._reported, Term())
        self._roles = EdgeRoles()  # these two belong to the loop's thread
        self._pushed: tuple[list[Pod], dict[str, Routes]] = [], {}

    def add(
        self,
        stage: str,
        host: str = "127.0.0.1",
        prefix: Sequence[str] = (),
        like: RigPod | None = None,
        node: str = "",
    ) -> RigPod:
        """Start a pod's agent. `prefix` begins its command, and `like` lends it its ports."""
        pods = [self._as_current(pod.pod) for pod in self.started]
        size = next(s.pods_per_replica for s in self.pipeline.spec.stages if s.name == stage)
        replicas = 1 + sum(pod.plan.stage == stage for pod in pods) // size
        world = World(0.0, {stage: Scale(stage, replicas)}, pods=pods, shared_host=self._host)
        planned = like.pod.plan if like else plan(self.pipeline, world).create[0]
        # The planner leaves out transport.interface for pods on one host, which these need not be.
        agent = replace(planned.agent, transport=transport_of(self.pipeline.spec))
        planned = replace(planned, agent=agent)
        pod = RigPod(planned, self._secret_file, host, prefix, node)
        self.started.append(pod)
        self.pods.append(pod)
        self.push()
        return pod

    def remove(self, pod: RigPod) -> None:
        """As when a pod is destroyed."""
        pod.kill()
        self.pods.remove(pod)
        self.push()

    def note_restart(self, pod: RigPod) -> None:
        """As when the kubelet has restarted its program."""
        pod.pod = dataclasses.replace(pod.pod, restarts=pod.pod.restarts + 1)
        self.push()

    def set_edges(self, edges: Sequence[Mapping[str, Any]]) -> None:
        stages = [{"name": s.name, "template": _TEMPLATE} for s in self.pipeline.spec.stages]
        spec = {"stages": stages, "edges": edges, "networkPolicy": False}
        changed = parse_pipeline({"metadata": {"name": "rig"}, "spec": spec})
        self.pipeline = dataclasses.replace(self.pipeline, spec=changed.spec)
        self.push()

    def push(self) -> None:
        pods, routes = [pod.pod for pod in self.pods], self._routes()
        self._on_loop(lambda: self._assign(pods, routes))

    def stop_operator(self) -> None:
        """Until the next `push`."""
        self._on_loop(self._hub.close)

    @property
    def reports(self) -> dict[str, Report]:
        return self._on_loop(lambda: self._hub.reports)

    @property
    def pulses(self) -> dict[str, Heartbeat]:
        return self._on_loop(lambda: self._hub.heartbeats)

    @property
    def events(self) -> list[Event]:
        self._events += self._on_loop(self._hub.take_events)
        return self._events

    def wait_connected(self, seconds: float = 30) -> None:
        """Until every agent holds its routes and has every link that they call for."""

        def connected(pod: RigPod, routes: Routes, report: Report) -> bool:
            held = report.assignment
            if not (held and replace(held.routes, roster=routes.roster, cancels=()) == routes):
                return False
            figures = pod.wire.figures()
            return all(
                figures.inbound[s].peers == len(to) for s, to in routes.inbound.items()
            ) and all(
                figures.outbound[s].peers == len(to.receivers) for s, to in routes.outbound.items()
            )

        self._wait_for_all(connected, seconds)

    def wait_reported(self, seconds: float = 30) -> None:
        """Until every agent has reported every link. This works on agents of any release."""

        def reported(_: RigPod, routes: Routes, report: Report) -> bool:
            return all(
                len(report.senders.get(s, ())) == len(to) for s, to in routes.inbound.items()
            ) and all(
                len(report.receivers.get(s, ())) == len(to.receivers)
                for s, to in routes.outbound.items()
            )

        self._wait_for_all(reported, seconds)

    def close(self) -> None:
        for pod in self.started:
            pod.close()
        self.stop_operator()
        self._on_loop(self._context.term)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._folder.cleanup()

    def _wait_for_all(
        self, linked: Callable[[RigPod, Routes, Report], bool], seconds: float
    ) -> None:
        wanted = self._routes()

        def ready(pod: RigPod) -> bool:
            if pod.process.poll() is not None:
                raise RuntimeError(f"an agent has exited:\n{pod.log}")
            report = self.reports.get(pod.uid)
            return report is not None and linked(pod, self._with_roles(wanted)[pod.uid], report)

        wait_until(lambda: all(map(ready, self.pods)), "links", seconds)

    def _assign(self, pods: list[Pod], routes: dict[str, Routes]) -> None:
        self._pushed = pods, routes
        self._hub.assign(pods, with_rosters(self._with_roles(routes), [pods], self._hub.reports))

    def _reported(self) -> None:
        self._roles = observed_roles(self.pipeline, self._pushed[0], self._hub.reports, self._roles)
        self._assign(*self._pushed)

    def _with_roles(self, routes: dict[str, Routes]) -> dict[str, Routes]:
        return with_roles(routes, with_declared(self.pipeline, self._roles))

    def _as_current(self, pod: Pod) -> Pod:
        """So that the planner sees no rollout after `set_edges`."""
        stage = next(each for each in self.pipeline.spec.stages if each.name == pod.plan.stage)
        planned = replace(pod.plan, stage_hash=stage_hash(self.pipeline, stage))
        return dataclasses.replace(pod, plan=planned)

    def _routes(self) -> dict[str, Routes]:
        pods = [pod.pod for pod in self.pods]
        routes = with_revisions(routes_for(self.pipeline.spec.edges, pods), pods)
        routes = with_replicas(
            routes, pods, [(pods, list(map(self._asked, self.pipeline.spec.stages)))]
        )
        return {uid: self.reroute(each) for uid, each in routes.items()}

    def _asked(self, stage: Stage) -> Replicas:
        """It desires its `replicas`, or as many as were ever added, though some were removed."""
        plans = [pod.pod.plan for pod in self.started if pod.pod.plan.stage == stage.name]
        count = max([stage.replicas, *(each.replica + 1 for each in plans)])
        latest = plans[-1].revision if plans else f"{FIRST_SET}/{stage_hash(self.pipeline, stage)}"
        pods = (pod.pod for pod in self.pods if pod.pod.plan.stage == stage.name)
        return asked_replicas(stage.name, count, latest, pods)

    def _on_loop(self, work: Callable[[], T]) -> T:
        async def call() -> T:
            return work()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()
