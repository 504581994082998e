"""Each takes any bytes. It may refuse them with its own error, and must do nothing worse."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch

from dev.fuzz.draws import UIDS, Draws
from dev.fuzz.subject import LAYOUTS, Subject
from stagewire import codec
from stagewire.codec import checksum
from stagewire.codec.buffers import address_of
from stagewire.codec.format import PREFIX, Tag
from stagewire.errors import ProtocolError, UnsupportedValue
from stagewire.ledger.ports import Read
from stagewire.pool.layout import ALIGNMENT
from stagewire.pool.records import RECORD_SIZE
from stagewire.protocol import handshake, local, peer
from stagewire.protocol.control import Assignment
from stagewire.protocol.descriptor import Descriptor
from stagewire.protocol.framing import FrameReader, frame

_MOST_MESSAGES = 40
_FORBIDDEN = ("import", "exec", "open", "os.", "subprocess.", "socket.", "ctypes.dlopen", "pickle.")
_deeds: list[str] | None = None  # while a header is being decoded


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
    with contextlib.suppress(ProtocolError):  # the link is dropped
        for _ in range(min(len(data) // 4, _MOST_MESSAGES)):
            from_receiver = bool(draws.below(2))
            for message in _messages(
                draws, peer.FromReceiver if from_receiver else peer.FromSender
            ):
                if isinstance(message, local.Notice):
                    subject.ledger.heard(message, "b" if from_receiver else "a", from_receiver)
                elif from_receiver:
                    subject.outbox.receive(UIDS[1], message)
                else:
                    subject.inbox.receive(UIDS[0], message)
            if not draws.below(8):
                id_, start, length = map(abs, draws.of(tuple[int, int, int]))
                subject.outbox.reads.read(UIDS[1], id_, start, length, _finish_read)
                subject.pass_time(draws.one_of([0.1, 5, 400]))
    subject.require_recovery()


def _finish_read(read: Read | None) -> None:
    if read:
        read.release()


def client_messages(data: bytes) -> None:
    draws, subject = Draws(data), Subject()
    subject.fill()
    for _ in range(min(len(data) // 4, _MOST_MESSAGES)):
        for request in _messages(draws, local.EdgeRequest):
            for reply in subject.call(request):
                frame(reply)
        match draws.below(8):
            case 0:
                subject.pass_time(draws.one_of([0.1, 5, 400]))
            case 1:
                draws.one_of(subject.calls).give_up()
            case 2:
                subject.ledger.loans.recall(draws.below(40))
                frame(subject.ledger.trace(draws.of(str)))
    subject.require_recovery()


def payload_headers(data: bytes) -> None:
    global _deeds
    draws = Draws(data)
    array = [
        draws.one_of([10, 11, 12]),
        draws.of(tuple[int, int]),
        draws.tree(),
        draws.of(list[int]),
    ]
    remote = [Tag.REMOTE, draws.of(Descriptor), msgspec.msgpack.encode(array)]
    header = msgspec.msgpack.encode(draws.one_of([draws.tree(), array, [0, array, array], remote]))
    head = draws.spoilt(PREFIX.pack(len(header), 0) + header)
    payload = memoryview(
        bytearray(head + bytes(-len(head) % ALIGNMENT + draws.one_of([0, 64, 8192])))
    )
    _deeds = []
    try:
        codec.label(payload)
        with contextlib.suppress(UnsupportedValue):
            checksum.is_intact("k", [payload])
            if found := codec.decode_remote(payload, Descriptor):
                value = codec.decode_apart(found[1], payload, None)
            else:
                value = codec.decode(payload, bool(draws.below(2)))
            assert _size_within(value, payload) <= len(payload)
        assert not _deeds, _deeds
    finally:
        _deeds = None


def _size_within(value: Any, payload: memoryview) -> int:
    """Of its arrays, each of which must be a copy or lie wholly in the payload."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return sum(_size_within(item, payload) for item in items)
    if not isinstance(value, np.ndarray | torch.Tensor) or not value.nbytes:
        return 0
    start = value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()
    offset = start - address_of(payload)
    assert not 0 <= offset < len(payload) or offset + value.nbytes <= len(payload)
    return int(value.nbytes)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _deeds is not None and event.startswith(_FORBIDDEN):
        _deeds.append(f"{event} {arguments!r:.80}")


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
    for key in ("k", "b"):
        successor.outbox.receive(UIDS[1], peer.Want(key, 1))
    successor.outbox.receive(UIDS[1], peer.Ask(True, 2))
    successor.require_recovery()


TARGETS: dict[str, Callable[[bytes], None]] = {
    target.__name__: target
    for target in (peer_frames, client_messages, payload_headers, assignments, pool_records)
}

# What the codec loads on first meeting these is its own, and no header's doing.
for _first in (np.zeros(1, [("a", "<f4")]), torch.zeros(1)):
    codec.decode(memoryview(codec.encode(_first).snapshot()))
checksum.new_hasher()
sys.addaudithook(_audit)
