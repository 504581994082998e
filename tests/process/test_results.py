"""Every chunk, return value, offer and branch reaches whom it was meant for, or is an error."""

import asyncio
import contextlib
import itertools
import queue
import threading

import pytest

import stagewire
from dev.rig import wait_until
from stagewire import RequestFailed, To, UnsupportedValue
from tests.process.helpers import KiB, wait_empty
from tests.process.stages import by_id, each, echo, values


def answers(call):
    return sorted((result.stage, result.value) for result in call)


def test_chunks_and_return_values_arrive_whole(pipeline):
    p = pipeline("front a b front")

    def then_returns(request):
        yield from request.payload[:-1]
        return request.payload[-1]

    caller = p.caller()
    p.serve("a", by_id(merged=each, returns=then_returns))
    p.serve("b", by_id(streamed=each, late=lambda r: (r.payload, r.chunks)))
    for id_ in ("merged", "streamed"):  # by the next stage's `payload`, and by `result`
        for chunks, whole in [
            (["a", "b"], "ab"),
            ([b"a", b"b"], b"ab"),
            ([7, 7], [7, 7]),
            ([7], [7]),
        ]:
            assert caller.submit(chunks, id=id_).result().value == whole
        with pytest.raises(stagewire.StagewireError, match=r"\{'text': \[piece\]\}"):
            caller.submit([{"text": "a"}, {"text": "b"}], id=id_).result()
    assert "".join(values(caller.submit("abcdef", id="streamed", merge=True))) == "abcdef"
    assert values(caller.submit(7, merge=True)) == [7]
    assert caller.submit(["a", "b", "c"], id="returns").result().value == "abc"
    call = caller.submit([7], id="returns")
    assert [call.result().value, call.result().value] == [7, 7]
    assert caller.submit(chunks=["a", "b"]).result().value == "ab"

    call = caller.submit(7)
    assert values(call) == [7]
    with pytest.raises(ValueError, match="either iterate or call result"):
        call.result()
    call = caller.submit(None)
    assert values(call) == []
    assert call.result().value is None

    def relayed():
        yield "a"
        raise stagewire.StreamAborted("its source died")

    with pytest.raises(stagewire.StreamAborted, match=r"its input failed with .*its source died"):
        caller.submit(chunks=relayed(), timeout=30).result()
    with pytest.raises(ValueError, match="a payload or chunks, and not both"):
        caller.submit(0, chunks=[1])
    with pytest.raises(TypeError, match="only its keys"):
        caller.submit(chunks={"a": 1})
    wait_empty(*p.rig.pods)


def test_a_handler_that_misuses_its_input_or_to_is_told_what_to_write(pipeline):
    p = pipeline("front a front")

    def falls_back(request):
        with contextlib.suppress(UnsupportedValue):
            return request.payload
        return list(request.chunks)

    handlers = {
        "mixed": (lambda r: [To("front", 1), 2], "a list of only To"),
        "keyed": (lambda r: {"x": To("front", 1)}, "a list of only To"),
        "nested": (lambda r: To("front", [[To("front", 1)]]), "of type To"),
        "typo": (lambda r: To("frnt", 1), r"'frnt'.*\['front'\]"),
        "yielded": (lambda r: (To("frnt", n) for n in r.chunks), r"'frnt'.*\['front'\]"),
        "twice": (lambda r: [r.payload, *r.chunks], "either `payload` or `chunks`"),
        "used": (lambda r: [*r.chunks, r.payload], "either `payload` or `chunks`"),
    }
    caller = p.caller()
    p.serve("a", by_id(back=falls_back, **{name: each[0] for name, each in handlers.items()}))
    with pytest.raises(RequestFailed, match="`payload` has used up the chunks"):
        caller.submit(chunks=[1, "a", "b"], id="back").result()
    for name, (_, advice) in handlers.items():
        with pytest.raises(RequestFailed, match=advice):
            caller.submit(chunks=[1], id=name).result()


