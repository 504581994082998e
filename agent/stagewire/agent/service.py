"""An agent's life: start, serve, drain, stop."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import socket
import time
from functools import partial

from msgspec.structs import astuple, replace

from stagewire.addresses import addresses_on, family_of, require_free
from stagewire.agent import web
from stagewire.agent.clients import ProgramChannel, ServerContext
from stagewire.agent.control import ControlServer
from stagewire.agent.doorbell import DoorbellReader
from stagewire.agent.node import listen_on_node
from stagewire.agent.programs import Programs
from stagewire.agent.receiving import Senders
from stagewire.agent.sending import Receivers
from stagewire.agent.settings import Settings
from stagewire.agent.standalone import StandaloneController
from stagewire.errors import StagewireError
from stagewire.ledger.health import Health
from stagewire.ledger.interfaces import Time
from stagewire.ledger.pod import Ledger
from stagewire.pool.layout import FUTEX_AT
from stagewire.pool.tokens import tokens
from stagewire.protocol import VERSION
from stagewire.protocol.control import HEARTBEAT_SECONDS, Assignment, Heartbeat, Report, Routes
from stagewire.protocol.figures import Figures
from stagewire.protocol.local import Welcome
from stagewire.shared.doorbell import Doorbell
from stagewire.shared.futex import Futex
from stagewire.shared.locks import Locks
from stagewire.shared.poolfile import open_pool, pool_id, touch_pool
from stagewire.units import format_size
from stagewire.version import __version__

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
SAMPLE_SECONDS = 1.0
LOSS_REPORT_SECONDS = 10.0  # each such report becomes an event, so not at every tick
_DRAIN_START_SECONDS = 30.0  # for our own preStop hook to run, once the stage's has


class Agent:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        config, folder = settings.config, settings.folder
        touch_pool(folder)
        locks = Locks(folder)
        if not locks.become_agent():
            raise StagewireError(f"another agent is serving {folder}")
        is_restart = settings.socket.exists()
        # An interface that has been lost since the first start must not keep the agent down.
        self._data_hosts = data_hosts = addresses_on(
            config.transport.interfaces, settings.host, need_all=not is_restart
        )
        require_free(settings.host, filter(None, astuple(config.ports)))
        for data_host in data_hosts.values():
            require_free(data_host, [config.ports.data])
        if not is_restart:  # or else it is the stage that holds these
            require_free(settings.host, config.stage_ports)
        pool = open_pool(folder, config.edges)
        self._ledger = ledger = Ledger(
            memoryview(pool),
            config.edges,
            locks.is_locked,
            tokens(os.urandom(8)),
            Time(
                time.monotonic,
                asyncio.get_running_loop().call_later,
                time.time() - time.monotonic(),
            ),
            config.stage,
            settings.uid,
            Futex(memoryview(pool)[FUTEX_AT:]).wake,
        )
        log.info("%s/%s has a pool of %s", config.pipeline, config.stage, format_size(len(pool)))
        if ledger.damaged:
            log.error("dropped %d records that something had written over", ledger.damaged)

        alone = config.standalone
        first_host = next(iter(data_hosts.values()), settings.host)
        welcome = Welcome(
            config.stage,
            config.stage_grace,
            pool_id(pool),
            config.transport.checksum is not False,
            config.transport.shared_memory,
            config.place,
            uid="" if alone else settings.uid,
            address=(alone.advertised if alone else first_host, config.ports.data),
            drain_timeout=config.drain_timeout,
            edges=config.edges,
            engines=config.engines,
            ids=config.ids,
        )
        standalone = (
            StandaloneController(settings, alone, ledger, self._accept, self._report)
            if alone
            else None
        )
        self._doorbell = DoorbellReader(Doorbell.install(folder), ledger)
        self._control = standalone or ControlServer(
            settings.host, config.ports.control, settings.secret, self._accept, self._report
        )
        changed = self._control.report_soon
        self._programs = programs = Programs(ledger.leases, changed)
        self._context = ServerContext(
            ledger, self._doorbell, welcome, self._begin_drain, self._figures, standalone, programs
        )
        self._receivers = Receivers(
            ledger, settings, data_hosts, self._doorbell.catch_up, changed, standalone
        )
        self._senders = Senders(ledger, settings, data_hosts, changed)
        self._assignment: Assignment | None = None
        self._health = Health(time.monotonic())
        self._drain_began = self._stop_by = math.inf
        self._is_released = False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        host, ports = self._settings.host, self._settings.config.ports
        for signum in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signum, self._begin_stop)
        if saved := self._settings.load_assignment():
            self._apply(saved)

        data_hosts = set(self._data_hosts.values()) or {host}
        # With whether it only sends peers on to the others.
        listeners = {_listen(h, ports.data): h not in data_hosts for h in {host, *data_hosts}}
        path = self._settings.socket
        await loop.create_unix_server(
            lambda: ProgramChannel(self._context), str(path), backlog=1024
        )
        path.chmod(0o666)
        if ports.metrics:  # last: it means "serving"
            answer = partial(web.answer, self._settings.config, self._figures, self._release)
            await asyncio.start_server(answer, host, ports.metrics)

        async with contextlib.AsyncExitStack() as stack:
            if self._settings.node_folder and self._ledger.outboxes:
                on_node = self._settings.node_socket(self._settings.uid)
                listeners[stack.enter_context(listen_on_node(on_node))] = False
            group = await stack.enter_async_context(asyncio.TaskGroup())
            work = [self._receivers.serve(*each) for each in listeners.items()]
            servers = list(map(group.create_task, [*work, self._control.serve(), self._sample()]))
            await self._keep_time()
            for server in servers:
                server.cancel()
        await self._stop()

    async def _keep_time(self) -> None:
        """Tick until it is time to stop."""
        reported, next_report = (self._ledger.losses(), self._programs.warnings), 0.0
        told: object = (), ()
        while not self._may_stop():
            await asyncio.sleep(TICK_SECONDS)
            if (urgent := (self._ledger.asks_all, self._ledger.relay.pending_cancels)) != told:
                told = urgent
                self._control.report_soon()
            self._doorbell.catch_up()
            self._programs.tick()
            for stage, keys in self._ledger.tick().items():
                log.warning("%d payloads for %s expired, the first %r", len(keys), stage, keys[0])
            news = self._ledger.losses(), self._programs.warnings
            if time.monotonic() >= next_report and news != reported:
                reported, next_report = news, time.monotonic() + LOSS_REPORT_SECONDS
                self._control.report_soon()

    async def _sample(self) -> None:
        sent, due = None, 0.0
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            figures, now, earlier = self._figures(), time.monotonic(), self._health.problems
            self._health.observe(figures, now, self._ledger.loads.latest_fault)
            if self._health.problems != earlier:
                self._control.report_soon()
            heartbeat = Heartbeat(self._settings.uid, figures, self._health.idle)
            if heartbeat != sent or now >= due:
                sent, due = heartbeat, now + HEARTBEAT_SECONDS - SAMPLE_SECONDS / 2
                await self._control.heartbeat(heartbeat)

    def _figures(self) -> Figures:
        figures = self._ledger.figures()
        return replace(figures, strangers=self._receivers.refused, released=self._is_released)

    async def _release(self) -> bool:
        """Wait until the pod is stopping, no router may call it, and it has no open request.

        False if it is not stopping, as when a failed probe restarts its server.
        """
        give_up_at = time.monotonic() + _DRAIN_START_SECONDS
        while not self._ledger.draining:
            if time.monotonic() >= give_up_at:
                return False
            await asyncio.sleep(TICK_SECONDS)
        while (self._assignment and self._assignment.routes.in_use) or self._figures().load:
            await asyncio.sleep(TICK_SECONDS)
        self._is_released = True
        return True

    def _accept(self, assignment: Assignment) -> None:
        held = self._assignment.version if self._assignment else (0, 0)
        if assignment.uid == self._settings.uid and assignment.version > held:
            self._settings.save_assignment(assignment)  # first, so a restart never goes back
            self._apply(assignment)

    def _apply(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._programs.servers = assignment.routes.servers
        self._ledger.assign(assignment.routes)
        self._receivers.drop_unlisted()
        self._senders.assign(assignment.routes)

    def _report(self, stopping: bool = False) -> Report:
        ledger = self._ledger
        return Report(
            uid=self._settings.uid,
            assignment=self._assignment and self._assignment.summary(),
            senders={stage: tuple(box.connected) for stage, box in ledger.inboxes.items()},
            receivers={stage: tuple(box.connected) for stage, box in ledger.outboxes.items()},
            errors=self._senders.errors,
            losses=ledger.losses(stopping),
            back_pressure=self._health.back_pressure,
            version=__version__,
            data_host=", ".join(self._data_hosts.values()),
            protocol=VERSION,
            asking_since=self._programs.asking_since,
            refused_protocol=self._programs.refused_protocol,
            requests_from=tuple(sorted(self._programs.requests_from & ledger.inboxes.keys())),
            results_from=tuple(sorted(self._programs.results_from & ledger.inboxes.keys())),
            joins_from=tuple(sorted(self._programs.joins_from & ledger.inboxes.keys())),
            quorums_from=tuple(sorted(self._programs.quorums_from & ledger.inboxes.keys())),
            asks_all=ledger.asks_all,
            cancels=ledger.relay.pending_cancels,
            has_reported_load=self._programs.has_reported_load,
            warnings=self._programs.warnings,
            using=self._programs.using,
            handler_fault=self._health.handler_fault,
            oversize=self._health.oversize,
        )

    def _begin_drain(self) -> None:
        if not self._ledger.draining:
            log.info("draining")
            self._drain_began = time.monotonic()
            self._ledger.drain()

    def _begin_stop(self) -> None:
        """The stage has exited, so whatever it put is all there will be."""
        self._begin_drain()
        config = self._settings.config
        # The kubelet kills us at grace + timeout. Leave a second to report what was abandoned.
        start = min(time.monotonic(), self._drain_began + config.stage_grace - 1)
        self._stop_by = min(self._stop_by, start + config.drain_timeout)

    def _may_stop(self) -> bool:
        if self._stop_by == math.inf:
            return False
        return self._ledger.drained or time.monotonic() >= self._stop_by

    async def _stop(self) -> None:
        self._senders.assign(Routes())
        self._receivers.close()
        report = self._report(stopping=True)
        for stage, losses in report.losses.items():
            if losses.abandoned:
                log.warning("abandoned %d payloads for %s", losses.abandoned, stage)
        await self._control.close(report)
        log.info("stopped")


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=family_of(host), backlog=1024)
    listener.setblocking(False)
    return listener
