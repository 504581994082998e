"""One end of `kubectl stagewire measure`, in an agent's container. It answers line by line."""

import contextlib
import sys
import time
from pathlib import Path

from stagewire import core
from stagewire.errors import StagewireError
from stagewire.pool.states import CONSUMED, CORRUPT
from stagewire.protocol.address import Address
from stagewire.protocol.local import Discard, Inspect, Lease, Piece, Receive

_SECONDS, _ROOM_SECONDS = 60.0, 10.0


def send(socket: Path, stage: str) -> None:
    """A line is a key and a size, of which it puts no more than the edge's payloadSize."""
    client, key = core.Client(socket), ""
    client.call(Inspect(), _SECONDS)
    ends = (each for each in client.welcome.edges if (each.role, each.stage) == ("sender", stage))
    most = next((each.budget // each.in_flight for each in ends), 0)
    try:
        for line in sys.stdin:
            key, asked = line.split()
            value, address = bytes(min(int(asked), most)), Address("put", key)
            core.run(
                core.send(client.blocking, stage, address, value, _ROOM_SECONDS, by_engine=False)
            )
            print(len(value), flush=True)
    finally:
        with contextlib.suppress(StagewireError):
            client.call(Discard(stage, key), _SECONDS)


def receive(socket: Path, stage: str) -> None:
    """A line is a key. The answer is the seconds that it took, and how many parts were mapped."""
    client = core.Client(socket)
    client.call(Inspect(), _SECONDS)
    pool = client.session.pool
    for line in sys.stdin:
        began = time.monotonic()
        lease = client.call(Receive(stage, Address("put", line.strip())), _SECONDS)
        seconds = time.monotonic() - began
        if not isinstance(lease, Lease):
            if isinstance(lease, Piece):
                pool.ring(lease.token)
            raise StagewireError(
                "the receiver's program holds all of the edge's budget; raise inFlight"
            )
        if slot := pool.lock(lease.token, lease.slot):
            slot.state = CORRUPT if lease.damaged else CONSUMED
        pool.unlock(lease.token)
        if lease.damaged:
            raise StagewireError("a payload was damaged on the network")
        print(seconds, len(lease.extents), flush=True)
