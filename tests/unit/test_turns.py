"""The operator's record of whose gang is next."""

import asyncio
import contextlib
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from stagewire_operator.api import UNPLACED_LABEL
from stagewire_operator.cluster.controller import Controller
from stagewire_operator.cluster.kinds import Key
from stagewire_operator.cluster.kube import ApiError, Namespace
from stagewire_operator.cluster.reads import Reader
from stagewire_operator.cluster.turns import Turns
from tests.unit.planning import Site, pod_of
from tests.unit.test_gangs import ganged

A, B, C = (Key(name, "p") for name in "abc")


def waiting_gang(key, minute):
    site = Site(ganged())
    site.step()
    pods = [pod_of(site, pod.plan) for pod in site.pods]
    for number, pod in enumerate(pods):
        pod["status"] = {"phase": "Pending"}
        pod["metadata"] |= {
            "uid": f"{key}{number}",
            "namespace": key.namespace,
            "creationTimestamp": f"2026-01-01T00:{minute:02}:00Z",
        }
    assert all(UNPLACED_LABEL in pod["metadata"]["labels"] for pod in pods)
    return pods


def test_only_the_oldest_gang_is_woken_and_only_when_a_turn_ends():
    turns = Turns([], (woken := []).append)
    for key, minute in (A, 1), (B, 3), (C, 2), (B, 3):
        turns.record(key, waiting_gang(key, minute))
    with turns.opening(A):
        assert woken == []
    assert [turn.is_waiting for turn in sorted(turns.of_others(B))] == [False, True]
    turns.record(A, [])
    assert woken == [C]


def test_a_gang_that_was_given_up_has_no_turn_while_its_pods_remain():
    turns = Turns([], (woken := []).append)
    for key, minute in (A, 1), (B, 2):
        turns.record(key, waiting_gang(key, minute))
    for _ in range(2):
        turns.withdraw(A)
        turns.record(A, waiting_gang(A, 1))
    assert (woken, turns.of_others(B)) == ([B], [])
    turns.record(A, [])
    turns.record(A, waiting_gang(A, 3))
    assert len(turns.of_others(B)) == 1


@pytest.mark.parametrize("may_delete", [True, False])
def test_the_gang_of_a_deleted_pipeline_gives_up_its_turn(may_delete, monkeypatch):
    deleted, pods = [], waiting_gang(A, 1)

    async def delete(api, kind, name, uid):
        if not may_delete:
            raise ApiError(403, "a webhook forbids it")
        deleted.append(name)

    async def turns_after_a_pass():
        controller = Controller(None, SimpleNamespace(watched=[]), None)
        with contextlib.nullcontext() if may_delete else pytest.raises(ApiError):
            await controller._reconcile(A)
        await controller.close()
        return list(controller._turns.of_others(B))

    monkeypatch.setattr(Namespace, "get", AsyncMock(return_value=None))
    monkeypatch.setattr(Namespace, "find", AsyncMock(return_value=pods))
    monkeypatch.setattr(Namespace, "delete", delete)
    monkeypatch.setattr(Reader, "pods", AsyncMock(return_value=pods))
    assert asyncio.run(turns_after_a_pass()) == []
    assert len(deleted) == len(pods) * may_delete


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(time=time.time, now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("stagewire_operator.cluster.turns.time", clock)
    return clock


@pytest.mark.parametrize(
    ("owner", "failing", "error", "rivals"),
    [
        (Controller, "_reconcile_live", ApiError(500, "a webhook is down"), [1, 1, 0]),
        (Controller, "_reconcile_live", KeyError("a bug"), [1, 1, 0]),
        (Namespace, "get", ApiError(403, "its Role is gone"), [0, 0, 0]),
        (Namespace, "get", ApiError(503, "the server is down for all"), [1, 1, 1]),
    ],
)
def test_a_pipeline_loses_its_turn_if_only_its_own_passes_fail(
    owner, failing, error, rivals, clock, monkeypatch
):
    async def rivals_after_passes_at(*times):
        controller, counts = Controller(None, SimpleNamespace(watched=[]), None), []
        for clock.now in times:
            with pytest.raises(type(error)):
                await controller._reconcile(A)
            counts.append(len(controller._turns.of_others(B)))
        await controller.close()
        return counts

    pods = waiting_gang(A, 1)
    monkeypatch.setattr("stagewire_operator.cluster.queue.WorkQueue.add", lambda queue, key: None)
    monkeypatch.setattr(Namespace, "get", AsyncMock(return_value={"metadata": {"uid": "u"}}))
    monkeypatch.setattr(Namespace, "find", AsyncMock(return_value=pods))
    monkeypatch.setattr(Reader, "pods", AsyncMock(return_value=pods))
    monkeypatch.setattr(owner, failing, AsyncMock(side_effect=error))
    assert asyncio.run(rivals_after_passes_at(0, 20, 40)) == rivals


def test_a_lost_turn_is_won_back_only_by_opening_the_gang(clock):
    turns = Turns([], lambda key: None)
    turns.record(A, waiting_gang(A, 1))
    turns.expect_progress(A)
    clock.now = 40
    turns.progressed(A)  # with nothing to do, as it is behind another
    assert turns.of_others(B) == []
    with turns.opening(A):
        assert len(turns.of_others(B)) == 1
    assert turns.of_others(B) == []
    turns.progressed(A)
    assert len(turns.of_others(B)) == 1


def test_a_new_leader_lists_the_gangs_once_wherever_it_may():
    class Forbidden:
        async def find(self, kind, **selectors):
            raise ApiError(403, "forbidden")

    class Api(list):
        async def find(self, kind, **selectors):
            self.append(kind)
            return waiting_gang(A, 1)

    async def two_passes():
        await asyncio.gather(turns.load(), turns.load())

    turns = Turns([lists := Api(), Forbidden()], (woken := []).append)
    asyncio.run(two_passes())
    assert (len(lists), woken, len(turns.of_others(B)), turns.of_others(A)) == (1, [A], 1, [])
