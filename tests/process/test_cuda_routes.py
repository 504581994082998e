"""Tensors on a real GPU arrive whole by every route, and keep their bytes afterwards."""

import importlib.util
import subprocess
import sys

import pytest
import torch

import stagewire
from dev import loopback
from stagewire import Pages
from stagewire.core.onesided.context import EngineContext
from stagewire.doctor.conformance import CHECKS
from tests.process.helpers import MiB, wait_empty
from tests.process.stages import values

pytestmark = pytest.mark.gpu

SECOND = 2 * 10**9  # about, in the GPU's cycles
ON_DEVICE = {"pool": {"device": "cuda"}}
ROUTES = {
    "Stream": {},
    "same node": {"spec": {"transport": {"sameNode": "SharedMemory"}}},
    "Mooncake": {"engine": "Mooncake", "spec": {"stages": dict.fromkeys("ab", ON_DEVICE)}},
    "Mooncake on the host": {"engine": "Mooncake"},
}
DTYPES = (
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128"),
)


def require(engine):
    if engine == "Mooncake" and not importlib.util.find_spec("mooncake"):
        pytest.skip("it needs mooncake-transfer-engine, built for this CUDA")
    if engine == "Mooncake" and not loopback.is_all_there_is():
        pytest.skip("Mooncake would listen on a network; run `make gpu` as root")


@pytest.fixture(params=ROUTES)
def wires(request, edge):
    require(ROUTES[request.param].get("engine"))
    _, a, b = edge(payloadSize="32Mi", inFlight=2, **ROUTES[request.param])
    yield a.wire, b.wire
    wait_empty(a)
    for pod in a, b:
        EngineContext.stop_all(pod.wire.client.welcome.pool_id)


def noise(*shape, dtype=torch.uint8):
    most = 2 if dtype is torch.bool else 256
    size = *shape[:-1], shape[-1] * dtype.itemsize
    return torch.randint(most, size, dtype=torch.uint8, device="cuda").view(dtype)


def bits(tensor):
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).cuda()


def assert_same(found, sent, device="cuda"):
    assert (found.device.type, found.dtype, found.shape) == (device, sent.dtype, sent.shape)
    assert torch.equal(bits(found), bits(sent))


