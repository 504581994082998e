"""Requests whose pods, workers and callers die, hang, fork and get signals."""

import collections
import json
import queue
import signal
import subprocess
import threading

import msgspec
import numpy as np
import psutil
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import RequestFailed, StreamAborted
from stagewire.stage.serving.hangs import EXIT_STATUS
from tests.process.helpers import KiB, outbound, program, wait_empty
from tests.process.shared_rigs import stopped
from tests.process.stages import echo, values

ECHO = "handle = lambda r: r.payload"


def destroy(p, pod, worker):
    worker.kill()
    p.rig.remove(pod)


def test_what_only_a_destroyed_pod_held_is_replayed_as_it_was_submitted_and_nothing_else(pipeline):
    p, runs, go = pipeline("front a b front"), collections.Counter(), threading.Event()
    caller, doomed = p.caller(), p.pod("a")
    worker = p.process(doomed, ECHO)
    p.serve("b", lambda r: runs.update([r.id]) or (go.wait() and r.payload.sum()), prefetch=0)
    buffer, calls = np.zeros(100 * KiB, np.uint8), []
    for n in range(6):
        buffer[0] = n
        calls.append(caller.submit(buffer, timeout=100))
    wait_until(lambda: outbound(doomed).backlog == 6 and not outbound(p.front, "a").backlog)
    wait_until(lambda: p.rig.pods[-1].wire.figures().executing)
    destroy(p, doomed, worker)
    wait_until(lambda: p.front.wire.figures().requests.replays >= 5)
    p.serve("a", echo)
    go.set()
    assert [values(call) for call in calls] == [[n] for n in range(6)]
    assert (set(runs.values()), p.front.wire.figures().requests.replays) == ({1}, 5)
    wait_empty(*p.rig.pods)


def test_a_request_on_a_node_that_falls_silent_is_replayed_though_its_pod_is_listed(pipeline):
    p = pipeline("front a front")
    caller, silent = p.caller(), p.pod("a")
    p.process(silent, "import time; handle = lambda r: time.sleep(1000)")
    call = caller.submit("answered", timeout=100)
    wait_until(lambda: silent.wire.figures().executing)
    p.serve("a", echo)
    with stopped(silent):
        assert values(call) == ["answered"]


STREAMS_AND_WAITS = """
    import time
    def handle(request):
        yield from range(3)
        time.sleep(1000)
"""


def continues(request):
    yield from range(len(request.delivered), 6)


def starts_again(request):
    yield from range(6)


def says_otherwise(request):
    yield from range(1, 7)


def says_less(request):
    yield 0


@pytest.mark.parametrize("path", ["front a front", "front a b front"])
def test_a_stream_is_resumed_only_if_asked_and_never_spliced_from_two_answers(pipeline, path):
    p, handlers = pipeline(path), [continues, starts_again, says_otherwise, says_less]
    caller, doomed = p.caller(), p.pod("a")
    worker = p.process(doomed, STREAMS_AND_WAITS, concurrency=5)
    if "b" in path:
        p.serve("b", lambda r: (chunk for chunk in r.chunks), concurrency=5)
    streams = [iter(caller.submit(n, resume=n < 4, timeout=100)) for n in range(5)]
    assert [[next(each).value for _ in range(3)] for each in streams] == [[0, 1, 2]] * 5
    p.serve("a", lambda r: handlers[r.payload](r))
    destroy(p, doomed, worker)
    assert [values(each) for each in streams[:2]] == [[3, 4, 5]] * 2
    for stream in streams[2:4]:
        with pytest.raises(RequestFailed, match=r"cannot be resumed: .* request\.delivered"):
            next(stream)
    with pytest.raises(StreamAborted, match="submit with resume=True"):
        next(streams[4])


THINKS = """
    import time
    def handle(request):
        yield from [stagewire.To("front", 0), stagewire.To("front", 1), stagewire.To("talker", 0)]
        time.sleep(1000)
"""


@pytest.mark.parametrize("is_careful", [False, True])
def test_an_answer_that_lagged_is_continued_by_its_own_stage_or_fails(pipeline, is_careful):
    def think(request):
        said = len(request.delivered_by("thinker"))
        yield from (stagewire.To("front", n) for n in range(said, 3))
        yield from (stagewire.To("talker", n) for n in range(0 if is_careful else said, 3))

    def talk(request):
        spoken = len(request.delivered_by("talker")) if is_careful else 0
        yield from (n for n in request.chunks if n >= spoken)

    p = pipeline("front thinker talker front", "thinker front")
    caller, doomed = p.caller(), p.pod("thinker")
    worker = p.process(doomed, THINKS)
    p.serve("talker", talk)
    stream = iter(caller.submit(resume=True, timeout=100))
    results = [next(stream) for _ in range(3)]
    p.serve("thinker", think)
    destroy(p, doomed, worker)
    if is_careful:
        pairs = sorted((each.stage, each.value) for each in [*results, *stream])
        assert pairs == [(stage, n) for stage in ("talker", "thinker") for n in range(3)]
    else:
        with pytest.raises(RequestFailed, match="stage talker could have a gap"):
            list(stream)


