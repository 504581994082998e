"""What a forked child must not inherit: its parent's connections, threads and leases."""

import os
import weakref
from typing import Protocol


class Resettable(Protocol):
    def after_fork(self) -> None:
        """Called in the child. Another thread may have held any lock, so it takes none."""


_registered: "weakref.WeakKeyDictionary[Resettable, None]" = weakref.WeakKeyDictionary()


def reset_after_fork(each: Resettable) -> None:
    """They are reset in the order in which they were registered."""
    _registered[each] = None


def _after_fork_in_child() -> None:
    for each in list(_registered):  # some register others
        each.after_fork()


os.register_at_fork(after_in_child=_after_fork_in_child)
