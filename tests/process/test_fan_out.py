"""Requests for all of a stage's replicas or for several stages, and joins with a quorum."""

import collections
import contextlib
import queue
import threading
import time

import numpy as np
import pytest

import stagewire
from dev.rig import wait_until
from stagewire import RequestFailed, To, UnknownEdge, testing
from tests.process.helpers import KiB, outbound
from tests.process.shared_rigs import stopped, wait_freed
from tests.process.stages import echo, values

SHARDED = "front shard merge front"
TWO_WAYS = "front dense merge front", "front sparse merge"


@pytest.fixture
def local():
    """Makes a pipeline whose agents are in this process."""
    with contextlib.ExitStack() as stack:
        yield lambda *paths, **replicas: stack.enter_context(
            testing.Pipeline(*paths, replicas=replicas)
        )


def ask_all(query):
    return To("shard", query, all_replicas=True)


def report(request):
    return request.payload, request.missing


def answering(name):
    return lambda request: f"{name} {request.payload}"


class Slow:
    """A handler that answers only when it is released, and notes when it is cancelled."""

    def __init__(self, result="slow"):
        self.began, self.released = threading.Event(), threading.Event()
        self.cancelled, self._result = queue.SimpleQueue(), result

    def __call__(self, request):
        self.began.set()
        wait_until(lambda: request.cancelled or self.released.is_set())
        if request.cancelled:
            self.cancelled.put(request.reason)
        return self._result


def raising(request):
    raise RequestFailed("no index", details={"shard": 1})


def serve_shards(p, *handlers):
    for number, handler in enumerate(handlers):
        if handler:
            p.serve("shard", handler, replica=number)


# All replicas


@pytest.mark.parametrize("merges", [1, 3])
@pytest.mark.parametrize("options", [{}, {"quorum": 1, "join_timeout": 60}])
def test_each_replica_gets_it_once_and_one_replica_of_the_join_has_the_list(local, merges, options):
    p = local("front embed shard merge front", shard=4, merge=merges, embed=2)
    runs = collections.Counter()
    p.serve("embed", lambda request: ask_all(request.payload))
    serve_shards(p, *map(answering, range(4)))
    p.serve("merge", lambda r: runs.update([r.id]) or report(r), join=True, **options)
    calls = [p.submit(n) for n in range(100)]
    for n, call in enumerate(calls):
        result = call.result()
        assert result.value == ({"shard": [f"{shard} {n}" for shard in range(4)]}, [])
        assert result.missing == []
    assert set(runs.values()) == {1}


def test_copies_may_stream_give_nothing_pass_other_stages_and_meet_a_plain_source(local):
    p = local("front shard score merge front", "front sparse merge", shard=3, score=2)
    serve_shards(p, lambda r: (yield from "ab"), lambda r: None, lambda r: "c")
    p.serve("score", lambda request: request.payload.upper())
    p.serve("sparse", echo)
    p.serve("merge", lambda r: (r.payload, r.inputs["score"][2].payload), join=True)
    both = p.submit([ask_all(1), To("sparse", 2)]).result().value
    assert both == ({"score": ["AB", None, "C"], "sparse": 2}, "C")
    assert p.submit(ask_all(1)).result().value[0] == {"score": ["AB", None, "C"], "sparse": None}


def test_copies_that_take_different_edges_are_each_heard_of(local):
    p = local("front shard a merge front", "shard b merge", "shard front", shard=3)
    serve_shards(p, lambda r: To("a", 0), lambda r: To("b", 1), lambda r: To("front", [2]))
    p.serve("a", echo), p.serve("b", echo)
    p.serve("merge", lambda request: [request.payload], join=True)
    joined = {"a": [0, None, None], "b": [None, 1, None]}
    assert sorted(p.submit(ask_all(0)).result().value, key=str) == [2, joined]


def test_with_no_join_the_caller_gets_each_replicas_answer(local):
    p = local("front shard front", shard=3)
    serve_shards(p, *map(answering, range(3)))
    assert sorted(values(p.submit(ask_all("q")))) == ["0 q", "1 q", "2 q"]


