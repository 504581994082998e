"""Who consumes a put: several readers, a decline, or nobody, as it has failed or been evicted."""

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from tests.process.helpers import KiB, MiB, inbound, is_payload, outbound, payload, poll
from tests.process.shared_rigs import Styled, running_rig, wait_freed

each_size = pytest.mark.parametrize("size", [100, 100 * KiB, MiB])


@pytest.fixture(scope="module")
def site():
    with running_rig([("a", "b", "1Mi")], "abb") as site:
        yield site


@pytest.fixture
def pods(site):
    yield site[1:]
    wait_freed(*site[1:])


@pytest.fixture(params=["blocking", "asyncio"])
def wires(request, pods):
    return [Styled(pod, request.param) for pod in pods]


@pytest.fixture
def key(request):
    return request.node.name


@each_size
def test_a_put_is_freed_after_as_many_gets_and_declines_as_it_has_readers(pods, wires, key, size):
    a, b, other = wires
    waiting = pods[2].wire.start_get("a", key)
    a.put("b", key, payload(key, size), readers=5)
    assert is_payload(waiting.result(), key, size)
    b.get("a", key).fill(0)
    other.decline("a", key)
    assert is_payload(b.get("a", key), key, size)
    wait_until(lambda: outbound(pods[0]).backlog == 1)
    assert is_payload(other.get("a", key), key, size)
    wait_until(lambda: not outbound(pods[0]).records)
    with pytest.raises(stagewire.Timeout):
        b.get("a", key, 0.05)


def test_the_most_readers_share_one_copy(pods, key):
    a, *receivers = pods
    a.wire.put("b", key, payload(key, 100 * KiB), readers=256)
    assert outbound(a).used < 110 * KiB
    gets = [pod.wire.start_get("a", key) for pod in receivers for _ in range(128)]
    assert all(is_payload(get.result(), key, 100 * KiB) for get in gets)


def test_readers_are_counted_across_a_restart(site, pods, key):
    a, b, other = pods
    a.wire.put("b", key, "v", readers=2)
    assert b.wire.get("a", key) == "v"
    a.restart()
    site[0].wait_connected()
    assert other.wire.get("a", key) == "v"


@each_size
@pytest.mark.parametrize("when", ["before", "after", "after a poll"])
def test_a_decline_frees_the_payload_and_counts_once(pods, wires, key, size, when):
    (a, b, _), delivered = wires, outbound(pods[0]).delivered
    if when == "before":
        b.decline("a", key)
    a.put("b", key, bytes(size))
    if when == "after a poll":
        assert not poll(b.get, "a", key)
        wait_until(lambda: inbound(pods[1]).used)
    if when != "before":
        b.decline("a", key)
    wait_freed(*pods)
    assert outbound(pods[0]).delivered == delivered
    a.put("b", key, "again")
    assert b.get("a", key) == "again"


def test_a_failed_key_ends_present_and_later_gets_until_it_is_put(pods, wires, key):
    a, b, _ = wires
    waiting = [pod.wire.start_get("a", key, None) for pod in pods[1:] for _ in range(2)]
    wait_until(lambda: all(inbound(pod).waiting == 2 for pod in pods[1:]))
    a.fail("b", key, MemoryError("no room for the prompt"))
    for get in [*(each.result for each in waiting), lambda: b.get("a", key, None)]:
        with pytest.raises(stagewire.PayloadLost, match="MemoryError: no room for the prompt"):
            get()
    with pytest.raises(stagewire.PayloadLost):
        wait_until(lambda: poll(b.get, "a", key))
    a.put("b", key, "after all")
    assert b.get("a", key) == "after all"


def test_failing_a_key_withdraws_its_put_and_cancels_one_in_flight(pods, wires, key):
    a, b, _ = wires
    a.put("b", key, bytes(3 * MiB))
    blocked = pods[0].wire.start_put("b", key, bytes(3 * MiB), None)
    a.fail("b", key)
    assert blocked.cancelled()
    with pytest.raises(stagewire.PayloadLost):
        b.get("a", key, None)


def test_only_evictable_puts_make_way_oldest_first_and_their_readers_are_told(pods, wires, key):
    (a, b, _), evicted = wires, outbound(pods[0]).evicted
    for name in "kept", "old", "newer", "newest":
        a.put("b", key + name, payload(name, MiB), evictable=name != "kept")
    with pytest.raises(stagewire.PoolFull):
        a.put("b", key, bytes(4 * MiB), 0.05)
    assert outbound(pods[0]).evicted == evicted
    a.put("b", key, payload(key, 2 * MiB), 0)
    for name in "old", "newer":
        with pytest.raises(stagewire.PayloadLost, match="evicted it to make room"):
            b.get("a", key + name, None)
    for name in "kept", "newest":
        assert is_payload(b.get("a", key + name), name, MiB)
    assert is_payload(b.get("a", key), key, 2 * MiB)


def test_a_put_from_empty_is_evicted_only_once_the_program_has_let_go_of_it(pods, key):
    a, b, _ = (pod.wire for pod in pods)
    tensors = [a.empty("b", MiB, np.uint8) for _ in range(3)]
    for n in range(3):
        a.put("b", f"{key}{n}", tensors[n], evictable=True)
    with pytest.raises(stagewire.PoolFull):
        a.put("b", key, bytes(2 * MiB), 0.05)
    del tensors[2]
    a.put("b", key, bytes(2 * MiB))
    with pytest.raises(stagewire.PayloadLost):
        b.get("a", f"{key}2")
    assert [len(b.get("a", key + name)) for name in ("0", "1", "")] == [MiB, MiB, 2 * MiB]


def test_small_evictable_puts_never_fill_an_edge(pods, key):
    a, b, _ = pods
    for n in range(count := 5000):  # more than it has records for
        a.wire.put("b", f"{key}{n}", n, evictable=True)
    assert b.wire.get("a", f"{key}{count - 1}") == count - 1
    with pytest.raises(stagewire.PayloadLost):
        b.wire.get("a", f"{key}0", None)
    for n in range(count):
        a.wire.discard("b", f"{key}{n}")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda a, b: a.put("b", "k", 1, readers=0), ValueError, "1 to 256"),
        (lambda a, b: a.put("b", "k", 1, readers=np.int64(257)), ValueError, "1 to 256"),
        (lambda a, b: a.put("b", "k", 1, readers=2.0), TypeError, "readers is how many"),
        (lambda a, b: a.put("b", "k", 1, readers=["b"]), TypeError, "readers is how many"),
        (lambda a, b: a.fail("c", "k"), stagewire.UnknownEdge, "sends to only b"),
        (lambda a, b: a.fail("b", 7), stagewire.UnsupportedValue, "a key is a str"),
        (lambda a, b: a.decline("b", "k"), stagewire.UnknownEdge, "receives from no stage"),
        (lambda a, b: b.decline("a", None), stagewire.UnsupportedValue, "a key is a str"),
        (lambda a, b: b.decline("a", "k", ttl=float("nan")), ValueError, "not a number"),
    ],
)
def test_a_wrong_argument_is_named(wires, call, kind, message):
    with pytest.raises(kind, match=message):
        call(*wires[:2])
