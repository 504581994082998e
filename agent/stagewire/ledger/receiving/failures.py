"""What a call is told when it gets no payload."""

from collections.abc import Collection

from stagewire.errors import PayloadLost, PoolFull, StreamAborted, Timeout
from stagewire.ledger.interfaces import Call
from stagewire.ledger.receiving.arrivals import Arrival, Demand, Source
from stagewire.ledger.receiving.shelves import Shelves
from stagewire.protocol import MAX_AWAITED
from stagewire.protocol.keys import plain
from stagewire.protocol.local import Failure

SENDER_GONE = Failure.of(StreamAborted, "the pod that was sending it is gone")
TOO_MANY_KEYS = Failure.of(
    PoolFull,
    f"this pod already waits or polls for {MAX_AWAITED:,} keys there; ask for fewer at once",
)


def lost(arrival: Arrival) -> Failure:
    fate = "expired, withdrew or lost it" if arrival.source.listed else "is gone"
    reason = f"{arrival.source.pod} held the only copy of {plain(arrival.key)!r}, and {fate}"
    return Failure.of(PayloadLost, f"{reason}; send it again")


def nothing_came(
    call: Call, demand: Demand, stage: str, sources: Collection[Source], shelves: Shelves
) -> Failure:
    if demand.arrivals:
        pod = demand.arrivals[0].source.pod
        reason = f"it is on its way from {pod}; call again, or raise the timeout"
    elif demand.key is None and shelves.draining:
        reason = "this pod is stopping, and takes no more offers"
    elif demand.key is None and shelves.paused:
        reason = "a rollout is under way, and this pod's revision gets no work just now"
    elif connected := sum(source.link is not None for source in sources):
        deed = "offers anything" if demand.key is None else "put this key"
        reason = (
            f"{connected} of {len(sources)} senders are connected;"
            f" check that {stage} {deed}, or raise the timeout"
        )
    else:
        reason = f"no pod of {stage} is connected; see `kubectl describe stagepipeline`"
    return Failure.of(Timeout, f"nothing arrived within {call.timeout:.3g}s: {reason}")
