"""What a sender knows: its payloads and its receivers."""

from dataclasses import dataclass, field

from stagewire.ledger.interfaces import ReceiverLink
from stagewire.ledger.peers import Peer
from stagewire.pool.records import Record
from stagewire.protocol.envelope import Envelope
from stagewire.protocol.peer import FromSender

Name = tuple[bool, str]  # offered or not, and the key: puts and offers never compete


@dataclass(eq=False, slots=True)
class Payload:
    record: Record
    envelope: Envelope
    size: int  # as a receiver gets it
    queued: float  # its place among the offers
    name: Name
    claimant: "Receiver | None" = None
    readers: int = 0
    mismatches: int = 0
    attempts: int = 0
    finished: bool = False
    asked: float = 0.0  # when a receiver last gave it back
    orphaned: bool = False  # its claimant has been told that its rank is dead

    @classmethod
    def of(cls, record: Record, envelope: Envelope) -> "Payload":
        return cls(
            record, envelope, envelope.payload_size, record.stamp, (envelope.offered, envelope.key)
        )


@dataclass(eq=False)
class Receiver(Peer[ReceiverLink]):
    claims: dict[int, Payload] = field(default_factory=dict)
    wants: dict[str, int] = field(default_factory=dict)  # the number of each key's Want

    def tell(self, message: FromSender) -> None:
        if self.link:
            self.link.send(message)
