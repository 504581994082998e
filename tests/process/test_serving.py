"""Batching, async handlers, priority, metadata and admission, in `stagewire.testing`."""

import asyncio
import gc
import queue
import threading
import weakref

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import Overloaded, RequestFailed, Stage, To, testing
from stagewire.protocol.local import Trace
from stagewire.stage.calling import calls, receiving
from stagewire.stage.serving.job import Job
from tests.process.helpers import MiB
from tests.process.stages import each, echo, values


@pytest.fixture
def p():
    with testing.Pipeline("front a front") as pipeline:
        yield pipeline


@pytest.fixture
def two():
    with testing.Pipeline("front a b front") as pipeline:
        yield pipeline


def outcome(call):
    try:
        return call.result().value
    except RequestFailed as error:
        return str(error).partition(": ")[2]


def figures(pipeline, stage="a"):
    return pipeline.wire(stage).figures()


def test_call_runs_one_handler_and_leaves_nothing_running():
    def threads():
        """But for those that the process's wires share."""
        shared = "stagewire", "stagewire-copy"
        return {thread for thread in threading.enumerate() if thread.name not in shared}

    before = threads()
    assert testing.call(each, [1, 2]) == [1, 2]
    assert testing.call(lambda r: r.payload.sum(), np.ones(MiB, np.uint8)) == MiB
    assert testing.call(lambda batch: [batch[0].metadata], batch_size=4, metadata={"a": 1}) == {
        "a": 1
    }
    with pytest.raises(RequestFailed, match="ZeroDivisionError"):
        testing.call(lambda r: 1 / r.payload, 0)
    wait_until(lambda: threads() <= before)


def test_a_batch_starts_when_it_is_full_or_has_waited(p):
    p.serve("a", lambda batch: [len(batch)] * len(batch), batch_size=4, batch_wait=1.0)
    assert [outcome(call) for call in [p.submit() for _ in range(10)]] == [4] * 8 + [2] * 2
    counts = wait_until(lambda: (found := figures(p).requests).requests == 10 and found)
    assert (counts.batch_sizes.sum, sum(counts.batch_sizes.counts)) == (10, 3)
    assert counts.queue_seconds.sum >= 1.5


def returns_the_error(batch):
    return [1 / r.payload["n"] if r.payload["n"] else ZeroDivisionError("no") for r in batch]


def raises_after_changing_inputs(batch):
    for request in batch:
        request.payload["array"] += 1
    return [float(r.payload["array"][0]) / r.payload.pop("n") for r in batch]


def drops_a_result(batch):
    return [1 / r.payload["n"] for r in batch if r.payload["n"]]


def sorts_its_list(batch):
    batch.sort(key=lambda r: -r.payload["n"])
    return returns_the_error(batch)


def gives_what_cannot_be_sent(batch):
    return [1 / r.payload["n"] if r.payload["n"] else object() for r in batch]


async def awaits_and_raises(batch):
    await asyncio.sleep(0)
    return [1 / r.payload["n"] for r in batch]


