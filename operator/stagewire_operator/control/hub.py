"""A connection to each agent of one pipeline: assignments down, reports up.

A report repeats the assignment that its agent holds, so nothing has to be acknowledged: whenever
that is not the last one sent, that is sent again. Only their terms and numbers are compared, as an
agent of an earlier release leaves out the fields that it does not know.
A broken connection loses messages silently, so each heartbeat is checked for such a loss.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import msgspec
import zmq
import zmq.asyncio
from msgspec.structs import replace

from stagewire.curve import KeyPair, control_socket, endpoint
from stagewire.protocol.control import HEARTBEAT_SECONDS, Assignment, Heartbeat, Report, Routes
from stagewire_operator.plan.events import Event, loss_events
from stagewire_operator.plan.world import Pod

log = logging.getLogger(__name__)

FIRST_REPORT_SECONDS = 3.0
_OVERDUE_SECONDS = 1.25 * HEARTBEAT_SECONDS
SILENT_SECONDS = 2.5 * HEARTBEAT_SECONDS  # then what an agent last said no longer counts

_ASK = b""  # for a report

_decode = msgspec.msgpack.Decoder(Report | Heartbeat).decode


@dataclass(frozen=True)
class Term:
    """One leader's time in office. Agents take nothing from an earlier one."""

    number: int = 0
    outranked: Callable[[int], None] = lambda _: None  # an agent holds this later term's routes


def control_context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))  # one for each pod
    return context


class Hub:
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
        self._lines: dict[str, _Line] = {}
        self._events: list[Event] = []

    @property
    def reports(self) -> dict[str, Report]:
        return {uid: line.report for uid, line in self._lines.items() if line.report}

    @property
    def heartbeats(self) -> dict[str, Heartbeat]:
        return {uid: line.heartbeat for uid, line in self._lines.items() if line.heartbeat}

    def is_awaited(self, uid: str) -> bool:
        """Whether this agent was dialled so lately that its silence says nothing."""
        line = self._lines.get(uid)
        return bool(line and not line.report and time.monotonic() < line.due)

    def take_events(self) -> list[Event]:
        events, self._events[:] = self._events.copy(), []
        return events

    def connect(self, pods: Iterable[Pod]) -> None:
        """Keep a connection to exactly these pods' agents, as far as their secrets are known."""
        listed = {pod.uid: pod for pod in pods if pod.host and pod.plan.secret in self._secrets}
        for uid, line in list(self._lines.items()):
            if uid not in listed or listed[uid].host != line.pod.host:
                self._lines.pop(uid).close()
        for uid, pod in listed.items():
            if uid not in self._lines:
                socket = self._dial(pod)
                self._lines[uid] = _Line(pod, socket, self._term, self._changed, self._events)

    def assign(self, pods: Iterable[Pod], routes: Mapping[str, Routes]) -> None:
        """Keep exactly these pods' agents told of these routes."""
        self.connect(pod for pod in pods if pod.uid in routes)
        for uid, line in self._lines.items():
            line.push(routes[uid])

    def close(self) -> None:
        self.connect([])

    def _dial(self, pod: Pod) -> zmq.asyncio.Socket:
        secret = self._secrets[pod.plan.secret]
        socket = control_socket(self._context, zmq.DEALER, KeyPair.derive(secret, "operator"))
        socket.curve_serverkey = KeyPair.derive(secret, "agent").public
        socket.routing_id = b"%d" % self._term.number
        socket.probe_router = True  # on the first connection only; `_hears` asks on later ones
        socket.reconnect_ivl = 50
        socket.connect_timeout = 2_000
        socket.connect(endpoint(socket, pod.host, pod.plan.agent.ports.control))
        return socket


class _Line:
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
        self._sent: Assignment | None = None  # that, if it has the routes as they are now
        self._listener = asyncio.create_task(self._listen())

    def push(self, routes: Routes) -> None:
        if routes != self._routes:
            self._routes, self._sent = routes, None
            self._send()

    def close(self) -> None:
        self._listener.cancel()
        self._socket.close()

    async def _listen(self) -> None:
        while True:
            if not await self._hears():
                self.heartbeat = None
                self._show(None)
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
                self._take(replace(message, serial=0))  # the same facts again start no pass
            else:
                self._feel(message)

    async def _hears(self) -> bool:
        """An agent that has restarted does not know whom to report to until it is asked."""
        if await self._socket.poll(int(1000 * _OVERDUE_SECONDS)):
            return True
        self._post(_ASK)
        return bool(await self._socket.poll(int(1000 * (SILENT_SECONDS - _OVERDUE_SECONDS))))

    def _take(self, report: Report) -> None:
        if self._latest:
            self._events += loss_events(self.pod.plan, self._latest, report)
        self._latest = report
        held = report.assignment
        if held and held.term > self._term.number:
            self._term.outranked(held.term)
        elif not self._is_current(held):
            self._send()
        self._show(report)

    def _feel(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        held = self._latest.assignment if self._latest else None
        if heartbeat.serial != self._serial or not self._is_current(held):
            self._post(_ASK)
        elif self.report is None:
            self._show(self._latest)

    def _is_current(self, held: Assignment | None) -> bool:
        return bool(held and self._sent and held.version == self._sent.version)

    def _show(self, report: Report | None) -> None:
        if report != self.report:
            self.report = report
            self._changed()

    def _send(self) -> None:
        if self._latest is None or self._routes is None:  # its first report says what is next
            return
        held = self._latest.assignment
        if self._sent is None or (held and held.version > self._sent.version):
            self._number = 1 + max(self._number, held.number if held else 0)
            self._sent = Assignment(self.pod.uid, self._number, self._routes, self._term.number)
        self._post(msgspec.msgpack.encode(self._sent))

    def _post(self, message: bytes) -> None:
        """A full queue means that the agent is away. It is asked for a report when it is back."""
        sent = asyncio.ensure_future(self._socket.send(message, zmq.DONTWAIT))
        sent.add_done_callback(lambda _: sent.cancelled() or sent.exception())
