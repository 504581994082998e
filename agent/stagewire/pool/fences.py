"""Memory fences, for processes that talk through shared memory.

A processor may let others see its loads and stores out of order. x86-64 only lets a load pass an
earlier store. AArch64 reorders any two, so a reader could see a flag before the bytes that it
announces. The GIL does not help between processes, and nor does taking a lock: that is an acquire,
which earlier stores may pass. So these are needed:

    publishing   write the data, `fence()`, set the flag
    consuming    see the flag, `fence()`, read the data
    reusing      the same two, where the flag says that the data has been read
    sleeping     set "I sleep", `full_fence()`, look for work; the other side sets the work,
                 `full_fence()`, and looks for sleepers. At least one of them sees the other

Python has no fence, so we make one from libc: unlock a spin lock that guards nothing, and try to
lock it again.

- On AArch64 the unlock is a store-release (STLR), and the try is a load-acquire (LDAXR, SWPA or
  CASA). Its memory model orders everything earlier before a release, a release before a later
  acquire, and an acquire before everything later. By transitivity, the pair is a full fence.
- On x86-64 the try is a locked instruction, which is a full fence by itself.

Whether the try succeeds does not matter, so threads share the lock. Neither call blocks, enters the
kernel or releases the GIL.

A hand-over through the kernel needs no fence. Both ends of a socket, a FIFO or a file lock take the
same kernel lock, so whoever comes second sees all that the first did before its call.
"""

import ctypes
import platform

_libc = ctypes.PyDLL(None)
_unlock, _try_lock = _libc.pthread_spin_unlock, _libc.pthread_spin_trylock
_spin_lock = ctypes.byref(ctypes.c_int())
_libc.pthread_spin_init(_spin_lock, 0)


def full_fence() -> None:
    """Order every earlier load and store before every later one."""
    _unlock(_spin_lock)
    _try_lock(_spin_lock)


def _already_ordered() -> None:
    """x86-64 keeps these orders by itself."""


# Like `full_fence`, except that a later load may pass an earlier store.
fence = _already_ordered if platform.machine() == "x86_64" else full_fence