def test_a_payload_that_is_still_streaming_holds_up_no_other_request(pipeline):
    p, reading, release = pipeline("front a front"), threading.Event(), threading.Event()

    def slowly():
        yield "a"
        release.wait(60)
        yield "b"

    caller = p.caller()
    p.serve("a", lambda r: reading.set() or r.payload, concurrency=2)
    slow = caller.submit(chunks=slowly())
    assert reading.wait(30)
    assert caller.submit("quick", timeout=30).result().value == "quick"
    release.set()
    assert slow.result().value == "ab"


def test_a_result_goes_to_whichever_front_asked(pipeline):
    p = pipeline("front a b front", "admin a b admin", "a front", "a admin")
    p.serve("a", by_id(early=lambda r: To(r.caller, "early"), none=lambda r: None))
    p.serve("b", by_id(streamed=each, bad=lambda r: 1 / 0))
    callers = {"front": p.caller(), "admin": stagewire.Caller(wire=p.pod("admin").wire)}
    for name, caller in callers.items():
        assert answers(caller.submit(name)) == [("b", name)]
        assert caller.submit(name, id="streamed").result().value == name
        assert answers(caller.submit(name, id="early")) == [("a", "early")]
        assert values(caller.submit(name, id="none")) == []
        with pytest.raises(RequestFailed, match="in stage b: ZeroDivisionError"):
            caller.submit(name, id="bad").result()
    assert callers["admin"].close() == []
    wait_empty(*p.rig.pods)


def route(request):
    return [To(stage, stage) for stage in request.payload] or None


def route_chunks(request):
    for n in range(2):
        yield [To(stage, [n]) for stage in request.payload] or To("front", [n])


def test_a_caller_gets_every_branch_and_waits_for_no_unused_one(pipeline):
    p = pipeline("front s left front", "s right front", "s idle front", "s front", "s log")
    logged = queue.Queue()

    def first_then_returns(request):
        yield To("left", [0])
        return [To("right", 1), To("front", 2)]

    def fails_late(request):
        yield To("left", [0])
        raise KeyError("late")

    caller, strict = p.caller(), p.caller(gather=False)
    streams = {"streamed": route_chunks, "hasty": route_chunks}
    p.serve(
        "s", by_id(whole=route, keyed=route, last=first_then_returns, bad=fails_late, **streams)
    )
    keyed = lambda r: {r.payload: 1}  # noqa: E731
    hasty = lambda r: next(r.chunks)  # noqa: E731
    p.serve("left", by_id(keyed=keyed, hasty=hasty, bad=hasty))
    p.serve("right", by_id(keyed=keyed))
    p.serve("log", lambda r: logged.put(r.payload))

    for count in range(4):
        for stages in itertools.combinations(["left", "right", "front"], count):
            expected = sorted((stage.replace("front", "s"), stage) for stage in stages)
            assert answers(caller.submit(stages, id="whole", timeout=30)) == expected
    both = ["left", "right"]
    assert answers(caller.submit(both, id="streamed")) == [("left", [0, 1]), ("right", [0, 1])]
    assert answers(caller.submit(both, id="hasty")) == [("left", [0]), ("right", [0, 1])]
    assert answers(caller.submit(0, id="last")) == [("left", [0]), ("right", 1), ("s", 2)]
    with pytest.raises(RequestFailed, match="in stage s: KeyError"):
        caller.submit(0, id="bad").result()

    assert caller.submit(both, id="keyed").result().value == {"left": 1, "right": 1}
    call = caller.submit(both, id="whole")
    with pytest.raises(UnsupportedValue, match="iterate over the call"):
        call.result()
    assert answers(call) == [("left", "left"), ("right", "right")]
    assert values(strict.submit(["right"], id="streamed")) == [[0, 1]]
    with pytest.raises(RequestFailed, match=r"and again by .* gather=True"):
        values(strict.submit(both, id="whole"))

    assert values(caller.submit(["log"], id="whole")) == []
    assert values(caller.submit(["log", "front"], id="whole")) == ["front"]
    assert [logged.get(timeout=20) for _ in range(2)] == ["log", "log"]
    wait_empty(*p.rig.pods)


