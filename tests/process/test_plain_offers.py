"""Offers from a program with no Caller, through Stages and their joins."""

import threading

import pytest

import stagewire
from dev.rig import wait_until
from stagewire import To
from stagewire.core import run
from tests.process.helpers import wait_empty
from tests.process.stages import by_id, each, echo


def wait_for_roles(p, workers):
    """Until each worker has heard which edges are served, which is all that lead to one."""
    stages = {pod.wire.stage for pod in workers}

    def has_heard(client):
        topology = run(client.events.current_topology(client.blocking))
        return {edge for edge in topology.edges if edge[1] in stages} <= {*topology.roles.requests}

    wait_until(lambda: all(has_heard(pod.wire.client) for pod in workers))


def to_both(request):
    return [To("left", request.payload), To("right", request.payload)]


def unless(stage):
    """A handler that gives no result, or raises, where the payload says so."""

    def handle(request):
        if request.payload == f"{stage} raises":
            raise ValueError(request.payload)
        return None if request.payload == f"not {stage}" else request.payload

    return handle


def test_a_plain_offer_runs_the_handlers_and_its_result_is_a_plain_offer(pipeline, caplog):
    p, failed = pipeline("first a b last"), threading.Event()
    first, last = p.pod("first").wire, p.pod("last").wire
    p.serve("a", by_id(streamed=each, bad=lambda r: failed.set() or 1 / 0))
    p.serve("b", lambda r: (r.caller, r.payload))
    offers = [("bad", 0), ("k", ("text", 1)), ("k", 2), ("streamed", ["a", "b"])]
    for key, value in offers:
        first.offer("a", key, value)
    got = [last.take("b") for _ in range(3)]
    assert got == [
        ("k", ("first", ("text", 1))),
        ("k", ("first", 2)),
        ("streamed", ("first", "ab")),
    ]
    assert failed.is_set()
    assert "request 'bad' failed: ZeroDivisionError" in caplog.text
    wait_empty(*p.rig.pods)


@pytest.mark.parametrize("divided_by", ["a stage", "the program"])
def test_a_join_hears_of_branches_with_no_result_and_pairs_the_rest(pipeline, divided_by):
    entry = ["first fork"] if divided_by == "a stage" else []
    fork = "fork" if entry else "first"
    p = pipeline(*entry, f"{fork} left join last", f"{fork} right join")
    first, last = p.pod("first").wire, p.pod("last").wire
    workers = [p.serve(stage, unless(stage)) for stage in ("left", "right")]
    workers += [p.serve("join", echo, join=True), *(p.serve("fork", to_both) for _ in entry)]
    wait_for_roles(p, workers)
    for value in "not left", 1, "not right", 2, "left raises", 3, "right raises", 4:
        for stage in ["fork"] if entry else ["left", "right"]:
            first.offer(stage, "one key", value)
    got = [last.take("join")[1] for _ in range(6)]
    pairs = [(None, "not left"), ("not right", None), *((n, n) for n in (1, 2, 3, 4))]
    assert {(each["left"], each["right"]) for each in got} == set(pairs)
    wait_empty(*p.rig.pods)


def test_a_branch_that_was_not_used_holds_up_no_join(pipeline):
    p = pipeline("first fork left join last", "fork right join")
    first, last = p.pod("first").wire, p.pod("last").wire
    workers = [p.serve(stage, echo) for stage in ("left", "right")]
    workers += [p.serve("join", echo, join=True), p.serve("fork", lambda r: To(r.payload, 7))]
    wait_for_roles(p, workers)
    for used in ["left", "right"] * 3:
        first.offer("fork", "one key", used)
        assert last.take("join")[1] == {"left": None, "right": None, used: 7}
    wait_empty(*p.rig.pods)


def test_a_join_pairs_the_branches_of_one_offer_though_another_overtakes_them(pipeline):
    p = pipeline("first fork left join last", "fork right join")
    first, last, overtaken = p.pod("first").wire, p.pod("last").wire, threading.Event()
    p.serve("fork", to_both)
    p.serve("left", echo)
    p.serve("right", lambda r: (r.payload != 1 or overtaken.wait(30)) and r.payload, concurrency=2)
    p.serve("join", echo, join=True)
    for value in 1, 2:
        first.offer("fork", "one key", value)
    assert last.take("join")[1] == {"left": 2, "right": 2}
    overtaken.set()
    assert last.take("join")[1] == {"left": 1, "right": 1}
    wait_empty(*p.rig.pods)


def test_take_sees_no_empty_offer_on_an_edge_that_a_stage_used_to_serve(pipeline):
    p = pipeline("first left last", "other last")
    first = p.pod("first").wire
    workers = [p.serve("left", unless("left")), p.serve("last", lambda _: None)]
    wait_for_roles(p, workers)
    last = p.pod("last").wire
    p.stop(workers[1])
    for value in "not left", "left raises", 1:
        first.offer("left", "k", value)
    assert last.take("left") == ("k", 1)
    with pytest.raises(stagewire.Timeout):
        last.take("left", 0)