def test_answers_of_replicas_that_cannot_be_merged_call_for_a_join(local):
    p = local("front shard front", shard=2)
    serve_shards(p, lambda request: [1], lambda request: {"a": 1})
    with pytest.raises(stagewire.UnsupportedValue, match=r"answers of shard, .*join=True"):
        p.submit(ask_all("q")).result()


def test_chunks_for_all_replicas_arrive_as_chunks(local):
    async def embed(request):
        for word in request.payload:
            yield ask_all(word)

    p = local("front embed shard merge front", shard=2)
    p.serve("embed", embed)
    serve_shards(p, lambda request: list(request.chunks), echo)
    p.serve("merge", echo, join=True)
    assert p.submit(["a", "b"]).result().value == {"shard": [["a", "b"], "ab"]}


def test_a_loop_asks_all_replicas_on_each_lap(local):
    def agent(request):
        laps = request.payload
        return To("front", laps) if len(laps) == 3 else ask_all(laps)

    p = local("front agent shard merge agent front", shard=3)
    p.serve("agent", agent)
    serve_shards(p, echo, None, echo)
    p.serve("merge", lambda r: [*r.payload["shard"][0], r.missing], join=True, quorum=2)
    result = p.submit([]).result()
    assert (result.value, result.missing) == ([[("shard", 1)]] * 3, [("shard", 1)])


def test_plain_offers_of_one_key_are_copied_and_gathered_apart(local):
    p = local("source embed shard merge sink", shard=3)
    p.serve("embed", lambda request: ask_all(request.payload))
    p.serve("shard", echo)
    p.serve("merge", lambda request: request.payload["shard"], join=True)
    for n in range(5):
        p.wire("source").offer("embed", "key", n)
    assert sorted(p.wire("sink").take("merge")[1] for _ in range(5)) == [[n] * 3 for n in range(5)]


def test_what_no_join_could_gather_is_refused(local):
    p = local("front shard inner front", shard=2)
    p.serve("shard", lambda r: To("inner", 1, all_replicas=True)), p.serve("inner", echo)
    with pytest.raises(RequestFailed, match=r"gather the copies with Stage\(join=True\) first"):
        p.submit(ask_all(0)).result()
    with pytest.raises(ValueError, match="leave out `to`"):
        p.submit(ask_all(0), to="shard")
    with pytest.raises(ValueError, match="goes to a stage once"):
        p.submit(0, to=["shard", "shard"])
    for to in ["shard", "shrad"], []:
        with pytest.raises(UnknownEdge, match=r"sends to \['shard'\]"):
            p.submit(0, to=to)
    for options in {"quorum": 2}, {"join": True, "quorum": 0}, {"join": True, "join_timeout": -1}:
        with pytest.raises(ValueError, match=r"quorum|join_timeout"):
            p.serve("inner", echo, **options)


# Several stages


def test_a_caller_sends_a_value_or_chunks_to_several_stages(local):
    p = local(*TWO_WAYS)
    p.serve("dense", answering("d")), p.serve("sparse", answering("s"))
    p.serve("merge", echo, join=True)
    for given in {"payload": "ab"}, {"chunks": iter("ab")}:
        call = p.submit(**given, to=["dense", "sparse"])
        assert call.result().value == {"dense": "d ab", "sparse": "s ab"}
    assert p.submit("q", to=["sparse"]).result().value == {"dense": None, "sparse": "s q"}


# Quorums


@pytest.mark.parametrize("slow", ["dense", "sparse"])
def test_a_join_goes_on_without_a_slow_source_which_is_cancelled(local, slow):
    p, handler = local(*TWO_WAYS, merge=2), Slow()
    quick = lambda request: handler.began.wait() and "quick"  # noqa: E731
    for stage in "dense", "sparse":
        p.serve(stage, handler if stage == slow else quick)
    p.serve("merge", report, join=True, join_timeout=0.05)
    value, _ = result = p.submit("q", to=["dense", "sparse"]).result()
    assert value == ({"dense": "quick", "sparse": "quick", slow: None}, [(slow, None)])
    assert result.missing == [(slow, None)]
    assert "quorum" in handler.cancelled.get(timeout=30)