def test_nothing_for_a_stage_with_no_way_back_goes_astray_in_silence(pipeline, caplog):
    p, release = pipeline("front a front", "a log"), threading.Event()

    def unclear(request):
        yield from (To("front", n) if n else "record" for n in request.payload)

    def clear(request):
        yield [To("log", "record"), To("front", 1)]
        return 2

    caller = p.caller()
    p.serve("a", by_id(unclear=unclear, clear=clear, late=lambda r: To("log", 1)))
    p.serve("log", lambda r: release.wait(60) and None)
    for order in ([0, 1], [1, 0]):
        with pytest.raises(RequestFailed, match="the others could be for log; name a stage"):
            caller.submit(order, id="unclear").result()
    assert caller.submit("plain").result().value == "plain"
    assert values(caller.submit(0, id="clear")) == [1, 2]

    assert values(caller.submit(0, id="late", timeout=3)) == []
    wait_until(lambda: "request 'late' passed its deadline" in caplog.text, "the error")
    release.set()
    wait_empty(*p.rig.pods)


def test_branches_that_meet_with_no_join_all_arrive(pipeline):
    p = pipeline("front s left meet last front", "s right meet")
    caller = p.caller(stagewire.AsyncCaller)
    p.serve("s", by_id(whole=route, streamed=route_chunks))
    p.serve("left", lambda r: ["left"])
    p.serve("right", lambda r: (["right"] for _ in range(2)))
    for _ in range(2):
        p.serve("meet", lambda r: (chunk for chunk in r.chunks))
        p.serve("last", echo)

    async def ask(stages, id_):
        return sorted([r.value async for r in await caller.submit(stages, id=id_, timeout=60)])

    async def scenario():
        gives = {"left": ["left"], "right": ["right", "right"]}
        for stages in (["left"], ["right"], ["left", "right"]):
            got = await asyncio.gather(*(ask(stages, id_) for id_ in ["whole", "streamed"] * 5))
            assert got == [[gives[stage] for stage in stages]] * 10
        with pytest.raises(ValueError, match="not both"):
            await caller.submit(1, chunks=[2])
        assert await caller.close() == []

    asyncio.run(scenario())
    wait_empty(*p.rig.pods)


def test_a_join_gets_none_for_an_unused_branch(pipeline):
    p = pipeline("front s left j front", "s right more j", "s j", "s front")
    caller = p.caller()
    p.serve("s", by_id(whole=route, streamed=route_chunks, bad=route, chunks=route))
    p.serve("left", by_id(bad=lambda r: 1 / 0))
    for stage in ("right", "more"):
        p.serve(stage, echo)
    for _ in range(2):
        p.serve("j", by_id(chunks=lambda r: list(r.chunks)), join=True)
    heads = {"left": "left", "more": "right", "s": "j"}
    for count in range(1, 4):
        for used in itertools.combinations(heads.values(), count):
            whole = {source: head if head in used else None for source, head in heads.items()}
            assert values(caller.submit(used, id="whole", timeout=30)) == [whole]
            streamed = {source: value and [0, 1] for source, value in whole.items()}
            assert values(caller.submit(used, id="streamed", timeout=30)) == [streamed]
    assert values(caller.submit(["front"], id="whole")) == ["front"]
    with pytest.raises(RequestFailed, match="in stage left: ZeroDivisionError"):
        caller.submit(["left"], id="bad").result()
    with pytest.raises(RequestFailed, match=r"read request.inputs\[stage\].chunks"):
        caller.submit(["left"], id="chunks").result()
    wait_empty(*p.rig.pods)


