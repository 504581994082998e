"""Locking the pool for DMA when a CUDA tensor is first met, so that copies are quick.

It goes through the driver: a failure in the runtime would surface in the program's next kernel.
"""

import ctypes
import logging
import sys
import weakref
from typing import Any

from stagewire.core.mapping import Mapping

log = logging.getLogger(__name__)

_PORTABLE = 1  # for every device

pinned: "weakref.WeakKeyDictionary[Mapping, bool]" = weakref.WeakKeyDictionary()


def pin_for(pool: Mapping, tensor: Any) -> None:
    if not tensor.is_cuda or pool in pinned:
        return
    pinned[pool] = False
    sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()  # binds a context
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    address = ctypes.c_void_p(pool.address)
    if code := driver.cuMemHostRegister_v2(address, ctypes.c_size_t(len(pool.memory)), _PORTABLE):
        log.debug("the pool cannot be pinned (CUDA error %d), so copies are slower", code)
    else:
        pinned[pool] = True
        weakref.finalize(pool, _unpin, driver, address, pool.memory.obj).atexit = False


def _unpin(driver: ctypes.CDLL, address: ctypes.c_void_p, still_mapped: object) -> None:
    driver.cuMemHostUnregister(address)