def test_late_work_is_cancelled_wherever_it_is_and_other_branches_go_on(local):
    p = local("front a1 a2 merge rank front", "front b merge", "front log", "front other front")
    late, other, logged = Slow(), Slow(["other"]), Slow(None)
    p.serve("a1", late), p.serve("a2", echo), p.serve("other", other), p.serve("log", logged)
    p.serve("b", lambda request: late.began.wait() and "b")
    p.serve("merge", echo, join=True, quorum=1)
    p.serve("rank", lambda request: [request.missing])
    call = p.submit("q", to=["a1", "b", "log", "other"])
    late.cancelled.get(timeout=30)
    other.released.set(), logged.released.set()
    assert sorted(call.result().value, key=str) == [[("a2", None)], "other"]
    assert other.cancelled.empty()
    assert logged.cancelled.empty()


def test_a_late_source_that_also_answers_the_caller_does_not_hold_the_call(local):
    def dense(request):
        yield To("front", {"draft": 1})
        yield To("merge", slow(request))

    p, slow = local(*TWO_WAYS, "dense front"), Slow()
    p.serve("dense", dense)
    p.serve("sparse", lambda request: slow.began.wait() and "s")
    p.serve("merge", echo, join=True, quorum=1)
    result = p.submit("q", to=["dense", "sparse"]).result()
    assert (result.value["sparse"], result.missing) == ("s", [("dense", None)])


def test_a_late_source_is_cancelled_though_it_has_another_way_to_the_caller(local):
    p, slow = local(SHARDED, "shard speech front", shard=2), Slow()
    serve_shards(p, lambda request: slow.began.wait() and To("merge", "quick"), slow)
    p.serve("speech", echo), p.serve("merge", echo, join=True, quorum=1)
    assert p.submit(ask_all(0)).result().value == {"shard": ["quick", None]}
    slow.cancelled.get(timeout=30)


def test_a_branch_that_parted_before_the_late_source_runs_on_and_the_call_ends(local):
    paths = "front split dense merge front", "front sparse merge", "split speech front"
    p, slow = local(*paths), Slow()
    p.serve("split", lambda request: [To("dense", 1), To("speech", "audio")])
    p.serve("dense", slow), p.serve("speech", slow), p.serve("sparse", echo)
    p.serve("merge", echo, join=True, quorum=1)
    results = iter(p.submit("q", to=["split", "sparse"]))
    assert next(results).value == {"dense": None, "sparse": "q"}
    slow.released.set()
    assert values(results) == ["slow"]


@pytest.mark.parametrize("options", [{"quorum": 1}, {}])
def test_a_source_of_two_joins_is_cancelled_once_neither_waits_for_it(local, options):
    both = [To("merge", 1), To("count", 1)]
    p, slow = local(SHARDED, "shard count front", shard=2), Slow(both)
    serve_shards(p, lambda request: slow.began.wait() and both, slow)
    p.serve("merge", lambda request: {"merged": request.payload["shard"]}, join=True, quorum=1)
    p.serve("count", lambda request: {"counted": request.payload["shard"]}, join=True, **options)
    for stage in "merge", "count":
        wait_until(lambda s=stage: len(p.wire(s).client.events.topology.roles.joins) == 2)
    results = iter(p.submit(ask_all(0)))
    if options:
        assert sorted(values(results), key=str) == [{"counted": [1, None]}, {"merged": [1, None]}]
        slow.cancelled.get(timeout=30)
    else:
        assert next(results).value == {"merged": [1, None]}
        slow.released.set()
        assert values(results) == [{"counted": [1, 1]}]


