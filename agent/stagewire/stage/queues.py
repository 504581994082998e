"""Two queues that each edge has beside its offers, for messages that have no value.

EMPTY   A request's empty result or failure, on its way to the caller. Every Stage passes these on
        with no slot, so they wait behind no work. Where the receiver may have to join one with
        another branch, it is sent as an offer too. A join then reads only the offer, and any
        other stage only this.
LEADS   Says that a source of the receiver was skipped. A join takes requests from its first
        source. If that is the one, the replica that gets this asks the others for the request.
"""

from stagewire.protocol.address import SKIP_QUEUES

EMPTY, LEADS = SKIP_QUEUES
ANY_SOURCE = "*"  # in a lead, from a stage that failed before it knew which were skipped
