"""TLS 1.3 between agents. Both ends show the pipeline's certificate, and trust no other.

A session begins after the handshake that names the two pods, and its server name is a digest of
that handshake. So nobody in between can join it to a connection admitted for another pod.
"""

import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from stagewire.engines.sockets import until_ready


@dataclass(frozen=True)
class Session:
    """What one end needs to start TLS."""

    context: ssl.SSLContext
    server_name: str | None  # None at the server

    @classmethod
    def for_receiver(cls, identity: Path, name: str) -> "Session":
        context = _context(ssl.PROTOCOL_TLS_CLIENT, identity)
        context.check_hostname = False
        return cls(context, name)

    @classmethod
    def for_sender(cls, identity: Path, name: str) -> "Session":
        def check(_: object, asked: str | None, __: object) -> int | None:
            return None if asked == name else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME

        context = _context(ssl.PROTOCOL_TLS_SERVER, identity)
        context.num_tickets = 0
        context.sni_callback = check
        return cls(context, None)

    async def start(self, connection: socket.socket) -> ssl.SSLSocket:
        """Takes over `connection`."""
        secured = self.context.wrap_socket(
            connection,
            server_side=self.server_name is None,
            server_hostname=self.server_name,
            do_handshake_on_connect=False,
        )
        try:
            while True:
                try:
                    secured.do_handshake()
                except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                    await until_ready(secured, to_write=isinstance(error, ssl.SSLWantWriteError))
                else:
                    return secured
        except BaseException:
            secured.close()
            raise


def _context(protocol: int, identity: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(identity)
    context.load_verify_locations(identity)
    return context
