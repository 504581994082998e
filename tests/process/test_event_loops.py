"""No call for asyncio holds up its loop."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import Pages, codec
from stagewire.codec.encoding import Encoded
from stagewire.core.blocking import MOST_CONNECTIONS
from stagewire.streams.merging import Merger
from tests.process.helpers import KiB, MiB, inbound, program
from tests.process.shared_rigs import descriptors, running_rig, stopped

WORKER = """
import numpy as np
def handle(request):
    for _ in range(2):
        yield np.ones(request.payload, "u1")
stagewire.Stage(handle).run()
"""


@pytest.fixture(scope="module")
def pods():
    edges = [("a", "b", "4Mi"), ("b", "a", "1Mi"), ("front", "w", "1Mi"), ("w", "front", "1Mi")]
    with running_rig(edges, ["a", "b", "front", "w"]) as (_, a, b, front, w), program(w, WORKER):
        yield a, b, front


async def assert_wait_and_can_be_cancelled(calls):
    """A call that blocked the loop would have had to end before this could go on."""
    tasks = {name: asyncio.ensure_future(call) for name, call in calls.items()}
    await asyncio.wait(tasks.values(), timeout=0.2)
    assert [name for name, task in tasks.items() if task.done()] == []
    for task in tasks.values():
        task.cancel()
    await asyncio.wait(tasks.values())
    assert [name for name, task in tasks.items() if not task.cancelled()] == []


@pytest.mark.parametrize("is_connected", [True, False], ids=["same loop", "new loop"])
def test_a_wires_calls_wait_for_a_stopped_agent_while_the_loop_goes_on(pods, is_connected):
    async def main(wire):
        if is_connected:
            await wire.figures()
        with stopped(pods[0]):
            await assert_wait_and_can_be_cancelled(
                {
                    "connect": stagewire.connect_async(socket=pods[0].socket),
                    "put": wire.put("b", "k", 1, None),
                    "large put": wire.put("b", "k", bytes(MiB), None),
                    "offer": wire.offer("b", "k", 1, None),
                    "get": wire.get("b", "k", None),
                    "take": wire.take("b", None),
                    "start_put": wire.start_put("b", "other", 1, None),
                    "start_get": wire.start_get("b", "k", None),
                    "decline": wire.decline("b", "declined"),
                    "fail": wire.fail("b", "failed"),
                    "discard": wire.discard("b", "k"),
                    "empty": wire.empty("b", 10, "u1", None),
                    "report_load": wire.report_load(),
                    "figures": wire.figures(None),
                    "send": (writer := wire.open_stream("b", "s", None)).send(1),
                    "end": wire.open_stream("b", "ended", None).end(),
                    "close": wire.open_stream("b", "closed", None).close(None),
                    "read": anext(reader := wire.read_stream("b", "s", None)),
                    "merged": wire.read_stream("b", "m", None).merged(),
                    # More than the socket's buffer takes
                    **{n: wire.get("b", f"{n:01000}", None) for n in range(500)},
                }
            )
            writer.abort()
            reader.abort()
        await wire.close(0)

    asyncio.run(main(stagewire.AsyncWire(stagewire.connect(socket=pods[0].socket))))


def test_a_callers_calls_wait_for_a_stopped_agent_while_the_loop_goes_on(pods, monkeypatch):
    monkeypatch.setenv("STAGEWIRE_SOCKET", str(pods[2].socket))

    async def main():
        async with stagewire.AsyncCaller() as caller:
            await (await caller.submit(1, timeout=60)).result()
            with stopped(pods[2]):
                new, call = stagewire.AsyncCaller(), await caller.submit(chunks=iter([1]))
                await assert_wait_and_can_be_cancelled(
                    {
                        "first submit": new.submit(1),
                        "large submit": caller.submit(bytes(MiB)),
                        "result": call.result(),
                    }
                )
            await new.close(0)
            assert len((await (await caller.submit(2)).result()).value) == 4

    asyncio.run(main())


@pytest.fixture
def on_main_thread(monkeypatch):
    """The names of the steps that copy a large value, whenever the main thread runs one."""
    names = []

    def watch(owner, name, size_of):
        real = getattr(owner, name)

        def watched(first, *args, **options):
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and size_of(first) > 64 * KiB:
                names.append(name)
            return real(first, *args, **options)

        monkeypatch.setattr(owner, name, watched)

    for name in "write", "write_in_steps", "write_parts":
        watch(Encoded, name, lambda encoded: encoded.size)
    watch(codec, "decode", len)
    watch(Merger, "take", lambda merger: MiB * bool(merger))
    return names


@pytest.mark.parametrize(
    "value",
    [np.ones(MiB, "u1"), [1] * 100_000, Pages(np.ones((MiB, 1), "u1"), range(300_000))],
    ids=["array", "list", "pages"],
)
def test_large_values_are_copied_on_other_threads(pods, on_main_thread, value):
    async def main(a, b):
        await a.put("b", "k", value)
        await b.get("a", "k")
        await a.offer("b", "k", value)
        await b.take("a")
        for merge in False, True:
            async with a.open_stream("b", "s", merge=merge) as writer:
                await writer.send(value)
            await b.read_stream("a", "s").merged()

    asyncio.run(main(*(stagewire.AsyncWire(pod.wire) for pod in pods[:2])))
    assert on_main_thread == []


@pytest.mark.parametrize("merge", [False, True])
def test_large_results_are_merged_on_another_thread(pods, on_main_thread, merge):
    async def main():
        async with stagewire.AsyncCaller(wire=pods[2].wire) as caller:
            call = await caller.submit(MiB // 2, merge=merge, timeout=60)
            results = [each async for each in call] if merge else [await call.result()]
        return sum(len(result.value) for result in results)

    assert asyncio.run(main()) == MiB
    assert "take" not in on_main_thread


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_long_bytes_are_copied_in_steps_and_arrive_whole(pods, kind):
    data = np.random.default_rng(0).bytes(9 * MiB + 1)
    pods[0].wire.put("b", "k", kind(data))
    value = pods[1].wire.get("a", "k")
    assert type(value) is (bytearray if kind is bytearray else bytes)
    assert value == data


@pytest.mark.parametrize(
    "call",
    ["wire.get('a', 'array')", "anext(wire.read_stream('a', 'array'))", "wire.empty('a', 3, 'u1')"],
)
def test_a_library_is_first_imported_on_another_thread(pods, call):
    a, b, _ = pods
    if "get" in call:
        a.wire.put("b", "array", np.ones(3))
    elif "stream" in call:
        a.wire.open_stream("b", "array").send(np.ones(3), last=True)
    source = f"""
        import asyncio, threading
        def hook(event, args):
            if event == "import" and args[0] == "numpy":
                print(threading.current_thread().name)
        sys.addaudithook(hook)
        async def main(wire):
            print(len(await {call}))
        asyncio.run(main(stagewire.AsyncWire(wire)))
    """
    with program(b, source) as process:
        assert process.stdout.read().split() == ["stagewire-copy", "3"]


def test_a_task_that_polls_leaves_the_others_a_turn_each_time(pods):
    async def main(wire):
        for _ in range(20):
            turn = asyncio.ensure_future(asyncio.sleep(0))
            for _ in range(2):
                with pytest.raises(stagewire.Timeout):
                    await wire.get("a", "absent", 0)
            assert turn.done()

    asyncio.run(main(stagewire.AsyncWire(pods[1].wire)))


@pytest.mark.parametrize("style", ["threads", "tasks", "loops"])
def test_a_burst_of_calls_leaves_few_descriptors_open(pods, style):
    a, b, _ = pods

    def get(keys):
        async def together():
            return await asyncio.gather(*(on_loop.get("a", key, None) for key in keys))

        return [wire.get("a", *keys, None)] if style == "threads" else asyncio.run(together())

    keys = [f"{style}-{n}" for n in range(100)]
    with stagewire.connect(socket=b.socket) as wire, ThreadPoolExecutor(100) as pool:
        on_loop, before = stagewire.AsyncWire(wire), descriptors()
        with contextlib.closing(wire):  # or a failure would leave the threads waiting
            got = pool.map(get, [keys] if style == "tasks" else zip(keys))
            wait_until(lambda: inbound(b).waiting == len(keys))
            for key in keys:
                a.wire.put("b", key, key)
            assert [value for values in got for value in values] == keys
            assert descriptors() <= before + MOST_CONNECTIONS + 8
