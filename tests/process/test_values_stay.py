"""A value stays as it was put or received, and carries nothing of any other."""

import asyncio
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import stagewire
from dev.rig import wait_until
from stagewire.core import views
from tests.process.helpers import KiB, MiB, Proxy, in_pool, outbound, wait_empty

SECRET = b"SECRET-1"
SHARED = {"transport": {"sameNode": "SharedMemory"}}


def filled_with(value):
    return set(np.asarray(value).tolist())


def in_child(work):
    if (pid := os.fork()) == 0:
        try:
            work()
        except BaseException:  # noqa: BLE001  (the parent sees the status)
            os._exit(1)
        os._exit(0)
    return pid


def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("spec", [{}, SHARED])
def test_refilling_a_tensor_from_empty_changes_nothing_that_was_sent(edge, spec):
    _, a, b = edge(spec=spec)
    for size in (100, 500 * KiB):
        for dtype in ("uint8", torch.uint8):
            buffer = a.wire.empty("b", size, dtype)
            buffer[:] = 1
            a.wire.put("b", "put", buffer)
            received = b.wire.get("a", "put")
            buffer[:] = 2
            a.wire.offer("b", "offered", {"nested": [buffer]})
            buffer[:] = 3
            assert filled_with(b.wire.take("a")[1]["nested"][0]) == {2}
            assert filled_with(received) == {1}
            assert filled_with(buffer) == {3}

            buffer = a.wire.empty("b", size, dtype)
            with a.wire.open_stream("b", "streamed") as stream:
                for number in (4, 5):
                    buffer[:] = number
                    stream.send(buffer)
            buffer[:] = 6
            assert list(map(filled_with, b.wire.read_stream("a", "streamed"))) == [{4}, {5}]
    del buffer, received
    wait_empty(a, b)


@pytest.mark.parametrize("most_mappings", [1000, 3])
def test_parts_of_a_tensor_from_empty_can_be_written_and_sent_in_any_order(
    edge, monkeypatch, most_mappings
):
    monkeypatch.setattr(views, "_MOST_MAPPINGS", most_mappings)
    _, a, b = edge()
    draw = random.Random(0)
    for _ in range(30):
        buffer, model, sent = a.wire.empty("b", 40_000, "uint8"), np.zeros(40_000, "uint8"), {}
        for step in range(1, 12):
            start = draw.randrange(len(model))
            part = slice(start, start + draw.choice([1, 100, 4096, 9000]))
            if draw.random() < 0.7:
                buffer[part] = model[part] = step
            if draw.random() < 0.7:
                a.wire.put("b", str(step), buffer[part])
                sent[str(step)] = model[part].copy()
        assert np.array_equal(buffer, model)
        for key, expected in sent.items():
            assert np.array_equal(b.wire.get("a", key), expected)


def test_no_use_of_empty_exhausts_the_mappings_of_a_process(edge, monkeypatch):
    def mappings():
        return Path("/proc/self/maps").read_text().count("/pool\n")

    _, a, b = edge(spec=SHARED)
    monkeypatch.setattr(views, "_MOST_MAPPINGS", 50)
    most = mappings() + 60

    rows = a.wire.empty("b", (400, 8 * KiB), "uint8")
    for start in (0, 4 * KiB):
        halves = rows[:, start : start + 4 * KiB]
        halves[:] = 1
        a.wire.put("b", "halves", list(halves))
        halves[:] = 2
        assert mappings() < most
        assert np.unique(b.wire.get("a", "halves")).tolist() == [1]

    a.wire.put("b", "repeated", [a.wire.empty("b", 4 * KiB, "uint8")] * 400)
    repeated = b.wire.get("a", "repeated")
    assert len(repeated) == 400
    assert mappings() < most

    many = [a.wire.empty("b", 8, "uint8") for _ in range(200)]
    for index, each in enumerate(many):
        each += index
    a.wire.put("b", "many", many)
    assert mappings() < most
    assert [each[0] for each in b.wire.get("a", "many")] == list(range(200))


def test_a_waiting_put_gets_the_room_of_a_tensor_that_is_dropped(edge, background):
    _, a, _ = edge(inFlight=1)
    in_the_way = a.wire.empty("b", 4 * MiB, "uint8")
    putting = background(a.wire.put, "b", "k", np.ones(4 * MiB, "uint8"))
    wait_until(lambda: outbound(a).waiting)
    del in_the_way
    putting.result()


def test_a_tensor_from_empty_is_copied_only_once_it_has_changed(edge):
    _, a, b = edge(inFlight=1)
    rows = a.wire.empty("b", (4, MiB - 1), "uint8")  # so there is no room for a copy
    for index, row in enumerate(rows):
        row[:] = index
        a.wire.put("b", f"row {index}", row, timeout=0)
    a.wire.put("b", "again", rows, timeout=0)
    assert [filled_with(b.wire.get("a", f"row {n}")) for n in range(4)] == [{0}, {1}, {2}, {3}]
    assert b.wire.get("a", "again")[:, -1].tolist() == [0, 1, 2, 3]
    rows[:] = 9
    a.wire.put("b", "refilled", rows)  # the tensor gives up its room to its copy
    assert b.wire.get("a", "refilled").min() == rows.min() == 9


