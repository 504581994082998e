"""A worker's scheduler and watchdog, and a Caller's judgement of what is lost."""

from dataclasses import dataclass

import pytest

from stagewire.protocol.address import MAX_PRIORITY
from stagewire.protocol.parts import WHOLE, Part
from stagewire.stage.calling.losses import is_whole
from stagewire.stage.serving.scheduler import ISOLATION_SECONDS, Scheduler
from stagewire.stage.serving.watchdog import BUSY_GRACE_SECONDS, GRACE_SECONDS, Watchdog
from stagewire.units import MiB


@dataclass(eq=False)
class Job:
    priority: int = 0
    size: int = 1
    sent: float = 0.0
    ready_at: float = 0.0
    came_by_affinity: bool = False
    is_suspect: bool = False
    can_be_handed_back: bool = True


def scheduler_with(*jobs, concurrency=1, batch_size=1, prefetch=None):
    scheduler = Scheduler(concurrency, batch_size, 0.0, prefetch)
    for job in jobs:
        scheduler.add(job, True, 0.0)
    return scheduler


def after_one(seconds, **job):
    scheduler = scheduler_with(Job(**job))
    scheduler.finished(scheduler.next_batch(0.0), seconds)
    return scheduler


def test_only_a_quick_handler_of_small_inputs_claims_more_than_one_ahead():
    assert scheduler_with().free_slots(0.0) == 2
    assert after_one(1.0).free_slots(1.0) == after_one(0.0001, size=MiB).free_slots(1.0) == 2
    assert after_one(0.0001).free_slots(1.0) > 32


def test_what_was_claimed_ahead_goes_back_when_the_handler_stalls():
    scheduler, jobs = after_one(0.0001), [Job(ready_at=1.0) for _ in range(10)]
    for job in jobs:
        scheduler.add(job, True, 1.0)
    scheduler.next_batch(1.0)
    assert (scheduler.surplus(1.001, sources=1), scheduler.surplus(1.2, sources=1)) == (
        [],
        jobs[2:],
    )


def test_a_slow_link_is_covered_by_claiming_further_ahead():
    scheduler, now = after_one(0.02), 1.0
    for _ in range(3):
        while scheduler.capacity(now, 0).above is None:
            scheduler.add(Job(), True, now)
        scheduler.finished(scheduler.next_batch(now), 0.02)
        scheduler.capacity(now, 0)
        scheduler.add(Job(), True, now := now + 0.2)
    assert len(scheduler) + scheduler.free_slots(now) > 10


def test_a_full_worker_swaps_its_last_request_only_for_a_higher_priority():
    scheduler = scheduler_with(Job(), low := Job(-1), prefetch=1)
    scheduler.next_batch(0.0)
    assert scheduler.capacity(0.0, 0).above == -1
    assert scheduler.add(Job(5, can_be_handed_back=False), True, 0.0) is low
    assert scheduler.capacity(0.0, 0).above == MAX_PRIORITY


def test_a_suspect_runs_alone_but_holds_the_others_up_only_for_a_while():
    running, suspect, second, other = Job(), Job(is_suspect=True), Job(is_suspect=True), Job()
    scheduler = scheduler_with(running, concurrency=4, batch_size=4)
    scheduler.next_batch(0.0)
    for job in (suspect, second, other):
        scheduler.add(job, True, 0.0)
    later = ISOLATION_SECONDS + 1
    batches = [scheduler.next_batch(now) for now in (1, later, later, 2 * later, 3 * later)]
    assert batches == [[], [suspect], [], [other], []]


def first_hang(watchdog, deadline, cores=0.0, seconds=range(1000)):
    for now in seconds:
        watchdog.tick(now, cores * now)
        if watchdog.is_hung(0.0, deadline):
            return now
    return None


def test_a_handler_hangs_only_well_past_its_deadline_and_its_longest_call():
    assert first_hang(Watchdog(None, 0.0), 5) == 6 + GRACE_SECONDS
    assert first_hang(Watchdog(None, 0.0), 5, cores=1) == 6 + BUSY_GRACE_SECONDS
    assert first_hang(Watchdog(None, 0.0), float("inf")) is None
    assert first_hang(Watchdog(10, 0.0), 300) == 11
    assert first_hang(Watchdog(10, 0.0), 300, seconds=[1, *range(500, 600)]) == 511  # suspended
    (slow := Watchdog(None, 0.0)).took(100)
    assert first_hang(slow, 5) == 301


def test_an_async_handler_hangs_if_it_only_ever_times_out():
    watchdog, verdicts = Watchdog(None, 0.0), []
    for now, seconds in [(0, 60), (40, 5), (80, 5), (120, 60), (160, 60)]:
        watchdog.timed_out(seconds, now)
        verdicts.append(watchdog.has_only_timeouts(oldest_began=now + 1))
    assert verdicts == [False] * 4 + [True]
    assert not watchdog.has_only_timeouts(oldest_began=-1)
    watchdog.progressed()
    assert not watchdog.has_only_timeouts(oldest_began=200)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([], False),
        ([Part(1, WHOLE)], True),
        ([Part(1, 6), Part(1, 7), Part(1, 6)], True),
        ([Part(1, 6)], False),
        ([Part(1, WHOLE), Part(1, writes=9, needs_other_end=True)], False),
        ([Part(1, WHOLE, reads=9, needs_other_end=True)], False),
        ([Part(1, WHOLE, reads=9, needs_other_end=True), Part(1, writes=9)], True),
    ],
)
def test_a_request_is_whole_if_its_shares_add_up_and_its_streams_have_both_ends(parts, expected):
    assert is_whole(WHOLE, parts) is expected
