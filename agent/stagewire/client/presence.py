"""Showing others in the pod that this process is alive, by a lock that ends with it."""

import os
from pathlib import Path

from stagewire.client import forks
from stagewire.pool.tokens import Hold
from stagewire.shared.locks import Locks


def new_token() -> int:
    return 1 + int.from_bytes(os.urandom(8), "little") % (1 << 60)


class Presence:
    def __init__(self, folder: Path, token: int) -> None:
        self.token = token
        self._locks = Locks(folder)
        self._locks.acquire(token, Hold.VIEW)
        forks.registered.add(self)

    def leave(self) -> None:
        self._locks.close()

    def forget_parent(self) -> None:
        """Or a child would keep its dead parent seeming alive."""
        self.leave()


class Lookout:
    def __init__(self, folder: Path) -> None:
        self._locks = Locks(folder)

    def sees(self, token: int) -> bool:
        return self._locks.is_held(token, Hold.VIEW)
