"""What a caller learns and can do beside results: progress, cancelling by id, errors and types."""

import asyncio
import contextlib
import dataclasses
import queue
import threading

import pytest
import torch
from transformers import BatchEncoding

import stagewire
from dev.rig import wait_until
from stagewire import Request, RequestFailed, StreamAborted, Timeout, UnsupportedValue, testing
from tests.process.shared_rigs import Styled, stopped
from tests.process.stages import by_id, echo, values


def until_cancelled(request):
    wait_until(lambda: request.cancelled)


# Progress


def test_progress_comes_from_any_stage_and_thread_and_is_no_part_of_the_result(pipeline):
    p, seen = pipeline("front a b c front"), queue.SimpleQueue()
    heard = threading.Event()

    def middle(request):
        threading.Thread(target=request.progress, args=({"step": torch.ones(2)},)).start()
        return heard.wait() and request.payload

    caller, other = p.caller(), stagewire.Caller(wire=p.pod("front").wire)
    p.serve("a", echo), p.serve("b", middle), p.serve("c", echo)
    call = caller.submit("x", on_progress=seen.put)
    assert seen.get(timeout=30)["step"].tolist() == [1, 1]
    heard.set()
    assert (values(call), seen.empty()) == (["x"], True)
    assert values(other.submit("nobody listens")) == ["nobody listens"]


def test_updates_come_in_order_and_the_last_before_the_result():
    def count(request):
        for step in range(2000):
            request.progress(step)
        return "done"

    with testing.Pipeline("front a b front") as p:
        p.serve("a", count), p.serve("b", echo)
        for _ in range(5):
            seen = []
            assert p.submit(on_progress=seen.append).result().value == "done"
            assert (seen, seen[-1]) == (sorted(set(seen)), 1999)
            assert len(seen) < 1000


@pytest.mark.parametrize("size", [1, 500_000])
@pytest.mark.parametrize("ending", [echo, lambda request: 1 / 0], ids=["result", "error"])
def test_each_stages_last_update_comes_before_the_next_stages_and_the_end(size, ending):
    def reporting(name, then):
        def handle(request):
            for step in range(3):
                request.progress((name, step, bytes(size)))
            return then(request)

        return handle

    with testing.Pipeline("front a b c d front") as p:
        p.serve("a", reporting("a", echo)), p.serve("b", echo)
        p.serve("c", reporting("c", echo)), p.serve("d", reporting("d", ending))
        for _ in range(20):
            seen = []
            with contextlib.suppress(RequestFailed):
                p.submit(1, on_progress=lambda value, to=seen: to.append(value[:2])).result()
            assert seen == sorted(set(seen))
            assert {("a", 2), ("c", 2), ("d", 2)} <= {*seen}


@pytest.mark.parametrize("path", ["front a front", "front a b front"])
def test_progress_after_the_last_chunk_comes_before_the_end(path):
    def generate(request):
        yield from "abc"
        request.progress("done")

    with testing.Pipeline(path) as p:
        p.serve("a", generate)
        if "b" in path.split():
            p.serve("b", echo)
        for _ in range(20):
            seen = []
            assert (p.submit(on_progress=seen.append).result().value, seen) == ("abc", ["done"])


def test_progress_finds_a_way_round_a_stage_with_no_pod(pipeline):
    p, seen = pipeline("front a b c front"), queue.SimpleQueue()
    caller = p.caller()
    p.serve("b", lambda request: request.progress("here") or until_cancelled(request))
    p.serve("a", echo)
    with caller.submit(1, on_progress=seen.put):
        assert seen.get(timeout=30) == "here"


def test_a_stuck_callback_or_agent_holds_up_neither_the_handler_nor_other_calls(pipeline):
    p, go, reported, never = pipeline("front a front"), *(threading.Event() for _ in range(3))

    def chatty(request):
        go.wait()
        for _ in range(200):
            request.progress(bytes(500_000))
        reported.set()
        return "done"

    caller, pod = p.caller(), p.serve("a", by_id(chatty=chatty))
    call = caller.submit(id="chatty", on_progress=lambda _: never.wait(60))
    wait_until(lambda: pod.wire.figures().executing)
    with stopped(pod):
        go.set()
        assert reported.wait(30)
    assert (values(call), values(caller.submit(1))) == (["done"], [1])
    never.set()


def test_a_request_that_has_shown_progress_is_still_retried(pipeline):
    p, seen = pipeline("front a front"), queue.SimpleQueue()
    caller, source = p.caller(replays=0), "handle = lambda r: r.progress(1) or input()"
    worker = p.process(p.pod("a"), source)
    call = caller.submit(on_progress=seen.put)
    assert seen.get(timeout=30) == 1
    worker.kill()
    p.serve("a", lambda request: request.attempt)
    assert values(call) == [2]