def test_results_that_outgrow_an_edge_fail_only_a_handler_that_asks_for_them(pipeline):
    def handle(request):
        yield from [bytes(1 << 20)] * (6 - len(request.delivered if request.payload else []))

    p = pipeline("front a front")
    caller, doomed = p.caller(), p.pod("a")
    source = STREAMS_AND_WAITS.replace("range(3)", "[bytes(1 << 20)] * 5")
    worker = p.process(doomed, source, concurrency=2)
    repeats, asks = streams = [iter(caller.submit(n, resume=True, timeout=100)) for n in range(2)]
    assert [len(next(each).value) for each in streams * 5] == [1 << 20] * 10
    p.serve("a", handle)
    destroy(p, doomed, worker)
    assert len(values(repeats)) == 1
    with pytest.raises(RequestFailed, match="more than half the budget of edge front -> a"):
        next(asks)


def test_an_idle_worker_has_no_timer_that_a_suspension_could_set_off(pipeline):
    p = pipeline("front a front")
    caller = p.caller()
    worker = p.process(p.pod("a"), "import os; handle = lambda r: os.listdir('/proc/self/task')")
    busy = caller.submit().result().value
    wait_until(lambda: psutil.Process(worker.pid).num_threads() < len(busy), "its thread to end")


def test_a_streamed_input_is_replayed_while_its_source_waits(pipeline):
    p, chunks, seen = pipeline("front a b front"), queue.Queue(), queue.Queue()
    caller, doomed = p.caller(), p.pod("a")
    worker = p.process(doomed, "handle = lambda r: (chunk for chunk in r.chunks)")

    def hides_failures(request):
        try:
            for chunk in request.chunks:
                seen.put(chunk)
                got.setdefault(request.attempt, []).append(chunk)
        except stagewire.StagewireError:
            pass
        return got[request.attempt]

    got = {}
    p.serve("b", hides_failures)
    call = caller.submit(chunks=iter(chunks.get, None), timeout=100)
    chunks.put(1)
    assert seen.get(timeout=20) == 1
    p.serve("a", lambda r: (chunk for chunk in r.chunks))
    destroy(p, doomed, worker)
    assert seen.get(timeout=20) == 1
    for chunk in (2, None):
        chunks.put(chunk)
    assert values(call) == [[1, 2]]


def test_a_resumed_request_is_refused_by_another_revision(pipeline):
    p = pipeline("front a front")
    caller, doomed = p.caller(), p.pod("a")
    worker = p.process(doomed, STREAMS_AND_WAITS)
    stream = iter(caller.submit(resume=True, timeout=100))
    assert [next(stream).value for _ in range(3)] == [0, 1, 2]
    p.rig.reroute = lambda routes: msgspec.structs.replace(routes, revision="new")
    destroy(p, doomed, worker)
    p.serve("a", continues)
    with pytest.raises(RequestFailed, match="the revision that began its answer has been replaced"):
        next(stream)


def test_only_a_request_that_a_lost_pod_had_begun_has_used_an_attempt(pipeline):
    p = pipeline("front a front")
    caller, doomed = p.caller(), p.pod("a")
    worker = p.process(doomed, "import time; handle = lambda r: time.sleep(1000)", attempts=1)
    begun, prefetched = caller.submit(1), caller.submit(2)
    wait_until(lambda: (found := doomed.wire.figures()).queued and found.executing)
    destroy(p, doomed, worker)
    p.serve("a", echo, attempts=1)
    assert values(prefetched) == [2]
    with pytest.raises(RequestFailed, match="a worker died on it"):
        begun.result()


def test_attempts_are_counted_through_a_restart_of_the_senders_agent(pipeline):
    p = pipeline("front a front")
    caller, pod = p.caller(), p.pod("a")
    call, dies = caller.submit(), "import os; handle = lambda r: os._exit(r.attempt)"
    assert [p.process(pod, dies).wait() for _ in range(2)] == [1, 2]
    wait_until(lambda: not outbound(p.front, "a").claimed)
    p.front.restart()
    p.serve("a", lambda r: r.attempt)
    assert values(call) == [3]


