"""A connection to each agent of one pipeline: assignments down, reports up.

A report repeats the assignment that its agent holds, so nothing has to be remembered or
acknowledged: whenever that differs from the routes the agent should have, they are sent again.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping

import msgspec
import zmq
import zmq.asyncio

from stagewire.curve import KeyPair, control_socket, endpoint
from stagewire.protocol.control import Assignment, Report, Routes
from stagewire_operator.plan.events import Event, loss_events
from stagewire_operator.plan.world import Pod

log = logging.getLogger(__name__)

FIRST_REPORT_SECONDS = 3.0


def control_context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))  # one for each pod
    return context


class Hub:
    def __init__(
        self, context: zmq.asyncio.Context, secret: bytes, changed: Callable[[], None]
    ) -> None:
        self.secret = secret
        self._context = context
        self._keys = KeyPair.derive(secret, "operator")
        self._agent_key = KeyPair.derive(secret, "agent").public
        self._changed = changed
        self._lines: dict[str, _Line] = {}
        self._events: list[Event] = []

    @property
    def reports(self) -> dict[str, Report]:
        return {uid: line.report for uid, line in self._lines.items() if line.report}

    def is_awaited(self, uid: str) -> bool:
        """Whether this agent was dialled so lately that its silence says nothing."""
        line = self._lines.get(uid)
        return bool(line and not line.report and time.monotonic() < line.due)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def assign(self, pods: Iterable[Pod], routes: Mapping[str, Routes]) -> None:
        """Keep exactly these pods' agents told of these routes."""
        listed = {pod.uid: pod for pod in pods if pod.host and pod.uid in routes}
        for uid, line in list(self._lines.items()):
            if uid not in listed or listed[uid].host != line.pod.host:
                self._lines.pop(uid).close()
        for uid, pod in listed.items():
            if uid not in self._lines:
                self._lines[uid] = _Line(pod, self._dial(pod), self._reported)
            self._lines[uid].push(routes[uid])

    def close(self) -> None:
        self.assign([], {})

    def _dial(self, pod: Pod) -> zmq.asyncio.Socket:
        socket = control_socket(self._context, zmq.DEALER, self._keys)
        socket.curve_serverkey = self._agent_key
        socket.routing_id = b"operator"
        socket.probe_router = True  # so that an agent that has restarted knows whom to report to
        socket.reconnect_ivl = 50
        socket.connect_timeout = 2_000
        socket.connect(endpoint(socket, pod.host, pod.plan.agent.ports.control))
        return socket

    def _reported(self, pod: Pod, previous: Report | None, report: Report) -> None:
        if previous:
            self._events += loss_events(pod.plan, previous, report)
        if report != previous:
            self._changed()


class _Line:
    def __init__(
        self,
        pod: Pod,
        socket: zmq.asyncio.Socket,
        reported: Callable[[Pod, Report | None, Report], None],
    ) -> None:
        self.pod = pod
        self.report: Report | None = None
        self.due = time.monotonic() + FIRST_REPORT_SECONDS
        self._socket = socket
        self._reported = reported
        self._routes: Routes | None = None
        self._number = 0
        self._listener = asyncio.create_task(self._listen())

    def push(self, routes: Routes) -> None:
        if routes != self._routes:
            self._routes = routes
            self._send()

    def close(self) -> None:
        self._listener.cancel()
        self._socket.close()

    async def _listen(self) -> None:
        while True:
            try:
                report = msgspec.msgpack.decode(await self._socket.recv(), type=Report)
            except msgspec.DecodeError as error:
                log.error("cannot read the report of %s: %s", self.pod.plan.name, error)
                continue
            if report.uid == self.pod.uid:  # or else another pod has its address now
                previous, self.report = self.report, report
                if report.assignment is None or report.assignment.routes != self._routes:
                    self._send()
                self._reported(self.pod, previous, report)

    def _send(self) -> None:
        if self.report is None or self._routes is None:  # its first report says what number is next
            return
        held = self.report.assignment
        self._number = 1 + max(self._number, held.number if held else 0)
        message = msgspec.msgpack.encode(Assignment(self.pod.uid, self._number, self._routes))
        # A full queue means that the agent is away, and it reports when it is back.
        sent = asyncio.ensure_future(self._socket.send(message, zmq.DONTWAIT))
        sent.add_done_callback(lambda _: sent.cancelled() or sent.exception())
