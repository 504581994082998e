"""`stagewire run`: the planner's loop, with processes for pods."""

import asyncio
import contextlib
import dataclasses
import errno
import os
import random
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import zmq

from stagewire.addresses import family_of
from stagewire.pool.layout import pool_size
from stagewire.units import format_size
from stagewire_operator.api.template import Template
from stagewire_operator.control.hub import Hub, Term, control_context
from stagewire_operator.control.identity import SECRET_FILE, secret_files
from stagewire_operator.integrations import integration_of
from stagewire_operator.integrations.base import API_PORT
from stagewire_operator.local import HOST, RunFailed
from stagewire_operator.local.command import fixed_count
from stagewire_operator.local.folder import run_folder
from stagewire_operator.local.limits import raise_descriptor_limit, require_room
from stagewire_operator.local.manifest import Manifest
from stagewire_operator.local.orphans import kill_orphans
from stagewire_operator.local.pod import LocalPod
from stagewire_operator.local.ports import PortsOfOthers
from stagewire_operator.local.process import say
from stagewire_operator.local.programs import Programs, wait_for_api
from stagewire_operator.local.reloading import edits
from stagewire_operator.local.shortages import MORE_PORTS, shortage_behind
from stagewire_operator.local.watchdog import KILL_PROGRAMS, STOP_SIGNALS, fork_watchdog
from stagewire_operator.plan.environment import port_variable
from stagewire_operator.plan.planner import plan
from stagewire_operator.plan.readiness import NO_CONNECTOR
from stagewire_operator.plan.status import describe
from stagewire_operator.plan.views import describe_ports
from stagewire_operator.plan.world import PORT_RANGE, PodPlan, Scale, SharedHost, World

STOP_SECONDS = 5.0  # for programs to exit after SIGTERM
_OPEN_TO_ALL = (
    "Mooncake listens on every interface, with no authentication, and no network policy applies"
    " here; run it with engine: Stream, or accept that with networkPolicy: false"
)


def run(
    manifest: Manifest, until: str | None, listen: str = HOST, watched: Path | None = None
) -> int:
    """Run until stopped, or until the programs (of stage `until`, or all) have exited.

    `listen` is the address of an integration's API. If the manifest's file is `watched`, only a
    signal ends the run, and edits restart it. This process forks, and must have no other threads.
    """
    raise_descriptor_limit()
    try:
        socket.create_server((listen, 0), family=family_of(listen)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise RunFailed(f"no ephemeral port is free; {MORE_PORTS}") from None
        raise RunFailed(f"cannot listen on {listen!r}: {error}") from None
    if watched:  # Python would take its cache for current after two edits within a second
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    outcome: Manifest | int = manifest
    with _naming_shortages(), run_folder() as folder:
        fork_watchdog(folder)
        while isinstance(outcome, Manifest):
            outcome = _run_once(outcome, until, listen, folder, watched)
    return outcome


def _run_once(
    manifest: Manifest, until: str | None, listen: str, parent: Path, watched: Path | None
) -> Manifest | int:
    spec = manifest.pipeline.spec
    if spec.network_policy and any(edge.engine == "Mooncake" for edge in spec.edges):
        raise RunFailed(_OPEN_TO_ALL)
    for warning in manifest.warnings:
        say("stagewire", f"warning: {warning}")
    with tempfile.TemporaryDirectory(prefix="", dir=parent) as folder:
        try:
            return asyncio.run(_Run(manifest, until, listen, Path(folder), watched).run())
        finally:
            kill_orphans()


@contextlib.contextmanager
def _naming_shortages() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError, zmq.ZMQError) as error:
        if shortage := shortage_behind(error):
            raise RunFailed(shortage) from None
        raise


def write_secret(folder: Path, secret: bytes) -> Path:
    for name, data in secret_files(secret).items():
        try:
            (folder / name).write_bytes(data)
        except OSError as error:
            error.filename = str(folder / name)  # which a failed write does not name
            raise
    return folder / SECRET_FILE


