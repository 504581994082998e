"""Two queues that each edge has beside its offers, for messages that have no value.

EMPTY   A request's empty result or failure, on its way to the caller. Every Stage passes these on
        with no slot, so they wait behind no work. Where the receiver may have to join one with
        another branch, it is sent as an offer too. A join then reads only the offer, and any
        other stage only this.
LEADS   Says that a source of the receiver was skipped. A join takes requests from its first
        source. If that is the one, the replica that gets this asks the others for the request.
"""

from __future__ import annotations

from stagewire.client.receiving import Delivery
from stagewire.protocol.keys import QUEUES
from stagewire.protocol.local import Receive, Terms
from stagewire.stage.notes import Note, pack, unpack
from stagewire.wire import Wire

EMPTY, LEADS = QUEUES
ANY_SOURCE = "*"  # in a lead, from a stage that failed before it knew which were skipped


def send(wire: Wire, stage: str, queue: str, note: Note, timeout: float, ttl: float) -> None:
    """It is withdrawn if the request `note.key` is cancelled."""
    terms = Terms(ttl, request=note.key)
    wire.ends.outlet(stage).send(queue, pack(note, None), False, timeout, terms)


def receive(wire: Wire, stage: str, queue: str, timeout: float) -> tuple[Note, Delivery]:
    """The oldest, held, and under its request's key."""
    delivery = wire.ends.inlet(stage).fetch(Receive(stage, queue, 0, hold=True), timeout)
    note, _ = unpack(delivery.value, wire.stage)
    return note, delivery._replace(key=note.key)
