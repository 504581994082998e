"""Rigs that all the tests of a file share, and a wire that is used in either style."""

import asyncio
import contextlib
import gc
import os
import signal
import threading

import stagewire
from dev.rig import Rig, wait_until


@contextlib.contextmanager
def running_rig(edges, stages, prefix=(), **spec):
    """Yields the rig, and a pod for each name in `stages`. An edge is (from, to, payloadSize)."""
    rig = Rig([{"from": x, "to": y, "payloadSize": size} for x, y, size in edges], **spec)
    try:
        pods = [rig.add(stage, prefix=prefix) for stage in stages]
        rig.wait_connected(60)
        yield rig, *pods
        assert not [pod.log for pod in pods if "Traceback" in pod.log]
    finally:
        rig.close()


@contextlib.contextmanager
def stopped(pod):
    """Its agent is suspended for as long as the block lasts."""
    pod.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, pod.process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        pod.process.send_signal(signal.SIGCONT)


def wait_freed(*pods):
    """Until their pools hold nothing. Unlike `wait_empty`, it does not wait for polls to lapse."""

    def is_freed():
        figures = [pod.wire.figures() for pod in pods]
        ends = [
            end for each in figures for end in (*each.outbound.values(), *each.inbound.values())
        ]
        return not any(end.used or end.records for end in ends)

    with contextlib.suppress(TimeoutError):
        return wait_until(is_freed, seconds=0.2)
    gc.collect()  # an exception's frames may refer to a tensor
    return wait_until(is_freed, "the pools to empty")


def descriptors():
    return len(os.listdir("/proc/self/fd"))  # noqa: PTH208


def threads_and_descriptors():
    return threading.active_count() + descriptors()


class Styled:
    """A pod's wire, whose calls block, but are made in one of three ways."""

    STYLES = "blocking", "asyncio", "transfer"

    def __init__(self, pod, style):
        self._pod, self._style = pod, style

    def __getattr__(self, name):
        wire = self._pod.wire
        if self._style == "asyncio":
            call = getattr(stagewire.AsyncWire(wire), name)
            return lambda *args, **options: asyncio.run(call(*args, **options))
        if self._style == "transfer" and name in ("put", "get"):
            start = getattr(wire, f"start_{name}")
            return lambda *args, **options: start(*args, **options).result()
        return getattr(wire, name)
