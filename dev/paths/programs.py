"""The programs of stages `a` and `b`. They run on any release, so make only documented calls."""

import threading

import numpy as np

import stagewire

_VALUE = np.arange(4096, dtype=np.uint8)


class Transferring:
    def __init__(self) -> None:
        self._wire = stagewire.connect()

    def put(self, key: str) -> None:
        self._wire.put("b", key, _VALUE)

    def get(self, key: str) -> None:
        np.testing.assert_array_equal(self._wire.get("a", key), _VALUE)


class Calling:
    def __init__(self) -> None:
        self._caller = stagewire.Caller()

    def ask(self) -> None:
        np.testing.assert_array_equal(self._caller.submit(_VALUE).result().value, _VALUE)


def echo() -> None:
    threading.Thread(
        target=stagewire.Stage(lambda request: request.payload).run, daemon=True
    ).start()
