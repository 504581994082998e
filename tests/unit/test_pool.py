import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagewire.errors import StagewireError
from stagewire.pool.allocator import Allocator
from stagewire.pool.layout import EdgeEnd, lay_out, pool_size
from stagewire.pool.region import Region
from stagewire.pool.states import State
from stagewire.shared.poolfile import open_pool, pool_id, touch_pool
from stagewire.units import format_size
from stagewire_operator.api.quantities import parse_size

EDGE = EdgeEnd("sender", "b", 1 << 20, 4)


def new_region(edge=EDGE, memory=None):
    return Region(memory or memoryview(bytearray(pool_size([edge]))), lay_out([edge])[0])


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 400))))
def test_the_allocator_never_overlaps_and_gives_everything_back(steps):
    allocator, live = Allocator(100, 1100), []
    for freeing, number in steps:
        if freeing and live:
            allocator.free(*live.pop(number % len(live)))
        elif (start := allocator.allocate(number)) is not None:
            live.append((start, number))
        bounds = [100, *itertools.chain(*((at, at + size) for at, size in sorted(live))), 1100]
        assert bounds == sorted(bounds)
    for extent in live:
        allocator.free(*extent)
    assert allocator.allocate(1000) == 100


def test_a_taken_extent_cannot_be_reserved():
    allocator = Allocator(0, 100)
    allocator.reserve(10, 20)
    with pytest.raises(ValueError, match="not free"):
        allocator.reserve(25, 10)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (4096, 5000), (1000003, 7), (8 << 20, 2)])
def test_in_flight_payloads_fit_with_their_headers(size, count):
    region = new_region(EdgeEnd("sender", "b", size * count, count))
    assert all(region.open(index, size + 1000, 0.0) for index in range(count))


def test_a_region_is_adopted_as_it_was_left():
    region = new_region(edge := EdgeEnd("receiver", "a", 1 << 20, 4))
    records = [
        region.open(id_, size, -id_) for id_, size in enumerate([10, 200_000, 70_000, 5, 99])
    ]
    for record in records[:4]:  # the last was never finished
        record.slot.write(record, State.CONSUMED)
    region.close(records[0])
    region.keep_receipt(records[2])

    successor = new_region(edge, region.pool)
    assert [record.id for record in successor.adopt()] == [3, 2, 1]
    assert (successor.used, successor.records) == (200_000 + 64, 3)


def test_a_pool_for_other_edges_is_refused_and_left_alone(tmp_path):
    touch_pool(tmp_path)
    first = pool_id(open_pool(tmp_path, [EDGE]))
    with pytest.raises(StagewireError, match="other edges"):
        open_pool(tmp_path, [EdgeEnd("sender", "c", 1 << 20, 4)])
    assert pool_id(open_pool(tmp_path, [EDGE])) == first


@given(st.integers(1, 1 << 42))
def test_a_printed_size_is_never_too_small(size):
    assert size <= parse_size(format_size(size)) < size * 1.02
