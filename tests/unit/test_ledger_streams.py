"""Streams, under seeded interleavings and faults."""

import itertools
import random

import pytest

from stagewire.protocol.address import Address, Header
from stagewire.units import KiB, MiB
from tests.unit.simulation import World, havoc
from tests.unit.simulation.programs import Put

SIZES = [100, 100, 100, 30 * KiB, 100 * KiB, 300 * KiB]


class Streams:
    """The writers and readers of one run."""

    def __init__(self, world, rng):
        self.world, self.rng = world, rng
        self.writers, self.readers = [], []
        self._numbers = itertools.count()

    def write(self, key, count, sizes=SIZES, **options):
        rng = self.rng
        chunks = [havoc.some_bytes(rng, next(self._numbers), sizes) for _ in range(count)]
        pod, credits = rng.choice(self.world.senders), rng.choice([0, 3])
        self.writers.append(self.world.write_stream(pod, key, chunks, credits=credits, **options))
        return self.writers[-1]

    def read(self, key, timeout=30.0):
        pod = self.rng.choice(self.world.receivers)
        self.readers.append(self.world.read_stream(pod, key, timeout))
        return self.readers[-1]

    def run(self, actions, steps):
        for _ in range(steps):
            havoc.run(self.world, self.rng, actions, steps=1)
            self.check_progress()

    def check_progress(self):
        had = {}
        for reader in self.readers:
            had[reader.writer] = max(had.get(reader.writer, 0), len(reader.chunks))
        for writer in self.writers:
            assert writer.delivered <= writer.claimed <= writer.written
            assert writer.delivered <= had.get(writer, 0), "progress is ahead of the reader"

    def check_chunks(self):
        """Each reader has the start of one stream of its key, and all of it if it saw the end."""
        for reader in self.readers:
            if writer := reader.writer:
                assert reader.key == writer.key
                assert reader.chunks == writer.chunks[: len(reader.chunks)]
                assert (reader.result == "ended") == (len(reader.chunks) == len(writer.chunks))


@pytest.mark.parametrize("seed", range(16))
def test_every_stream_reaches_one_reader_whole_and_in_order(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, senders=2, receivers=2)
    streams = Streams(world, rng)

    def write():
        if sum(writer.result is None for writer in streams.writers) < 5:
            streams.write(rng.choice("abc"), rng.randrange(1, 12))

    def read():
        streams.read(rng.choice("abc"), timeout=rng.choice([0.2, 5]))

    streams.run([write, read, *havoc.waits(world, rng), *havoc.faults(world, rng)], steps=2000)
    for writer in streams.writers:
        if writer.result is None:
            streams.read(writer.key, timeout=90)
    havoc.calm_down(world)

    streams.check_chunks()
    served = [reader for reader in streams.readers if reader.result != "Timeout"]
    assert {reader.result for reader in served} == {"ended"}
    assert len(served) == len({reader.writer for reader in served}) == len(streams.writers) > 5
    assert {writer.result for writer in streams.writers} == {"delivered"}
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(24))
def test_a_stream_ends_whole_or_with_a_reason_whatever_dies(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed, senders=3, receivers=2)
    streams = Streams(world, rng)

    def write():
        streams.write(rng.choice("abc"), rng.randrange(1, 12), timeout=rng.choice([3, 20]))

    def read():
        streams.read(rng.choice("abc"), timeout=rng.choice([0.2, 5]))

    def stop_one():
        ends = streams.writers + streams.readers
        if live := [end for end in ends if end.result is None and not end.dead]:
            end = rng.choice(live)
            end.die() if rng.random() < 0.5 else end.abort("no longer wanted")

    def lose_pod():
        if rng.random() < 0.1:
            world.destroy(rng.choice(world.receivers + world.senders[1:]))
            world.add_receiver()

    actions = [write, read, read, stop_one, lose_pod, *havoc.waits(world, rng)]
    streams.run(actions + havoc.faults(world, rng), steps=2500)
    havoc.calm_down(world)

    streams.check_progress()
    streams.check_chunks()
    readers = [reader for reader in streams.readers if reader.chunks and not reader.dead]
    assert {reader.result for reader in readers} == {"ended", "StreamAborted"}
    assert all(reader.reason for reader in readers if reader.result != "ended")
    assert all(writer.result or writer.dead for writer in streams.writers)
    havoc.assert_empty(world)