@pytest.mark.parametrize(
    "paths",
    [
        ["front split dense merge front", "split speech front"],
        ["front split dense merge front", "dense count front"],
    ],
)
def test_a_source_that_raises_is_missing_though_its_branch_is_not_cancelled(local, paths):
    p = local(*paths, "front sparse merge")
    p.serve("split", lambda request: To("dense", 1)), p.serve("sparse", echo)
    p.serve("dense", lambda request: request.progress("last") or raising(request))
    p.serve(paths[1].split()[1], echo, join=True)
    p.serve("merge", echo, join=True, join_timeout=60)
    wait_until(lambda: len(p.wire("dense").client.events.topology.roles.joins) == 3)
    for _ in range(10):
        seen = []
        result = p.submit("q", to=["split", "sparse"], on_progress=seen.append).result()
        assert (result.value["sparse"], result.missing, seen) == ("q", [("dense", None)], ["last"])


@pytest.mark.parametrize("quorum", [2, 3])
def test_a_quorum_need_not_wait_for_a_source_that_comes_after_it(local, quorum):
    p = local(*TWO_WAYS, "merge critic merge")
    for stage in "dense", "sparse", "critic":
        p.serve(stage, echo)
    p.serve("merge", lambda r: To("front", r.missing), join=True, quorum=quorum)
    wait_until(lambda: p.wire("merge").client.events.topology.roles.quorums)
    for call in (p.submit("q", to=["dense", "sparse"]) for _ in range(10)):
        if quorum == 2:
            assert call.result().value == [("critic", None)]
        else:
            with pytest.raises(RequestFailed, match="critic, which gets the request only from"):
                call.result()


def test_copies_that_are_made_behind_another_stage_count_toward_the_quorum(local):
    p = local("front embed shard score merge front", "front sparse merge", shard=3)
    slow = Slow(ask_all(0))
    p.serve("embed", slow), p.serve("shard", echo), p.serve("score", echo)
    p.serve("sparse", lambda request: (echo if request.payload else raising)(request))
    p.serve("merge", report, join=True, quorum=2, join_timeout=60)
    wait_until(lambda: p.wire("sparse").client.events.topology.roles.quorums)
    call = p.submit(0, to=["embed", "sparse"])
    wait_until(lambda: p.wire("merge").figures().fetching)
    slow.released.set()
    assert call.result().value == ({"score": [0] * 3, "sparse": None}, [("sparse", None)])


def test_replicas_are_named_as_missing_when_none_of_their_copies_has_been_made(local):
    p = local("front embed shard score merge front", "front sparse merge", shard=2)
    p.serve("embed", lambda r: Slow()(r) if r.payload else ask_all(0))
    p.serve("shard", echo), p.serve("score", echo), p.serve("sparse", echo)
    p.serve("merge", echo, join=True, quorum=1)
    p.submit(0, to="embed").result()
    wait_until(lambda: p.wire("merge").client.events.topology.roles.all_replicas)
    assert p.submit(1, to=["embed", "sparse"]).result().missing == [("score", 0), ("score", 1)]


def test_a_join_that_would_wait_for_its_own_output_says_so(local):
    p = local("front coord shard coord front", shard=2)
    p.serve("shard", echo), p.serve("coord", lambda request: ask_all(0), join=True)
    with pytest.raises(RequestFailed, match="shard, which gets the request only from coord"):
        p.submit(0).result()


def test_a_stream_that_stalls_counts_as_missing_and_a_generator_can_feed_the_sources(local):
    def split(request):
        for n in range(3):
            yield [To("dense", n), To("sparse", n)]

    def stalls(request):
        yield "begun"
        slow(request)

    p, slow = local("front split dense merge front", "split sparse merge"), Slow()
    p.serve("split", split), p.serve("dense", stalls)
    p.serve("sparse", lambda request: slow.began.wait() and request.payload)
    p.serve("merge", report, join=True, join_timeout=0.05)
    assert p.submit().result().value == ({"dense": None, "sparse": [0, 1, 2]}, [("dense", None)])
    slow.cancelled.get(timeout=30)


