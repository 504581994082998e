"""The kubelet's probes. An answer shows that the event loop is running and the agent is serving."""

import asyncio
import contextlib

_REQUEST_SECONDS = 5.0
_OK = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nok\n"


async def answer_probe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with (
        contextlib.closing(writer),
        contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError),
    ):
        await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_SECONDS)
        writer.write(_OK)
