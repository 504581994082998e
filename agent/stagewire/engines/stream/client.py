"""A receiver's fetches from one sender, and which connection carries each piece."""

import asyncio
import contextlib
import logging
import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from stagewire.engines.stream import striping
from stagewire.engines.stream.stripe import Piece, Stripe
from stagewire.engines.stream.stripes import Dialer, Stripes
from stagewire.engines.stream.striping import NARROWEST, STRIPE_FROM, Meter, Width
from stagewire.ledger.interfaces import Fetch, Outcome
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.protocol.peer import Claim, HangUp, IdleConnection, Standby

log = logging.getLogger(__name__)

FETCHES_AT_ONCE = 4  # from one sender, so that a 100 KiB payload need not wait for a 100 MiB one
# With a longer round trip than this, small fetches mostly wait, and so more run at once.
_DELAYED_SECONDS, _FETCHES_WHEN_DELAYED = 0.003, 16
_MOST_FAILURES = 3  # of new connections in a row; then the link is made again
_WATCH_SECONDS = 0.01
_SILENT_SECONDS = 1.0  # then an interface counts as lost, if there is another


@dataclass(eq=False)
class _Progress:
    """Of one fetch."""

    fetch: Fetch
    unassigned: deque[tuple[int, int]] = field(default_factory=deque)  # offsets and sizes
    stripes: list[Stripe] = field(default_factory=list)  # one for each piece on its way
    outcome: Outcome = Outcome.DONE

    @property
    def is_large(self) -> bool:
        return len(self.fetch.into) >= STRIPE_FROM

    @property
    def left(self) -> int:
        return sum(size for _, size in self.unassigned) if self.outcome is Outcome.DONE else 0

    @property
    def front(self) -> int:
        """How many of its first bytes have come."""
        running = (p.offset for s in self.stripes for p in s.pieces if p.fetch is self.fetch)
        return min([*running, *(offset for offset, _ in self.unassigned)])

    def next_piece(self, most: int) -> Piece:
        offset, size = self.unassigned.popleft()
        if size > most:
            self.unassigned.appendleft((offset + most, size - most))
        return Piece(self.fetch, offset, min(size, most))


