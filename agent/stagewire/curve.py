"""The ZMQ sockets of the control channel, as both the operator and an agent set them up.

The CURVE keys follow from the pipeline's Secret, so they outlive any one operator.
"""

from typing import Literal, NamedTuple

import zmq
import zmq.asyncio
from zmq.utils import z85

from stagewire.protocol.control import MAX_MESSAGE
from stagewire.protocol.handshake import derive_key


class KeyPair(NamedTuple):
    public: bytes  # both in Z85
    secret: bytes

    @classmethod
    def derive(cls, secret: bytes, owner: Literal["agent", "operator"]) -> "KeyPair":
        key = z85.encode(derive_key(secret, f"control {owner}"))
        return cls(zmq.curve_public(key), key)


def control_socket(context: zmq.asyncio.Context, kind: int, keys: KeyPair) -> zmq.asyncio.Socket:
    socket = context.socket(kind)
    socket.curve_publickey, socket.curve_secretkey = keys
    socket.maxmsgsize = MAX_MESSAGE
    socket.heartbeat_ivl, socket.heartbeat_timeout = 5_000, 10_000
    socket.linger = 0
    return socket


def endpoint(socket: zmq.asyncio.Socket, host: str, port: int) -> str:
    """The address to bind or connect to. Switches the socket to IPv6 if it needs to be."""
    socket.ipv6 = ":" in host
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
