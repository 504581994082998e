"""Each hand-over through shared memory has a fence between its data and its flag.

No test can make a processor reorder, so these look at the memory at the moment of each fence.
"""

import platform
import runpy
import threading

import pytest

from stagewire.errors import RankLost
from stagewire.pool import fences, records
from stagewire.pool.records import RECORD_SIZE, Record, Slot
from stagewire.pool.states import State
from stagewire.ranks import ring, signals
from stagewire.shared import futex
from stagewire.shared.poolfile import POOL_NAME


@pytest.fixture
def at_fences(monkeypatch):
    """Makes a module's fences call `look`, and returns the list of its results."""

    def watch(module, look, name="fence"):
        seen = []
        monkeypatch.setattr(module, name, lambda: seen.append(look()))
        return seen

    return watch


@pytest.fixture
def queue(tmp_path):
    (tmp_path / POOL_NAME).touch()
    return ring.Ring(tmp_path / "queue", 4, ["rank 0", "the producer"], 0)


@pytest.mark.parametrize("machine", ["aarch64", "one that is unknown"])
def test_only_x86_goes_without_an_instruction(monkeypatch, machine):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    loaded = runpy.run_path(fences.__file__)
    assert loaded["fence"] is loaded["full_fence"]


def test_threads_that_share_the_fence_never_block_each_other():
    threads = [
        threading.Thread(target=lambda: [fences.full_fence() for _ in range(50_000)], daemon=True)
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads)


def test_a_records_state_is_stored_after_a_fence_and_loaded_before_one(at_fences):
    memory = memoryview(bytearray(RECORD_SIZE))
    slot = Slot(memory, 0)
    seen = at_fences(records, lambda: (memory[0], slot.spending()[0]))
    slot.state = State.CREDIT
    slot.spend(7, 0.0)
    assert seen == [(State.FREE, 0), (State.CREDIT, 7)]

    seen = at_fences(records, lambda: (memory[0], slot.peer.bytes))
    slot.claim(b"r" * 16, State.CLAIMED)
    assert seen == [(State.READY, b"r" * 16)]
    slot.state = State.READY

    at_fences(records, lambda: memory.__setitem__(0, State.CLAIMED))
    assert slot.state is State.READY
    assert memory[0] == State.CLAIMED


def test_a_record_is_marked_as_leased_only_after_its_new_token(at_fences):
    memory = memoryview(bytearray(RECORD_SIZE))
    slot = Slot(memory, 0)
    seen = at_fences(records, lambda: (slot.token, memory[1]))
    slot.lease(5)
    slot.revoke()
    slot.write(Record(slot, 1, 0, 0, 0.0), State.CREDIT, 6)
    assert seen == [(5, 0), (6, 0)]


def test_a_batch_is_written_and_read_between_fences(at_fences, queue):
    copied = []
    seen = at_fences(ring, lambda: (len(copied), queue.written, queue.cursors[0]))
    queue.write(3, lambda target, _: copied.append(target))
    assert seen == [(0, 0, 0), (1, 0, 0)]

    at_fences(ring, lambda: copied[0].__setitem__(slice(3), b"new"))
    assert queue.read(0) == b"new"
    seen = at_fences(ring, lambda: queue.cursors[0])
    queue.advance(0, 1)
    assert seen == [0]


def test_a_seat_is_vacated_after_a_fence_and_seen_before_one(at_fences, queue):
    seen = at_fences(ring, lambda: queue.states[0])
    queue.mark_left(0)
    assert queue.read_states()[0] == ring.MemberState.LEFT
    assert seen == [ring.MemberState.JOINED, ring.MemberState.LEFT]


def test_a_failure_is_flagged_after_its_reason_and_seen_before_it(at_fences, queue):
    def state():
        return bytes(queue._reason[:2]), queue._words[ring._BROKEN]

    seen = at_fences(ring, state)
    queue.fail("no")
    with pytest.raises(RankLost):
        queue.check()
    assert seen == [(b"no", 0), (b"no", 1)]


def test_a_signal_is_set_after_a_fence_and_seen_before_one(at_fences, tmp_path):
    (tmp_path / POOL_NAME).touch()
    signal = signals.Signal(tmp_path, "step", 1, "int32", create=True, timeout=0)
    seen = at_fences(signals, lambda: int(signal.array[0]))
    signal.set(5)
    signal.wait(lambda now: seen.append("look") or now[0] == 5)
    assert seen == [0, "look", 5]


def test_a_sleeper_and_its_waker_each_look_after_a_full_fence(at_fences):
    words = memoryview(bytearray(futex.SIZE)).cast("I")
    shared = futex.Futex(words.cast("B"))
    steps = at_fences(futex, lambda: f"fence, asleep={words[1]}", "full_fence")
    shared.wait(lambda: steps.append("look") or len(steps) > 1, float("inf"))
    assert steps == ["look", "fence, asleep=1", "look"]

    words[1] = 0
    at_fences(futex, lambda: words.__setitem__(1, 1), "full_fence")
    shared.wake()
    assert words[0] == 1
