"""The files that make an agent one of its pipeline's: the secret, and the TLS certificate.

The certificate follows from the secret, so a Secret that is deleted can be put back as it was. For
the same reason it does not expire: a new secret renews it.
"""

from datetime import UTC, datetime

from stagewire.protocol.control import IDENTITY_FILE
from stagewire.protocol.handshake import derive_key

SECRET_FILE = "secret"


def secret_files(secret: bytes) -> dict[str, bytes]:
    # Here, as `stagewire check` imports this module where cryptography is not installed.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(derive_key(secret, "tls"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "stagewire agent")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=datetime(2000, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),
    ).sign(key, algorithm=None)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return {SECRET_FILE: secret, IDENTITY_FILE: private + certificate.public_bytes(Encoding.PEM)}
