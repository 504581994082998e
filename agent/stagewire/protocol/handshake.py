"""How two agents prove that they hold the pipeline's secret, without sending it.

    receiver ─► opening (magic, version, nonce)
    sender   ─► opening, and its proof
    receiver ─► its proof

Every step has a fixed size, so nothing from a stranger is parsed. A proof covers both nonces, so
it cannot be replayed; the prover's role, so it cannot be reflected; and the sender's UID, so a new
pod at an old address is not taken for the old one.
"""

import hmac
import struct
from dataclasses import dataclass
from typing import Literal

from stagewire.errors import ProtocolError
from stagewire.protocol import VERSION

Role = Literal["sender", "receiver"]

NONCE_SIZE = PROOF_SIZE = 32
_MAGIC = b"SWIR"
_OPENING = struct.Struct(f"<4sH{NONCE_SIZE}s")
OPENING_SIZE = _OPENING.size


def derive_key(secret: bytes, purpose: str) -> bytes:
    """A key that is good for one purpose only."""
    return hmac.digest(secret, f"stagewire {purpose}".encode(), "sha256")


def opening(nonce: bytes) -> bytes:
    return _OPENING.pack(_MAGIC, VERSION, nonce)


def check_opening(data: bytes) -> None:
    magic, version, _ = _OPENING.unpack(data)
    if magic != _MAGIC:
        raise ProtocolError("the peer is not a Stagewire agent")
    if version != VERSION:
        raise ProtocolError(
            f"the peer speaks protocol {version} and this agent {VERSION}; upgrade the older one"
        )


@dataclass(frozen=True)
class Transcript:
    """What both ends know once they have exchanged openings."""

    secret: bytes
    sender_uid: str
    receiver_opening: bytes
    sender_opening: bytes

    def proof(self, role: Role) -> bytes:
        said = self.receiver_opening + self.sender_opening + self.sender_uid.encode()
        return hmac.digest(derive_key(self.secret, role), said, "sha256")

    def tls_name(self, greeting: bytes) -> str:
        """The server name of a TLS session that follows, which ties it to this handshake."""
        return hmac.digest(self.proof("receiver"), greeting, "sha256").hex()[:48] + ".stagewire"

    def check(self, role: Role, proof: bytes) -> None:
        if not hmac.compare_digest(proof, self.proof(role)):
            raise ProtocolError(f"the peer is not this pipeline's {role}: its proof is wrong")