POISONED = """
    import os, time
    def handle(given):
        time.sleep(0.2)
        for request in given if isinstance(given, list) else [given]:
            request.payload or os._exit(1)
        time.sleep(0.2)
        return [1] * len(given) if isinstance(given, list) else 1
"""


@pytest.mark.parametrize("options", [{"concurrency": 4}, {"batch_size": 4, "batch_wait": 0.1}])
def test_requests_that_kill_their_workers_take_no_other_with_them(pipeline, background, options):
    p = pipeline("front a front")
    caller, pod = p.caller(), p.pod("a")
    calls = [caller.submit(payload) for payload in (1, 0, 1, 1, 1, 0, 1)]
    outcomes = [background(call.result) for call in calls]
    while not all(each.done() for each in outcomes):
        worker = p.process(pod, POISONED, **options)
        wait_until(lambda w=worker: w.poll() or all(each.done() for each in outcomes))
    assert [each.exception() is None for each in outcomes] == [1, 0, 1, 1, 1, 0, 1]


def test_a_stages_clock_does_not_decide_a_deadline(pipeline):
    p = pipeline("front a front")
    caller = p.caller()
    skewed = "import time; real = time.time; time.time = lambda: real() + 1000\n"
    p.process(p.pod("a"), skewed + "handle = lambda r: r.time_left")
    value, timings = caller.submit(timeout=60).result()
    assert (30 < value < 61, max(max(each[1:]) for each in timings) < 30) == (True, True)


def test_a_frozen_caller_does_not_hold_up_the_others(pipeline):
    p = pipeline("front a front")
    caller, frozen = p.caller(), p.pod("front")
    p.serve("a", lambda r: (bytes(100 * KiB) for _ in range(r.payload)))
    with program(frozen, "for _ in stagewire.Caller().submit(10**6): print()") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        with stopped(frozen):
            assert len(values(caller.submit(2, timeout=40))) == 2


def test_a_streamed_input_outlasts_the_absence_of_its_workers_agent(pipeline):
    p, chunks, reading = pipeline("front a front"), queue.Queue(), threading.Event()
    caller = p.caller()
    pod = p.serve("a", lambda r: reading.set() or sum(r.chunks))
    call = caller.submit(chunks=iter(chunks.get, None))
    chunks.put(1)
    assert reading.wait(20)
    pod.kill()
    with pytest.raises(stagewire.AgentUnavailable):  # for longer than one of the handler's polls
        stagewire.connect(socket=pod.socket, timeout=2.5)
    pod.start()
    for chunk in (2, None):
        chunks.put(chunk)
    assert values(call) == [3]


@pytest.mark.parametrize("hang", ["time.sleep(1000)", "re.match('(a+)+b', 'a' * 99)"])
def test_a_hung_handler_ends_its_process_and_its_request_goes_to_another(pipeline, hang):
    p = pipeline("front a front")
    caller, pod = p.caller(), p.pod("a")
    worker = p.process(pod, f"import re, time; handle = lambda r: {hang}", hang_timeout=0.5)
    call = caller.submit(1)
    assert worker.wait(30) == (EXIT_STATUS if "sleep" in hang else 1)
    p.serve("a", lambda r: r.attempt)
    assert values(call) == [2]
    if "sleep" in hang:
        assert wait_until(lambda: p.rig.reports[pod.uid].handler_fault).is_hung


FORKS = """
    import multiprocessing, os, signal, time
    from concurrent.futures import ProcessPoolExecutor
    def handle(request):
        if request.id == "pool":
            with multiprocessing.Pool(2) as pool:  # which ends by sending them SIGTERM
                pool.map_async(time.sleep, [1000])
                return pool.map(abs, [-1])
        if request.id == "executor":
            with ProcessPoolExecutor(1) as pool:
                return [pool.submit(abs, -1).result()]
        if request.id == "terminate":
            (child := multiprocessing.Process(target=time.sleep, args=[1000])).start()
            child.terminate()
            child.join()
            return child.exitcode
        if request.id == "signal":
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            return bytes(1 << 20)
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return sys.exit(7) if request.id == "exit" else "the child's"
"""


