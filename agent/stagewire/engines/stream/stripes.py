"""A receiver's bulk connections to one sender: dialling them, choosing them and closing them."""

import asyncio
import itertools
import math
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from stagewire.engines.stream.stripe import Stripe
from stagewire.engines.stream.striping import NARROWEST
from stagewire.errors import ProtocolError
from stagewire.ledger.interfaces import Outcome

# An agent that has this many in all, at either end, adds more only to peers that have few.
MOST_CONNECTIONS, FEW_CONNECTIONS = 256, 8
IDLE_SECONDS = 10.0  # then a connection is closed, unless it is one of the last two
_RETRY_SECONDS = 5.0  # after a sender has refused a connection, or an interface has failed

_numbers = itertools.count(1)


class Dialer(Protocol):
    @property
    def interfaces(self) -> Sequence[str]:
        """Those by which the sender can be reached. There is at least one."""

    async def bulk(self, interface: str, number: int) -> socket.socket: ...


class User(Protocol):
    def piece_ended(self, stripe: Stripe, result: Outcome | OSError) -> None: ...

    def assign_pieces(self) -> None: ...


class Stripes:
    def __init__(
        self,
        dialer: Dialer,
        user: User,
        failed: Callable[[Exception], None],
        of_agent: set["Stripes"],
    ) -> None:
        """It is among those `of_agent` while it has connections."""
        self.by_number: dict[int, Stripe] = {}
        self.idle: dict[Stripe, None] = {}  # the longest idle is first
        self._dialer, self._user, self._failed, self._of_agent = dialer, user, failed, of_agent
        self._dialling: dict[asyncio.Task[None], str] = {}  # with its interface
        self._refused_at = -math.inf
        self._lost_at: dict[str, float] = {}  # by interface
        self._idle_timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self.by_number) + len(self._dialling)

    @property
    def interfaces(self) -> Sequence[str]:
        """Those that have not failed lately, or else all."""
        if not self._lost_at:
            return self._dialer.interfaces
        cutoff, known = time.monotonic() - _RETRY_SECONDS, self._dialer.interfaces
        return [each for each in known if self._lost_at.get(each, cutoff) <= cutoff] or known

    def free(self, beside: Collection[Stripe] = (), most: float = math.inf) -> list[Stripe]:
        """The idle ones, in the order in which to use them: the latest, by each interface in turn.

        Together with those `beside` them, no interface has more than `most`.
        """
        if len(self._dialer.interfaces) == 1:
            return list(reversed(self.idle))
        counts, places = Counter(each.interface for each in beside), {}
        for stripe in reversed(self.idle):
            counts[stripe.interface] += 1
            if counts[stripe.interface] <= most:
                places[stripe] = counts[stripe.interface]
        return sorted(places, key=places.__getitem__)

    def ensure_dialling(self, count: int) -> None:
        """So many, as far as the limits allow."""
        if (count := count - len(self._dialling)) <= 0:
            return
        self._of_agent.add(self)
        room = max(MOST_CONNECTIONS - sum(map(len, self._of_agent)), FEW_CONNECTIONS - len(self))
        if time.monotonic() < self._refused_at + _RETRY_SECONDS:
            room = 0 if len(self) else 1
        counts = Counter(each.interface for each in self.by_number.values())
        counts.update(self._dialling.values())
        for _ in range(min(count, room)):
            counts[interface := min(self.interfaces, key=counts.__getitem__)] += 1
            self._dialling[asyncio.create_task(self._dial(interface))] = interface

    def release(self, stripe: Stripe) -> None:
        """It has no piece left."""
        if stripe.is_interrupted:
            self.close(stripe)
            return
        self.idle[stripe] = None
        if self._idle_timer is None:
            self._close_idle()

    def lose(self, interface: str) -> None:
        """Keep to the others for a while."""
        self._lost_at[interface] = time.monotonic()
        for stripe in [each for each in self.idle if each.interface == interface]:
            self.close(stripe)

    def close(self, stripe: Stripe) -> None:
        self.idle.pop(stripe, None)
        del self.by_number[stripe.number]
        stripe.close()

    def close_all(self) -> None:
        """Each that is busy, when it is released."""
        for task in self._dialling:
            task.cancel()
        for stripe in list(self.by_number.values()):
            stripe.interrupt() if stripe.pieces else self.close(stripe)
        self._of_agent.discard(self)

    async def _dial(self, interface: str) -> None:
        number = next(_numbers)
        try:
            connection = await self._dialer.bulk(interface, number)
        except (OSError, ProtocolError) as error:
            self._dial_failed(interface, error)
        else:
            stripe = Stripe(connection, number, interface, self._user.piece_ended)
            self.by_number[number] = stripe
            self.release(stripe)
        finally:
            self._dialling.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
        self._user.assign_pieces()

    def _dial_failed(self, interface: str, error: Exception) -> None:
        if isinstance(error, OSError):
            self._lost_at[interface] = time.monotonic()
        if interface in self.interfaces:  # it was refused, or no other interface is left
            self._refused_at = time.monotonic()
            if not self.by_number:  # or else those carry on
                self._failed(error)

    def _close_idle(self) -> None:
        self._idle_timer = None
        while len(self.by_number) > NARROWEST and self.idle:
            oldest = next(iter(self.idle))
            if (wait := oldest.since + IDLE_SECONDS - time.monotonic()) > 0:
                self._idle_timer = asyncio.get_running_loop().call_later(wait, self._close_idle)
                return
            self.close(oldest)
