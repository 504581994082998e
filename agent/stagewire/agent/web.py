"""The metrics port: /healthz for the kubelet, /metrics for Prometheus, /figures for kubectl.

/released is the preStop hook of a server behind a router. It answers when the server may stop.

Anyone who can reach the port can read these, so they hold counts and never a key. Requests are
answered on the agent's loop, so a probe also shows that the loop runs.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import h11
import msgspec

from stagewire.agent.metrics import exposition
from stagewire.protocol.control import AgentConfig
from stagewire.protocol.figures import Figures

_REQUEST_SECONDS = 5.0
_READ_BYTES = 4096
_TEXT, _JSON = "text/plain; version=0.0.4; charset=utf-8", "application/json"


async def answer(
    config: AgentConfig,
    figures: Callable[[], Figures],
    release: Callable[[], Awaitable[bool]],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Answer one request. A client that is slow, or does not speak HTTP, is disconnected."""
    http = h11.Connection(h11.SERVER)
    with contextlib.closing(writer), contextlib.suppress(OSError, h11.RemoteProtocolError):
        async with asyncio.timeout(_REQUEST_SECONDS):
            while (request := http.next_event()) is h11.NEED_DATA:
                http.receive_data(await reader.read(_READ_BYTES))
        if not isinstance(request, h11.Request):
            return
        status, kind, body = await _route(request, config, figures, release)
        headers = {"Content-Type": kind, "Content-Length": str(len(body)), "Connection": "close"}
        head = h11.Response(status_code=status, reason=status.phrase, headers=[*headers.items()])
        writer.write(http.send(head))
        if request.method != b"HEAD":
            writer.write(http.send(h11.Data(body)))


async def _route(
    request: h11.Request,
    config: AgentConfig,
    figures: Callable[[], Figures],
    release: Callable[[], Awaitable[bool]],
) -> tuple[HTTPStatus, str, bytes]:
    match request.method, request.target.partition(b"?")[0]:
        case b"GET", b"/healthz":
            return HTTPStatus.OK, _TEXT, b"ok\n"
        case b"GET", b"/metrics":
            return HTTPStatus.OK, _TEXT, exposition(config, figures())
        case b"GET", b"/figures":
            return HTTPStatus.OK, _JSON, msgspec.json.encode(figures())
        case b"GET", b"/released":
            if await release():
                return HTTPStatus.OK, _TEXT, b"released\n"
            return HTTPStatus.CONFLICT, _TEXT, b"this pod is not stopping\n"
    return HTTPStatus.NOT_FOUND, _TEXT, b"try /metrics or /figures\n"
