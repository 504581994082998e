"""Finding out whether an engine really reads."""

import os
from pathlib import Path

from msgspec.structs import replace

from stagewire.codec.buffers import bytes_buffer
from stagewire.core.onesided.context import EngineContext
from stagewire.engines.one_sided import Copy
from stagewire.errors import ReadFailed
from stagewire.protocol.local import Welcome

_SIZE = 4096


def try_engine(folder: Path, welcome: Welcome, kind: str) -> None:
    """With no room for edges, and on other ports, so that it leaves the stage all it needs."""
    edges = tuple(replace(end, engine_budget=0) for end in welcome.edges)
    trial = replace(welcome, edges=edges, engines=replace(welcome.engines, ports=()))
    read_own(EngineContext(folder, trial, kind, 0))


def read_own(context: EngineContext) -> None:
    """Read from this process's own pool, as a peer would."""
    memory, server, pattern = context.memory, context.server, os.urandom(_SIZE)
    target = context.reader.allocate(context.spare, 2 * _SIZE)
    assert target is not None  # nothing has been read yet
    here, there = target.offset, target.offset + _SIZE
    memory.write(there, bytes_buffer(pattern))
    memory.synchronize()
    copy = Copy(memory.address + here, memory.address + there, _SIZE)
    try:
        context.reader.read(server.name, [copy], target)
    except ReadFailed as failure:
        if not server.may_refuse_itself:
            raise
        print(f"its runtime loads, but it does not read from its own device: {failure}")
        return
    memory.synchronize()
    if memory.read(memory.block(here, _SIZE)) != pattern:
        raise ReadFailed("a read gave other bytes than were there")
    target.give_back()