def start_beside_another(seed, chunks=100):
    """Two streams under one key, of which the first is partly read."""
    rng = random.Random(seed)
    world = havoc.some_world(seed, receivers=2)
    streams = Streams(world, rng)
    for _ in range(2):
        streams.write("k", chunks, sizes=[100] * 9 + [100 * KiB])
    reader, count = streams.read("k", timeout=1e6), rng.randrange(1, 10)
    actions = havoc.waits(world, rng) + havoc.faults(world, rng)
    havoc.run_until(world, rng, lambda: len(reader.chunks) == count, actions)
    return world, rng, streams, reader


def assert_the_other_is_unharmed(world, streams):
    reader = streams.read("k", timeout=90)
    havoc.calm_down(world)
    assert (reader.result, reader.writer.result) == ("ended", "delivered")
    streams.check_chunks()
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(12))
def test_a_reader_gets_its_writers_reason_through_cuts_and_restarts(seed):
    world, rng, streams, reader = start_beside_another(seed)
    reader.writer.abort("the model failed")
    actions = havoc.waits(world, rng) + havoc.faults(world, rng)
    havoc.run_until(world, rng, lambda: reader.result, actions)
    assert (reader.result, reader.reason) == ("StreamAborted", "the model failed")
    assert_the_other_is_unharmed(world, streams)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("chunks", [100, 12], ids=["long", "short"])
def test_a_writer_gets_its_readers_reason(seed, chunks):
    world, rng, streams, reader = start_beside_another(seed, chunks)
    reader.suspended = True
    world.settle()  # the writer has written all, or waits for room
    reader.abort("the caller hung up")  # only told once, so a fault from here on could lose it
    havoc.run_until(world, rng, lambda: reader.writer.result, havoc.waits(world, rng))
    assert (reader.writer.result, reader.writer.reason) == ("StreamAborted", "the caller hung up")
    assert_the_other_is_unharmed(world, streams)


@pytest.mark.parametrize("steps", range(6))
def test_an_aborted_stream_is_not_taken_for_delivered_after_a_restart(steps):
    """The abort comes before, while or after the last batch is written. No event gets through."""
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    writer = world.write_stream(sender, "k", [b"first", b"last"])
    reader, writer.listens = world.read_stream(receiver, "k"), False
    while not writer.written:
        writer.step()
    writer.suspended = True
    while not reader.chunks:
        world.events()[0]()
    reader.suspended = True
    world.settle()
    for _ in range(steps):
        if writer in sender.clients:
            writer.step()
    reader.abort("the caller hung up")
    world.settle()
    writer.suspended = False
    world.settle()
    world.restart(sender)
    writer.listens = True
    havoc.calm_down(world)
    assert writer.result == "StreamAborted"
    havoc.assert_empty(world)


def test_a_first_batch_that_was_refused_while_it_was_written_strands_no_later_reader():
    world = World()
    (sender,), (receiver,) = world.senders, world.receivers
    writer = world.write_stream(sender, "k", [b"first", b"last"])
    writer.step()
    writer.suspended = True
    world.read_stream(receiver, "k").abort("the caller hung up")
    world.settle()
    writer.suspended = False
    later = world.read_stream(receiver, "k")
    havoc.calm_down(world)
    assert (writer.result, later.result, later.chunks) == ("StreamAborted", "Timeout", [])
    havoc.assert_empty(world)


@pytest.mark.parametrize("lost", range(3))
def test_a_batch_whose_ring_was_lost_is_not_taken_for_delivered(lost):
    world = World()
    (sender,) = world.senders
    writer = world.write_stream(sender, "k", [b"x"] * 3)
    world.restart(sender)  # so that it will ask for a snapshot
    while writer in sender.clients:
        writer.step()
        if writer.written == lost + 1:
            world.lose_rings(sender)
    world.settle()
    assert (writer.written, writer.delivered) == (3, 0)


