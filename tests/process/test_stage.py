"""Callers and workers on real agents."""

import asyncio
import collections
import queue
import signal
import threading

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import RequestFailed, Stage, StreamAborted, To
from tests.process.helpers import KiB, MiB, outbound, program, wait_empty
from tests.process.stages import echo, values


def count_up(request):
    yield from ([number] for number in range(request.payload))


def test_returns_and_yields_chain_and_each_result_has_its_timings(pipeline):
    p, asleep = pipeline("front a b c front"), threading.Event()
    caller = p.caller()

    def double(request):
        asleep.wait(0.05)
        for (number,) in request.chunks:
            yield [2 * number]

    pods = [p.serve("a", count_up), p.serve("b", double), p.serve("c", lambda r: sum(r.payload))]
    value, timings = caller.submit(200, id="mine").result()
    assert value == 2 * sum(range(200))
    assert [timing.stage for timing in timings] == ["a", "b", "c", "front"]
    assert timings[1].computing >= 0.05
    assert all(min(timing[1:]) >= 0 for timing in timings)
    assert values(caller.submit(0)) == []
    wait_empty(p.front, *pods)


def test_results_return_in_order_to_the_replica_that_asked_though_ids_clash(pipeline):
    p = pipeline("front a front")
    callers = p.caller(), p.caller()
    for _ in range(2):
        p.serve("a", count_up, concurrency=3)
    calls = {n: callers[n % 2].submit(n, id="same") for n in range(100, 130)}
    assert all(values(call) == [[i] for i in range(n)] for n, call in calls.items())


def test_a_reader_that_lags_gets_results_batched_or_merged(pipeline):
    p = pipeline("front a front")
    caller, _ = p.caller(max_requests=1), p.serve("a", count_up)
    batched, merged = caller.submit(500), caller.submit(500, merge=True)
    caller.submit(1).result()  # admitted only once both have ended, unread
    assert [len(batch) for batch in batched.batches()] == [500]
    assert values(merged) == [[*range(500)]]


def test_a_cycle_does_not_deadlock_and_admission_is_bounded(pipeline):
    p, go = pipeline("front a front", payloadSize="256Ki", inFlight=2), threading.Event()
    caller, _ = p.caller(max_requests=2), p.serve("a", lambda r: go.wait() and r.payload)
    first = [caller.submit(n) for n in range(2)]
    with pytest.raises(stagewire.Timeout, match="not admitted, as 2 are in progress"):
        caller.submit(2, wait=0)
    go.set()
    unread = [caller.submit(bytes([n]) * 200 * KiB) for n in range(100)]
    assert [call.result().value[0] for call in unread] == [*range(100)]
    assert [call.result().value for call in first] == [0, 1]


@pytest.mark.parametrize("dispatch", ["Pull", "RoundRobin"])
def test_branches_are_named_and_joined_by_request_at_one_replica(pipeline, dispatch):
    p = pipeline("front split left join front", "split right join", dispatch=dispatch)
    caller = p.caller()
    p.serve(
        "split",
        lambda r: None if r.payload is None else [To(s, r.payload) for s in ("left", "right")],
    )
    p.serve("left", lambda r: 1 / r.payload, concurrency=2)
    p.serve("right", count_up)
    for _ in range(2):
        p.serve("join", lambda r: (r.payload["left"], r.inputs["right"].payload), join=True)
    calls = {n: caller.submit(n) for n in range(1, 30)}
    assert all(call.result().value == (1 / n, [*range(n)]) for n, call in calls.items())
    for bad, stage in ((0, "left"), (0.5, "right")):
        with pytest.raises(RequestFailed, match=f"in stage {stage}"):
            caller.submit(bad).result()
    assert values(caller.submit(None)) == []
    wait_empty(*p.rig.pods)


def test_an_exception_fails_its_request_alone_after_its_earlier_results(pipeline):
    p = pipeline("front a b front")

    def first(request):
        yield from range(request.payload)
        if request.id == "bad":
            raise ValueError("no such token \udc80")

    caller = p.caller()
    p.serve("a", first)
    p.serve("b", lambda r: (object() if r.id == "odd" else n for n in r.chunks))
    for count in (0, 3):
        seen = []
        with pytest.raises(
            RequestFailed, match="'bad' failed in stage a: ValueError: no such token"
        ) as caught:
            seen += (result.value for result in caller.submit(count, id="bad"))
        assert (seen, caught.value.stage) == ([*range(count)], "a")
    with pytest.raises(RequestFailed, match=r"in stage b: UnsupportedValue: .* type object"):
        caller.submit(1, id="odd").result()
    assert values(caller.submit(2)) == [0, 1]
    wait_empty(*p.rig.pods)


