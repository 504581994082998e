"""The target of a failed read is reused only once its engine can no longer write to it."""

import gc
import weakref

import pytest

from stagewire.core.onesided.arena import GRAIN, Arena
from stagewire.core.onesided.reader import ReplacingReader, RestartingReader
from stagewire.devices.memory import HostMemory
from stagewire.errors import EngineUnavailable, ReadFailed


class Engine:
    """`read` calls its peer."""

    def __init__(self):
        self.stopped, self.registered = False, []

    def register(self, address, size):
        self.registered.append((address, size))

    def read(self, peer, copies):
        assert not self.stopped
        peer()

    def stop(self):
        assert not self.stopped
        self.stopped = True


@pytest.fixture
def engines():
    return []


@pytest.fixture
def reader(engines):
    return RestartingReader(lambda: engines.append(Engine()) or engines[-1])


def room_of(grains):
    return Arena(HostMemory(grains * GRAIN), 0, grains * GRAIN)


def fail_a_read(reader, arena):
    """Returns the address of its target."""

    def silent():
        raise ReadFailed("no answer")

    target = reader.allocate(arena, GRAIN)
    with pytest.raises(ReadFailed):
        reader.read(silent, [], target)
    return target.address


def unavailable(*_):
    raise EngineUnavailable("there is none")


def test_the_engine_restarts_only_when_a_failed_reads_memory_is_needed(reader, engines):
    arena = room_of(2)
    failed = fail_a_read(reader, arena)
    assert reader.allocate(arena, GRAIN).address != failed
    assert reader.allocate(room_of(1), 2 * GRAIN) is None
    assert not engines[0].stopped

    target = reader.allocate(arena, GRAIN)
    assert target.address == failed
    assert engines[0].stopped
    reader.read(lambda: None, [], target)
    assert [engine.stopped for engine in engines] == [True, False]


def test_a_read_in_progress_delays_the_stop_and_holds_up_no_other_read(reader, engines):
    arena, other = room_of(1), room_of(2)
    fail_a_read(reader, arena)

    def meanwhile():
        assert reader.allocate(arena, GRAIN) is None
        reader.read(lambda: None, [], reader.allocate(other, GRAIN))
        assert [engine.stopped for engine in engines] == [False, False]

    reader.read(meanwhile, [], reader.allocate(other, GRAIN))
    assert [engine.stopped for engine in engines] == [True, False]
    assert arena.used == 0


@pytest.mark.parametrize(
    "reader", [RestartingReader(unavailable), ReplacingReader(unavailable, HostMemory)]
)
def test_an_engine_that_does_not_start_costs_no_memory(reader):
    arena = room_of(1)
    with pytest.raises(EngineUnavailable):
        reader.read(None, [], reader.allocate(arena, GRAIN))
    assert arena.used == 0


def test_fresh_memory_takes_the_place_of_each_failed_target_and_adds_no_more():
    engine, arena = Engine(), room_of(1)
    reader = ReplacingReader(lambda: engine, HostMemory)
    failed = {fail_a_read(reader, arena) for _ in range(3)}
    target = reader.allocate(arena, GRAIN)
    assert len(failed | {target.address}) == 4
    assert engine.registered[-1] == (target.address, GRAIN)
    assert reader.allocate(arena, GRAIN) is None
    target.give_back()
    assert reader.allocate(arena, GRAIN) == target


def test_a_failed_target_is_not_reused_even_when_there_is_no_fresh_memory(caplog):
    reader, arena = ReplacingReader(Engine, unavailable), room_of(1)
    fail_a_read(reader, arena)
    assert reader.allocate(arena, GRAIN) is None
    assert "failed reads have taken" in caplog.text


@pytest.mark.parametrize("restarts", [True, False])
def test_memory_is_freed_at_the_end_only_if_nothing_can_write_to_it(restarts):
    reader = RestartingReader(Engine) if restarts else ReplacingReader(Engine, HostMemory)
    arena = room_of(1)
    memory = weakref.ref(arena.memory)
    fail_a_read(reader, arena)
    reader.stop()
    del reader, arena
    gc.collect()
    assert (memory() is None) == restarts
