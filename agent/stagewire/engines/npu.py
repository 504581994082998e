"""Calling an Ascend library, which works on whichever NPU the calling thread has set.

A new thread has none, a program's thread may have another than its rank's, and the library may
change it. So each call gets a thread of its own, and the program's threads stay as they were.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from stagewire.errors import EngineUnavailable

T = TypeVar("T")


def call_on(device: str, work: Callable[[], T]) -> Future[T]:
    """`device` is such as "npu:3". A call that never returns does not keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            _set_device(device)
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001  (the future raises it)
            future.set_exception(error)

    threading.Thread(target=run, name="stagewire-npu", daemon=True).start()
    return future


def _set_device(device: str) -> None:
    try:  # allocating the pool has loaded torch-npu
        sys.modules["torch_npu"].npu.set_device(int(device.partition(":")[2]))
    except RuntimeError as error:
        raise EngineUnavailable(f"{device} cannot be used ({error})") from None