class StreamClient:
    """Connections are dialled when they are first needed."""

    def __init__(
        self,
        inbox: Inbox,
        dialer: Dialer,
        tell: Callable[[Standby | HangUp], None],
        failed: Callable[[Exception], None],
        of_agent: set[Stripes],
        *,
        takes_pushes: bool,
    ) -> None:
        self._inbox, self._tell, self._failed = inbox, tell, failed
        self._stripes = Stripes(dialer, self, failed, of_agent)
        self._fetches: OrderedDict[Fetch, _Progress] = OrderedDict()  # the first few are running
        self._width = Width()
        self._meter = Meter(self._width)
        self._round_trip = math.inf
        self._failures = 0
        self._is_watching = False
        self._takes_pushes = takes_pushes
        self._just_begun: dict[int, _Progress] | None = None  # by id, while `hearing_of` claims
        self._fetches_at_once = False  # the ledger did, for the latest claims
        self._is_followed = False  # the latest fetch
        self._standby: Standby | None = Standby()  # as the sender has it; None once it is used

    def fetch(self, fetch: Fetch) -> None:
        progress = self._fetches[fetch] = _Progress(fetch)
        progress.unassigned.append((0, len(fetch.into)))
        self._is_followed = fetch.is_followed
        if self._just_begun is None:
            self.assign_pieces()
        else:
            self._just_begun[fetch.id] = progress

    def abort(self, fetch: Fetch) -> None:
        progress = self._fetches.get(fetch)
        if progress is None or progress.outcome is Outcome.BROKEN:
            return
        progress.outcome = Outcome.BROKEN
        for stripe in progress.stripes:
            stripe.interrupt()
        if not progress.stripes:
            asyncio.get_running_loop().call_soon(self._finish, progress)

    def close(self) -> None:
        for fetch in self._fetches:
            self.abort(fetch)
        self._stripes.close_all()

    # Pushes

    @contextlib.contextmanager
    def hearing_of(self, claims: Iterable[Claim]) -> Iterator[None]:
        """While the ledger does. What was pushed is dropped unless that fetches it at once."""
        begun: dict[int, _Progress] = {}
        self._just_begun = begun
        try:
            yield
        finally:
            self._just_begun, self._fetches_at_once = None, True
        for claim in claims:  # in the order of their pushes, whatever the ledger's was
            progress = begun.get(claim.id)
            if progress and progress.left == claim.size:
                self._accept_pushes(progress, claim)
            else:
                self._drop_pushes(claim)
        if not self._fetches_at_once:
            self._update_standby()
        self.assign_pieces()

    def _drop_pushes(self, claim: Claim) -> None:
        self._fetches_at_once = False
        for stripe, _ in self._pushes_of(claim):
            if stripe:
                stripe.interrupt() if stripe.pieces else self._stripes.close(stripe)

    def _pushes_of(self, claim: Claim) -> Iterator[tuple[Stripe | None, int]]:
        """The size of each, with its connection unless that is closed or has been used since."""
        for push in claim.pushed:
            stripe = self._stripes.by_number.get(push.connection)
            is_unused = stripe and stripe.requests == push.requests and not stripe.is_interrupted
            yield stripe if is_unused else None, push.size

    def _accept_pushes(self, progress: _Progress, claim: Claim) -> None:
        self._fetches.move_to_end(progress.fetch)
        progress.unassigned.clear()
        offset, now = 0, time.monotonic()
        for stripe, pushed in self._pushes_of(claim):
            size = min(pushed, claim.size - offset)
            if stripe and size:
                self._begin(progress, stripe, Piece(progress.fetch, offset, size, True), now)
            elif size:
                progress.unassigned.append((offset, size))
            offset += size
        if offset < claim.size:
            progress.unassigned.append((offset, claim.size - offset))
        if claim.pushed and progress.is_large:
            self._standby = None

    def _update_standby(self) -> None:
        """Tell the sender where it may push: nowhere, while pushes would go to waste."""
        standby = Standby()
        if self._takes_pushes and self._fetches_at_once:
            free = self._stripes.free()
            idle = [IdleConnection(s.number, s.requests, int(s.speed.rate)) for s in free]
            standby = Standby(
                tuple(idle), self._total_width, self._known_round_trip, self._is_followed
            )
        if standby != self._standby:
            self._tell(standby)
            self._standby = standby

    # Pieces

    @property
    def _total_width(self) -> int:
        return self._width.current * len(self._stripes.interfaces)

    @property
    def _known_round_trip(self) -> float:
        return self._round_trip if self._round_trip < math.inf else 0.0

    def assign_pieces(self) -> None:
        """Small fetches go first. Each large one has a few connections, and the oldest any more."""
        is_delayed = self._known_round_trip > _DELAYED_SECONDS
        most = _FETCHES_WHEN_DELAYED if is_delayed else FETCHES_AT_ONCE
        lacking, large = 0, []
        for index, progress in enumerate(islice(self._fetches.values(), most)):
            if progress.is_large and index >= FETCHES_AT_ONCE:
                break
            if progress.is_large:
                large.append(progress)
            elif left := progress.left:
                lacking += self._hand_out(progress, [left], self._stripes.free())
        least = NARROWEST * len(self._stripes.interfaces)
        spare = self._total_width - least
        for progress in large:
            count, lacks = least + spare - len(progress.stripes), 0
            if count > 0 and progress.left:
                lacks = self._stripe(progress, count)
            spare = max(spare - max(len(progress.stripes) + lacks - least, 0), 0)
            lacking += lacks
        self._stripes.ensure_dialling(lacking)

    def _stripe(self, progress: _Progress, count: int) -> int:
        """Over so many more connections: idle ones, and then new ones."""
        free, now = self._stripes.free(progress.stripes, self._width.current), time.monotonic()
        rates = [each.speed.rate for each in free[:count]] + [0.0] * (count - len(free))
        busy = [(each.speed.rate, each.seconds_left(now)) for each in progress.stripes]
        size, round_trip = len(progress.fetch.into), self._known_round_trip
        sizes = striping.pieces(
            size, progress.left, rates, busy, round_trip, progress.fetch.is_followed
        )
        return self._hand_out(progress, sizes, free)

    def _hand_out(self, progress: _Progress, sizes: list[int], free: list[Stripe]) -> int:
        """Returns for how many of them there is no connection."""
        now = time.monotonic()
        for size, stripe in zip(sizes, free, strict=False):
            self._begin(progress, stripe, progress.next_piece(size), now)
        return max(len(sizes) - len(free), 0)

    def _begin(self, progress: _Progress, stripe: Stripe, piece: Piece, now: float) -> None:
        self._stripes.idle.pop(stripe, None)
        progress.stripes.append(stripe)
        stripe.read(piece, now)
        if progress.is_large:
            self._meter.began(now)
        if not self._is_watching:
            self._is_watching = True
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)

    def piece_ended(self, stripe: Stripe, result: Outcome | OSError) -> None:
        piece, now = stripe.pieces.popleft(), time.monotonic()
        progress = self._fetches[piece.fetch]
        progress.stripes.remove(stripe)
        if progress.is_large:
            self._meter.ended(piece.size if result is Outcome.DONE else 0, now)
        if isinstance(result, OSError):
            progress.unassigned.appendleft((piece.offset, piece.size))
            self._stripe_failed(stripe, result)
        else:
            self._failures, self._round_trip = 0, min(self._round_trip, stripe.round_trip)
            if progress.outcome is Outcome.DONE:
                progress.outcome = result
            if result is Outcome.DONE and progress.is_large:
                stripe.speed.carried(piece.size, now - stripe.since)
        stripe.since = now
        if not stripe.pieces:
            self._stripes.release(stripe)
        if progress.stripes or progress.left:
            self.assign_pieces()
            if piece.fetch.is_followed and progress.outcome is Outcome.DONE:
                self._inbox.fetch_advanced(piece.fetch, progress.front)
        else:
            self._finish(progress)

    def _finish(self, progress: _Progress) -> None:
        if self._fetches.pop(progress.fetch, None):
            self._inbox.fetch_ended(progress.fetch, progress.outcome)
            self.assign_pieces()
            self._update_standby()

    # Connections that fail, or fall behind

    def _stripe_failed(self, stripe: Stripe, error: OSError) -> None:
        if stripe.is_interrupted:
            return
        log.info("a bulk connection failed: %s", error)
        stripe.interrupt()
        self._failures += stripe.requests == 1
        if self._failures >= _MOST_FAILURES:
            asyncio.get_running_loop().call_soon(self._failed, error)

    def _watch(self) -> None:
        """Give up the connections that hold up a fetch. Others then carry their pieces."""
        stripes, now, round_trip = self._stripes, time.monotonic(), self._known_round_trip
        busy = [each for each in stripes.by_number.values() if each.pieces]
        for stripe in [each for each in busy if not each.is_interrupted]:
            seconds = now - stripe.since - 2 * round_trip
            has_others = any(each != stripe.interface for each in stripes.interfaces)
            if has_others and seconds > _SILENT_SECONDS and stripe.silence > _SILENT_SECONDS:
                log.warning("nothing arrives on interface %s", stripe.interface)
                stripes.lose(stripe.interface)
            else:
                others = [s.speed.rate for s in stripes.idle if s.since > stripe.since]
                size, rate = stripe.pieces[0].size, stripe.speed.rate
                if not striping.is_straggling(size, seconds, rate, others, self._total_width):
                    continue
                log.debug("gave up a connection that took %.3fs for %d bytes", seconds, size)
            stripe.interrupt()
            self._tell(HangUp(stripe.number))
        self._is_watching = bool(busy)
        if busy:
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)