@pytest.mark.parametrize("seed", range(12))
def test_a_reader_learns_that_its_writer_died(seed):
    world, rng, streams, reader = start_beside_another(seed)
    reader.writer.die()
    actions = havoc.waits(world, rng) + havoc.faults(world, rng)
    havoc.run_until(world, rng, lambda: reader.result, actions)
    assert reader.result == "StreamAborted"
    assert "died" in reader.reason
    assert_the_other_is_unharmed(world, streams)


@pytest.mark.parametrize("seed", range(8))
def test_a_stream_can_be_read_after_its_writer_has_ended_it_and_exited(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed)
    streams, actions = Streams(world, rng), havoc.waits(world, rng) + havoc.faults(world, rng)
    for count in (5, 3):  # of 5; the first is finished, and the second is not
        writer = streams.write("k", 5, sizes=[100, 30 * KiB])
        havoc.run_until(world, rng, lambda w=writer, n=count: w.written == n, actions)
        writer.die()
        world.tick(11)
    latest = streams.write("k", 5)
    havoc.run_until(world, rng, lambda: latest.written, actions)
    world.tick(11)
    world.tick(11)
    for expected in (streams.writers[0], latest):
        reader = streams.read("k", timeout=1e6)
        havoc.run_until(world, rng, lambda r=reader: r.result, actions)
        assert (reader.result, reader.chunks) == ("ended", expected.chunks)
    havoc.calm_down(world)
    havoc.assert_empty(world)


@pytest.mark.parametrize("seed", range(8))
def test_stalled_streams_never_starve_one_whose_reader_waits(seed):
    rng = random.Random(seed)
    world = havoc.some_world(seed)
    streams, actions = Streams(world, rng), havoc.waits(world, rng) + havoc.faults(world, rng)
    stalled = [streams.write(f"unread {n}", 12, sizes=[100 * KiB]) for n in range(10)]
    streams.run(actions, steps=400)
    assert not any(writer.written == 12 for writer in stalled)

    live, reader = streams.write("live", 10, sizes=[100, 400 * KiB]), streams.read("live", 1e6)
    havoc.run_until(world, rng, lambda: reader.result, actions)
    assert reader.chunks == live.chunks

    for writer in stalled:
        streams.read(writer.key)
    havoc.calm_down(world)
    streams.check_chunks()
    assert {reader.result for reader in streams.readers} == {"ended"}
    havoc.assert_empty(world)


@pytest.mark.parametrize(("size", "most"), [(100, 64), (100 * KiB, 5)])
def test_a_writer_runs_ahead_by_64_batches_or_a_quarter_of_the_budget(size, most):
    world = havoc.some_world(1, budget=2048 * KiB)
    writer = world.write_stream(world.senders[0], "k", [bytes(size)] * 70)
    world.settle()
    assert writer.written == most
    writer.abort("enough")
    havoc.assert_empty(world)


@pytest.mark.parametrize("remote", [True, False])
def test_a_chunk_waits_for_its_reader_once_an_engines_have_half_the_records(remote, monkeypatch):
    monkeypatch.setattr("stagewire.pool.layout.EdgeEnd.records", 64)
    world = World(budget=16 * MiB)
    (sender,), (receiver,) = world.senders, world.receivers
    for number in range(32):
        Put(sender, Address("put", str(number)), b"descriptor", remote=True, timeout=30.0)
    world.settle()
    header = Header(yields_to_streams=True)
    chunk = Put(sender, Address("put", "k"), b"chunk", remote=remote, timeout=30.0, header=header)
    world.settle()
    assert chunk.result is None
    world.get(receiver, "k")
    world.settle()
    assert chunk.result == "sent"
    for number in range(32):
        world.get(receiver, str(number))
    world.settle()
    havoc.assert_empty(world)
