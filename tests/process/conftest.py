from concurrent.futures import ThreadPoolExecutor

import pytest

from dev.rig import Rig


@pytest.fixture
def make_rig():
    rigs = []

    def make(edges, **spec):
        rigs.append(Rig(edges, **spec))
        return rigs[-1]

    yield make
    logs = [pod.log for rig in rigs for pod in rig.started]
    for rig in rigs:
        rig.close()
    print(*logs, sep="\n---\n")
    assert not any("Traceback" in log for log in logs)


@pytest.fixture
def edge(make_rig):
    """Makes the edge a -> b, and returns the rig, its senders and its receivers."""

    def make(senders=1, receivers=1, spec=None, **fields):
        rig = make_rig([{"from": "a", "to": "b", "payloadSize": "4Mi", **fields}], **(spec or {}))
        pods = [rig.add(stage) for stage in "a" * senders + "b" * receivers]
        rig.wait_connected()
        return rig, *pods

    return make


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)