@pytest.mark.parametrize("engine", ["Stream", "Mooncake"])
def test_the_doctor_passes(engine):
    require(engine)
    argv = [sys.executable, "-m", "stagewire.doctor", engine, "cuda", "", "127.0.0.1"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\nok ")) == (0, len(CHECKS) + 1), done


def test_every_dtype_and_layout_arrives_bit_for_bit(wires):
    a, b = wires
    for name in DTYPES:
        for rows in 4, 700:
            whole = noise(rows, 3, 64, dtype=getattr(torch, name))
            views = whole, whole.transpose(0, 2), whole[1:, 1, 3::2], whole[:1].expand(5, 3, 64)
            sent = [*views, whole[0, 0, 1], whole[:0], whole.cpu()]
            for device in "cuda", "cpu":
                a.put("b", "k", sent)
                for found, each in zip(b.get("a", "k", device=device), sent, strict=True):
                    assert_same(found, each, device)
            into = [torch.empty_like(each, device="cuda") for each in sent]
            a.put("b", "k", sent)
            b.get("a", "k", into=into)
            for found, each in zip(into, sent, strict=True):
                assert_same(found, each)


def test_tensors_whose_memory_is_not_their_values_arrive_as_their_values(wires):
    a, b = wires
    whole = torch.randn(300, 300, dtype=torch.complex64, device="cuda")
    with torch.inference_mode():
        inferred = whole.real * 2
    learnt = torch.randn(300, 300, device="cuda", requires_grad=True) * 2
    sent = [whole.conj(), whole.conj().imag, inferred, learnt, learnt.relu().to_sparse()]
    a.put("b", "k", sent)
    for found, each in zip(b.get("a", "k", device="cuda"), sent, strict=True):
        assert found.is_cuda
        assert torch.equal(found.to_dense(), each.to_dense())


@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_conjugated_and_negated_views_keep_their_signs_at_either_end(wires, source, target):
    def views(device):
        def new(*shape):
            return torch.randn(*shape, dtype=torch.complex64, device=device)

        conjugated = [new(200, 200).conj(), new(200, 200).t().conj(), new(200, 400)[:, ::2].conj()]
        negated = [new(200, 200).conj().imag, new(200, 200).t().conj().imag, new(200, 200).real]
        return [*conjugated, *negated]

    a, b = wires
    sent, order = views(source), list(range(200))
    for as_pages in False, True:
        for into in views(target), [torch.empty_like(each, device=target) for each in sent]:
            a.put("b", "k", [Pages(each, order) for each in sent] if as_pages else sent)
            b.get("a", "k", into=[Pages(each, order) for each in into] if as_pages else into)
            assert [x.tolist() == y.tolist() for x, y in zip(into, sent, strict=True)] == [True] * 6


def test_many_layers_of_pages_go_from_cache_to_cache(wires):
    a, b = wires
    source = noise(24, 2, 300, 16, 128, dtype=torch.bfloat16).transpose(1, 2)
    target = torch.zeros_like(source)
    for count in 1, 7, 160:
        sent, kept = (torch.randperm(300, device="cuda")[:count] for _ in range(2))
        a.put("b", "k", {"kv": Pages(list(source), sent), "length": count})
        target.zero_()
        assert b.get("a", "k", into={"kv": Pages(list(target), kept)})["length"] == count
        assert_same(target[:, kept], source[:, sent])
        target[:, kept] = 0
        assert not bits(target).any()


def test_a_tensor_may_be_overwritten_as_soon_as_it_is_sent(wires):
    a, b = wires
    for size in 64, MiB:
        tensor = torch.zeros(size, device="cuda")
        a.put("b", "k", tensor.fill_(1))
        a.offer("b", "k", tensor.fill_(2))
        with a.open_stream("b", "k") as stream:
            stream.send(tensor.fill_(3))
            stream.send(tensor.fill_(4))
            tensor.fill_(5)
        found = [b.get("a", "k"), b.take("a")[1], *b.read_stream("a", "k")]
        assert [each.unique().tolist() for each in found] == [[1], [2], [3], [4]]
        del found


@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
def test_work_that_is_queued_on_a_dropped_tensor_sees_its_bytes(wires, stream):
    """Whether that lay on the host or on the device, the next payload takes its room."""
    a, b = wires
    copies = [torch.zeros(7 * MiB, device="cuda") for _ in range(4)]
    a.put("b", "first", copies[0])
    b.get("a", "first", device="cuda")
    for number, copy in enumerate(copies, 1):
        a.put("b", "k", torch.full(copy.shape, float(number)))
        found = b.get("a", "k")
        with torch.cuda.stream(getattr(torch.cuda, stream)()):
            torch.cuda._sleep(SECOND // 5)
            copy.copy_(found, non_blocking=True)
        del found
    torch.cuda.synchronize()
    assert [copy.unique().tolist() for copy in copies] == [[1], [2], [3], [4]]


def test_a_copy_that_is_queued_to_a_tensor_from_empty_is_sent(wires):
    a, b = wires
    sent = noise(4 * MiB)
    a.put("b", "first", sent)
    b.get("a", "first")
    room = a.empty("b", sent.shape, torch.uint8)
    torch.cuda._sleep(SECOND // 5)
    a.put("b", "k", room.copy_(sent, non_blocking=True))
    del room
    assert_same(b.get("a", "k", device="cuda"), sent)


def test_a_receiver_that_keeps_more_than_its_pool_holds_gets_it_all(wires):
    a, b = wires
    sent, kept = [noise(3000, 10_000).t() for _ in range(5)], []
    for each in sent:
        a.put("b", "k", each)
        kept.append(b.get("a", "k"))
    for found, each in zip(kept, sent, strict=True):
        assert_same(found.cuda(), each)


def test_a_payload_is_gathered_into_a_fragmented_pool(wires):
    a, b = wires
    for number in range(8):
        a.put("b", str(number), bytes(8 * MiB - 4096))
    for number in range(0, 8, 2):
        a.discard("b", str(number))
    cache, plain = noise(40, 333_000), noise(3000, 3001).t()
    a.put("b", "k", [Pages(cache, range(39, 0, -1)), plain])
    paged, dense = b.get("a", "k", device="cuda")
    assert_same(paged, cache[1:].flip(0))
    assert_same(dense, plain)
    for number in range(1, 8, 2):
        a.discard("b", str(number))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_handlers_outputs_come_after_the_work_that_it_queued(pipeline, is_async):
    def outputs(request):
        for number in range(1, 4):
            tensor = request.payload.cuda()
            torch.cuda._sleep(SECOND // 20)
            yield tensor.add_(number)
            tensor.fill_(-1)

    async def awaited(request):
        for each in outputs(request):
            yield each

    stages = pipeline("front a front")
    stages.serve("a", awaited if is_async else outputs)
    caller = stages.caller()
    for size in 16, 100_000:
        tensor = torch.zeros(size, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(SECOND // 5)
            call = caller.submit(tensor.fill_(10))
            tensor.fill_(0)
        assert [each.unique().tolist() for each in values(call)] == [[11], [12], [13]]


def test_a_full_device_loses_no_payload(edge):
    _, a, b = edge(payloadSize="64Mi")
    a.wire.put("b", "k", sent := noise(64 * MiB - 4096))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(stagewire.UnsupportedValue, match=r"(?s)out of memory.*stays with"):
            b.wire.get("a", "k", device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same(b.wire.get("a", "k", device="cuda"), sent)
