"""What a forked child must not inherit: its parent's connections, and what was lent on them."""

import os
import weakref
from typing import Protocol


class Private(Protocol):
    def forget_parent(self) -> None: ...


registered: "weakref.WeakSet[Private]" = weakref.WeakSet()


def _after_fork_in_child() -> None:
    for each in list(registered):  # some register others
        each.forget_parent()


os.register_at_fork(after_in_child=_after_fork_in_child)
