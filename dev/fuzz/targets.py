"""Each takes any bytes. It may refuse them with its own error, and must do nothing worse."""

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from dev.fuzz.draws import UIDS, Draws
from dev.fuzz.headers import payload_headers
from dev.fuzz.subject import LAYOUTS, PUT_B, PUT_K, Subject
from dev.fuzz.texts import commands, deploy_configs, omni_keys
from stagewire.agent.link_frames import LinkReader, link_frame
from stagewire.errors import ProtocolError
from stagewire.pool.layout import RECORD_SIZE
from stagewire.protocol import handshake, local, peer
from stagewire.protocol.control import Assignment
from stagewire.protocol.framing import FrameReader, frame

_MOST_MESSAGES = 40


def _messages(draws: Draws, kind: Any) -> list[Any]:
    """As an agent would read them, in two pieces."""
    data, reader = draws.spoilt(frame(draws.of(kind))), FrameReader[Any](kind)
    cut = draws.below(len(data) + 1)
    try:
        return [*reader.feed(data[:cut]), *reader.feed(data[cut:])]
    except ProtocolError:
        return []


def peer_frames(data: bytes) -> None:
    draws, subject = Draws(data), Subject()
    subject.fill()
    with contextlib.suppress(ProtocolError):
        handshake.check_opening(data[: handshake.OPENING_SIZE].ljust(handshake.OPENING_SIZE))
    with contextlib.suppress(ProtocolError):
        framed = link_frame(draws.of(peer.FromSender), checksum=True)
        LinkReader[Any](peer.FromSender).feed(draws.spoilt(framed))
    with contextlib.suppress(ProtocolError):  # the link is dropped
        for _ in range(min(len(data) // 4, _MOST_MESSAGES)):
            from_receiver = bool(draws.below(2))
            for message in _messages(
                draws, peer.FromReceiver if from_receiver else peer.FromSender
            ):
                if from_receiver:
                    subject.outbox.receive(UIDS[1], message)
                else:
                    subject.inbox.receive(UIDS[0], message)
            if not draws.below(8):
                id_, start, length = map(abs, draws.of(tuple[int, int, int]))
                if read := subject.outbox.begin_read(UIDS[1], id_, start, length):
                    subject.outbox.end_read(read)
                subject.pass_time(draws.one_of([0.1, 5, 400]))
    subject.require_recovery()


def client_messages(data: bytes) -> None:
    draws, subject = Draws(data), Subject()
    subject.fill()
    for _ in range(min(len(data) // 4, _MOST_MESSAGES)):
        for request in _messages(draws, local.LedgerRequest):
            subject.call(request)
        match draws.below(8):
            case 0:
                subject.pass_time(draws.one_of([0.1, 5, 400]))
            case 1:
                subject.ledger.cancel(draws.one_of(subject.calls))
            case 2:
                subject.ledger.leases.check(draws.below(40))
                frame(subject.ledger.trace(draws.of(str)))
    subject.require_recovery()


def assignments(data: bytes) -> None:
    draws, subject = Draws(data), Subject()
    subject.fill()
    for _ in range(3):
        dialect = draws.one_of([msgspec.msgpack, msgspec.json])  # as it is sent, and as it is saved
        with contextlib.suppress(msgspec.DecodeError):
            found = Assignment.read(
                draws.spoilt(dialect.encode(draws.of(Assignment))), dialect.decode
            )
            subject.ledger.assign(found.routes)
        subject.pass_time(draws.one_of([0.1, 400]))
    subject.require_recovery()


def pool_records(data: bytes) -> None:
    draws, subject = Draws(data), Subject()
    subject.fill()
    for _ in range(1 + draws.below(6)):
        layout = draws.one_of(LAYOUTS)
        start, size = draws.one_of(
            [(layout.records, 8 * RECORD_SIZE)] * 3 + [(layout.lane, 4608), (layout.bulk, 64)]
        )
        at, own = start + draws.below(size), draws.take(1 + draws.below(8))
        subject.pool[at : at + len(own)] = own
    successor = Subject(fresh=False)
    for address in (PUT_K, PUT_B):
        successor.outbox.receive(UIDS[1], peer.Want(address, 1))
    successor.outbox.receive(UIDS[1], peer.Ask(1, 2))
    successor.require_recovery()


TARGETS: dict[str, Callable[[bytes], None]] = {
    target.__name__: target
    for target in (
        *(peer_frames, client_messages, payload_headers, assignments, pool_records),
        *(commands, deploy_configs, omni_keys),
    )
}
