"""The metrics port: /healthz for the kubelet, /metrics for Prometheus, /figures for kubectl.

Anyone who can reach the port can read these, so they hold counts and never a key.
"""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from stagewire.agent.metrics import exposition
from stagewire.protocol.control import AgentConfig
from stagewire.protocol.figures import Figures

_REQUEST_SECONDS = 5.0
_TEXT, _JSON = "text/plain; version=0.0.4; charset=utf-8", "application/json"


async def answer(
    config: AgentConfig,
    figures: Callable[[], Figures],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    with (
        contextlib.closing(writer),
        contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError),
    ):
        request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_SECONDS)
        match request.replace(b"?", b" ").split(maxsplit=2)[:2]:
            case [b"GET", b"/healthz"]:
                status, kind, body = "200 OK", _TEXT, b"ok\n"
            case [b"GET", b"/metrics"]:
                status, kind, body = "200 OK", _TEXT, exposition(config, figures())
            case [b"GET", b"/figures"]:
                status, kind, body = "200 OK", _JSON, msgspec.json.encode(figures())
            case _:
                status, kind, body = "404 Not Found", _TEXT, b"try /metrics or /figures\n"
        head = f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n"
        writer.write(f"{head}Connection: close\r\n\r\n".encode() + body)
