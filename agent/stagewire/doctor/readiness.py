"""A pod's init step: each of its engines must really read.

python -m stagewire.doctor.readiness
"""

import os
import sys

from msgspec.structs import replace

from stagewire.client.onesided.station import Station
from stagewire.codec.buffers import bytes_buffer
from stagewire.engines.one_sided import Copy
from stagewire.errors import EngineUnavailable, ReadFailed, StagewireError
from stagewire.wire import connect

_SIZE = 4096


def check() -> None:
    with connect() as wire:
        welcome = wire.ends.connections.welcome
    kinds = sorted({end.engine for end in welcome.edges if end.engine})
    # With no room for edges, and on other ports, so that it leaves the stage all it needs.
    edges = tuple(replace(end, engine_budget=0) for end in welcome.edges)
    trial = replace(welcome, edges=edges, engines=replace(welcome.engines, ports=()))
    for kind in kinds:
        try:
            read_own(Station(wire.ends.socket.parent, trial, kind, 0))
        except StagewireError as error:
            raise EngineUnavailable(f"engine {kind} does not work: {error}") from None


def read_own(station: Station) -> None:
    """Read from this process's own pool, as a peer would."""
    memory, server, pattern = station.memory, station.server, os.urandom(_SIZE)
    target = station.reader.allocate(station.spare, 2 * _SIZE)
    assert target is not None  # nothing has been read yet
    here, there = target.offset, target.offset + _SIZE
    memory.write(there, bytes_buffer(pattern))
    memory.synchronize()
    copy = Copy(memory.address + here, memory.address + there, _SIZE)
    try:
        station.reader.read(server.name, [copy], target)
    except ReadFailed as failure:
        if not server.may_refuse_itself:
            raise
        print(f"its runtime loads, but it does not read from its own device: {failure}")
        return
    memory.synchronize()
    if memory.read(memory.block(here, _SIZE)) != pattern:
        raise ReadFailed("a read gave other bytes than were there")
    target.give_back()


if __name__ == "__main__":
    status = 0
    try:
        check()
    except StagewireError as error:
        print(error, file=sys.stderr)
        status = 1
    sys.stdout.flush()
    os._exit(status)  # or the engines' own last words would follow ours