def test_with_no_quorum_at_its_timeout_a_join_waits_for_one(local):
    p, second, third = local(SHARDED, shard=3), Slow(), Slow()
    serve_shards(p, echo, second, third)
    p.serve("merge", report, join=True, quorum=2, join_timeout=0.01)
    with pytest.raises(stagewire.Timeout, match=r"in stage shard \(replica") as caught:
        p.submit(ask_all(0), timeout=0.5).result()
    assert caught.value.stage == "shard"
    call = p.submit(ask_all(0))
    second.released.set()
    assert call.result().value == ({"shard": [0, "slow", None]}, [("shard", 2)])


@pytest.mark.parametrize("paths", [[SHARDED], [SHARDED, "shard front"]])
def test_a_source_that_raises_is_missing_until_the_quorum_cannot_be_reached(local, paths):
    p, never = local(*paths, shard=3), Slow()
    serve_shards(
        p,
        lambda request: (raising if request.payload == "two" else echo)(request),
        raising,
        lambda request: (never if request.payload == "two" else echo)(request),
    )
    p.serve("merge", report, join=True, quorum=2, join_timeout=60)
    wait_until(lambda: p.wire("shard", 1).client.events.topology.roles.quorums)
    assert p.submit(ask_all("one")).result().missing == [("shard", 1)]
    with pytest.raises(RequestFailed, match="no index; so merge cannot reach its quorum") as caught:
        p.submit(ask_all("two")).result()
    assert (caught.value.stage, caught.value.details) == ("shard", {"shard": 1})


def test_requests_wait_out_their_join_timeouts_side_by_side(local):
    p, slow = local(SHARDED, shard=2), Slow()
    serve_shards(p, echo, slow)
    p.serve("merge", echo, join=True, join_timeout=60, prefetch=0)
    calls = [p.submit(ask_all(n)) for n in range(40)]
    wait_until(lambda: p.wire("merge").figures().fetching == 40)
    slow.released.set()
    assert [values(call) for call in calls] == [[{"shard": [n, "slow"]}] for n in range(40)]


def test_busy_replicas_of_a_join_with_a_quorum_do_not_both_run_a_request(local):
    def merge(request):
        runs.update([request.id])
        time.sleep(0.01)

    p, runs = local(SHARDED, shard=3, merge=3), collections.Counter()
    p.serve("shard", echo)
    p.serve("merge", merge, join=True, quorum=1)
    calls = [p.submit(ask_all(n)) for n in range(200)]
    for call in calls:
        call.result()
    # A few may, while the senders learn of the workers, or if this machine stalls.
    assert sum(runs[call.id] > 1 for call in calls) <= 10


def test_inputs_leave_a_replica_of_the_join_that_is_stuck(local):
    p, stuck = local(SHARDED, shard=2, merge=2), Slow()
    p.serve("shard", echo)
    p.serve("merge", stuck, replica=0, join=True, join_timeout=60, prefetch=0)
    held = p.submit(ask_all(0))
    stuck.began.wait()
    p.serve("merge", echo, replica=1, join=True, join_timeout=60)
    for n, call in enumerate([p.submit(ask_all(n)) for n in range(20)]):
        assert call.result().value == {"shard": [n, n]}
    held.cancel()


def test_an_empty_answer_still_says_who_was_missing(local):
    p = local(SHARDED, shard=2)
    serve_shards(p, lambda request: None)
    p.serve("merge", echo, join=True, quorum=1)
    result = p.submit(ask_all(0)).result()
    assert (result.value, result.missing) == (None, [("shard", 1)])


# With real agents, whose pods come and go


