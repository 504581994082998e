"""Rollouts under load: each request is answered, by the stages of one manifest."""

import collections

import pytest

from tests.cluster.helpers import eventually, name_of
from tests.cluster.traffic import WORKER, Traffic, row

SLOW_CRASH = "import time; time.sleep(25); raise RuntimeError('out of memory')"


@pytest.mark.timeout(600)
def test_an_edit_to_the_first_and_last_worker_mixes_nothing_and_leaves_the_caller(kubectl):
    kubectl.apply(row("aaa", replicas=2))
    kubectl.wait_settled()
    traffic, front = Traffic(kubectl, "a+a+a"), kubectl.uids("front")
    kubectl.apply(row("bab", replicas=2))
    kubectl.wait_settled(seconds=400)
    traffic.goes_on_with("b+a+b")

    print(answers := collections.Counter(traffic.answers()))
    assert set(answers) == {"a+a+a", "b+a+b"}
    assert kubectl.uids("front") == front
    assert [each["revision"] for each in kubectl.get("controllerrevisions")["items"]] == [1, 2]
    assert not kubectl.events("PayloadsAbandoned") + kubectl.events("PayloadsExpired")


@pytest.mark.timeout(600)
def test_a_slow_crash_displaces_nothing_and_a_new_secret_loses_nothing(kubectl):
    kubectl.apply(row("a"))
    kubectl.wait_settled()
    traffic, good = Traffic(kubectl, "a"), kubectl.uids()

    kubectl.apply(row("a", worker=SLOW_CRASH))
    eventually(
        lambda: "to ask for work" in kubectl.conditions().get("Progressing", {}).get("message", "")
    )
    eventually(lambda: "out of memory" in kubectl.degraded(), "the crash to be named", 180)
    assert good < kubectl.uids()
    kubectl.apply(row("a", worker=WORKER))
    kubectl.wait_settled()
    assert kubectl.uids() == good

    def secrets():
        return set(map(name_of, kubectl.get("secrets")["items"]))

    old = secrets()
    assert kubectl.plugin("renew-secret", "p").returncode == 0
    eventually(lambda: not kubectl.uids() & good, "every pod to be replaced", 240)
    kubectl.wait_settled()
    eventually(lambda: len(secrets()) == 1 and secrets() != old, "the old Secret to go")
    traffic.goes_on_with("a")
    assert set(traffic.answers()) == {"a"}
