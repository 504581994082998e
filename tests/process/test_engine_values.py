"""On an engine's edge, a value stays as it was put, and carries no bytes but its own.

The host's pool has the real Mooncake. The device's has doubles of Yuanrong and its NPU.
"""

import re

import pytest

from dev import ROOT

PRELUDE = """
import ctypes, os, torch

def full(value, size=1 << 20):
    return torch.full([size], value, dtype=torch.uint8)

def empty(size=1 << 20):
    return wire.empty("b", size, torch.uint8)

def values(key):
    return wire.get("a", key).unique().tolist()

def watch_reads():
    '''Gives a list of the bytes of each copy that is larger than a seal.'''
    seen = []
    for engine in (Mooncake, Yuanrong):
        def read(self, peer, copies, read=engine.read):
            read(self, peer, copies)
            seen.extend(ctypes.string_at(c.here, c.size) for c in copies if c.size > 16)
        engine.read = read
    return seen

def flip_bytes(times):
    left = [times]
    for engine in (Mooncake, Yuanrong):
        def read(self, peer, copies, read=engine.read):
            read(self, peer, copies)
            if (last := copies[-1]).size > 16 and left[0]:
                left[0] -= 1
                ctypes.c_ubyte.from_address(last.here + last.size - 1).value ^= 1
        engine.read = read

def in_child(before, check):
    '''Whether `check` holds in a child that is forked now, once `before` has run here.'''
    wait, go = os.pipe()
    if not (pid := os.fork()):
        os.read(wait, 1)
        os._exit(not check())
    before()
    os.write(go, b"!")
    return os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture
def ends(rank, edge, peers_folder):
    def start(pool, **fields):
        on_host = pool == "host"
        _, a, b = edge(engine="Mooncake" if on_host else "Yuanrong", **fields)
        first = PRELUDE if on_host else f"import torch_npu\n{PRELUDE}"
        path = peers_folder if on_host else ROOT / "tests/doubles"
        return rank(a, first, path), rank(b, first, path)

    return start


@pytest.mark.parametrize("pool", ["host", "device"])
def test_writing_to_a_tensor_changes_nothing_that_was_sent(ends, pool):
    sender, receiver = ends(pool)
    sender("len(made := empty())")
    sender("wire.put('b', 'put', made.fill_(1))")
    sender("wire.offer('b', 'offer', made.fill_(2))")
    sender("bool((stream := wire.open_stream('b', 'chunks')).send(made.fill_(3)))")
    sender("len(made.fill_(4))")
    assert receiver("values('put')") == [1]
    assert receiver("wire.take('a')[1].unique().tolist()") == [2]
    assert receiver("next(iter(wire.read_stream('a', 'chunks'))).unique().tolist()") == [3]
    assert sender("made.unique().tolist()") == [4]

    sender("len(halves := empty().chunk(2))")
    sender("[wire.put('b', f'half {n}', half.fill_(5 + n)) for n, half in enumerate(halves)]")
    sender("[len(half.zero_()) for half in halves]")
    assert receiver("values('half 0'), values('half 1')") == ([5], [6])

    sender("len(cache := empty().view(16, -1).copy_(torch.arange(16)[:, None]))")
    sender("len(layers := [cache, cache.to(torch.bfloat16)[:, ::2]])")
    sender("wire.put('b', 'pages', stagewire.Pages(layers, [9, 3, 9]), in_place=True)")
    sender("len(cache.zero_())")  # pages are gathered, even from the pool and with in_place
    found = receiver("[[page.unique().tolist() for page in x] for x in wire.get('a', 'pages')]")
    assert found == [[[9], [3], [9]]] * 2

    sender("wire.put('b', 'in place', made := empty().fill_(7), in_place=True)")
    sender("len(made.fill_(8))")
    assert re.match("PayloadLost: .*checksum.*in place", receiver("values('in place')"))


def test_on_the_host_a_tensor_from_empty_takes_its_room_once(ends):
    sender, receiver = ends("host", payloadSize="4Mi", inFlight=1)
    sender("len(made := empty(4 * MiB))")
    for number in range(3):
        assert sender(f"wire.put('b', 'k', made.fill_({number}), timeout=10)") is None
        assert receiver("values('k')") == [number]
    assert sender("made.unique().tolist()") == [2]

    sender("(made := None), wire.put('b', 'k', kept := empty(4 * MiB).fill_(9))")
    assert sender("wire.put('b', 'again', kept, timeout=1)") is None  # there is no room for a copy


def test_on_a_device_a_put_with_no_room_for_its_copy_names_in_place(ends):
    sender, receiver = ends("device", payloadSize="4Mi", inFlight=1)
    sender("len(made := empty(4 * MiB).fill_(1))")
    assert re.match("PoolFull: .*in_place=True", sender("wire.put('b', 'k', made, timeout=0)"))
    assert sender("wire.put('b', 'k', made, in_place=True)") is None
    assert receiver("values('k')") == [1]


@pytest.mark.parametrize("pool", ["host", "device"])
def test_no_byte_of_one_payload_travels_in_another(ends, pool):
    sender, receiver = ends(pool, payloadSize="4Mi", inFlight=1)

    def fill_both_pools():
        sender("wire.put('b', 'secret', full(0xEE, 4 * MiB))")
        assert receiver("values('secret')") == [0xEE]

    fill_both_pools()
    assert sender("empty(4 * MiB).unique().tolist()") == [0]

    fill_both_pools()
    receiver("(seen := watch_reads())")
    sender("len(made := empty().fill_(0xEE))")
    sender("len(parts := [made[n << 17 :][: (1 << 17) - 9].fill_(1) for n in range(3)])")
    sender("wire.put('b', 'k', [full(1, 70_001), full(1, 5_003), *parts], in_place=True)")
    assert receiver("len(found := wire.get('a', 'k'))") == 5
    assert receiver("sorted({byte for data in seen for byte in data})") == [0, 1]
    assert receiver("0xEE in bytes(found[0].untyped_storage().tolist())") is False


@pytest.mark.parametrize("pool", ["host", "device"])
def test_by_default_a_byte_that_changes_is_read_again(ends, pool):
    sender, receiver = ends(pool, payloadSize="16Mi")
    sender("wire.put('b', 'k', full(2, 9 * MiB + 1))")
    receiver("flip_bytes(2)")
    assert receiver("values('k')") == [2]


def test_a_fork_shares_no_tensor_between_parent_and_child(ends):
    sender, receiver = ends("host", payloadSize="4Mi", inFlight=1)
    sender("len(made := [wire.empty('b', 4 * MiB, 'u1')]), made[0].fill(1)")
    assert sender("in_child(lambda: 0, lambda: not made[0].fill(2)), int(made[0].max())") == (
        True,
        1,
    )

    sender("(made := None), len(made := [wire.empty('b', 4 * MiB, 'u1')]), made[0].fill(1)")
    reuse = "lambda: (made.clear(), put('k', 4 * MiB))"
    assert sender(f"in_child({reuse}, lambda: (made[0] == 1).all())") is True

    receiver("len(found := [wire.get('a', 'k')])")
    sender("put('next', 4 * MiB)")
    reuse = "lambda: (found.clear(), got('next', 4 * MiB))"
    assert receiver(f"in_child({reuse}, lambda: is_payload(found[0], 'k', 4 * MiB))") is True
