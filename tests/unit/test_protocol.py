import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagewire.errors import ProtocolError
from stagewire.protocol import handshake, peer
from stagewire.protocol.address import Address
from stagewire.protocol.framing import FrameReader, frame


@given(st.integers(1, 40))
def test_messages_survive_any_split(step):
    messages = [peer.Want(Address("put", "é"), 1), peer.Ask(1), peer.Holding([1, 1 << 60])]
    stream, reader, received = b"".join(map(frame, messages)), FrameReader(peer.FromReceiver), []
    for start in range(0, len(stream), step):
        received += reader.feed(stream[start : start + step])
    assert received == messages


@pytest.mark.parametrize(
    "data",
    [
        b"\xff\xff\xff\xff",
        b"\1\0\0\0\xc1",
        frame(peer.Settled([1])),
        frame(peer.Consumed([-1])),
        frame(peer.Want(Address("put", "k" * 2000), 1)),
        frame(peer.Want(Address("parcel", "k"), 1)),
    ],
    ids=["huge", "not msgpack", "the other side's", "negative", "long key", "unknown kind"],
)
def test_a_bad_frame_is_a_protocol_error(data):
    reader = FrameReader(peer.FromReceiver)
    with pytest.raises(ProtocolError):
        reader.feed(data)


def test_a_proof_is_good_for_one_secret_pod_exchange_and_role():
    facts = [b"secret", "uid", handshake.opening(b"r" * 32), handshake.opening(b"s" * 32)]
    transcript = handshake.Transcript(*facts)
    transcript.check("sender", transcript.proof("sender"))
    altered = [[*facts[:i], facts[i] * 2, *facts[i + 1 :]] for i in range(len(facts))]
    for proof in [
        transcript.proof("receiver"),
        *(handshake.Transcript(*f).proof("sender") for f in altered),
    ]:
        with pytest.raises(ProtocolError):
            transcript.check("sender", proof)


def test_another_version_is_told_what_to_do():
    with pytest.raises(ProtocolError, match="upgrade the older"):
        handshake.check_opening(b"SWIR\x63\0" + bytes(32))
