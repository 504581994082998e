"""A connection that carries framed messages on the event loop."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar, cast

from stagewire.agent.link_frames import LinkReader, link_frame
from stagewire.errors import ProtocolError
from stagewire.protocol import Message
from stagewire.protocol.framing import FrameReader, frame
from stagewire.protocol.peer import Ping

M = TypeVar("M")

log = logging.getLogger(__name__)

PING_SECONDS = 2.0
SILENT_PINGS = 3  # a peer that says nothing for this many intervals is taken to be cut off


class Channel(asyncio.Protocol, Generic[M]):
    """Subclasses get `received` for each message, then `ended` exactly once."""

    def __init__(self, expected: Any) -> None:
        self._reader: FrameReader[M] | LinkReader[M] = FrameReader(expected)
        self._frame: Callable[[Message], bytes] = frame
        self._transport: asyncio.Transport | None = None
        self._plain: int | None = None  # the socket's descriptor, unless it carries TLS
        self._silent = 0  # pings sent since anything was received

    def received(self, message: M) -> None:
        """Raise ProtocolError to drop the connection."""

    def ended(self, reason: str) -> None:
        """Nothing more will be sent or received."""

    def send(self, message: Message) -> None:
        self.write(self._frame(message))

    def write(self, data: bytes) -> None:
        if (transport := self._transport) and not transport.is_closing():
            transport.write(data)

    def write_with_descriptor(self, data: bytes, descriptor: int) -> bool:
        """On a unix socket. False if that is full just now, and nothing was sent."""
        if not (transport := self._transport) or transport.is_closing() or self._plain is None:
            return True
        if transport.get_write_buffer_size():
            return False
        try:
            with socket.fromfd(self._plain, socket.AF_UNIX, socket.SOCK_STREAM) as raw:
                flags = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
                transport.write(data[socket.send_fds(raw, [data], [descriptor], flags) :])
        except BlockingIOError:
            return False
        except OSError:
            transport.abort()
        return True

    def close(self, reason: str) -> None:
        if transport := self._transport:
            self._transport = None
            transport.abort()
            self.ended(reason)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if transport.get_extra_info("ssl_object") is None:
            self._plain = transport.get_extra_info("socket").fileno()

    def data_received(self, data: bytes) -> None:
        self._silent = 0
        try:
            for message in self._reader.feed(data):
                if self._transport:
                    self.received(message)
        except ProtocolError as error:
            log.warning("dropped a connection: %s", error)
            self.close(str(error))

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(str(exc or "the peer closed the connection"))


class Link(Channel[M]):
    """A channel between agents, which notices a peer that is suspended or cut off."""

    def __init__(self, expected: Any, *, checksum: bool = False) -> None:
        """With `checksum`, the payloads in the claims that it sends get one."""
        super().__init__(expected)
        self._reader = LinkReader(expected)
        self._frame = partial(link_frame, checksum=checksum)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        asyncio.get_running_loop().call_later(PING_SECONDS, self._beat)

    def _beat(self) -> None:
        if self._silent >= SILENT_PINGS:
            self.close(f"the peer has been silent for {SILENT_PINGS * PING_SECONDS:g}s")
        elif self._transport:
            self._silent += 1
            self.send(Ping(time.monotonic(), time.time()))
            asyncio.get_running_loop().call_later(PING_SECONDS, self._beat)
