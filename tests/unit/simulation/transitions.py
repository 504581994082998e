"""A view of a pool that checks each change of a record's state against `pool.states`."""

import ctypes
import math

from stagewire.pool.records import RECORD_SIZE
from stagewire.pool.states import AT_A_RECEIVER, AT_A_SENDER, State

# Each is the pod's role, the old state, the new one, and who makes the change.
LEGAL = {
    (role, each.old, each.new, each.by)
    for role, table in (("sender", AT_A_SENDER), ("receiver", AT_A_RECEIVER))
    for each in table
}


class AgentKilled(BaseException):
    """Between two of its writes to the pool's records."""


class WatchedPool:
    """The pool as the agent or a program sees it. It adds the transitions to the set `made`."""

    def __init__(self, memory, layout, by, made):
        self._memory, self._layout, self._by, self._made = memory, layout, by, made
        self.writes_left = math.inf  # before AgentKilled

    def __len__(self):
        return len(self._memory)

    def __getitem__(self, where):
        view = self._memory[where]
        if where.step or not self._layout.records <= where.start < self._layout.lane or not view:
            return view
        record = _RecordBytes.from_buffer(view)
        record.view, record.write = view, self._write
        return record

    def _write(self, record, where, value):
        if not self.writes_left:
            raise AgentKilled
        self.writes_left -= 1
        old, record[where] = record[0], value
        if record[0] != old:
            transition = self._layout.edge.role, State(old), State(record[0]), self._by
            assert transition in LEGAL, f"{transition} is not in the table"
            self._made.add(transition)


class _RecordBytes(ctypes.c_ubyte * RECORD_SIZE):
    """It acts as a memoryview, which cannot be subclassed."""

    def __getitem__(self, where):
        return self.view[where]

    def __setitem__(self, where, value):
        self.write(self.view, where, value)
