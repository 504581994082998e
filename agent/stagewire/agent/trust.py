"""Opening a connection between agents: the handshake, the greeting and the verdict."""

import asyncio
import os
import socket
from typing import TypeVar

from stagewire.errors import ProtocolError
from stagewire.protocol import Message, handshake
from stagewire.protocol.control import Sender
from stagewire.protocol.framing import FrameReader, frame
from stagewire.protocol.peer import Greeting, Verdict

M = TypeVar("M")

HANDSHAKE_SECONDS = 5.0


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


async def dial(sender: Sender, secret: bytes, greeting: Greeting) -> socket.socket:
    """A connection that `sender` has admitted, having proved who it is."""
    connection = socket.socket(family_of(sender.host))
    try:
        prepare(connection)
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            await _introduce(connection, sender, secret, greeting)
    except BaseException:
        connection.close()
        raise
    return connection


async def _introduce(
    connection: socket.socket, sender: Sender, secret: bytes, greeting: Greeting
) -> None:
    loop = asyncio.get_running_loop()
    await loop.sock_connect(connection, (sender.host, sender.port))
    ours = handshake.opening(os.urandom(handshake.NONCE_SIZE))
    await loop.sock_sendall(connection, ours)
    theirs = await _read(connection, handshake.OPENING_SIZE)
    handshake.check_opening(theirs)
    transcript = handshake.Transcript(secret, sender.uid, ours, theirs)
    transcript.check("sender", await _read(connection, handshake.PROOF_SIZE))
    await loop.sock_sendall(connection, transcript.proof("receiver") + frame(greeting))
    if refusal := (await _read_message(connection, Verdict)).refusal:
        raise ProtocolError(refusal)


async def identify(connection: socket.socket, secret: bytes, uid: str) -> Greeting:
    """Who has dialled us, once they have proved that they belong to the pipeline."""
    loop = asyncio.get_running_loop()
    theirs = await _read(connection, handshake.OPENING_SIZE)
    ours = handshake.opening(os.urandom(handshake.NONCE_SIZE))
    transcript = handshake.Transcript(secret, uid, theirs, ours)
    await loop.sock_sendall(connection, ours)  # first, so that a peer can name a version mismatch
    handshake.check_opening(theirs)
    await loop.sock_sendall(connection, transcript.proof("sender"))
    transcript.check("receiver", await _read(connection, handshake.PROOF_SIZE))
    return await _read_message(connection, Greeting)


async def tell(connection: socket.socket, message: Message) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, frame(message))


def prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Bulk connections carry no pings, so the kernel must notice one that a firewall forgets.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 30_000)


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not more:
            raise ConnectionError("the peer hung up during the handshake")
        data += more
    return data


async def _read_message(connection: socket.socket, kind: type[M]) -> M:
    reader = FrameReader[M](kind)
    while (message := reader.pop()) is None:
        reader.feed(await _read(connection, reader.missing()))
    return message
