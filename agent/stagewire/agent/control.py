"""The agent's end of the control channel. The operator dials in.

Each leader's routing id is its term. A deposed one gets an answer, which shows it that it is, but
it cannot draw the reports away from its successor.
"""

import asyncio
import hmac
import logging
from collections.abc import Callable

import msgspec
import zmq
import zmq.asyncio
from msgspec.structs import replace
from zmq.utils import z85

from stagewire.curve import KeyPair, control_socket, endpoint
from stagewire.protocol.control import Assignment, Heartbeat, Report, Routes

log = logging.getLogger(__name__)

_LAST_REPORT_MILLISECONDS = 500
_NONE = Assignment("", 0, Routes())


class ControlServer:
    def __init__(
        self,
        host: str,
        port: int,
        secret: bytes,
        assign: Callable[[Assignment], None],
        report: Callable[[], Report],
    ) -> None:
        self._assign = assign
        self._report = report
        self._operator: bytes | None = None
        self._serial = 0
        self._operator_key = z85.decode(KeyPair.derive(secret, "operator").public)
        self._report_due = asyncio.Event()
        self._context = zmq.asyncio.Context()
        self._gate = self._context.socket(zmq.REP)
        self._gate.bind("inproc://zeromq.zap.01")
        self._socket = control_socket(self._context, zmq.ROUTER, KeyPair.derive(secret, "agent"))
        self._socket.curve_server = True
        self._socket.zap_domain = b"stagewire"
        self._socket.router_handover = True
        self._socket.bind(endpoint(self._socket, host, port))

    async def serve(self) -> None:
        await asyncio.gather(self._guard(), self._listen(), self._send_reports())

    def report_soon(self) -> None:
        self._report_due.set()

    async def heartbeat(self, heartbeat: Heartbeat) -> None:
        await self._send(heartbeat, self._operator)

    async def close(self, last_report: Report) -> None:
        await self._send(last_report, self._operator)
        self._socket.close(linger=_LAST_REPORT_MILLISECONDS)
        self._context.destroy(linger=0)

    async def _guard(self) -> None:
        """CURVE alone admits any client; this ZAP handler admits only the operator's key."""
        while True:
            version, request_id, *_, key = await self._gate.recv_multipart()
            status = b"200" if hmac.compare_digest(key, self._operator_key) else b"400"
            await self._gate.send_multipart([version, request_id, status, b"", b"", b""])

    async def _listen(self) -> None:
        while True:
            caller, *_, body = await self._socket.recv_multipart()
            try:
                if body:  # an empty message asks for a report
                    self._assign(Assignment.read(body, msgspec.msgpack.decode))
            except msgspec.DecodeError as error:
                log.error("cannot read the operator's assignment: %s", error)
                continue
            report = self._report()
            if caller.isdigit() and int(caller) >= (report.assignment or _NONE).term:
                self._operator = caller
            await self._send(report, caller)

    async def _send_reports(self) -> None:
        while True:
            await self._report_due.wait()
            self._report_due.clear()
            await self._send(self._report(), self._operator)

    async def _send(self, message: Report | Heartbeat, operator: bytes | None) -> None:
        if operator is not None:
            self._serial += isinstance(message, Report)
            body = msgspec.msgpack.encode(replace(message, serial=self._serial))
            await self._socket.send_multipart([operator, body])
