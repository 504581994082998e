"""Tensors on a real GPU: pinning, the order of copies on streams, and pages."""

import asyncio
import threading

import pytest
import torch

import stagewire
from dev.rig import wait_until
from stagewire.core.mapping import Mapping
from stagewire.core.pinning import pin_for, pinned
from stagewire.vllm.cache import Group, Layer
from stagewire.vllm.jobs import Job, Send
from stagewire.vllm.params import Chunk, Params, Rank
from stagewire.vllm.worker import Worker
from tests.process.helpers import inbound, program

pytestmark = pytest.mark.gpu

SECOND = 2 * 10**9  # about, in the GPU's cycles


def put_blocking(wire, *arguments):
    wire.put(*arguments)


def put_awaited(wire, *arguments):
    asyncio.run(stagewire.AsyncWire(wire).put(*arguments))


def put_started(wire, *arguments):
    wire.start_put(*arguments).result()


def test_tensors_are_staged_through_a_pinned_pool(edge):
    _, a, b = edge()
    sent = torch.randn(512, 1024, device="cuda").t()
    a.wire.put("b", "k", {"t": sent})
    assert torch.equal(b.wire.get("a", "k", device="cuda")["t"], sent)
    assert [pinned[pod.wire.client.session.pool] for pod in (a, b)] == [True, True]


def test_a_pool_is_unpinned_by_whichever_thread_drops_it(edge):
    """Or the device would go on copying with its pages, whatever is mapped at that address."""
    _, a, _ = edge()
    pools = [Mapping(a.folder)]
    pin_for(pools[0], torch.ones(1, device="cuda"))
    memory = torch.frombuffer(pools[0].memory, dtype=torch.uint8)
    assert memory.is_pinned()
    (dropping := threading.Thread(target=pools.clear)).start()
    dropping.join()
    assert not memory.is_pinned()


FORKING = """
import os, torch
wire.put("b", "parent", torch.ones(500_000, device="cuda"))
if not (child := os.fork()):
    wire.put("b", "child", b"c" * 2_000_000)
    wire.close()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
wire.put("b", "after", torch.full([500_000], 2.0, device="cuda"))
"""


def test_a_program_that_forks_with_a_pinned_pool_sends_from_both_processes(edge):
    _, a, b = edge()
    with program(a, FORKING) as process:
        assert process.wait() == 0
    assert b.wire.get("a", "child") == b"c" * 2_000_000
    assert [b.wire.get("a", key).unique().tolist() for key in ("parent", "after")] == [[1], [2]]


@pytest.mark.parametrize("put", [put_blocking, put_awaited, put_started])
@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
@pytest.mark.parametrize("length", [4, 500_000])
def test_a_put_comes_after_the_work_on_its_callers_stream(edge, put, stream, length):
    _, a, b = edge()
    tensor = torch.zeros(length, device="cuda")
    a.wire.put("b", "first", tensor)  # which pins the pool, and so waits for the whole device
    with torch.cuda.stream(getattr(torch.cuda, stream)()):
        torch.cuda._sleep(SECOND // 5)
        put(a.wire, "b", "k", tensor.fill_(1))
    assert b.wire.get("a", "k").unique().tolist() == [1]


def test_a_get_does_not_reuse_memory_that_its_callers_stream_still_reads(edge):
    _, a, b = edge()
    with torch.cuda.stream(torch.cuda.Stream()):
        a.wire.put("b", "ones", torch.ones(500_000))
        ones = b.wire.start_get("a", "ones", device="cuda").result()
        copy = ones.clone().zero_()
        twos = b.wire.start_get("a", "twos", device="cuda")
        wait_until(lambda: inbound(b).waiting)
        torch.cuda._sleep(SECOND)
        copy.copy_(ones)
        del ones
        a.wire.put("b", "twos", torch.full([500_000], 2.0))
        assert twos.result().unique().tolist() == [2]
        assert copy.unique().tolist() == [1]


@pytest.mark.parametrize("busy", ["default_stream", "Stream"])
def test_transfers_on_a_side_stream_do_not_wait_for_a_busy_one(edge, busy):
    _, a, b = edge()
    source = [torch.randn(64, 8, 1024, device="cuda").bfloat16() for _ in range(4)]
    target = [torch.zeros_like(layer) for layer in source]
    copying, computing = torch.cuda.Stream(), getattr(torch.cuda, busy)()
    torch.cuda.synchronize()

    def move(sent, kept):
        with torch.cuda.stream(copying):
            a.wire.start_put("b", "k", stagewire.Pages(source, sent))
            b.wire.start_get("a", "k", into=stagewire.Pages(target, kept)).result()

    move([1, 2, 3], [4, -1, 6])  # which pins the pools, and loads the kernels
    with torch.cuda.stream(computing):
        torch.cuda._sleep(3 * SECOND)
    move([9, 3, 7], [0, -1, 2])
    assert not computing.query()
    for theirs, ours in zip(source, target, strict=True):
        assert torch.equal(ours[[0, 2]], theirs[[9, 7]])
        assert not ours[1].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_kv_connectors_copies_follow_earlier_steps_and_pass_later_ones(edge, dtype):
    """Its workers need no vLLM. The caches are laid out as for FlashAttention."""
    _, a, b = edge()

    def worker(pod, heads, rank):
        memory = torch.randint(1, 100, (6, 40, 16, heads, 256), dtype=torch.uint8, device="cuda")
        group = Group([Layer(layer.view(dtype).transpose(1, 2)) for layer in memory], 40, 16)
        return memory, Worker(pod.wire, [group], rank)

    source, sender = worker(a, 4, Rank(0, 1))
    targets, receivers = zip(*(worker(b, 2, Rank(n, 2)) for n in range(2)), strict=True)
    computing = torch.cuda.Stream()
    torch.cuda.synchronize()

    def hand_over(nonce, later_step):
        params = Params(a.wire.id, nonce, "", {}, 2, (Chunk(0, 0, 2), Chunk(0, 2, 3)))
        with torch.cuda.stream(computing):
            torch.cuda._sleep(SECOND // 5)
            source[:, 7].fill_(len(nonce))  # the step that computes the prompt
            sender.send("b", [Send("r", params, {0: [3, 7], 1: [5]}, tokens=2 * 16 + 5)])
            for receiver in receivers:
                receiver.receive("a", [Job("r", params, {0: [-1, 1], 1: [2]})])
            torch.cuda._sleep(later_step)
        ended = sender.take_sent, *(receiver.take_received for receiver in receivers)
        assert [wait_until(take) for take in ended] == [{"r": None}] * 3

    hand_over("loads the kernels", 0)
    hand_over("counts", 5 * SECOND)
    assert not computing.query()
    found = torch.cat(targets, dim=3)
    assert (found[:, 1] == len("counts")).all()
    assert torch.equal(found[:, 2], source[:, 5])
    assert (found[:, 2, :5].all(), found[:, 2, 5:].any()) == (True, False)
