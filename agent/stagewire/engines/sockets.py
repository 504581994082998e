"""Waiting on a plain non-blocking socket, before or without a transport."""

import asyncio
import socket
from typing import TypeVar

from stagewire.protocol.framing import FrameReader

M = TypeVar("M")


async def until_ready(connection: socket.socket, *, to_write: bool = False) -> None:
    loop, descriptor = asyncio.get_running_loop(), connection.fileno()
    ready = asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(descriptor)


async def read_exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            more = connection.recv(size - len(data))
        except BlockingIOError:
            await until_ready(connection)
            continue
        if not more:
            raise ConnectionError("the peer hung up")
        data += more
    return data


async def read_message(connection: socket.socket, kind: type[M], start: bytes = b"") -> M:
    """One message and not a byte more, of which `start` has been read."""
    reader = FrameReader[M](kind)
    messages = reader.feed(start)
    while not messages:
        messages = reader.feed(await read_exactly(connection, reader.missing))
    return messages[0]