def test_a_large_value_is_stored_once_and_each_copy_keeps_its_replica_over_a_restart(pipeline):
    p = pipeline(SHARDED, inFlight=1)
    caller, shards = p.caller(), [p.pod("shard") for _ in range(3)]
    value = np.arange(1500 * KiB, dtype=np.uint8)
    call = caller.submit(ask_all(value))
    held = outbound(p.front, "shard")
    assert (held.backlog, held.used // value.nbytes) == (3, 1)
    p.front.restart()
    p.serve("merge", lambda request: request.payload["shard"], join=True)
    for number, pod in reversed(list(enumerate(shards))):
        p.process(pod, f"handle = lambda r: ({number}, int(r.payload.sum()))")
    assert call.result().value == [(number, value.sum()) for number in range(3)]
    wait_freed(*p.rig.pods)


def test_answers_name_the_desired_replicas_that_are_frozen_or_gone(pipeline):
    p = pipeline(SHARDED)
    caller, shards = p.caller(), [p.serve("shard", answering(n)) for n in range(3)]
    p.serve("merge", lambda r: r.payload["shard"], join=True, quorum=2, join_timeout=0.5)

    def ask():
        result = caller.submit(ask_all("q")).result()
        return result.value, result.missing

    assert ask() == (["0 q", "1 q", "2 q"], [])
    with stopped(shards[0]):
        assert ask() == ([None, "1 q", "2 q"], [("shard", 0)])
    p.stop(shards[2])
    assert ask() == (["0 q", "1 q", None], [("shard", 2)])
    wait_until(lambda: not outbound(p.front, "shard").backlog)
    p.serve("shard", answering(3))
    wait_until(lambda: ask() == (["0 q", "1 q", None, "3 q"], [("shard", 2)]))


def test_a_join_that_needs_all_gets_the_answer_of_a_replicas_successor(pipeline):
    p = pipeline(SHARDED)
    caller, _, doomed = p.caller(), p.serve("shard", answering(0)), p.pod("shard")
    worker = p.process(doomed, "import time; handle = lambda r: time.sleep(1000)")
    p.serve("merge", lambda request: request.payload["shard"], join=True)
    call = caller.submit(ask_all("q"))
    wait_until(lambda: doomed.wire.figures().executing)
    worker.kill()
    p.rig.remove(doomed)
    p.process(p.rig.add("shard", like=doomed), "handle = lambda r: 'successor'")
    assert call.result().value == ["0 q", "successor"]


def test_deaths_of_a_joins_workers_are_counted_whichever_copy_comes_first(pipeline):
    p = pipeline(SHARDED)
    caller, pod = p.caller(), p.pod("merge")
    for _ in range(4):
        p.serve("shard", echo)
    call, dies = caller.submit(ask_all(0)), "import os; handle = lambda r: os._exit(r.attempt)"
    assert [p.process(pod, dies, join=True).wait() for _ in range(3)] == [1, 2, 3]
    p.serve("merge", echo, join=True)
    with pytest.raises(RequestFailed) as caught:
        call.result()
    assert caught.value.type == "WorkerDied"


def test_a_copy_for_a_replica_that_is_scaled_away_has_its_request_replayed(pipeline):
    p = pipeline(SHARDED)
    caller, _, idle = p.caller(), p.serve("shard", answering(0)), p.pod("shard")
    p.serve("merge", lambda request: request.payload["shard"], join=True)
    call = caller.submit(ask_all("q"))
    p.rig.started.remove(idle)
    p.rig.remove(idle)
    assert call.result().value == ["0 q"]


@pytest.mark.parametrize("options", [{}, {"quorum": 1, "join_timeout": 60}])
def test_every_answer_is_whole_while_replicas_of_the_join_come_and_go(
    pipeline, background, options
):
    p = pipeline(SHARDED)
    caller, done = p.caller(), threading.Event()
    for number in range(3):
        p.serve("shard", answering(number), concurrency=2)

    def merge():
        return p.serve("merge", lambda request: request.payload["shard"], join=True, **options)

    def load(name):
        count = 0
        while not done.is_set():
            query, count = f"{name}-{count}", count + 1
            answer = caller.submit(ask_all(query), timeout=30).result().value
            assert answer == [f"{shard} {query}" for shard in range(3)]
        return count

    merges, loads = [merge()], [background(load, name) for name in range(12)]
    for _ in range(3):
        merges += [merge(), merge()]
        p.stop(merges.pop(0))
    done.set()
    assert min(each.result() for each in loads) > 1
