"""A receiver's bulk connections to one sender, and the fetches that they carry."""

import asyncio
import math
import socket
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import islice

from stagewire.engines.stream import striping
from stagewire.engines.stream.stripe import Piece, Stripe
from stagewire.engines.stream.striping import NARROWEST, Meter, Width
from stagewire.errors import ProtocolError
from stagewire.ledger.interfaces import Fetch, Outcome
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.pool.layout import PAGE
from stagewire.units import MiB, round_up

STRIPE_FROM = 1 * MiB
FETCHES_AT_ONCE = 4  # from one sender, so that a 100 KiB payload need not wait for a 100 MiB one
# On a link on which no fetch is quicker than this, small ones mostly wait, and so more run at once.
_DELAYED_SECONDS, _FETCHES_WHEN_DELAYED = 0.003, 16
# An agent that has this many in all, at either end, adds more only to peers that have few.
MOST_CONNECTIONS, FEW_CONNECTIONS = 256, FETCHES_AT_ONCE * NARROWEST
IDLE_SECONDS = 10.0  # then a connection is closed, unless it is one of the last two
_REFUSED_SECONDS = 5.0  # for which a sender that has refused a connection is asked for no more


@dataclass(eq=False)
class _Progress:
    """Of one fetch."""

    fetch: Fetch
    assigned: int = 0  # bytes
    stripes: set[Stripe] = field(default_factory=set)  # that carry its pieces now
    outcome: Outcome = Outcome.DONE

    @property
    def is_large(self) -> bool:
        return len(self.fetch.into) >= STRIPE_FROM

    @property
    def left(self) -> int:
        return len(self.fetch.into) - self.assigned if self.outcome is Outcome.DONE else 0