@pytest.mark.parametrize(
    ("handler", "error"),
    [
        (returns_the_error, "ZeroDivisionError: no"),
        (raises_after_changing_inputs, "ZeroDivisionError"),
        (sorts_its_list, "ZeroDivisionError: no"),
        (drops_a_result, "gave 0 results for a batch of 1"),
        (gives_what_cannot_be_sent, "type object"),
        (awaits_and_raises, "ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("size", [1, MiB // 8])
def test_a_bad_request_fails_alone_in_its_batch(p, handler, error, size):
    p.serve("a", handler, batch_size=8, batch_wait=10)
    submitted = [p.submit({"n": n, "array": np.zeros(size)}) for n in range(-3, 5)]
    outcomes = [outcome(call) for call in submitted]
    assert error in outcomes.pop(3)
    assert outcomes == [1 / n for n in range(-3, 5) if n]


def test_a_batch_streams_in_step_to_a_stage_that_reads_one_request_at_a_time(two):
    def steps(batch):
        for step in range(40):
            yield [bytes(MiB // 4) if step < r.payload else None for r in batch]

    two.serve("a", steps, batch_size=3, batch_wait=10)
    two.serve("b", lambda r: sum(1 for _ in r.chunks), prefetch=0)
    assert [outcome(call) for call in [two.submit(n) for n in (40, 7, 40)]] == [40, 7, 40]


def test_a_batch_waits_for_no_input_that_is_still_coming(p):
    p.serve("a", lambda batch: [r.payload for r in batch], batch_size=2)
    slow = p.submit(chunks=iter((chunks := queue.Queue()).get, None))
    chunks.put("x")
    wait_until(lambda: figures(p).fetching)
    assert outcome(p.submit("whole")) == "whole"
    for chunk in ("y", None):
        chunks.put(chunk)
    assert outcome(slow) == "xy"


class Awaitable:
    def __init__(self, handle):
        self._handle = handle

    async def __call__(self, request):
        return await self._handle(request)


@pytest.mark.parametrize("wrap", [lambda f: f, Awaitable, lambda f: lambda request: f(request)])
def test_async_handlers_run_together_on_one_loop(p, wrap):
    loops, everyone = [], asyncio.Event()

    async def handle(request):
        loops.append(asyncio.get_running_loop())
        if len(loops) == 100:
            everyone.set()
        await everyone.wait()
        return request.payload

    p.serve("a", wrap(handle), concurrency=100)
    assert [outcome(call) for call in [p.submit(n) for n in range(100)]] == [*range(100)]
    assert len(set(loops)) == 1


def test_async_generators_read_and_write_streams_without_holding_each_other_up(two):
    async def double(request):
        async for chunk in request.chunks:
            yield 2 * chunk

    async def total(request):
        return sum(await request.read())

    two.serve("a", double, concurrency=2)
    two.serve("b", total, concurrency=2)
    slow = two.submit(chunks=iter((chunks := queue.Queue()).get, None))
    chunks.put(1)
    wait_until(lambda: figures(two, "b").executing)
    assert outcome(two.submit(chunks=range(100))) == 9900
    chunks.put(None)
    assert outcome(slow) == 2


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_an_async_handler_is_cancelled_with_its_request_and_may_clean_up(p, how):
    events = queue.Queue()

    async def handle(request):
        try:
            yield "begun"
            await asyncio.sleep(request.payload)
        finally:
            await asyncio.sleep(0.3)  # past another look at whether it is wanted
            events.put(request.cancelled)

    p.serve("a", handle)
    results = iter(call := p.submit(1000, timeout=1 if how == "deadline" else 100))
    next(results)
    if how == "cancel":
        call.cancel()
    assert events.get(timeout=20) is True
    assert outcome(p.submit(0)) == "begun"


def test_cancelling_serve_hands_its_requests_back(p):
    async def scenario():
        began = asyncio.Event()

        async def handle(request):
            began.set()
            await asyncio.sleep(1000)

        serving = asyncio.create_task(Stage(handle, wire=p.wire("a")).serve())
        await began.wait()
        assert not serving.done()

    call = p.submit("again")
    asyncio.run(scenario())
    p.serve("a", lambda r: (r.payload, r.attempt))
    assert outcome(call) == ("again", 1)


@pytest.mark.parametrize("prefetch", [0, 1, 3, None])
def test_a_higher_priority_goes_first_at_a_later_stage_too(two, prefetch):
    order, go = [], threading.Event()
    two.serve("a", echo)
    two.serve("b", lambda r: go.wait() and order.append(r.payload), prefetch=prefetch)
    submitted = [two.submit("running")]
    wait_until(lambda: figures(two, "b").executing)
    for n, priority in enumerate([0, -1, 0, 0, 5, 10, 5]):
        submitted.append(two.submit((priority, n), priority=priority))
        wait_until(lambda: figures(two).outbound["b"].backlog == len(submitted))

    def holds_the_highest():
        sightings = (two.wire("a").client.call(Trace(call.id), 5).outbound for call in submitted)
        states = [found[-1].state for found in sightings]
        return prefetch == 0 or states[6] == "claimed"

    wait_until(holds_the_highest)
    go.set()
    for call in submitted:
        call.result()
    assert order[:2] == ["running", (10, 5)]
    assert [priority for priority, _ in order[1:]] == [10, 5, 5, 0, 0, 0, -1]


def test_a_join_whose_slots_wait_for_a_branch_takes_the_request_that_overtook_them_there():
    def streams(request):
        go.wait()
        yield from [bytes(MiB // 4)] * 40

    go = threading.Event()
    with testing.Pipeline("front a b j front", "a c j") as p:
        p.serve("a", lambda r: [To(stage, 1) for stage in "bc"])
        p.serve("b", echo)
        p.serve("c", streams)
        p.serve("j", lambda r: len(r.payload["c"]), join=True, prefetch=1)
        submitted = [p.submit() for _ in range(5)]
        wait_until(lambda: figures(p, "j").fetching >= 2)
        submitted.append(p.submit(priority=5))
        wait_until(lambda: figures(p, "b").requests.requests == 6)
        go.set()
        assert [outcome(call) for call in submitted] == [10 * MiB] * 6


def test_a_handler_that_gives_nothing_by_the_deadline_counts_as_failing(p):
    p.serve("a", lambda r: asyncio.sleep(1000))
    with pytest.raises(stagewire.Timeout):
        p.submit(timeout=1).result()
    counts = wait_until(lambda: (found := figures(p).requests).requests and found)
    assert (counts.errors, counts.cancelled) == (1, 0)


def test_metadata_follows_a_request_through_streams_and_joins_with_each_handlers_changes():
    def marking(name, handle):
        return lambda r: r.metadata.update({name: r.priority}) or handle(r)

    with testing.Pipeline("front split left join front", "split right join") as p:
        p.serve("split", lambda r: [To("left", [1]), To("right", [2])])
        p.serve("left", marking("left", each))
        p.serve("right", marking("right", echo))
        p.serve("join", lambda r: r.metadata, join=True)
        sent = {"tenant": "é", "pair": (1, b"2")}
        assert outcome(p.submit(metadata=sent, priority=3)) == sent | {"left": 3, "right": 3}
        assert outcome(p.submit()) == {"left": 0, "right": 0}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"priority": 0.5}, TypeError, "priority is a whole number"),
        ({"priority": 1 << 40}, ValueError, "priority can be"),
        ({"affinity": ["a"]}, TypeError, "affinity names a session"),
        ({"metadata": "tenant"}, TypeError, "metadata is a dict"),
        ({"metadata": {"a": object()}}, stagewire.UnsupportedValue, "metadata: .* type object"),
        ({"metadata": {"a": bytes(MiB)}}, stagewire.UnsupportedValue, "the rest in the payload"),
    ],
)
def test_a_bad_option_of_submit_is_named(p, options, error, message):
    with pytest.raises(error, match=message):
        p.submit(**options)


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"batch_size": 2.0}, {"batch_wait": 1}, {"hang_timeout": 0}]
)
def test_a_bad_option_of_a_stage_is_named(p, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Stage(echo, wire=p.wire("a"), **options)


def test_a_full_caller_refuses_at_once_and_a_higher_priority_takes_a_waiters_place(p):
    async def scenario():
        caller = stagewire.AsyncCaller(max_requests=1, max_waiting=2, wire=p.wire("front"))

        async def ask(name, priority):
            return (await (await caller.submit(name, priority=priority)).result()).value

        first = await caller.submit("first")
        names = {"low": 0, "displaced": 0, "refused": 0, "high": 1}
        asking = {name: asyncio.create_task(ask(name, names[name])) for name in names}
        for name in ("refused", "displaced"):
            with pytest.raises(Overloaded, match="1 are in progress and 2 wait"):
                await asking.pop(name)
        p.serve("a", lambda r: order.append(r.payload))
        await asyncio.gather(first.result(), *asking.values())
        await caller.close()

    order = []
    asyncio.run(scenario())
    assert order == ["first", "high", "low"]
    counts = wait_until(lambda: (found := figures(p, "front").requests).answered == 3 and found)
    assert counts.refused == 2


def endless(request):
    while request.payload:
        yield bytes(request.payload)


def test_a_dropped_call_runs_to_its_end_unless_it_streams_on(p):
    ran = []
    p.serve("a", lambda r: endless(r) if r.payload else ran.append(1))
    with stagewire.Caller(max_requests=1, wire=p.wire("front")) as caller:
        for payload in (0, 0, 1, 0):
            caller.submit(payload, timeout=None, wait=30)
    assert ran == [1] * 3


def test_unread_results_hold_their_handler_back(p, monkeypatch):
    monkeypatch.setattr(calls, "_MOST_UNREAD", MiB)
    p.serve("a", lambda r: (bytes(100_000) for _ in range(500)))
    call = p.submit()
    wait_until(lambda: figures(p).outbound["front"].used > 3 * MiB)
    assert figures(p, "front").inbound["a"].delivered_bytes < 2 * MiB
    assert len(values(call)) == 500


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"join": True}])
def test_inputs_are_freed_with_no_garbage_collection(options):
    def handle(given):
        (request,) = given if "batch_size" in options else [given]
        arrays.extend(weakref.ref(each.payload) for each in request.inputs.values())

    arrays = []
    gc.disable()
    try:
        with testing.Pipeline("front a b j front", "a j") as p:
            p.serve("a", lambda r: [To(to, np.ones(MiB)) for to in "bj"])
            p.serve("b", lambda r: (chunk for chunk in r.chunks))
            p.serve("j", handle, **options)
            p.submit().result()
            wait_until(lambda: len(arrays) == 2 and all(each() is None for each in arrays))
    finally:
        gc.enable()


def test_each_of_two_stages_on_one_wire_gets_work_and_hears_of_cancellations(p):
    seen = queue.Queue()
    for _ in range(2):
        p.serve("a", lambda r: seen.put(r) or wait_until(lambda: r.cancelled), prefetch=0)
    submitted = [p.submit() for _ in range(2)]
    requests = [seen.get(timeout=20) for _ in submitted]
    for call in submitted:
        call.cancel("bored")
    assert all("bored" in wait_until(lambda r=request: r.reason) for request in requests)


def broken(*_):
    raise KeyError("a bug")


def test_an_unexpected_error_in_a_caller_is_raised_by_its_calls(p, monkeypatch):
    monkeypatch.setattr(receiving.ReplyReceiver, "_accept", broken)
    p.serve("a", echo)
    with pytest.raises(KeyError, match="a bug"):
        p.submit(1).result()


def test_an_unexpected_error_in_a_worker_fails_its_request_and_its_run(p, monkeypatch):
    monkeypatch.setattr(Job, "prepare", broken)
    p.serve("a", echo)
    assert "a bug" in outcome(p.submit(chunks=[1]))
    with pytest.raises(KeyError, match="a bug"):
        p.close()
