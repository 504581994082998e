"""Dispatch policies: which receiver an offer is set aside for, if any.

To add one, implement `Policy`, and return it from `policy_for`. An offer's affinity comes before
its edge's policy.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Protocol

from stagewire.ledger.sending.payloads import Payload, Receiver
from stagewire.protocol.address import Address, Header
from stagewire.protocol.control import Outbound
from stagewire.protocol.lineage import derived

# How long an offer waits for the worker that it has affinity with: a few of that worker's
# intervals, within these limits.
_INTERVALS, _SHORTEST_WAIT, _LONGEST_WAIT = 4, 0.1, 2.0
_SHORTEST_STALL = 0.5
_JOIN_WAIT = 0.02  # any other replica of a join will do, at the risk of two starting on one request


class Policy(Protocol):
    def set_receivers(self, linked: Sequence[Receiver], route: Outbound) -> bool:
        """Called when a link comes or goes, and with each assignment. True to deal all again."""

    def deal(self, payload: Payload, by: Receiver | None) -> Receiver | None:
        """None leaves it to any receiver. `by` has given it back, having had it too early."""


def policy_for(route: Outbound) -> "type[Pull | RoundRobin]":
    return Pull if route.turns is None else RoundRobin


class Pull:
    """Any receiver may claim any offer."""

    def set_receivers(self, linked: Sequence[Receiver], route: Outbound) -> bool:
        return False

    def deal(self, payload: Payload, by: Receiver | None) -> Receiver | None:
        return None


class RoundRobin:
    """Offers are dealt to the ready receivers in turn."""

    def __init__(self) -> None:
        self._turns: deque[Receiver] = deque()

    def set_receivers(self, linked: Sequence[Receiver], route: Outbound) -> bool:
        """Whenever the turns change, all is dealt again: a newcomer gets part of the backlog."""
        ready = set(route.turns or ())
        turns = [receiver for receiver in linked if receiver.uid in ready]
        if has_changed := set(turns) != set(self._turns):
            self._turns = deque(turns)
        return has_changed

    def deal(self, payload: Payload, by: Receiver | None) -> Receiver | None:
        if by and by in self._turns:  # or its turn would be lost
            return by
        self._turns.rotate(-1)
        return self._turns[-1] if self._turns else NOBODY


NOBODY = Receiver("0" * 32)  # what is dealt to it waits until all is dealt again


def preferred(affinity: int, workers: Iterable[Receiver]) -> Receiver | None:
    """By rendezvous hashing, so every sender agrees, and a change of workers moves few keys."""
    key = affinity.to_bytes(8, "little")
    return max(
        workers,
        key=lambda each: blake2b(key + each.uid_bytes, digest_size=8).digest(),
        default=None,
    )


def revision_by_share(payload: Payload, shares: Mapping[str, float]) -> str:
    """The same for a request's every offer and attempt, and for all requests with one affinity."""
    header = payload.header
    key = (header and header.affinity) or payload.address.request or payload.record.id
    digest = blake2b(key.to_bytes(8, "little"), digest_size=4).digest()
    point = int.from_bytes(digest) / (1 << 32)
    return next((name for name in shares if (point := point - shares[name]) < 0), min(shares))


def join_key(address: Address) -> int:
    """The affinity of a request's offers for a join, so that their senders choose one worker."""
    return address.request or derived(address.key)


def affinity_of(address: Address, header: Header) -> int:
    return header.affinity or (join_key(address) if header.is_for_join else 0)


def affinity_wait(payload: Payload, worker: Receiver) -> float:
    header = payload.header
    return _patience(worker) if header and (header.affinity or header.is_for_quorum) else _JOIN_WAIT


def relievers(
    worker: Receiver, waited: float, others: Mapping[Receiver, bool], now: float
) -> list[Receiver]:
    """Who may take over an offer for a quorum. `others` says of each whether offers wait for it.

    Two replicas that each got some of a request's inputs would both run it, each without the
    rest. So an offer leaves its worker only if that has stalled, or has long been the busier.
    """
    if _has_stalled(worker, now):
        return [each for each in others if not _has_stalled(each, now)]
    return [each for each, is_busy in others.items() if not is_busy and waited >= _LONGEST_WAIT]


def _has_stalled(worker: Receiver, now: float) -> bool:
    return now - worker.awaited_since >= max(_patience(worker), _SHORTEST_STALL)


def _patience(worker: Receiver) -> float:
    return min(max(_INTERVALS * worker.interval, _SHORTEST_WAIT), _LONGEST_WAIT)