class StreamClient:
    """Connections are dialled when they are first needed."""

    def __init__(
        self,
        inbox: Inbox,
        dial: Callable[[], Awaitable[socket.socket]],
        failed: Callable[[Exception], None],
        clients: set["StreamClient"],
    ) -> None:
        """It is among the agent's `clients` while it has connections."""
        self._inbox, self._dial, self._failed, self._clients = inbox, dial, failed, clients
        self._stripes: set[Stripe] = set()
        self._idle: list[Stripe] = []  # the longest idle is first
        self._dialling: set[asyncio.Task[None]] = set()
        self._refused_at = -math.inf
        self._idle_timer: asyncio.TimerHandle | None = None
        self._fetches: OrderedDict[Fetch, _Progress] = OrderedDict()  # the first few are running
        self._quickest = math.inf  # of the small fetches so far
        self._width = Width()
        self._meter = Meter(self._width)

    def __len__(self) -> int:
        return len(self._stripes) + len(self._dialling)

    def fetch(self, fetch: Fetch) -> None:
        self._fetches[fetch] = _Progress(fetch)
        self._assign_pieces()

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
        for task in self._dialling:
            task.cancel()
        while self._idle:
            self._close(self._idle.pop())
        self._clients.discard(self)

    # Pieces

    def _assign_pieces(self) -> None:
        """Small fetches go first. Each large one has two connections, and the oldest any more."""
        is_delayed = _DELAYED_SECONDS < self._quickest < math.inf
        most = _FETCHES_WHEN_DELAYED if is_delayed else FETCHES_AT_ONCE
        spare, lacking, large = self._width.current - NARROWEST, 0, []
        for index, progress in enumerate(islice(self._fetches.values(), most)):
            if not progress.is_large:
                lacking += self._hand_out(progress, [progress.left] if progress.left else [])
            elif index < FETCHES_AT_ONCE:
                large.append(progress)
            else:
                break
        for progress in large:
            sizes = self._next_pieces(progress, NARROWEST + spare - len(progress.stripes))
            spare = max(spare - max(len(progress.stripes) + len(sizes) - NARROWEST, 0), 0)
            lacking += self._hand_out(progress, sizes)
        if lacking > len(self._dialling):
            self._add_stripes(lacking - len(self._dialling))

    def _next_pieces(self, progress: _Progress, count: int) -> list[int]:
        """For so many connections: the idle ones, last first, and then new ones."""
        if count <= 0 or not (left := progress.left):
            return []
        free = [each.speed.rate for each in islice(reversed(self._idle), count)]
        free += [0.0] * (count - len(free))
        round_trip = next((each.round_trip for each in self._stripes), 0.0)
        if self._width.current > NARROWEST:
            now = time.monotonic()
            busy = [(each.speed.rate, each.due - now) for each in progress.stripes]
            return striping.pieces(left, free, busy, round_trip)
        half = round_up(-(-len(progress.fetch.into) // NARROWEST), PAGE)
        size = min(half, striping.longest_piece(max(free), round_trip))
        return [min(size, left - start) for start in range(0, left, size)[:count]]

    def _hand_out(self, progress: _Progress, sizes: list[int]) -> int:
        """Returns for how many of them there is no connection."""
        count, now = min(len(sizes), len(self._idle)), time.monotonic()
        for size in sizes[:count]:
            progress.stripes.add(stripe := self._idle.pop())
            stripe.read(progress.fetch, progress.assigned, size, now)
            progress.assigned += size
            if progress.is_large:
                self._meter.began(now)
        return len(sizes) - count

    def _piece_ended(self, stripe: Stripe, piece: Piece, result: Outcome | OSError) -> None:
        progress, now = self._fetches[piece.fetch], time.monotonic()
        if isinstance(result, OSError):
            if progress.outcome is not Outcome.BROKEN:
                self.abort(progress.fetch)
                self._failed(result)
        elif progress.outcome is Outcome.DONE:
            progress.outcome = result
        progress.stripes.remove(stripe)
        if progress.is_large:
            self._meter.ended(len(piece.into) if result is Outcome.DONE else 0, now)
        if result is Outcome.DONE and progress.is_large:
            stripe.speed.carried(len(piece.into), now - piece.began)
        elif result is Outcome.DONE:
            self._quickest = min(self._quickest, now - piece.began)
        if progress.outcome is Outcome.BROKEN:
            self._close(stripe)
        else:
            self._make_idle(stripe, now)
        if progress.stripes or progress.left:
            self._assign_pieces()
        else:
            self._finish(progress)

    def _finish(self, progress: _Progress) -> None:
        del self._fetches[progress.fetch]
        self._inbox.fetch_ended(progress.fetch, progress.outcome)
        self._assign_pieces()

    # Connections

    def _add_stripes(self, count: int) -> None:
        self._clients.add(self)
        room = max(MOST_CONNECTIONS - sum(map(len, self._clients)), FEW_CONNECTIONS - len(self))
        if time.monotonic() < self._refused_at + _REFUSED_SECONDS:
            room = 0 if len(self) else 1
        for _ in range(min(count, room)):
            self._dialling.add(asyncio.create_task(self._add_stripe()))

    async def _add_stripe(self) -> None:
        try:
            stripe = Stripe(await self._dial(), self._piece_ended)
        except (OSError, ProtocolError) as error:
            self._refused_at = time.monotonic()
            if not self._stripes:  # or else those carry on
                self._failed(error)
        else:
            self._stripes.add(stripe)
            self._make_idle(stripe, time.monotonic())
        finally:
            self._dialling.discard(asyncio.current_task())
        self._assign_pieces()

    def _make_idle(self, stripe: Stripe, now: float) -> None:
        stripe.due = now
        self._idle.append(stripe)
        if self._idle_timer is None:
            self._close_idle()

    def _close_idle(self) -> None:
        oldest = time.monotonic() - IDLE_SECONDS
        while len(self._stripes) > NARROWEST and self._idle and self._idle[0].due <= oldest:
            self._close(self._idle.pop(0))
        self._idle_timer = None
        if len(self._stripes) > NARROWEST and self._idle:
            wait = self._idle[0].due - oldest
            self._idle_timer = asyncio.get_running_loop().call_later(wait, self._close_idle)

    def _close(self, stripe: Stripe) -> None:
        self._stripes.remove(stripe)
        stripe.close()
