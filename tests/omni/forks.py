"""Processes with real vLLM-Omni, each forked from one that has spent 15 s importing it."""

import ctypes
import importlib
import os
import runpy
import signal
import socket
import sys
import tempfile
import threading
from multiprocessing.connection import Connection

import psutil

from dev import ROOT, peers, vllm_cpu
from dev.loopback import NEW_NETWORK
from dev.remote import Remote

CALLERS = "tests.omni.callers"


def _make(name, *arguments):
    return getattr(importlib.import_module(CALLERS), name)(*arguments)


class _Forker:
    def __init__(self):
        sys.path.remove(str(peers.FOLDER))  # vLLM-Omni would load every engine there, and crash
        importlib.import_module(CALLERS)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def fork(self, address, network, env):
        if pid := os.fork():
            return pid
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            assert ctypes.CDLL(None).setns(os.open(network, os.O_RDONLY), NEW_NETWORK) == 0
            os.environ.update(env)
            (connection := socket.socket(socket.AF_UNIX)).connect(address)
            sys.argv[1:] = [str(connection.detach())]
            del sys.modules[Remote.__module__]
            runpy.run_module(Remote.__module__, run_name="__main__")
        finally:
            os._exit(1)


class Parent(Remote):
    def __init__(self, plugin):
        """`plugin` is a folder that `stagewire.omni.inject` has filled."""
        path = f"{plugin}:{ROOT}:{ROOT / 'tests/omni/toy'}"
        env = vllm_cpu.environment() | {"PYTHONPATH": path, "VLLM_LOGGING_LEVEL": "WARNING"}
        super().__init__(["unshare", "--net"], env, str(vllm_cpu.PYTHON))
        self.create(_Forker)


class Child(Remote):
    """An instance of a class of tests.omni.callers, in the calling thread's network."""

    def __init__(self, parent, env, name, *arguments):
        network = f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/child")
            listener.listen()
            self.pid = parent.call("fork", address, network, env)
            self._connection = Connection(listener.accept()[0].detach())
        self._process = psutil.Process(self.pid)
        self.create(_make, name, *arguments)
