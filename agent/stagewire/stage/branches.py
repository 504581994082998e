"""How a request divides into branches, and how its caller and its joins know that none is missing.

Every message of a request belongs to a branch. Two rules account for all of them:

- Shares, for the caller. A request starts with the share WHOLE. A stage splits its input's share
  among those of its outputs that can reach the caller, so that their XOR is the input's. A join
  XORs its inputs' shares. The request has ended once the shares of its replies XOR to WHOLE. A
  stage that has no output for the caller sends its share back in an empty message.
- Skips, for joins. A join hears of each of its sources: by a message from it, or by a skip that
  another message carries. `skips` explains those.

A generator that could use several edges does not know the split, or its skips, until it ends. Its
streams begin with no share, and each gets its own in a last, empty chunk.

A join with a quorum goes on without some inputs. Each branch therefore names its siblings, with
their shares. The join takes those shares for its own, and its `Cutoff` calls their work off.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import xor
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from stagewire.protocol.lineage import Cutoff, derived, share_of_copy
from stagewire.protocol.parts import WHOLE
from stagewire.stage.skips import Skip

T = TypeVar("T")

MOST_MARKS = 4096  # a request on a long loop keeps the latest


class Sibling(msgspec.Struct, array_like=True, frozen=True):
    """A part that left this branch's way, and can meet it again."""

    mark: int
    sender: str
    stage: str
    share: int
    count: int = 0  # if it was sent to all that stage's replicas


class Copy(msgspec.Struct, frozen=True):
    """What a request that was sent to all of a stage's replicas keeps, until a join gathers it."""

    split: int
    sender: str
    stage: str
    share: int  # of all the copies
    count: int
    replica: int = 0  # whose this is, once it has arrived

    def part_of(self, replica: int) -> Sibling:
        share = share_of_copy(self.share, self.count, replica)
        return Sibling(self.split + replica, self.sender, self.stage, share)


class Branch(msgspec.Struct, frozen=True, omit_defaults=True):
    """Other branches are named by the stage that each was sent to when it parted from this one."""

    id: int = 0  # a stage's first output keeps its input's
    share: int | None = WHOLE  # None until its stream ends
    hops: int = 0
    path: tuple[str, ...] = ()  # the stages that it has passed, less any finished laps of a loop
    others: tuple[str, ...] = ()  # all the other branches
    live: tuple[str, ...] = ()  # those that do more than carry skips
    ahead: tuple[str, ...] = ()  # those that were sent before this one; live ones are sent first
    is_skip: bool = False  # it is an empty message that only carries skips
    skips: tuple[Skip, ...] = ()
    undecided: tuple[str, ...] = ()  # the stages for which its stream's end may bring more skips
    may_meet: bool = False  # another branch can come to the stage that it is sent to
    unjoined_at: str = ""  # a stage with no `join`, which another branch may have passed too
    # Each stage that has replied, and its latest reply's id.
    replies: tuple[tuple[str, int], ...] = ()
    lineage: tuple[int, ...] = ()  # as in `protocol.lineage`
    siblings: tuple[Sibling, ...] = ()  # that no join has accounted for, the oldest first
    copy: Copy | None = None
    cutoffs: tuple[Cutoff, ...] = ()  # of the joins that it has passed

    @property
    def marks(self) -> tuple[int, ...]:
        """Of the parts that it accounts for."""
        return (*self.lineage, *(mark for each in self.cutoffs for mark in each.late))

    def of_replica(self, replica: int) -> Branch:
        """One replica's copy of what was sent to all."""
        assert self.copy is not None
        part = self.copy.part_of(replica)
        return replace(
            self,
            id=derived(part.mark),
            share=part.share,
            lineage=(*self.lineage, part.mark),
            copy=replace(self.copy, replica=replica),
        )

    def passed_over(self) -> Branch:
        """As it leaves a join that has run without it, to bring its share to the caller."""
        return Branch(self.id, self.share, self.hops, self.path, lineage=self.lineage)

    def is_late_for(self, cutoff: Cutoff) -> bool:
        return cutoff.covers(self.lineage, self.cutoffs)

    def skipped(self, stage: str) -> set[str]:
        """The sources of `stage` that it says will send nothing."""
        return {sender for sender, receiver in self.skips if receiver == stage}


def joined(branches: Sequence[Branch], here: str) -> Branch:
    """The inputs of a join as one. Among the other branches, it stands where the foremost did."""
    cutoffs, lineage = union(*(b.cutoffs for b in branches)), union(*(b.lineage for b in branches))
    accounted = {mark for each in branches for mark in each.marks}
    siblings = [s for s in union(*(each.siblings for each in branches)) if s.mark not in accounted]
    shares = [each.share for each in branches]
    path = union(*(each.path for each in branches))
    foremost = min(branches, key=lambda each: len({*each.ahead} & {*path, here} - {*each.path}))
    return Branch(
        id=min((each.id for each in branches if not each.is_skip), default=0),
        share=None if None in shares else reduce(xor, filter(None, shares), 0),
        hops=max(each.hops for each in branches),
        path=path,
        others=union(*(each.others for each in branches)),
        live=union(*(each.live for each in branches)),
        ahead=foremost.ahead,
        is_skip=all(each.is_skip for each in branches),
        skips=union(*(each.skips for each in branches)),
        undecided=union(*(each.undecided for each in branches)),
        replies=tuple(dict(reply for each in branches for reply in each.replies).items()),
        lineage=lineage if siblings else (),
        siblings=tuple(siblings),
        cutoffs=cutoffs,
    )


def union(*groups: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(each for group in groups for each in group))
