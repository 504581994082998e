"""A connection to each agent of one pipeline: assignments down, reports up.

A report names the term and the number of the assignment that its agent holds, so nothing has to be
acknowledged: whenever that is not the last one sent, that is sent again. A broken connection loses
messages silently, so each heartbeat is checked for such a loss.

Each agent of a stage lists much the same peers. Reports share one copy of such a list, or the
operator's memory would grow with the square of the pods.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import zmq
import zmq.asyncio
from msgspec.structs import replace

from stagewire.curve import KeyPair, control_socket, endpoint
from stagewire.protocol.control import HEARTBEAT_SECONDS, Assignment, Heartbeat, Report, Routes
from stagewire_operator.plan.events import Event, loss_events, warning_events
from stagewire_operator.plan.world import Pod

log = logging.getLogger(__name__)

FIRST_REPORT_SECONDS = 3.0
_OVERDUE_SECONDS = 1.25 * HEARTBEAT_SECONDS
SILENT_SECONDS = 2.5 * HEARTBEAT_SECONDS  # then what an agent last said no longer counts

_REQUEST_REPORT = b""

_decode = msgspec.msgpack.Decoder(Report | Heartbeat).decode


@lru_cache(maxsize=64)
def _shared(uids: frozenset[str]) -> tuple[str, ...]:
    return tuple(map(sys.intern, sorted(uids)))


@dataclass(frozen=True)
class Term:
    """A leader's term. Agents refuse assignments from an earlier term than the one they hold."""

    number: int = 0
    superseded: Callable[[int], None] = lambda _: None  # called if an agent holds a later term


def control_context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))  # one for each pod
    return context


class Hub:
    """Sends routes to the agents of one pipeline, and keeps their latest reports."""

    def __init__(
        self,
        context: zmq.asyncio.Context,
        secrets: Mapping[str, bytes],
        changed: Callable[[], None],
        term: Term,
    ) -> None:
        """`secrets` are by the fingerprints in pods' plans. The caller may add to them."""
        self._context = context
        self._secrets = secrets
        self._changed = changed
        self._term = term
        self._connections: dict[str, _Connection] = {}
        self._events: list[Event] = []

    @property
    def reports(self) -> dict[str, Report]:
        return {
            uid: connection.report
            for uid, connection in self._connections.items()
            if connection.report
        }

    @property
    def heartbeats(self) -> dict[str, Heartbeat]:
        return {
            uid: connection.heartbeat
            for uid, connection in self._connections.items()
            if connection.heartbeat
        }

    def is_awaited(self, uid: str) -> bool:
        """Whether this agent was dialled too recently for its first report to be overdue."""
        connection = self._connections.get(uid)
        return bool(connection and not connection.report and time.monotonic() < connection.due)

    def take_events(self) -> list[Event]:
        events, self._events[:] = self._events.copy(), []
        return events

    def connect(self, pods: Iterable[Pod]) -> None:
        """Keep a connection to exactly these pods' agents, as far as their secrets are known."""
        listed = {pod.uid: pod for pod in pods if pod.host and pod.plan.secret in self._secrets}
        for uid, connection in list(self._connections.items()):
            if uid not in listed or listed[uid].host != connection.pod.host:
                self._connections.pop(uid).close()
        for uid, pod in listed.items():
            if uid not in self._connections:
                socket = self._dial(pod)
                self._connections[uid] = _Connection(
                    pod, socket, self._term, self._changed, self._events
                )

    def assign(self, pods: Iterable[Pod], routes: Mapping[str, Routes]) -> None:
        """Connect to exactly these pods' agents, and send each its routes if they have changed."""
        self.connect(pod for pod in pods if pod.uid in routes)
        for uid, connection in self._connections.items():
            connection.push(routes[uid])

    def close(self) -> None:
        self.connect([])

    def _dial(self, pod: Pod) -> zmq.asyncio.Socket:
        secret = self._secrets[pod.plan.secret]
        socket = control_socket(self._context, zmq.DEALER, KeyPair.derive(secret, "operator"))
        socket.curve_serverkey = KeyPair.derive(secret, "agent").public
        socket.routing_id = b"%d" % self._term.number
        socket.probe_router = True  # first connection only; then `_wait_for_message` asks
        socket.sndhwm = 8  # assignments can be large
        socket.reconnect_ivl = 50
        socket.connect_timeout = 2_000
        socket.connect(endpoint(socket, pod.host, pod.plan.agent.ports.control))
        return socket


