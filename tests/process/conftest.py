import contextlib
import ctypes
import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dev import ROOT, peers
from dev.rig import Rig
from dev.shell import alone
from tests.process.helpers import program
from tests.process.stage_process import SERVER, Rank
from tests.process.stages import Pipeline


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
def pipeline(make_rig):
    """Makes the edges of paths such as "front a b front"."""
    with contextlib.ExitStack() as stack:

        def make(*paths, **fields):
            pairs = {pair for path in paths for pair in itertools.pairwise(path.split())}
            edges = [{"from": x, "to": y, "payloadSize": "2Mi", **fields} for x, y in sorted(pairs)]
            return Pipeline(make_rig(edges), stack)

        yield make


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def own_network():
    """Puts this thread, and all that it starts, where there is only loopback.

    Mooncake listens on every interface, with no authentication.
    """
    libc, new_network = ctypes.CDLL(None), 0x40000000
    with Path("/proc/thread-self/ns/net").open() as original:
        if libc.unshare(new_network):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(original.fileno(), new_network) == 0


@pytest.fixture(scope="session")
def peers_folder():
    """With the real packages of vLLM-Omni, Mooncake and Yuanrong."""
    with alone("tools"):
        peers.install(peers.MOONCAKE, peers.YUANRONG, peers.VLLM_OMNI)
    return peers.FOLDER


@pytest.fixture
def rank(own_network, peers_folder):
    """Starts a stage's process in a pod. Ask for it before a rig, which must share its network."""
    with contextlib.ExitStack() as stack:

        def start(pod, first="", path=peers_folder, **options):
            pod.env["PYTHONPATH"] = f"{path}:{ROOT}:{pod.env.get('PYTHONPATH', '')}"
            return Rank(stack.enter_context(program(pod, first + SERVER, **options)))

        yield start
