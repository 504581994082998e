import asyncio
import contextlib
import dataclasses
import socket
import subprocess
import sys
import textwrap
import threading
import zlib
from pathlib import Path

import msgspec
import numpy as np

import stagewire
from dev.rig import wait_until
from stagewire.agent import trust
from stagewire.agent.settings import Settings
from stagewire.protocol.control import Sender

KiB, MiB = 1 << 10, 1 << 20


def payload(key, size):
    """Bytes that follow from the key, so that a receiver can tell whose they are."""
    return np.frombuffer(np.random.default_rng(zlib.crc32(key.encode())).bytes(size), np.uint8)


def is_payload(value, key, size):
    return np.array_equal(value, payload(key, size))


def outbound(pod, stage="b"):
    return pod.wire.figures().outbound[stage]


def inbound(pod, stage="a"):
    return pod.wire.figures().inbound[stage]


def wait_empty(*pods):
    def empty(pod):
        figures = pod.wire.figures()
        ends = [*figures.outbound.values(), *figures.inbound.values()]
        return not any(end.used or end.records or end.subscriptions > end.waiting for end in ends)

    wait_until(lambda: all(map(empty, pods)), "the pools to empty")


def poll(call, *args):
    """The result of a call with timeout=0, in a list, or an empty list."""
    try:
        return [call(*args, timeout=0)]
    except stagewire.Timeout:
        return []


def fetch_offer_ahead(pod):
    """Poll once for an offer that has been made, and wait until it lies in the pod's pool."""
    for _ in range(10):  # the pod may not have heard of the offer yet
        assert not poll(pod.wire.take, "a")
        with contextlib.suppress(TimeoutError):
            return wait_until(lambda: inbound(pod).used, seconds=1)
    raise TimeoutError("nothing was fetched ahead")


def dial(pod, receiver, purpose="link", uid=None, tls=False, **changes):
    """Dial `pod` as `receiver` would, but for `changes` to its settings."""
    sender = Sender(uid or pod.uid, "pod", pod.host, pod.ports.data, 0, tls)
    settings = dataclasses.replace(Settings.read(receiver.env), **changes)

    async def connect():
        return await (await trust.dial(sender, settings, purpose, settings.config.stage)).secured()

    connection = asyncio.run(connect())
    connection.settimeout(20)
    return connection


def in_pool(address, pod):
    maps = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in maps if str(pod.folder / "pool") in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


@contextlib.contextmanager
def program(pod, source, **options):
    """A stage's process, with `wire` connected. It is killed when the block ends."""
    source = "import stagewire, sys\nwire = stagewire.connect()\n" + textwrap.dedent(source)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    argv = [sys.executable, "-u", "-c", source]
    with subprocess.Popen(argv, env=pod.env, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def reroute(rig, sender, port):
    """Have receivers dial this port for that sender."""

    def change(routes):
        inbound = {
            stage: tuple(
                msgspec.structs.replace(each, port=port) if each.uid == sender.uid else each
                for each in senders
            )
            for stage, senders in routes.inbound.items()
        }
        return msgspec.structs.replace(routes, inbound=inbound)

    rig.reroute = change
    rig.push()


class Proxy:
    """Stands between a sender and its receivers, counts bytes, and can hold them up."""

    def __init__(self, rig, sender):
        self.to_sender = self.to_receiver = 0
        self._allowance = None
        self.alter = lambda data: data  # applied to what the sender sends
        self._last_word, self.is_deaf = None, False
        self._changed = threading.Condition()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._interpose(rig, sender, self._listener.getsockname()[1])
        threading.Thread(target=self._accept, daemon=True).start()
        wait_until(lambda: self.to_sender)
        rig.wait_connected()

    def stall_after(self, count):
        """Pass `count` more bytes from the sender, and then nothing either way."""
        self._allowance = count

    def deafen_after(self, word):
        """Once the sender has been sent this, pass it nothing more: so one round trip is left."""
        self._last_word = word

    def wait_stalled(self):
        wait_until(lambda: self._allowance <= 0, "the transfer to reach the stall")

    def resume(self):
        with self._changed:
            self._allowance, self._last_word, self.is_deaf = None, None, False
            self._changed.notify_all()

    def cut(self):
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()
        self.resume()
        for connection in self._sockets:
            connection.close()

    def _interpose(self, rig, sender, port):
        self._target = sender.host, sender.ports.data
        reroute(rig, sender, port)

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            try:
                far = socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            self._sockets += near, far
            for ends in ((near, far, False), (far, near, True)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, from_sender):
        with contextlib.suppress(OSError):
            while data := source.recv(64 * KiB):
                with self._changed:
                    self._changed.wait_for(lambda: self._allowance is None or self._allowance > 0)
                    if not from_sender:
                        self._changed.wait_for(lambda: not self.is_deaf)
                        self.is_deaf = bool(self._last_word and self._last_word in data)
                        self.to_sender += len(data)
                    else:
                        self.to_receiver += len(data)
                        if self._allowance is not None:
                            self._allowance -= len(data)
                sink.sendall(self.alter(data) if from_sender else data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class ControlProxy(Proxy):
    """Stands between an agent, as the sender, and the operator."""

    def _interpose(self, rig, pod, port):
        self._target = pod.host, pod.ports.control
        ports = msgspec.structs.replace(pod.ports, control=port)
        agent = msgspec.structs.replace(pod.pod.plan.agent, ports=ports)
        pod.pod = dataclasses.replace(
            pod.pod, plan=msgspec.structs.replace(pod.pod.plan, agent=agent)
        )
        rig.stop_operator()
        rig.push()