class _Connection:
    def __init__(
        self,
        pod: Pod,
        socket: zmq.asyncio.Socket,
        term: Term,
        changed: Callable[[], None],
        events: list[Event],
    ) -> None:
        self.pod = pod
        self.report: Report | None = None  # these two are None while the agent is silent
        self.heartbeat: Heartbeat | None = None
        self.due = time.monotonic() + FIRST_REPORT_SECONDS
        self._socket = socket
        self._term = term
        self._changed = changed
        self._events = events
        self._routes: Routes | None = None
        self._latest: Report | None = None
        self._serial = 0  # of the latest report
        self._number = 0  # of the latest assignment
        self._sent: Assignment | None = None  # the latest assignment, if its routes are current
        self._listener = asyncio.create_task(self._listen())

    def push(self, routes: Routes) -> None:
        if routes != self._routes:
            self._routes, self._sent = routes, None
            self._send_assignment()

    def close(self) -> None:
        self._listener.cancel()
        self._socket.close()

    async def _listen(self) -> None:
        while True:
            if not await self._wait_for_message():
                self.heartbeat = None
                self._publish(None)
                continue
            try:
                message = _decode(await self._socket.recv())
            except msgspec.DecodeError as error:
                log.error("cannot read the report of %s: %s", self.pod.plan.name, error)
                continue
            if message.uid != self.pod.uid:  # another pod has its address now
                continue
            if isinstance(message, Report):
                self._serial = message.serial
                self._on_report(replace(message, serial=0))  # so that a repeat starts no pass
            else:
                self._on_heartbeat(message)

    async def _wait_for_message(self) -> bool:
        """Returns False if the agent stays silent.

        Halfway, it asks for a report: a restarted agent does not know the operator until then.
        """
        if await self._socket.poll(int(1000 * _OVERDUE_SECONDS)):
            return True
        self._send_nowait(_REQUEST_REPORT)
        return bool(await self._socket.poll(int(1000 * (SILENT_SECONDS - _OVERDUE_SECONDS))))

    def _on_report(self, report: Report) -> None:
        if self._latest:
            self._events += loss_events(self.pod.plan, self._latest, report)
            self._events += warning_events(self.pod.plan, self._latest, report)
        held = report.assignment
        self._latest = report = replace(
            report,
            assignment=self._sent if self._is_current(held) else held and held.summary(),
            senders={stage: _shared(frozenset(uids)) for stage, uids in report.senders.items()},
            receivers={stage: _shared(frozenset(uids)) for stage, uids in report.receivers.items()},
            errors={sys.intern(uid): sys.intern(why) for uid, why in report.errors.items()},
        )
        if held and held.term > self._term.number:
            self._term.superseded(held.term)
        elif not self._is_current(held):
            self._send_assignment()
        self._publish(report)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        held = self._latest.assignment if self._latest else None
        if heartbeat.serial != self._serial or not self._is_current(held):
            self._send_nowait(_REQUEST_REPORT)
        elif self.report is None:
            self._publish(self._latest)

    def _is_current(self, held: Assignment | None) -> bool:
        return bool(held and self._sent and held.version == self._sent.version)

    def _publish(self, report: Report | None) -> None:
        if report != self.report:
            self.report = report
            self._changed()

    def _send_assignment(self) -> None:
        if self._latest is None or self._routes is None:  # its first report gives the next number
            return
        held = self._latest.assignment
        if self._sent is None or (held and held.version > self._sent.version):
            self._number = 1 + max(self._number, held.number if held else 0)
            self._sent = Assignment(self.pod.uid, self._number, self._routes, self._term.number)
        self._send_nowait(msgspec.msgpack.encode(self._sent))

    def _send_nowait(self, message: bytes) -> None:
        """Drop the message if the queue is full. The agent is then away, and is resynced later."""
        sent = asyncio.ensure_future(self._socket.send(message, zmq.DONTWAIT))
        sent.add_done_callback(lambda _: sent.cancelled() or sent.exception())
