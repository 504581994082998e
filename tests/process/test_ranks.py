"""Rank queues and signals."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import RankLost
from tests.process.helpers import MiB, is_payload, payload, program

READER = """
    wire = stagewire.connect(rank={rank})
    with wire.rank_queue(depth=4) as queue:
        try:
            print([len(batch["data"]) + batch["n"] for batch in queue])
        except stagewire.RankLost as error:
            print(error)
"""


@pytest.fixture
def replica(make_rig):
    def make(pods=1, ranks=2):
        fields = {"ranks": ranks, "podsPerReplica": pods, "scratchSize": "16Mi"}
        rig = make_rig([{"from": "a", "to": "b", "payloadSize": "64Ki"}], stages={"a": fields})
        members = [rig.add("a") for _ in range(pods)]
        rig.wait_connected()
        return members

    return make


def queues(pod, count, **options):
    return [
        stagewire.connect(socket=pod.socket, rank=r).rank_queue(**options) for r in range(count)
    ]


@contextlib.contextmanager
def other_ranks(pods):
    places = [(pod, rank) for pod in pods for rank in range(2)][1:]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(program(pod, READER.format(rank=rank))) for pod, rank in places]


@pytest.mark.parametrize("pods", [1, 3])
def test_every_rank_gets_every_batch_in_order(replica, pods):
    members = replica(pods)
    sizes = [10, 5000, 3 * MiB, 0] * 25
    with other_ranks(members) as others:
        with members[0].wire.rank_queue(depth=4) as queue:
            for number, size in enumerate(sizes):
                queue.put({"n": number, "data": payload(str(number), size)})
                assert is_payload(queue.get()["data"], str(number), size)
                if not number:
                    assert (queue.connected, queue.size) == ([*range(2 * pods)], 2 * pods)
        expected = f"{[size + number for number, size in enumerate(sizes)]}\n"
        assert [other.stdout.read() for other in others] == [expected] * (2 * pods - 1)


def test_a_batch_carries_no_byte_of_the_one_that_had_its_slot(replica):
    (queue,) = queues(replica(ranks=1)[0], 1, depth=1)
    with queue:
        queue.put(np.full(60_000, 0xEE, np.uint8))
        queue.get()
        queue.put([np.ones(5_001, np.uint8), np.ones(3, np.uint8)])
        whole = queue.get()[0]
        while not isinstance(whole, bytearray):  # the batch as it was copied out of its slot
            whole = whole.obj if isinstance(whole, memoryview) else whole.base
        assert len(whole) > 5_004
        assert 0xEE not in whole


@pytest.mark.parametrize(("pods", "victim"), [(1, 0), (2, 0), (2, 1), (2, 2)])
def test_a_dead_rank_is_an_error_for_all_others_and_blocks_no_restart(replica, pods, victim):
    members = replica(pods)
    with other_ranks(members) as others:
        queue = members[0].wire.rank_queue(depth=4)
        queue.put({"n": 0, "data": []})
        queue.get()
        others.pop(victim).kill()
        with pytest.raises(RankLost, match="has died"):
            queue.get(None)
        with pytest.raises(RankLost):
            queue.put(1)
        assert all("has died" in other.stdout.read() for other in others)

    with other_ranks(members) as others:
        with members[0].wire.rank_queue(depth=4) as queue:
            queue.put({"n": 7, "data": []})
        assert {other.stdout.read() for other in others} == {"[7]\n"}


@pytest.mark.parametrize("pods", [1, 2])
def test_it_is_bounded_by_the_slowest_rank_and_waits_for_all_to_connect(replica, pods):
    members = replica(pods, ranks=1)
    producer = members[0].wire.rank_queue(depth=3, reads=False)
    with pytest.raises(stagewire.Timeout, match=r"ranks \[0.*did not open it"):
        producer.put(0, timeout=0.05)
    *quick, slow = (queues(pod, 1, depth=3)[0] for pod in members)
    for number in range(3):
        producer.put(number)
        assert [queue.get() for queue in quick] == [number] * len(quick)
    with pytest.raises(stagewire.PoolFull, match="still 3 batches behind"):
        producer.put(3, timeout=0.2)
    assert (len(producer), slow.get()) == (3, 0)
    producer.put(3)
    wait_until(lambda: slow.connected == [*range(pods)])


def test_a_large_tensor_is_shared_until_a_rank_writes_to_it_and_outlives_its_slot(replica):
    (pod,) = replica()
    first, second = queues(pod, 2, depth=2)
    first.put(payload("k", 4 * MiB))
    views = [first.get(), second.get()]

    def file_of(view):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(n, 16) for n in line.split()[0].split("-"))
            if start <= view.ctypes.data < end:
                return line.split()[5]
        return None

    (shared,) = {file_of(view) for view in views}
    assert "queue-batches@" in shared
    views[0][:] = 0
    for _ in range(5):
        first.put(bytes(MiB))
        first.get(), second.get()
    assert is_payload(views[1], "k", 4 * MiB)
    assert len(list(pod.folder.glob("queue-*@*"))) == 1


def test_mistakes_with_a_queue_are_named(replica):
    (pod,) = replica()
    first, second = queues(pod, 2)
    for options, words in [
        ({}, "give each its own rank"),
        ({"depth": 2}, "depth 64"),
        ({"name": "../x"}, "not a name"),
    ]:
        with pytest.raises(ValueError, match=words):
            pod.wire.rank_queue(**options)
    first.put(1)
    with pytest.raises(ValueError, match="has been the producer"):
        second.put(2)
    second.close()
    with pytest.raises(RankLost, match="rank 1 has closed the queue"):
        first.put(3)


def test_a_signal_is_shared_checked_and_waited_for(replica, background):
    (pod,) = replica()
    attaching = background(pod.wire.signal, "loaded", create=False)
    source = """
        import signal
        loaded = wire.signal("loaded", 4, "int8")
        loaded.wait(lambda array: array[0] == 1)
        loaded.set(2, 1)
        loaded.wait()
        loaded.array[3] = 4
        signal.pause()
    """
    with program(pod, source):
        loaded = attaching.result()
        assert (loaded.array.shape, loaded.array.dtype) == ((4,), np.int8)
        loaded.set(1, 0)
        assert loaded.wait().tolist() == [1, 2, 0, 0]
        loaded.set(3, 2)
        assert loaded.wait().tolist() == [1, 2, 3, 4]
        with pytest.raises(stagewire.Timeout, match="signal 'loaded': still"):
            loaded.wait(timeout=0.01)
        for shape, dtype in [(5, "int8"), (4, "float32")]:
            with pytest.raises(stagewire.UnsupportedValue, match=r"is int8 \(4,\), not"):
                pod.wire.signal("loaded", shape, dtype)
        loaded.close()

    with pytest.raises(stagewire.Timeout, match="no process in this pod made it"):
        pod.wire.signal("loaded", timeout=0)
    assert pod.wire.signal("loaded", (2, 2), "float32").array.tolist() == [[0, 0], [0, 0]]


def test_ranks_end_when_the_first_leaves_without_ever_putting(replica):
    first, second = queues(replica()[0], 2)
    first.close()
    assert list(second) == []


def test_a_large_batch_outlives_a_reopening_and_goes_with_its_last_reader(replica):
    (pod,) = replica()
    first, second = queues(pod, 2)
    first.put(bytes(MiB))
    first.close()
    with pod.wire.rank_queue(), second:
        assert list(second) == [bytes(MiB)]
    assert not list(pod.folder.glob("queue-*@*"))