class _Run:
    def __init__(
        self, manifest: Manifest, until: str | None, listen: str, folder: Path, watched: Path | None
    ) -> None:
        pipeline = manifest.pipeline
        self._manifest, self._watched = manifest, watched
        self._edited: Manifest | None = None  # what an edit has left to run
        self._integration, self._listen = integration_of(pipeline.spec), listen
        self._pipeline = pipeline
        self._until = until
        self._containers = manifest.containers
        self._secret_file = write_secret(folder, secrets.token_bytes(32))
        self._changed = asyncio.Event()
        self._pods: list[LocalPod] = []
        self._programs_started = False
        self._signum: int | None = None
        self._ports = PortsOfOthers(listen)
        self._world = World(
            now=0.0,
            stages={s.name: Scale(s.name, fixed_count(s)) for s in pipeline.spec.stages},
            shared_host=SharedHost(self._ports, random.choice(PORT_RANGE)),
        )

    async def run(self) -> Manifest | int:
        """Returns the exit status, or another manifest to run."""
        watching = asyncio.create_task(self._watch(self._watched)) if self._watched else None
        for signum in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signum, self._interrupt, signum)
        asyncio.get_running_loop().add_signal_handler(KILL_PROGRAMS, self._kill_programs)
        with control_context() as context:
            hub = Hub(context, {"": self._secret_file.read_bytes()}, self._changed.set, Term())
            try:
                with contextlib.closing(hub):
                    while (status := self._outcome()) is None:
                        self._changed.clear()
                        if self._edited == self._manifest:
                            self._edited, self._programs_started = None, False
                            await self._stop_programs()
                        self._step(hub)
                        await self._changed.wait()
            finally:
                if watching:
                    watching.cancel()
                await self._stop_programs()
                await asyncio.gather(*(pod.stop_agent() for pod in self._pods))
                self._ports.release()
        return 128 + self._signum if self._signum and isinstance(status, Manifest) else status

    async def _stop_programs(self) -> None:
        await asyncio.gather(*(pod.stop_program(STOP_SECONDS) for pod in self._pods))

    async def _watch(self, path: Path) -> None:
        try:
            async for manifest in edits(path, self._manifest):
                self._edited = manifest
                self._changed.set()
        except (OSError, RuntimeError) as error:
            say("stagewire", f"cannot watch for edits, so --reload does nothing: {error}")

    def _step(self, hub: Hub) -> None:
        reports = hub.reports
        pods = [pod.observe(pod.uid in reports) for pod in self._pods]
        world = dataclasses.replace(self._world, now=time.time(), pods=pods, reports=reports)
        steps = plan(self._pipeline, world)
        for stage, obstacle in steps.obstacles.items():
            remedy = f"; {MORE_PORTS}" * (obstacle.reason == "PortsExhausted")
            raise RunFailed(f"stage {stage}: {obstacle.message.partition(';')[0]}{remedy}")
        if steps.create:
            require_room(steps.create)
        hub.assign(pods, steps.routes)
        for event in hub.take_events():
            say("stagewire", event.message)
        for planned in steps.create:
            pod = LocalPod(planned, planned.stage, self._secret_file, self._changed.set)
            pool = format_size(pool_size(planned.agent.edges))
            say("stagewire", f"{pod.label}: pool {pool}, {HOST} ports {describe_ports(planned)}")
            self._say_if_moved(planned, steps.create)
            pod.start_agent()
            self._pods.append(pod)
            self._changed.set()
        if not self._programs_started:
            ready = describe(self._pipeline, world, steps).conditions[0]
            if ready.status == "True":
                is_loading = self._integration.api is not None
                message = (
                    "the agents are connected; loading the model" if is_loading else ready.message
                )
                say("stagewire", f"{self._pipeline.name}: {message}")
                self._start_programs(hub)

    def _say_if_moved(self, pod: PodPlan, created: list[PodPlan]) -> None:
        """Of each declared port that no pod of this run could have."""
        ours = {port for each in created for port in each.ports.values()}
        declared = (p for s in self._pipeline.spec.stages if s.name == pod.stage for p in s.ports)
        for port in declared if pod.replica == pod.index == 0 else ():
            if port.port not in ours:
                given = pod.ports[port.name]
                moved = f"so stage {pod.stage} gets {given}, in {port_variable(port.name)}"
                say("stagewire", f"port {port.port} is not available, {moved}")

    def _start_programs(self, hub: Hub) -> None:
        self._programs_started = True
        programs = Programs(self._integration, self._listen)
        for stage in self._pipeline.spec.stages:
            policy = Template.read(stage.template).spec.restart_policy
            restart = policy != "Never" and stage.name != self._until
            for pod in self._pods:
                if pod.plan.stage == stage.name:
                    siblings = [p for p in self._pods if p.plan.replica_id == pod.plan.replica_id]
                    container = self._containers[stage.name]
                    if self._integration.runs(stage.name):
                        container = programs.prepare(stage, container, pod)
                    pod.start_program(container, restart, siblings)
        if api := next((p for p in self._pods if p.plan.stage == self._integration.api), None):
            self._announcer = asyncio.create_task(self._announce(hub, api.plan.ports[API_PORT]))
        self._changed.set()

    async def _announce(self, hub: Hub, port: int) -> None:
        url = await wait_for_api(self._listen, port)
        for pod in self._pods:
            report = hub.reports.get(pod.uid)
            if pod.plan.is_server and report and not report.has_reported_load:
                pod.fault = f"stage {pod.plan.stage}: {NO_CONNECTOR.message}"
                self._changed.set()
                return
        say("stagewire", f"{self._pipeline.name}: ready at {url}")

    def _outcome(self) -> Manifest | int | None:
        if self._signum is not None:
            return 128 + self._signum
        if fault := next((pod.fault for pod in self._pods if pod.fault), None):
            raise RunFailed(fault)
        if self._watched:
            return None if self._edited == self._manifest else self._edited
        statuses = [pod.status for pod in self._pods if self._until in (None, pod.plan.stage)]
        if not self._programs_started or None in statuses:
            return None
        return next(filter(None, statuses), 0)

    def _interrupt(self, signum: int) -> None:
        if self._signum is None:
            say("stagewire", "stopping")
            self._signum = signum
            self._changed.set()

    def _kill_programs(self) -> None:
        for pod in self._pods:
            pod.kill()
