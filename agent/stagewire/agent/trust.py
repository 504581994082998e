"""Opening a connection between agents: the handshake, the greeting and the verdict."""

import asyncio
import os
import socket
import uuid
from typing import NamedTuple

from stagewire.addresses import family_of
from stagewire.agent.peer_user import require_own_user
from stagewire.agent.settings import Settings
from stagewire.agent.tls import Session
from stagewire.engines.sockets import read_exactly, read_message
from stagewire.errors import ProtocolError
from stagewire.protocol import Message, handshake
from stagewire.protocol.control import Sender
from stagewire.protocol.framing import frame
from stagewire.protocol.peer import Greeting, Purpose, Verdict

HANDSHAKE_SECONDS = 5.0


class Opened(NamedTuple):
    connection: socket.socket
    greeting: Greeting
    tls: Session | None  # to be started next
    hosts: dict[str, str]  # the sender's, as in its Verdict

    async def secured(self) -> socket.socket:
        if self.tls is None:
            return self.connection
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            return await self.tls.start(self.connection)


class Moved(ProtocolError):
    def __init__(self, hosts: dict[str, str]) -> None:
        super().__init__(f"it sent us on again, to {', '.join(hosts.values())}")
        self.hosts = hosts


async def dial(
    sender: Sender,
    settings: Settings,
    purpose: Purpose,
    stage: str,
    number: int = 0,
    source: str = "",
) -> Opened:
    """A connection that `sender` has admitted, having proved who it is. Raises Moved."""
    near = purpose == "share"
    uid, expected = settings.uid, sender.uid
    if settings.config.standalone:
        # It knows a sender only by an address, of which one may have several: so by each, it is
        # another receiver.
        uid, expected = str(uuid.uuid5(uuid.UUID(uid), sender.uid)), ""
    greeting = Greeting(uid, stage, purpose, sender.tls and not near, number)
    address = str(settings.node_socket(sender.uid)) if near else (sender.host, sender.port)
    connection = socket.socket(socket.AF_UNIX if near else family_of(sender.host))
    try:
        prepare(connection)
        if source:
            connection.bind((source, 0))
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, address)
            transcript, hosts = await _introduce(connection, expected, settings, greeting)
        name = transcript.tls_name(frame(greeting))
        tls = Session.for_receiver(settings.identity, name) if greeting.tls else None
    except BaseException:
        connection.close()
        raise
    return Opened(connection, greeting, tls, hosts)


async def _introduce(
    connection: socket.socket, sender_uid: str, settings: Settings, greeting: Greeting
) -> tuple[handshake.Transcript, dict[str, str]]:
    loop = asyncio.get_running_loop()
    ours = handshake.opening(os.urandom(handshake.NONCE_SIZE))
    await loop.sock_sendall(connection, ours)
    theirs = await read_exactly(connection, handshake.OPENING_SIZE)
    handshake.check_opening(theirs)
    await _check_user(connection, settings)
    transcript = handshake.Transcript(settings.secret, sender_uid, ours, theirs)
    transcript.check("sender", await read_exactly(connection, handshake.PROOF_SIZE))
    await loop.sock_sendall(connection, transcript.proof("receiver") + frame(greeting))
    verdict = await read_message(connection, Verdict)
    if verdict.refusal:
        raise ProtocolError(verdict.refusal)
    if verdict.moved:
        raise Moved(verdict.hosts)
    return transcript, verdict.hosts


async def identify(connection: socket.socket, settings: Settings) -> Opened:
    """Who has dialled us, once they have proved that they belong to the pipeline."""
    loop = asyncio.get_running_loop()
    theirs = await read_exactly(connection, handshake.OPENING_SIZE)
    ours = handshake.opening(os.urandom(handshake.NONCE_SIZE))
    uid = "" if settings.config.standalone else settings.uid
    transcript = handshake.Transcript(settings.secret, uid, theirs, ours)
    await loop.sock_sendall(connection, ours)  # first, so that a peer can name a version mismatch
    handshake.check_opening(theirs)
    await _check_user(connection, settings)
    await loop.sock_sendall(connection, transcript.proof("sender"))
    transcript.check("receiver", await read_exactly(connection, handshake.PROOF_SIZE))
    greeting = await read_message(connection, Greeting)
    name = transcript.tls_name(frame(greeting))
    tls = Session.for_sender(settings.identity, name) if greeting.tls else None
    return Opened(connection, greeting, tls, {})


async def _check_user(connection: socket.socket, settings: Settings) -> None:
    """Both ends check: a stranger may neither take payloads nor supply them."""
    if (alone := settings.config.standalone) and alone.own_user_only:
        await require_own_user(connection)


async def tell(connection: socket.socket, message: Message) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, frame(message))


def prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    if connection.family == socket.AF_UNIX:
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Bulk connections carry no pings, so the kernel must notice one that a firewall forgets.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 30_000)
