"""What a call is told when it gets no payload."""

from collections.abc import Collection

from stagewire.errors import PayloadLost, PoolFull, StreamAborted, Timeout
from stagewire.ledger.receiving.inbound import Inbound, Pending, Sender
from stagewire.ledger.receiving.prefetch import Prefetch
from stagewire.protocol import MAX_AWAITED, peer, reasons
from stagewire.protocol.local import Failure, Receive

SENDER_GONE = Failure.of(StreamAborted, reasons.POD_GONE)
NO_RECORDS = Failure.of(PoolFull, "the edge is out of records; raise its inFlight")
TOO_MANY_KEYS = Failure.of(
    PoolFull,
    f"this pod already waits or polls for {MAX_AWAITED:,} keys there; ask for fewer at once",
)


def lost(payload: Inbound) -> Failure:
    sender, address = payload.sender, payload.claim.address
    fate = "expired, withdrew or lost it" if sender.listed else "is gone"
    reason = f"{sender.pod} held the only copy of {address.key!r}, and {fate}; send it again"
    return Failure(PayloadLost.__name__, reason, address=address)


def sender_is_out(sender: Sender | None) -> Failure:
    return Failure.of(PayloadLost, reasons.POD_UNREACHABLE if sender else reasons.POD_GONE)


def will_not_come(message: peer.Failed) -> Failure:
    return Failure.of(
        PayloadLost if message.address.kind == "put" else StreamAborted, message.reason
    )


def stalled(payload: Inbound) -> Failure:
    key, pod = payload.claim.address.key, payload.sender.pod
    return Failure.of(Timeout, f"{key!r} stopped coming from {pod}")


def nothing_came(
    request: Receive, pending: Pending, senders: Collection[Sender], offers: Prefetch
) -> Failure:
    if pending.payloads:
        pod = pending.payloads[0].sender.pod
        reason = f"it is on its way from {pod}; call again, or raise the timeout"
    elif pending.address is None and offers.draining:
        reason = "this pod is stopping, and takes no more offers"
    elif pending.address is None and offers.paused:
        reason = "this pod gets no work just now, as it is not ready or a rollout is under way"
    elif connected := sum(sender.link is not None for sender in senders):
        deed = "offers anything" if pending.address is None else "put this key"
        reason = (
            f"{connected} of {len(senders)} senders are connected;"
            f" check that {request.stage} {deed}, or raise the timeout"
        )
    else:
        reason = f"no pod of {request.stage} is connected; see `kubectl describe stagepipeline`"
    return Failure.of(Timeout, f"nothing arrived within {request.timeout:.3g}s: {reason}")
