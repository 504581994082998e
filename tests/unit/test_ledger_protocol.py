"""The ledger's tests that depend on its messages, or on its records' layout."""

from uuid import UUID

import pytest
from msgspec.structs import replace

from stagewire.errors import ProtocolError
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.pool.layout import lay_out
from stagewire.pool.region import Region
from stagewire.pool.states import State
from stagewire.pool.tokens import VIEW
from stagewire.protocol import peer
from stagewire.protocol.address import Address
from stagewire.units import KiB
from tests.unit.simulation import World
from tests.unit.simulation.havoc import assert_empty

CLAIM = peer.Claim(7, Address("put", "k"), 200 * KiB)
PREVIEW = peer.Written(7, CLAIM.address, CLAIM.size, written=100 * KiB)


@pytest.mark.parametrize("earlier", [State.STARTED, State.REFUSED, State.CONSUMED])
def test_a_restarted_receiver_keeps_both_records_of_a_payload_that_came_twice(earlier):
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    region = Region(receiver.pool, lay_out([receiver.edge])[0])
    for token, state in ((901, earlier), (902, State.CONSUMED)):
        record = region.open(7, 400 * KiB, token)
        record.slot.write(record, state, token, UUID(sender.uid).bytes)
        receiver.locks.add((token, VIEW))
    world.restart(receiver)
    assert receiver.box.figures().used == 800 * KiB
    receiver.locks.clear()
    world.connect()
    world.settle()
    assert_empty(world)


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([CLAIM, PREVIEW], "previewed after its claim"),
        ([replace(PREVIEW, written=201 * KiB)], "beyond its end"),
        ([CLAIM, CLAIM], "claimed twice"),
        ([PREVIEW, CLAIM, CLAIM], "claimed twice"),
        ([PREVIEW, replace(CLAIM, size=300 * KiB)], "claimed twice"),
    ],
)
def test_a_sender_that_contradicts_itself_is_refused(messages, error):
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    world.get(receiver, "k")
    world.settle()
    for message in messages[:-1]:
        receiver.box.receive(sender.uid, replace(message))
    with pytest.raises(ProtocolError, match=error):
        receiver.box.receive(sender.uid, replace(messages[-1]))


def test_a_receiver_may_want_only_so_many_keys(monkeypatch):
    monkeypatch.setattr("stagewire.ledger.sending.subscriptions.MAX_AWAITED", 3)
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    for key in "abca":
        sender.box.receive(receiver.uid, peer.Want(Address("put", key), 1))
    with pytest.raises(ProtocolError, match="more keys than it may"):
        sender.box.receive(receiver.uid, peer.Want(Address("put", "d"), 1))


def test_one_offer_wakes_one_of_many_idle_receivers(monkeypatch):
    world, heard, receive = World(receivers=6), [], Inbox.receive
    monkeypatch.setattr(Inbox, "receive", lambda *a: heard.append(type(a[-1])) or receive(*a))
    for receiver in world.receivers:
        world.get(receiver, None)
    world.settle()
    heard.clear()
    for index in range(6):
        world.put(world.senders[0], str(index), b"x", offered=True)
        world.settle()
    assert len(world.received) == 6 <= heard.count(peer.Offering) < 6 * 6 / 2