def test_one_tensor_that_is_sent_twice_in_a_value_arrives_as_two(edge):
    _, a, b = edge(spec=SHARED)
    buffer = a.wire.empty("b", MiB, "uint8")
    a.wire.put("b", "k", [buffer, buffer])
    first, second = b.wire.get("a", "k")
    first[:] = 1
    assert (outbound(a).shared, second.max()) == (1, 0)


def test_after_a_fork_each_process_has_its_own_tensors(edge):
    _, a, b = edge()
    a.wire.put("b", "k", {"array": np.zeros(MiB, "uint8"), "tensor": torch.zeros(MiB // 4)})
    value = b.wire.get("a", "k", device="cpu")
    arrays = [value["array"], value["tensor"].numpy(), a.wire.empty("b", MiB, "uint8")]
    assert all(in_pool(array.ctypes.data, b) for array in arrays[:2])

    def write(number):
        for array in arrays:
            array[:] = number

    assert succeeded(in_child(lambda: write(7)))
    assert [array.max() for array in arrays] == [0, 0, 0]

    written, tell = os.pipe()

    def still_zeros():
        os.read(written, 1)
        assert [array.max() for array in arrays] == [0, 0, 0]

    child = in_child(still_zeros)
    write(8)
    os.write(tell, b"x")
    assert succeeded(child)
    a.wire.put("b", "k", arrays[2])
    assert filled_with(b.wire.get("a", "k")) == {8}


def test_a_tensor_that_goes_to_a_device_keeps_no_room_in_the_pool(edge):
    _, a, b = edge()
    a.wire.put("b", "k", torch.zeros(MiB // 4))
    tensor = b.wire.get("a", "k", device="meta")
    wait_empty(a, b)
    assert (tensor.device.type, tensor.shape) == ("meta", (MiB // 4,))


@pytest.mark.parametrize("verb", ["put", "offer", "send"])
def test_a_cancelled_call_never_sends_what_was_written_afterwards(edge, background, verb):
    _, a, b = edge(inFlight=1)
    buffer = np.ones(MiB // 2, "uint8")
    reading = background(list, b.wire.read_stream("a", "k"))

    async def cancel_while_it_waits_for_room():
        wire = await stagewire.connect_async(socket=a.socket)
        await wire.put("b", "in the way", bytes(4 * MiB))
        stream = wire.open_stream("b", "k")
        sending = stream.send(buffer) if verb == "send" else getattr(wire, verb)("b", "k", buffer)
        task = asyncio.ensure_future(sending)
        await asyncio.to_thread(wait_until, lambda: outbound(a).waiting)
        task.cancel()
        buffer[:] = 2
        b.wire.get("a", "in the way")  # before the task has heard
        wait_until(lambda: not outbound(a).waiting and outbound(a).used < buffer.size)
        await stream.send("later", last=True)
        assert reading.result() == ["later"]
        await wire.close()

    asyncio.run(cancel_while_it_waits_for_room())
    wait_empty(a, b)
    assert not a.wire.discard("b", "k")


def test_a_list_of_chunks_can_be_changed_once_it_is_submitted(make_rig, background):
    rig = make_rig(
        [
            {"from": "a", "to": "b", "payloadSize": "1Mi"},
            {"from": "b", "to": "a", "payloadSize": "1Mi"},
        ]
    )
    a, b = rig.add("a"), rig.add("b")
    rig.wait_connected()
    chunks = [np.ones(MiB // 2, "uint8") for _ in range(20)]  # more than can leave at once
    stage = stagewire.Stage(lambda request: [int(c.max()) for c in request.chunks], wire=b.wire)
    with stagewire.Caller(wire=a.wire) as caller:
        call = caller.submit(chunks=chunks)
        for chunk in chunks:
            chunk[:] = 2
        chunks.clear()
        running = background(stage.run)
        assert call.result().value == [1] * 20
    stage.stop()
    running.result()


def test_no_byte_of_one_payload_travels_in_another(edge):
    rig, a, b = edge(payloadSize="1Mi", inFlight=1)
    padded = np.zeros(40_000, {"names": ["x"], "formats": ["u1"], "itemsize": 16})
    values = [
        lambda: a.wire.empty("b", 900 * KiB, "uint8"),
        lambda: a.wire.empty("b", 900, torch.uint8),
        lambda: [np.zeros(4097, "uint8") for _ in range(200)],
        lambda: [np.zeros(1, "uint8") for _ in range(200)],
        lambda: padded[::2],
    ]
    with Proxy(rig, a) as proxy:
        seen = []
        proxy.alter = lambda data: seen.append(data) or data
        for make in values:
            for size in (MiB, *[30 * KiB] * 8):
                a.wire.put("b", "private", SECRET * (size // len(SECRET)))
                b.wire.get("a", "private")
            wait_empty(a)
            assert SECRET in b"".join(seen)
            seen.clear()
            a.wire.put("b", "next", make())
            b.wire.get("a", "next")
            assert SECRET not in b"".join(seen)