def test_a_payload_that_a_worker_cannot_decode_is_reported(pipeline):
    p = pipeline("front a front")
    caller = p.caller()
    source = "sys.stderr, sys.modules['numpy'] = sys.stdout, None\nhandle = lambda r: r.payload"
    worker = p.process(p.pod("a"), source)
    p.front.wire.offer("a", "plain", np.zeros(1))
    assert (
        "'plain' failed: UnsupportedValue: the payload holds numpy values; install"
        in worker.stdout.readline()
    )
    with pytest.raises(RequestFailed, match="install numpy"):
        caller.submit(np.zeros(3)).result()
    assert caller.submit(5).result().value == 5
    wait_empty(p.front)


def test_pull_gives_a_busy_replica_only_its_slots_and_depths_reach_the_agent(pipeline):
    p, go = pipeline("front a front"), threading.Event()
    caller = p.caller()
    slow = p.serve("a", lambda r: go.wait() and "slow", concurrency=2, prefetch=1)
    calls = [caller.submit(n) for n in range(40)]
    wait_until(lambda: (f := slow.wire.figures()) and (f.queued, f.executing, f.held) == (1, 2, 3))
    p.serve("a", lambda r: "quick")
    assert [call.result().value for call in calls[3:]] == ["quick"] * 37
    go.set()
    assert [call.result().value for call in calls[:3]] == ["slow"] * 3


def test_round_robin_deals_in_turn_and_passes_on_the_share_of_a_replica_that_goes(edge):
    rig, a, *receivers = edge(receivers=3, dispatch="RoundRobin")
    for number in range(12):
        a.wire.offer("b", str(number), number)
    shares = [[pod.wire.take("a")[1] for _ in range(3)] for pod in receivers]
    assert sorted(shares) == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    wait_empty(*receivers)
    for pod in receivers[1:]:
        rig.remove(pod)
    assert sorted(receivers[0].wire.take("a")[1] for _ in range(3)) == [9, 10, 11]

    a.wire.offer("b", "k", "kept")
    rig.set_edges([{"from": "a", "to": "b", "payloadSize": "4Mi"}])
    rig.wait_connected()
    assert receivers[0].wire.take("a") == ("k", "kept")


