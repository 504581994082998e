"""No damage to what agents say to each other goes unnoticed."""

import pytest
from msgspec.structs import replace

from stagewire.agent.link_frames import LinkReader, link_frame
from stagewire.errors import ProtocolError
from stagewire.protocol import peer
from stagewire.protocol.address import Address, Header

FIRST = peer.Claim(7, Address("put", "a key"), 5, b"first")
SECOND = peer.Claim(8, Address("offer", "another"), 6, b"second", Header(ttl=3, note=b"a note"))
LARGE = peer.Claim(9, Address("put", "large"), 1 << 20, want=3)
MESSAGES = [FIRST, LARGE, peer.Offers([LARGE, FIRST, SECOND], (0, 1.5)), peer.Settled([1, 2])]


def read(data):
    return LinkReader(peer.FromSender).feed(bytes(data))


@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("step", [1, 7, 100, 10_000])
def test_messages_come_back_however_the_bytes_are_cut(checksum, step):
    data = b"".join(link_frame(message, checksum=checksum) for message in MESSAGES)
    reader = LinkReader(peer.FromSender)
    pieces = (data[start : start + step] for start in range(0, len(data), step))
    assert [message for piece in pieces for message in reader.feed(piece)] == MESSAGES


@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("message", MESSAGES)
def test_any_damage_outside_the_payloads_ends_the_link_at_once(message, checksum):
    whole = link_frame(message, checksum=checksum)
    for index in range(len(whole.partition(b"first")[0])):
        for change in (0x01, 0x55, 0xFF):
            data = bytearray(whole)
            data[index] ^= change
            with pytest.raises(ProtocolError, match="damaged on the network"):
                read(data)


def test_damage_to_a_payload_marks_only_its_own_claim():
    data = link_frame(peer.Offers([FIRST, SECOND], None), checksum=True)
    (offers,) = read(data.replace(b"second", bytes(6)))
    assert offers.claims == [FIRST, replace(SECOND, data=bytes(6), damaged=True)]
