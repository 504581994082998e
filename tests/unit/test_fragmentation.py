"""Hours of mixed 4 KiB and 100 MB traffic through one region, on a seeded schedule."""

import heapq
import itertools
import mmap
import random

import pytest

from stagewire.pool.layout import EdgeEnd, lay_out, pool_size
from stagewire.pool.region import Region

KiB, MB = 1 << 10, 10**6
EDGE = EdgeEnd("sender", "b", 4 * 100 * MB, 4)
HOURS = 3
TTL = 300


def traffic(rng):
    """(when, size, how long it stays). Bursts overflow the lane, and 2% are never wanted."""
    for second in range(HOURS * 3600):
        if rng.random() < 0.5:
            size = rng.choice([100 * MB, rng.randint(60 * MB, 100 * MB)]) + rng.randrange(4 * KiB)
            yield second, size, rng.expovariate(1 / 4)
        for _ in range(3000 if second % 120 == 60 else 5):
            stay = TTL if rng.random() < 0.02 else rng.expovariate(1 / 2)
            yield second, 4 * KiB + rng.randrange(256), stay


@pytest.mark.parametrize("seed", range(2))
def test_small_payloads_that_linger_never_split_the_room_for_large_ones(seed):
    region = Region(memoryview(mmap.mmap(-1, pool_size([EDGE]))), lay_out([EDGE])[0])
    live, ids = [], itertools.count(1)
    large = spilled = checks = most_holes = 0
    for now, size, stay in traffic(random.Random(seed)):
        while live and live[0][0] <= now:
            _, _, record = heapq.heappop(live)
            large -= record.size > MB
            region.close(record)
        if size > MB and not large:  # whatever small ones there are, three of the four still fit
            records = [region.open(0, 100 * MB + 4 * KiB, now) for _ in range(3)]
            assert all(records)
            for record in records:
                region.close(record)
            checks += 1
        if record := region.open(next(ids), size, now):
            heapq.heappush(live, (now + stay, record.id, record))
            large += size > MB
            spilled += size < MB and record.offset >= region.layout.bulk
        most_holes = max(most_holes, region.holes)

    assert min(spilled, 100 * checks) > 50_000
    assert most_holes < 2000  # what an allocation costs depends on this alone
    for _, _, record in live:
        region.close(record)
    assert region.open(0, EDGE.capacity, 0)
