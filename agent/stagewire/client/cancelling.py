"""Keeps a cancelled asyncio call from sending a value that its caller has changed since.

The call goes on in a thread, while its caller is free to reuse the value. So the thread copies the
value first, and asks afterwards: if the call is not cancelled by then, the copy is right.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

IsCancelled = Callable[[], bool]


class Cancelled(Exception):
    """Nothing was sent. It is raised on the call's thread, for which nobody waits any more."""


def never() -> bool:
    return False


current: ContextVar[IsCancelled] = ContextVar("is_cancelled", default=never)


@contextmanager
def watching(is_cancelled: IsCancelled) -> Iterator[None]:
    token = current.set(is_cancelled)
    try:
        yield
    finally:
        current.reset(token)


def check() -> None:
    """Call it after copying a value, and before committing the copy."""
    if current.get()():
        raise Cancelled