def test_an_unused_branch_needs_no_replica(pipeline):
    p = pipeline("front s a a1 j front", "a a2 j", "s b b1 j", "front c j")

    def forks(request):
        yield from (To("a1", [chunk]) for chunk in request.chunks)

    def long(request):
        yield from (To("a", bytes(100 * KiB)) for _ in range(40))

    def fails_late(request):
        yield To("a1", [0])
        raise KeyError("late")

    caller = p.caller(to="s")
    onward = {"none": lambda r: None, "bad": lambda r: 1 / 0, "long": long, "late": long}
    p.serve("s", by_id(**onward), to="a")
    p.serve("a", by_id(long=forks, streamed=forks, late=fails_late), to="a1")
    p.serve("a1", by_id(long=lambda r: ([len(chunk)] for chunk in r.chunks)))
    ran = []
    for first in ("b1", "a1"):  # which is the source that it takes requests from
        sources = [first, *sorted({"a1", "a2", "b1", "c"} - {first})]
        handler = lambda r: ran.append(r.id) or r.payload  # noqa: E731
        pods = [p.serve("j", handler, join=True, sources=sources) for _ in range(2)]
        unused = dict.fromkeys(sources)
        calls = [caller.submit(n, id=f"{first} {n}", timeout=30) for n in range(8)]
        assert [values(call) for call in calls] == [[unused | {"a1": n}] for n in range(8)]
        assert values(caller.submit(7, id="streamed", timeout=30)) == [unused | {"a1": [7]}]
        assert values(caller.submit(0, id="long", timeout=30)) == [unused | {"a1": [1] * 40}]
        assert values(caller.submit(0, id="none", timeout=30)) == []
        for id_, error in {"bad": "in stage s: Zero", "late": "in stage a: KeyError"}.items():
            with pytest.raises(RequestFailed, match=error):
                caller.submit(0, id=id_, timeout=30).result()
        wait_empty(*p.rig.pods)
        for pod in pods:
            p.stop(pod)
    assert len(ran) == 20


def test_an_empty_result_waits_behind_no_work(pipeline):
    p, release = pipeline("front s a busy j front", "s b j", "a j"), threading.Event()
    caller, started = p.caller(), threading.Event()
    p.serve("s", route)
    p.serve("a", by_id(none=lambda r: None, bad=lambda r: 1 / 0), to="busy")
    p.serve("b", echo)
    p.serve("busy", lambda r: started.set() or release.wait(60), prefetch=0)
    p.serve("j", echo, join=True, sources=["busy", "b"])  # and not a
    slow = caller.submit(["a"])
    assert started.wait(30)
    assert values(caller.submit(["a"], id="none", timeout=30)) == []
    assert values(caller.submit(["a", "b"], id="none", timeout=30)) == [{"busy": None, "b": "b"}]
    with pytest.raises(RequestFailed, match="in stage a: ZeroDivisionError"):
        caller.submit(["a", "b"], id="bad", timeout=30).result()
    release.set()
    assert values(slow) == [{"busy": True, "b": None}]
    wait_empty(*p.rig.pods)


def test_a_cancelled_request_leaves_nothing_for_a_join_that_starts_later(pipeline):
    p = pipeline("front a j front", "front j")
    caller = p.caller()
    call = caller.submit(1, to="j")
    call.cancel()
    wait_empty(*p.rig.pods)
    p.serve("j", echo, join=True, sources=["a", "front"], prefetch=0)
    assert values(caller.submit(2, to="j", timeout=30)) == [{"a": None, "front": 2}]
    assert values(caller.submit(chunks=[3], to="j", timeout=30)) == [{"a": None, "front": [3]}]
    assert values(caller.submit(chunks=[], to="j", timeout=30)) == []
    wait_empty(*p.rig.pods)


