"""Sending a claimed payload's first pieces unasked, which saves its receiver a round trip."""

import asyncio
from collections.abc import Iterable

from stagewire.engines.stream import striping
from stagewire.engines.stream.server import StreamServer
from stagewire.engines.stream.striping import STRIPE_FROM
from stagewire.protocol.peer import Claim, IdleConnection, Push, Standby
from stagewire.units import MiB

_MOST_QUEUED = 8 * MiB  # on a connection that is to get another push


class Pusher:
    """For one receiver.

    A small payload takes one connection, and leaves it on standby. A large one takes several, and
    ends the standby, so that no later small one waits behind it. Claims that are made together
    still follow one another on those connections, for as long as each is pushed whole.
    """

    def __init__(self, servers: Iterable[StreamServer]) -> None:
        self._servers = servers
        self._standby = Standby()
        self._idle: dict[StreamServer, IdleConnection] = {}

    def stand_by(self, standby: Standby) -> None:
        servers = {each.number: each for each in self._servers}
        self._standby = standby
        self._idle = {servers[c.number]: c for c in standby.connections if c.number in servers}

    def push(self, claim: Claim) -> None:
        """As much as there are connections for. The claim says what, and must be sent next."""
        free = [
            server
            for server, idle in self._idle.items()
            if server.requests == idle.requests and server.is_open and server.queued < _MOST_QUEUED
        ]
        if not free:
            return
        if claim.size < STRIPE_FROM:
            free, sizes = [min(free, key=lambda each: each.queued)], [claim.size]
        else:
            sizes = self._stripe(claim.size, free)
        pushes, start = [], 0
        for server, size in zip(free, sizes, strict=False):
            pushes.append(Push(server.number, server.requests, size))
            server.push(claim.id, start, size)
            start += size
        claim.pushed = tuple(pushes)
        if start < claim.size:
            self._idle = {}
        elif claim.size >= STRIPE_FROM:
            asyncio.get_running_loop().call_soon(self._idle.clear)

    def _stripe(self, size: int, free: list[StreamServer]) -> list[int]:
        standby = self._standby
        rates = [float(self._idle[each].rate) for each in free[: standby.width]]
        rates += [0.0] * (standby.width - len(free))
        return striping.pieces(size, size, rates, [], standby.round_trip, standby.is_followed)