def test_an_async_caller_is_called_back_on_its_loop_and_an_error_there_fails_nothing(caplog):
    async def main(p):
        async def on_progress(value):
            seen.append((value, asyncio.get_running_loop()))
            raise KeyError

        seen = []
        async with stagewire.AsyncCaller(wire=p.wire("front")) as caller:
            call = await caller.submit(on_progress=on_progress)
            assert (await call.result()).value == "done"
        assert seen == [(7, asyncio.get_running_loop())]

    with testing.Pipeline("front a front") as p:
        p.serve("a", lambda request: request.progress(7) or "done")
        asyncio.run(main(p))
    assert "on_progress failed" in caplog.text


@pytest.mark.parametrize(
    ("value", "message"),
    [([object()], r"value\[0\] is of type object"), (bytes(1 << 21), "1Mi")],
    ids=["type", "size"],
)
def test_progress_that_cannot_be_sent_is_refused(value, message):
    with pytest.raises(RequestFailed, match=f"progress: .*{message}"):
        testing.call(lambda request: request.progress(value))


# Cancelling by id


def test_any_replica_cancels_every_request_with_the_id_and_no_other(pipeline):
    p, began, go = pipeline("front a b front", "admin a", "b admin"), queue.SimpleQueue(), []
    here, there = p.caller(), p.caller(max_requests=3)
    admin = stagewire.Caller(wire=p.pod("admin").wire)

    def handle(request):
        began.put(request)
        return wait_until(lambda: go or request.cancelled) and "done"

    p.serve("a", echo), p.serve("b", handle, concurrency=8)
    doomed = [caller.submit(0, id="job-7") for caller in (here, there, there)]
    spared = [there.submit(0, id="job-8"), admin.submit(0, id="job-7")]
    requests = [began.get(timeout=30) for _ in range(5)]
    here.cancel("job-7", "DELETE")
    here.cancel("unknown")
    for call in doomed:
        with pytest.raises(StreamAborted, match="'job-7' was cancelled: DELETE"):
            call.result()
    spared.append(there.submit(0, id="job-7"))
    wait_until(lambda: sum(each.cancelled for each in requests) == 3)
    go.append(True)
    assert [values(call) for call in spared] == [["done"]] * 3


def test_a_cancellation_reaches_a_replica_to_which_no_link_leads(pipeline):
    p = pipeline("front a front")
    here, there = p.caller(), p.caller()
    call = there.submit(0, id="job-7")
    wait_until(lambda: len(p.rig.reports[p.rig.pods[0].uid].assignment.routes.roster.replicas) == 2)
    here.cancel("job-7")
    later = there.submit(1, id="job-7")
    with pytest.raises(StreamAborted, match="was cancelled"):
        call.result()
    p.serve("a", echo)
    assert values(later) == [1]


def test_an_async_caller_cancels_a_request_that_waits_for_admission():
    async def main(p):
        async with stagewire.AsyncCaller(wire=p.wire("front"), max_requests=1) as caller:
            first = await caller.submit(id="first")
            waiting = asyncio.ensure_future(caller.submit(id="waiting"))
            await asyncio.sleep(0)
            await caller.cancel("waiting")
            with pytest.raises(StreamAborted, match="'waiting' was cancelled"):
                await waiting
            caller.cancel("first")
            with pytest.raises(StreamAborted, match="'first' was cancelled"):
                await first.result()
            assert (await (await caller.submit(3)).result()).value == 3

    with testing.Pipeline("front a front") as p:
        p.serve("a", by_id(first=until_cancelled))
        asyncio.run(main(p))


# Errors


class BadPrompt(RequestFailed):
    pass


@pytest.mark.parametrize(
    ("error", "kind", "details", "message"),
    [
        (RequestFailed("too long", details={"limit": 77}), "RequestFailed", {"limit": 77}, "long"),
        (BadPrompt("empty", details=[{1}]), "BadPrompt", [{1}], "empty"),
        (KeyError("x"), "KeyError", {}, "KeyError: 'x'"),
        (BadPrompt("odd", details=object()), "BadPrompt", {}, r"odd \(cannot send its details"),
    ],
)
def test_an_errors_type_and_details_reach_the_caller(error, kind, details, message):
    def streams(request):
        yield 1
        raise error

    with testing.Pipeline("front a b front") as p:
        p.serve("a", by_id(whole=lambda request: error, streamed=streams)), p.serve("b", echo)
        for id_ in "whole", "streamed":
            with pytest.raises(RequestFailed, match=message) as caught:
                p.submit(id=id_).result()
            found = caught.value
            assert (found.stage, found.type, found.details) == ("a", kind, details)


