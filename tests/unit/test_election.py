"""Elections on virtual time, over a Lease that behaves as the API server's does."""

import asyncio
import copy
import itertools
import selectors
from types import SimpleNamespace

import pytest

from stagewire_operator.cluster import election
from stagewire_operator.cluster.kube import ApiError


class Leaping(selectors.DefaultSelector):
    """Where the loop would sleep, the clock jumps."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(0)


class Store:
    def __init__(self):
        self.lease, self.versions = None, itertools.count()

    def write(self, body, expected):
        if (self.lease and self.lease["metadata"]["resourceVersion"]) != expected:
            raise ApiError(409, "conflict")
        self.lease = copy.deepcopy(body)
        self.lease["metadata"]["resourceVersion"] = f"v{next(self.versions)}"
        return copy.deepcopy(self.lease)


class Candidate:
    def __init__(self, store):
        self.store, self.term, self.fault = store, None, None
        self.task = asyncio.create_task(election.Election(self, "lease", "pod").run(self.lead))

    async def lead(self, term):
        self.term = term
        try:
            await asyncio.Event().wait()
        finally:
            self.term = None

    async def travel(self):
        await asyncio.sleep(1000 if self.fault == "hang" else 0.01)
        if self.fault:
            raise ApiError(503, "unavailable")

    async def get(self, kind, name):
        await self.travel()
        return copy.deepcopy(self.store.lease)

    async def create(self, kind, body):
        await self.travel()
        return self.store.write(body, None)

    async def replace(self, kind, body):
        await self.travel()
        return self.store.write(body, body["metadata"]["resourceVersion"])


async def until_leading(wanted, *others):
    """The seconds that it took, in which no two ever led at once."""
    for tenths in range(600):
        assert sum(bool(each.term) for each in (wanted, *others)) <= 1
        if wanted.term:
            return tenths / 10
        await asyncio.sleep(0.1)
    raise AssertionError("it never led")


@pytest.fixture
def play(monkeypatch):
    clock = Leaping()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    monkeypatch.setattr(election, "time", SimpleNamespace(monotonic=loop.time))

    async def begin(scenario):
        first, second = Candidate(store := Store()), Candidate(store)
        await asyncio.sleep(60)
        leader, standby = (first, second) if first.term else (second, first)
        assert (leader.term.number, standby.term) == (1, None)
        await scenario(leader, standby)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        yield lambda scenario: runner.run(begin(scenario))


@pytest.mark.parametrize("fault", ["fail", "hang"])
def test_a_leader_that_is_cut_off_gives_up_before_its_successor_begins(play, fault):
    async def scenario(leader, standby):
        leader.fault = fault
        assert await until_leading(standby, leader) < 14
        assert standby.term.number == 2

    play(scenario)


def test_a_leader_that_stops_hands_over_at_once(play):
    async def scenario(leader, standby):
        leader.task.cancel()
        assert await until_leading(standby, leader) < 1

    play(scenario)


def test_a_short_outage_changes_nothing_and_a_long_one_is_survived(play):
    async def scenario(leader, standby):
        for seconds, term in ((5, 1), (100, 2)):
            leader.fault = standby.fault = "fail"
            await asyncio.sleep(seconds)
            leader.fault = None
            await until_leading(leader, standby)
            await asyncio.sleep(20)
            assert leader.term.number == term

    play(scenario)


def test_a_leader_rises_above_a_term_from_a_lease_that_was_deleted(play):
    async def scenario(leader, standby):
        leader.term.superseded(7)
        await asyncio.sleep(5)
        assert (leader.term.number, standby.term) == (8, None)

    play(scenario)
