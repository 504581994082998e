"""Holds each frame between two devices for a while, where the kernel has no netem."""

import contextlib
import socket
import time
from queue import SimpleQueue
from threading import Thread

_ALL_PROTOCOLS, _SOL_PACKET, _SO_RCVBUFFORCE = 3, 263, 33
_VNET_HEADER, _IGNORE_OUTGOING = 15, 23  # with the first, offloaded segments pass as they are
_LARGEST_FRAME = 1 << 17


class DelayLine:
    def __init__(self, devices: tuple[str, str], seconds: float) -> None:
        """`seconds` is for each direction."""
        self._seconds = seconds
        first, second = map(_open, devices)
        for source, sink in (first, second), (second, first):
            frames = SimpleQueue[tuple[float, bytes]]()
            Thread(target=self._collect, args=(source, frames), daemon=True).start()
            Thread(target=self._release, args=(frames, sink), daemon=True).start()

    def _collect(self, source: socket.socket, frames: SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):  # the device has been deleted
            while frame := source.recv(_LARGEST_FRAME):
                frames.put((time.monotonic() + self._seconds, frame))

    def _release(self, frames: SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
        while True:
            due, frame = frames.get()
            if (left := due - time.monotonic()) > 0:
                time.sleep(left)
            with contextlib.suppress(OSError):  # the same
                sink.send(frame)


def _open(device: str) -> socket.socket:
    raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    raw.setsockopt(_SOL_PACKET, _VNET_HEADER, 1)
    raw.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
    raw.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
    raw.bind((device, _ALL_PROTOCOLS))
    return raw
