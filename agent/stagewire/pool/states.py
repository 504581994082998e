"""The life of a record: every state, and every transition.

Theory of operation. The pool has a record for each payload, and the first byte of a record is its
state. That byte is the only truth about the payload: what an agent keeps in its own memory is an
index, which its successor rebuilds from the records. A process can be killed between any two
writes, so whatever a state depends on is written first, and the state last.

Only one process may write a record at a time. That is the agent, except while it has leased the
record to a program. The program then makes the step that counts: to READY, which means that the
`put` has happened, or to CONSUMED, which means that the `get` has. No reply follows that could be
lost, so each either happened or did not, whoever dies and whenever.

A payload has a record at its sender, and another at the receiver that has claimed it. The sender
frees its record when it hears that the other is CONSUMED. The receiver keeps its own as a RECEIPT
until the sender confirms that, so no restart or broken link can deliver the payload twice.

The ledger's simulation checks that it makes every transition in this table, and no other, each by
the process that the table names.
"""

from enum import IntEnum
from typing import Literal, NamedTuple


class State(IntEnum):
    FREE = 0
    # At a sender
    WRITING = 1  # a program is filling it
    CREDIT = 2  # room granted ahead of a small `put`, which will write the envelope too
    READY = 3  # waiting for a receiver
    CLAIMED = 4  # promised to one receiver
    WITHDRAWN = 5  # it goes to no further receiver, but its bytes may still be being read
    BUFFER = 6  # a tensor from `empty`, or one part of a scattered payload
    ABORTED = 7  # it has no room, and names a stream whose writer may not know of its abort
    # At a receiver
    ARRIVING = 8  # on its way from the sender to a program
    HELD = 9  # a program has it, and will acknowledge it later
    STARTED = 10  # the same, and the program is working on it
    REFUSED = 11  # the program cannot decode it
    CORRUPT = 12  # its checksum is wrong
    CONSUMED = 13  # the program has it for good, and may have views of it
    RECEIPT = 14  # its room is free, but the sender may not know yet that it was delivered


# As plain names too, because looking up an enum's member costs as much as a call.
FREE, WRITING, CREDIT, READY, CLAIMED, WITHDRAWN, BUFFER, ABORTED = list(State)[: State.ARRIVING]
ARRIVING, HELD, STARTED, REFUSED, CORRUPT, CONSUMED, RECEIPT = list(State)[State.ARRIVING :]


class Transition(NamedTuple):
    old: State
    new: State
    by: Literal["agent", "program"]
    when: str


AT_A_SENDER = [
    Transition(FREE, WRITING, "agent", "a put is granted room"),
    Transition(FREE, CREDIT, "agent", "room is granted ahead of a put"),
    Transition(FREE, BUFFER, "agent", "room is granted for `empty`, or for a scattered payload"),
    Transition(FREE, READY, "agent", "a put has several readers; each gets a record with no room"),
    Transition(FREE, ABORTED, "agent", "a stream is aborted, and not by its writer"),
    Transition(WRITING, READY, "program", "it has written the payload"),
    Transition(CREDIT, READY, "program", "it has written the envelope and the payload"),
    Transition(READY, CLAIMED, "agent", "a receiver has asked for it, or it is a reply"),
    Transition(CLAIMED, READY, "agent", "the receiver has given it back, or its pod is gone"),
    Transition(WRITING, WITHDRAWN, "agent", "the writer has given up or died"),
    Transition(READY, WITHDRAWN, "agent", "it has ended, and its bytes are still being read"),
    Transition(CLAIMED, WITHDRAWN, "agent", "the same; or it is withdrawn from its claimant"),
    Transition(WRITING, FREE, "agent", "the writer of a put for several has given up or died"),
    Transition(CREDIT, FREE, "agent", "the credit is revoked"),
    Transition(READY, FREE, "agent", "it has expired, or was discarded, replaced or evicted"),
    Transition(CLAIMED, FREE, "agent", "it was delivered or declined, or cannot be"),
    Transition(WITHDRAWN, FREE, "agent", "nobody reads it any more"),
    Transition(BUFFER, FREE, "agent", "neither a program nor a payload uses it"),
    Transition(ABORTED, FREE, "agent", "the writer has heard, or has died"),
]
AT_A_RECEIVER = [
    Transition(FREE, ARRIVING, "agent", "it is claimed, and is being fetched or handed over"),
    Transition(ARRIVING, CONSUMED, "program", "it has rebuilt the value"),
    Transition(ARRIVING, HELD, "program", "the same, but its sender is to keep it for now"),
    Transition(ARRIVING, REFUSED, "program", "it cannot rebuild the value"),
    Transition(ARRIVING, CORRUPT, "program", "it has found the checksum wrong"),
    Transition(HELD, STARTED, "program", "from now on, its death counts against the payload"),
    Transition(HELD, CONSUMED, "program", "it acknowledges the payload"),
    Transition(STARTED, CONSUMED, "program", "it acknowledges the payload"),
    Transition(HELD, ARRIVING, "program", "it hands the payload back"),
    Transition(STARTED, ARRIVING, "program", "it hands the payload back"),
    Transition(ARRIVING, FREE, "agent", "it goes back to its sender, or gives up its room"),
    Transition(HELD, FREE, "agent", "the program has died, so it goes back"),
    Transition(STARTED, FREE, "agent", "the program has died, so it goes back as one attempt"),
    Transition(REFUSED, FREE, "agent", "it goes back, behind the other offers"),
    Transition(CORRUPT, FREE, "agent", "it goes back, to be fetched again"),
    Transition(CONSUMED, RECEIPT, "agent", "no view is left, and the sender has yet to confirm"),
    Transition(CONSUMED, FREE, "agent", "no view is left, and the sender has confirmed"),
    Transition(RECEIPT, FREE, "agent", "the sender has confirmed, or is gone"),
]
