"""One end of an edge in the pool: its records, and the room for their bytes.

Small payloads have a lane of their own. Those that overflow it gather at the top of the bulk, and
keep out of its lowest `payloadSize` while there are large ones. So however long a few of them
linger, they do not split the room that large payloads need.
"""

import math
from collections.abc import Callable, Iterator

from stagewire.pool.allocator import Allocator
from stagewire.pool.fences import fence
from stagewire.pool.layout import ALIGNMENT, SMALL, RegionLayout
from stagewire.pool.records import AT_A_RECEIVER, AT_A_SENDER, RECORD_SIZE, Record, Slot, State
from stagewire.units import round_up

# Looking up an enum's member costs as much as a call.
_FREE, _ARRIVING, _RECEIPT, _CREDIT = State.FREE, State.ARRIVING, State.RECEIPT, State.CREDIT


class Region:
    def __init__(self, pool: memoryview, layout: RegionLayout) -> None:
        self.pool = pool
        self.layout = layout
        self.damaged = 0  # records that could not be adopted
        self._lane = Allocator(layout.lane, layout.bulk)
        self._bulk = Allocator(layout.bulk, layout.bounce)
        self._large = 0  # records with more than SMALL bytes of room
        self._freed_slots: list[int] = []
        self._fresh_slot = layout.records

    @property
    def used(self) -> int:
        return self._lane.used + self._bulk.used

    @property
    def records(self) -> int:
        return (self._fresh_slot - self.layout.records) // RECORD_SIZE - len(self._freed_slots)

    @property
    def holes(self) -> int:
        """How many pieces the free room is in."""
        return self._lane.holes + self._bulk.holes

    def adopt(self, is_sound: Callable[[Record], bool] = lambda _: True) -> list[Record]:
        """Take over what an earlier agent left here, oldest first.

        Any process of the pod can write to the pool, so a record that makes no sense is freed.
        """
        start = self.layout.records
        sends = self.layout.edge.role == "sender"
        allowed = AT_A_SENDER if sends else AT_A_RECEIVER
        states = bytes(self.pool[start : self.layout.lane : RECORD_SIZE]).rstrip(b"\0")
        fence()  # a client may be committing one of them
        self._fresh_slot = start + len(states) * RECORD_SIZE
        found = [Slot(self.pool, at).read() for at in range(start, self._fresh_slot, RECORD_SIZE)]
        records: dict[int, Record] = {}
        for record, state in sorted(zip(found, states, strict=True), key=lambda p: p[0].offset):
            if state == _RECEIPT:
                record.size = 0
            # A receiver can have one payload twice: it was given back with a view, and came again.
            name = record.id if sends else record.slot.at
            plausible = state in allowed and name not in records and record.slot.token < 1 << 62
            if plausible and math.isfinite(record.stamp) and self._take_room(record, is_sound):
                records[name] = record
            else:
                self.damaged += state != _FREE
                record.slot.state = _FREE
                self._freed_slots.append(record.slot.at)
        return sorted(records.values(), key=lambda record: record.stamp)

    def _take_room(self, record: Record, is_sound: Callable[[Record], bool]) -> bool:
        if record.offset + record.size > self.layout.bounce or not is_sound(record):
            return False
        try:
            if record.size:
                self._allocator(record).reserve(record.offset, round_up(record.size, ALIGNMENT))
        except ValueError:
            return False
        self._large += record.size > SMALL
        return True

    def open(
        self, id_: int, size: int, stamp: float, envelope_size: int = 0, *, lane_only: bool = False
    ) -> Record | None:
        """A record with `size` bytes of room, if there is any. The caller sets its state."""
        if not self._freed_slots and self._fresh_slot == self.layout.lane:
            return None
        offset = self._allocate(round_up(size, ALIGNMENT), lane_only) if size else 0
        if offset is None:
            return None
        at = self._freed_slots.pop() if self._freed_slots else self._take_fresh_slot()
        record = Record(Slot(self.pool, at), id_, offset, size, stamp, envelope_size)
        record.slot.write(record)
        self._large += size > SMALL
        return record

    def open_bare(self, id_: int, peer: bytes, token: int, stamp: float) -> Record | None:
        """An ARRIVING record with no room, lent under `token`."""
        if not self._freed_slots and self._fresh_slot == self.layout.lane:
            return None
        at = self._freed_slots.pop() if self._freed_slots else self._take_fresh_slot()
        record = Record(Slot(self.pool, at), id_, 0, 0, stamp)
        record.slot.write_lent(record, _ARRIVING, token, peer)
        return record

    def open_credits(
        self, tokens: Iterator[int], size: int, count: int, *, lane_only: bool
    ) -> list[Record]:
        """Up to `count` CREDIT records of one small, aligned size, each lent under its id."""
        count = min(count, self.layout.edge.records - self.records)
        if count <= 0:
            return []
        if (start := self._allocate_small(count * size, lane_only)) is None:
            return self.open_credits(tokens, size, count // 2, lane_only=lane_only)
        records = []
        for index in range(count):
            at = self._freed_slots.pop() if self._freed_slots else self._take_fresh_slot()
            record = Record(Slot(self.pool, at), next(tokens), start + index * size, size, 0.0)
            record.slot.write_lent(record, _CREDIT, record.id)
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
        record.slot.state = _RECEIPT
        self._vacate(record)

    def close(self, record: Record) -> None:
        self._vacate(record)
        record.slot.state = _FREE
        self._freed_slots.append(record.slot.at)

    def _take_fresh_slot(self) -> int:
        self._fresh_slot += RECORD_SIZE
        return self._fresh_slot - RECORD_SIZE

    def _allocate(self, size: int, lane_only: bool) -> int | None:
        if size > SMALL:
            return None if lane_only else self._bulk.allocate(size)
        return self._allocate_small(size, lane_only)

    def _allocate_small(self, size: int, lane_only: bool) -> int | None:
        offset = self._lane.allocate(size)
        if offset is None and not lane_only:
            kept = self.layout.edge.largest_typical if self._large else 0
            offset = self._bulk.allocate_high(size, floor=self.layout.bulk + kept)
        return offset

    def _vacate(self, record: Record) -> None:
        if record.size:
            self._allocator(record).free(record.offset, round_up(record.size, ALIGNMENT))
            self._large -= record.size > SMALL
            record.size = 0

    def _allocator(self, record: Record) -> Allocator:
        return self._lane if record.offset < self._lane.end else self._bulk