@pytest.mark.parametrize("ending", [None, To("j", [b"last"])], ids=["unused", "late"])
def test_a_join_gets_a_long_stream_though_its_first_source_comes_only_after_it(pipeline, ending):
    p = pipeline("front s a j front", "s j")

    def long(request):
        chunk = bytearray(100 * KiB)
        for number in range(100):
            chunk[0] = number
            yield To("a", [chunk])
        return ending

    caller = p.caller()
    p.serve("s", long)
    p.serve("a", lambda r: (chunk for chunk in r.chunks))
    firsts = lambda r: (r.payload["s"], [chunk[0] for chunk in r.payload["a"]])  # noqa: E731
    p.serve("j", firsts, join=True, sources=["s", "a"])
    assert caller.submit(0, timeout=60).result().value == (ending and ending.value, [*range(100)])
    wait_empty(*p.rig.pods)


def test_a_join_after_branches_that_met_with_none_says_so(pipeline):
    p = pipeline("front s a meet j front", "s meet", "s j")
    caller = p.caller()
    p.serve("s", route)
    p.serve("a", echo)
    p.serve("meet", echo)
    p.serve("j", echo, join=True)
    assert caller.submit(["a"]).result().value == {"meet": "a", "s": None}
    assert caller.submit(["j"]).result().value == {"meet": None, "s": "j"}
    with pytest.raises(RequestFailed, match=r"run meet with Stage\(join=True\)"):
        caller.submit(["a", "meet"]).result()


def test_an_edge_that_carries_only_the_programs_own_payloads_does_not_fill(pipeline):
    p = pipeline("front a b c front", "a c")
    caller = p.caller()
    p.serve("a", lambda r: r.wire.put("c", r.id, "aside") or r.payload, to="b")
    p.serve("b", echo)
    p.serve("c", lambda r: r.wire.get("a", r.id), sources=["b"])
    assert [caller.submit(n).result().value for n in range(5)] == ["aside"] * 5
    wait_empty(*p.rig.pods)


def test_a_loop_can_answer_on_every_lap(pipeline):
    p = pipeline("front a tool a front")

    def lap(request):
        number = request.payload
        if request.id == "bare":
            return number or To("tool", number)
        yield To("front", f"{number},")
        return To("tool", number) if number < 20 else None

    caller = p.caller()
    for _ in range(2):
        p.serve("a", lap)
    p.serve("tool", lambda r: None if r.payload < 0 else r.payload + 1)
    assert caller.submit(0).result().value == "".join(f"{n}," for n in range(21))
    assert values(caller.submit(-1)) == ["-1,"]
    with pytest.raises(RequestFailed, match="or for the loop through tool; name one with To"):
        caller.submit(0, id="bare").result()
    wait_empty(*p.rig.pods)


def test_a_loop_passes_for_no_caller_whether_it_is_up_or_down(pipeline):
    p = pipeline("front a tool a front")
    caller, tool = p.caller(), p.serve("tool", echo)
    for _ in range(2):
        worker = p.serve("a", echo)
        with pytest.raises(RequestFailed, match="or for the loop through tool"):
            caller.submit(1, timeout=30).result()
        for pod in {worker, tool} & {*p.rig.pods}:
            p.stop(pod)


def test_a_calling_stage_that_sends_to_the_caller_passes_for_no_worker(pipeline):
    p = pipeline("front a front", "admin a admin", "admin front")
    caller, admin = p.caller(), p.pod("admin")
    with stagewire.Caller(to="a", wire=admin.wire) as other:
        p.serve("a", echo)
        assert values(other.submit("admin", timeout=30)) == ["admin"]
    p.rig.remove(admin)
    assert values(caller.submit("front", timeout=30)) == ["front"]


def test_two_workers_of_one_stage_leave_each_other_their_messages(pipeline):
    p = pipeline("front s a j front", "s b j", "s c j")
    caller = p.caller()
    p.serve("j", lambda r: f"only {r.payload}", sources=["c"])
    p.serve("j", echo, join=True, sources=["a", "b"])
    p.serve("s", route)
    p.serve("b", echo)
    p.serve("c", echo)
    for _ in range(4):
        assert values(caller.submit(["b"], timeout=30)) == [{"a": None, "b": "b"}]
        assert values(caller.submit(["c"], timeout=30)) == ["only c"]