DIES = """
    import os
    def handle(request):
        if request.id == "late":
            yield "begun"
            request.wire.get("front", "die")
        list(request.chunks)
        os._exit(1)
"""


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("size", [1, MiB // 4])
def test_the_input_of_a_worker_that_dies_goes_to_another_replica(pipeline, streamed, size):
    p = pipeline("front a front")
    caller, doomed = p.caller(), p.process(p.pod("a"), DIES)
    data = [bytes(size)] * 3
    call = caller.submit(chunks=([each] for each in data)) if streamed else caller.submit(data)
    doomed.wait()
    p.serve("a", lambda r: (r.attempt, r.payload))
    assert call.result().value == (2, data)
    wait_empty(*p.rig.pods)


def test_a_request_that_kills_its_workers_is_tried_a_bounded_number_of_times(pipeline):
    p = pipeline("front a front")
    caller, pod = p.caller(), p.pod("a")
    call = caller.submit(1)
    assert [p.process(pod, DIES, attempts=2).wait() for _ in range(2)] == [1, 1]
    p.process(pod, DIES, attempts=2)
    with pytest.raises(RequestFailed, match="stage a: a worker died on it each of the 2 times"):
        call.result()


def test_after_the_first_output_a_death_aborts_the_call_and_nothing_is_spliced(pipeline):
    p, ran = pipeline("front a b front"), []
    caller = p.caller()
    p.process(p.pod("a"), DIES)
    p.serve("b", lambda r: (chunk for chunk in r.chunks))
    results = iter(caller.submit(1, id="late"))
    assert next(results).value == "begun"
    p.serve("a", ran.append)
    p.front.wire.put("a", "die", None)
    with pytest.raises(StreamAborted, match=r"in stage a: .* edge a -> b: the program .* has died"):
        next(results)
    assert ran == []


def test_a_streamed_input_larger_than_the_budget_is_read_before_any_output(pipeline):
    p = pipeline("front a front", payloadSize="1Mi")
    caller, _ = p.caller(), p.serve("a", lambda r: sum(map(len, r.chunks)), concurrency=3)
    calls = [caller.submit(chunks=(bytes(300 * KiB) for _ in range(40))) for _ in range(6)]
    assert [call.result().value for call in calls] == [40 * 300 * KiB] * 6


def test_the_deadline_and_not_the_ttl_bounds_a_wait_for_a_slow_start(pipeline):
    p = pipeline("front a front", ttl="100ms")
    caller = p.caller()
    patient, streamed, hasty = (
        caller.submit(1),
        caller.submit(chunks=[2]),
        caller.submit(3, timeout=0.2),
    )
    p.front.wire.put("a", "plain", 0)
    wait_until(lambda: outbound(p.front, "a").expired)
    with pytest.raises(stagewire.Timeout, match=r"did not end within 0\.2s"):
        hasty.result()
    seen = []
    p.serve("a", lambda r: seen.append(r.payload) or r.time_left)
    assert all(200 < call.result().value < 300 for call in (patient, streamed))
    assert seen in ([1, [2]], [[2], 1])


@pytest.mark.parametrize("how", ["cancel", "deadline", "break"])
def test_calling_a_request_off_stops_it_in_a_later_stage_and_frees_what_waits(pipeline, how):
    p, events = pipeline("front a b c front"), queue.Queue()

    def endless(request):
        try:
            events.put(f"began {request.id}")
            while True:
                yield bytes(KiB)
        finally:
            events.put(f"stopped {request.id}")

    caller = p.caller()
    p.serve("a", echo)
    p.serve("b", endless, prefetch=0)
    p.serve("c", lambda r: (1 for _ in r.chunks) if how == "break" else sum(1 for _ in r.chunks))
    call = caller.submit(1, id="first", timeout=2 if how == "deadline" else 100)
    assert events.get(timeout=20) == "began first"
    behind = caller.submit(2, id="second")
    wait_until(lambda: outbound(p.rig.pods[1]).backlog)
    behind.cancel()
    wait_until(lambda: not outbound(p.rig.pods[1]).backlog)

    if how == "break":
        next(iter(call))
    else:
        if how == "cancel":
            call.cancel("bored")
        with pytest.raises((stagewire.Timeout, StreamAborted), match=r"bored|within 2s"):
            call.result()
    assert events.get(timeout=20) == "stopped first"
    wait_empty(*p.rig.pods)
    assert events.empty()


def test_sigterm_finishes_what_executes_and_hands_back_the_rest(pipeline):
    p = pipeline("front a front")
    caller, pod = p.caller(), p.pod("a")
    worker = p.process(pod, "handle = lambda r: r.wire.get('front', 'finish')", prefetch=2)
    calls = [caller.submit(0)]
    wait_until(lambda: pod.wire.figures().executing)
    calls += [caller.submit(bytes(MiB)), caller.submit(chunks=[bytes(MiB // 2)])]
    wait_until(lambda: pod.wire.figures().queued == 2)
    worker.send_signal(signal.SIGTERM)
    p.serve("a", lambda r: (r.attempt, len(r.payload)))

    assert [call.result().value for call in calls[1:]] == [(1, MiB), (1, MiB // 2)]
    p.front.wire.put("a", "finish", "the first")
    assert (calls[0].result().value, worker.wait()) == ("the first", 0)


def test_requests_survive_restarts_of_every_agent(pipeline):
    p, runs = pipeline("front a b front"), collections.Counter()
    caller = p.caller()
    p.serve("a", lambda r: runs.update([r.id]) or r.payload)
    p.serve("b", count_up)
    calls = []
    for pod in p.rig.pods * 2:
        calls += [caller.submit(50) for _ in range(20)]
        pod.restart()
    assert all(call.result().value == [*range(50)] for call in calls)
    assert set(runs.values()) == {1}


def test_the_asyncio_caller(pipeline):
    p = pipeline("front a front")
    caller = p.caller(stagewire.AsyncCaller, max_requests=8)
    p.serve("a", lambda r: ([n] for (count,) in r.chunks for n in range(count)))

    async def counts():
        yield [2]
        yield [1]

    async def ask(count):
        return (await (await caller.submit([count])).result()).value

    async def scenario():
        assert await asyncio.gather(*map(ask, range(1, 60))) == [[*range(n)] for n in range(1, 60)]
        assert [r.value async for r in await caller.submit(chunks=counts())] == [[0], [1], [0]]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ask(10**9), 0.2)
        assert (await ask(1), await caller.close()) == ([0], [])

    asyncio.run(scenario())


def test_mistakes_in_setting_up_are_named(pipeline):
    p = pipeline("front a b front", "a c front")
    caller = p.caller()
    pod = p.serve("a", echo)
    p.serve("b", echo)
    with pytest.raises(RequestFailed, match=r"has edges to b, c; name one with To"):
        caller.submit(1).result()
    with pytest.raises(stagewire.UnknownEdge, match=r"receives from \['front'\]"):
        Stage(echo, sources=["b"], wire=pod.wire)
    with pytest.raises(stagewire.UnsupportedValue, match="type object"):
        caller.submit(object())
    assert caller.close() == []


@pytest.mark.parametrize("with_its_pod", [False, True])
def test_a_caller_that_dies_holds_up_no_worker(pipeline, with_its_pod):
    p = pipeline("front a front")
    caller, doomed = p.caller(), p.pod("front")
    worker = p.serve("a", lambda r: (bytes(100 * KiB) for _ in range(r.payload)))
    source = "for _ in stagewire.Caller().submit(10**9, timeout=None): print()"
    with program(doomed, source) as process:
        process.stdout.readline()
    if with_its_pod:
        p.rig.remove(doomed)
    assert len(values(caller.submit(2, timeout=30))) == 2
    wait_empty(worker)


def test_whole_requests_cannot_starve_a_streamed_one_that_is_ahead_of_them(pipeline, background):
    p, chunks = pipeline("front a front"), queue.Queue()
    caller, worker = p.caller(), p.serve("a", lambda r: sum(map(len, r.chunks)))
    streamed = caller.submit(chunks=iter(chunks.get, None), timeout=30)
    chunks.put(b"x")
    wait_until(lambda: worker.wire.figures().executing)
    whole = [background(caller.submit, bytes(2 * MiB - KiB)) for _ in range(4)]
    wait_until(lambda: outbound(p.front, "a").used > 3 * MiB)
    with pytest.raises(stagewire.PoolFull):
        caller.submit(bytes(2 * MiB), wait=0)
    for chunk in (bytes(MiB), None):
        chunks.put(chunk)
    assert streamed.result().value == 1 + MiB
    assert {each.result().result().value for each in whole} == {2 * MiB - KiB}


@pytest.mark.parametrize("passes_on", [lambda r: (c for c in r.chunks), echo])
def test_a_join_of_long_streams_from_one_source_does_not_deadlock(pipeline, passes_on):
    p = pipeline("front s a j front", "s j")
    caller = p.caller()
    p.serve("s", lambda r: (To(to, [bytes(100 * KiB)]) for _ in range(60) for to in "aj"))
    p.serve("a", passes_on)
    p.serve(
        "j", lambda r: [len(each) for each in r.payload.values()], join=True, sources=["s", "a"]
    )
    assert caller.submit(0, timeout=30).result().value == [60, 60]


def test_a_caller_gathers_the_results_and_errors_of_several_return_paths(pipeline):
    p = pipeline("front thinker talker front", "thinker front")
    caller = p.caller(gather=True)
    p.serve("thinker", lambda r: (To(to, n) for n in r.payload for to in ("front", "talker")))
    p.serve("talker", lambda r: (1 / n for n in r.chunks))
    results = sorted((result.stage, result.value) for result in caller.submit([1, 2]))
    assert results == [("talker", 0.5), ("talker", 1), ("thinker", 1), ("thinker", 2)]
    assert values(caller.submit([])) == []
    with pytest.raises(RequestFailed, match="in stage talker: ZeroDivisionError"):
        caller.submit([1, 0]).result()


def test_a_cancellation_passes_a_stage_whose_worker_has_been_replaced(pipeline):
    p, seen = pipeline("front a b c front"), queue.Queue()
    caller, pod = p.caller(), p.pod("a")
    first = p.process(pod, "handle = lambda r: r.payload")
    p.serve("b", lambda r: seen.put(r) or wait_until(lambda: r.cancelled))
    call = caller.submit(1)
    request = seen.get(timeout=20)
    first.terminate()
    first.wait()
    p.serve("a", lambda r: 1 / 0)
    p.serve("c", echo)
    wait_until(lambda: p.rig.pods[-2].wire.figures().inbound["front"].waiting)
    call.cancel("bored")
    assert "bored" in wait_until(lambda: request.reason)