def test_a_timeout_names_the_stage_that_had_the_request(pipeline):
    def streams(request):
        yield 1
        until_cancelled(request)

    p = pipeline("front a b c front")
    caller = p.caller(max_requests=1)
    p.serve("a", by_id(a=until_cancelled, streaming=streams))
    frozen = p.serve("b", by_id(b=until_cancelled))

    def timeout(id_):
        with pytest.raises(Timeout) as caught:
            caller.submit(0, id=id_, timeout=1).result()
        return caught.value.stage, str(caught.value).partition("; it was ")[2]

    assert timeout("a") == ("a", "in stage a")
    assert timeout("b") == ("b", "in stage b")
    assert timeout("streaming") == ("a", "in stage a")
    assert timeout("c") == ("c", "waiting for a worker of stage c")
    with stopped(frozen):
        assert timeout("frozen")[0] == "b"
    with caller.submit(0), pytest.raises(stagewire.Overloaded, match="in stage front"):
        caller.submit(0, wait=0)
    with pytest.raises(Timeout) as caught:
        p.front.wire.get("c", "key", timeout=0.01)
    assert caught.value.stage == "c"


# Types


@dataclasses.dataclass
class Encoded:
    tokens: BatchEncoding
    steps: int = 4


@dataclasses.dataclass
class Both:
    a: Encoded
    b: int | None


ENCODED = Encoded(BatchEncoding({"ids": [1]}))


@pytest.mark.parametrize("style", Styled.STYLES)
def test_a_value_that_does_not_fit_the_named_type_stays_with_its_sender(edge, style):
    _, a, b = edge()
    a.wire.put("b", "key", ENCODED), a.wire.offer("b", "key", ENCODED)
    receiver = Styled(b, style)
    with pytest.raises(
        UnsupportedValue, match=r"lacks the field 'a' of Both.*stays with its sender"
    ):
        receiver.get("a", "key", type=Both)
    with pytest.raises(TypeError, match="is not a type"):
        receiver.get("a", "key", type="Encoded")
    assert receiver.get("a", "key", type=Encoded) == ENCODED
    assert receiver.take("a", type=Encoded) == ("key", ENCODED)


def annotated(request: Request[Encoded]):
    return request.payload.tokens.ids


async def postponed(request: "stagewire.Request[Encoded]"):
    return (await request.read()).tokens.ids


class Model:
    def __call__(self, request: "Request[Encoded]"):
        return [id_ for chunk in request.chunks for id_ in chunk.tokens.ids]


@pytest.mark.parametrize("handler", [annotated, postponed, Model(), Model().__call__])
def test_a_handler_gets_the_type_that_its_annotation_names(handler):
    assert testing.call(handler, ENCODED) == testing.call(handler, chunks=[ENCODED]) == [1]
    with pytest.raises(RequestFailed, match=r"payload\['steps'\] should be int") as caught:
        testing.call(handler, {"tokens": {}, "steps": "4"})
    assert caught.value.type == "UnsupportedValue"


def test_a_bad_input_fails_alone_and_the_rest_of_its_batch_runs_once():
    batches = []

    def handle(requests: list[Request[int]]):
        batches.append([request.payload for request in requests])
        return batches[-1]

    with testing.Pipeline("front a front") as p:
        p.serve("a", handle, batch_size=3, batch_wait=30)
        calls = [p.submit(each) for each in (1, "2", 3)]
        with pytest.raises(RequestFailed, match="payload should be int, and is str"):
            calls[1].result()
        assert (values(calls[0]), values(calls[2]), batches) == ([1], [3], [[1, 3]])


def test_a_joins_payload_and_a_result_can_be_named_too():
    def join(request: Request[Both]):
        return request.payload.a

    with testing.Pipeline("front a j front", "front b j") as p:
        p.serve("a", echo), p.serve("b", echo), p.serve("j", join, join=True)
        call = p.submit(ENCODED, to="a")
        with pytest.raises(UnsupportedValue, match="result should be int"):
            call.result(type=int)
        assert call.result(type=Encoded).value == ENCODED


def test_an_annotation_that_cannot_be_read_is_refused_only_if_it_names_a_payload():
    def unknown(request: "Request[Nowhere]"): ...  # noqa: F821

    def unrelated(request: "Nowhere"):  # noqa: F821
        return 1

    with pytest.raises(TypeError, match="'Nowhere' is not defined"):
        testing.call(unknown)
    assert testing.call(unrelated) == 1