def test_a_handler_may_fork_use_process_pools_and_get_signals(pipeline):
    p = pipeline("front a front")
    caller, worker = p.caller(), p.process(p.pod("a"), FORKS)
    expected = {"pool": [1], "executor": [1], "terminate": -15, "exit": 7, "return": 0}
    for name, value in [*expected.items(), ("signal", bytes(1 << 20))] * 2:
        assert values(caller.submit(id=name, timeout=30)) == [value]
    worker.terminate()
    assert worker.wait(20) in (0, -signal.SIGALRM)  # Python's exit restores that signal's default


def test_a_second_ctrl_c_ends_a_handler(pipeline):
    p = pipeline("front a front")
    caller, pod = p.caller(), p.pod("a")
    worker = p.process(pod, "import time; handle = lambda r: time.sleep(1000)")
    call = caller.submit(1)
    wait_until(lambda: pod.wire.figures().executing)
    worker.send_signal(signal.SIGINT)
    wait_until(lambda: not pod.wire.figures().inbound["front"].waiting)
    assert worker.poll() is None
    worker.send_signal(signal.SIGINT)
    assert worker.wait(20) == -signal.SIGINT
    p.serve("a", echo)
    assert values(call) == [1]


INTERRUPTED = """
    import random, signal
    class Interrupt(BaseException): pass
    def interrupt(*_):
        if is_armed:
            raise Interrupt
    signal.signal(signal.SIGALRM, interrupt)
    caller, is_armed = stagewire.Caller(max_requests=4, wire=wire), False
    for _ in range(1500):
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-3))
            caller.submit(bytes(random.choice([1, 100_000])), timeout=5, wait=20).result()
            is_armed = False
        except Interrupt:
            is_armed = False
    calls = [caller.submit(1, wait=20) for _ in range(4)]
    print([call.result().value for call in calls], caller.close(20))
"""


def test_a_caller_that_is_interrupted_at_any_point_loses_no_place(pipeline):
    p = pipeline("front a front")
    p.serve("a", echo)
    with program(p.pod("front"), INTERRUPTED) as process:
        assert process.communicate(timeout=100)[0] == "[1, 1, 1, 1] []\n"


@pytest.mark.parametrize("prefetch", [0, None])
def test_sessions_keep_their_replica_while_it_has_room_and_few_move(pipeline, prefetch):
    p, go = pipeline("front a front"), threading.Event()
    caller = p.caller()

    def add_replica(name):
        pod = p.serve("a", lambda r: (r.payload and go.wait() and name) or name, prefetch=prefetch)
        wait_until(lambda: pod.wire.figures().inbound["front"].waiting)

    def homes():
        return [caller.submit(affinity=f"user-{n}").result().value for n in range(90)]

    for name in "xyz":
        add_replica(name)
    before = wait_until(lambda: (found := homes()) == homes() and len(set(found)) == 3 and found)
    add_replica("new")
    after = wait_until(lambda: "new" in (found := homes()) and found == homes() and found)
    moved = [new for old, new in zip(before, after, strict=True) if new != old]
    assert (set(moved), len(moved) < 45) == ({"new"}, True)

    busy = caller.submit("wait", affinity="user-0")
    assert caller.submit(affinity="user-0", timeout=20).result().value != after[0]
    go.set()
    assert values(busy) == [after[0]]


TRACED = """
    import json
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export
    def line(span):
        ids = span.context.trace_id, span.context.span_id, span.parent and span.parent.span_id
        return json.dumps([span.name, *ids, span.status.is_ok]) + "\\n"
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter(formatter=line)))
    tracer = trace.get_tracer("mine")
    async def handle(request):
        with tracer.start_as_current_span("inner"):
            pass
        return 1 / request.payload
"""
TRACED_CALL = """
    with tracer.start_as_current_span("outer"), stagewire.Caller() as caller:
        try:
            caller.submit(0).result()
        except stagewire.RequestFailed:
            pass
"""


def test_one_trace_joins_the_callers_own_span_to_those_of_its_handlers(pipeline):
    p = pipeline("front plain a front")
    p.process(p.pod("plain"), ECHO)
    worker = p.process(p.pod("a"), TRACED)
    with program(p.pod("front"), TRACED + TRACED_CALL, stderr=subprocess.DEVNULL) as front:
        lines = [each.stdout.readline() for each in (front, front, worker, worker)]
    spans = {name: rest for name, *rest in map(json.loads, lines)}
    chain = [spans[name] for name in ("outer", "call plain", "a", "inner")]
    assert len({trace for trace, *_ in chain}) == 1
    assert [parent for _, _, parent, _ in chain] == [None, *(id_ for _, id_, *_ in chain[:-1])]
    assert [is_ok for *_, is_ok in chain] == [True, False, False, True]
