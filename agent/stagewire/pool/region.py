"""One end of an edge in the pool: its records, and the room for their bytes.

Small payloads have a lane of their own, so that they seldom split the room of large ones.
"""

import math
from collections.abc import Callable, Iterator

from stagewire.pool.allocator import Allocator
from stagewire.pool.fences import fence
from stagewire.pool.layout import ALIGNMENT, RECORD_SIZE, SMALL, RegionLayout
from stagewire.pool.records import Record, Slot
from stagewire.pool.states import AT_A_RECEIVER, AT_A_SENDER, CREDIT, FREE, RECEIPT
from stagewire.pool.tokens import TOKEN_LIMIT


class Region:
    def __init__(self, pool: memoryview, layout: RegionLayout) -> None:
        self.pool = pool
        self.layout = layout
        self.edge = layout.edge
        self.damaged = 0  # records that could not be adopted
        self.bulk = Allocator(layout.bulk, layout.bounce)
        self._lane = Allocator(layout.lane, layout.bulk)
        self._freed_slots: list[int] = []
        self._fresh_slot = layout.records

    @property
    def used(self) -> int:
        return self._lane.used + self.bulk.used

    @property
    def records(self) -> int:
        return (self._fresh_slot - self.layout.records) // RECORD_SIZE - len(self._freed_slots)

    @property
    def free_records(self) -> int:
        return (self.layout.lane - self._fresh_slot) // RECORD_SIZE + len(self._freed_slots)

    def adopt(self, is_sound: Callable[[Record], bool] = lambda _: True) -> list[Record]:
        """Take over what an earlier agent left here, oldest first.

        Any process of the pod can write to the pool, so a record that makes no sense is freed.
        """
        start = self.layout.records
        sends = self.edge.role == "sender"
        allowed = {each.old for each in (AT_A_SENDER if sends else AT_A_RECEIVER)} - {FREE}
        states = bytes(self.pool[start : self.layout.lane : RECORD_SIZE]).rstrip(b"\0")
        fence()  # a program may be committing one of them
        self._fresh_slot = start + len(states) * RECORD_SIZE
        found = [Slot(self.pool, at).read() for at in range(start, self._fresh_slot, RECORD_SIZE)]
        records: dict[int, Record] = {}
        for record, state in sorted(zip(found, states, strict=True), key=lambda p: p[0].offset):
            if state == RECEIPT:
                record.size = 0
            # A receiver can have one payload twice: it was given back with a view, and came again.
            name = record.id if sends else record.slot.at
            plausible = state in allowed and name not in records and record.slot.token < TOKEN_LIMIT
            if plausible and math.isfinite(record.stamp) and self._take_room(record, is_sound):
                records[name] = record
            else:
                self.damaged += state != FREE
                record.slot.state = FREE
                self._freed_slots.append(record.slot.at)
        return sorted(records.values(), key=lambda record: record.stamp)

    def open(self, id_: int, size: int, stamp: float, *, lane_only: bool = False) -> Record | None:
        """A record with `size` bytes of room, if there is any. The caller writes its slot."""
        offset = 0
        if not self._freed_slots and self._fresh_slot == self.layout.lane:
            return None
        if size:
            if (found := self._allocate(size + -size % ALIGNMENT, size, lane_only)) is None:
                return None
            offset = found
        at = self._freed_slots.pop() if self._freed_slots else self._take_fresh_slot()
        return Record(Slot(self.pool, at), id_, offset, size, stamp)

    def open_credits(
        self, tokens: Iterator[int], size: int, count: int, *, lane_only: bool
    ) -> list[Record]:
        """Up to `count` CREDIT records of one small, aligned size, each leased under its id."""
        count = min(count, self.free_records)
        if count <= 0:
            return []
        if (start := self._allocate(count * size, size, lane_only)) is None:
            return self.open_credits(tokens, size, count // 2, lane_only=lane_only)
        records = []
        for index in range(count):
            at = self._freed_slots.pop() if self._freed_slots else self._take_fresh_slot()
            record = Record(Slot(self.pool, at), next(tokens), start + index * size, size, 0.0)
            record.slot.write(record, CREDIT, record.id)
            records.append(record)
        return records

    def view(self, record: Record) -> memoryview:
        return self.pool[record.offset : record.offset + record.size]

    def trim(self, record: Record, size: int) -> None:
        """Give back what a small record does not need. Both sizes are aligned."""
        record.slot.resize(size)
        self._allocator(record).free(record.offset + size, record.size - size)
        record.size = size

    def keep_receipt(self, record: Record) -> None:
        """Free a record's room, but not the record."""
        record.slot.state = RECEIPT
        if record.size:
            self._free_room(record)

    def close(self, record: Record) -> None:
        record.slot.state = FREE
        self._freed_slots.append(record.slot.at)
        if record.size:
            self._free_room(record)

    def _take_room(self, record: Record, is_sound: Callable[[Record], bool]) -> bool:
        if not record.size:
            return is_sound(record)
        if record.offset + record.size > self.layout.bounce or not is_sound(record):
            return False
        try:
            self._allocator(record).reserve(record.offset, record.size + -record.size % ALIGNMENT)
        except ValueError:
            return False
        return True

    def _take_fresh_slot(self) -> int:
        self._fresh_slot += RECORD_SIZE
        return self._fresh_slot - RECORD_SIZE

    def _allocate(self, size: int, each: int, lane_only: bool) -> int | None:
        """`size` bytes, for one or more payloads of `each`."""
        offset = self._lane.allocate(size) if each <= SMALL else None
        return self.bulk.allocate(size) if offset is None and not lane_only else offset

    def _free_room(self, record: Record) -> None:
        self._allocator(record).free(record.offset, record.size + -record.size % ALIGNMENT)
        record.size = 0

    def _allocator(self, record: Record) -> Allocator:
        return self._lane if record.offset < self._lane.end else self.bulk
