"""Showing others in the pod that this process is alive, by a lock that ends with it."""

import os
from pathlib import Path

from stagewire.core.forks import reset_after_fork
from stagewire.pool.tokens import PRESENCE, TOKEN_LIMIT
from stagewire.shared.locks import Locks


def new_token(limit: int = TOKEN_LIMIT // 2) -> int:
    return 1 + int.from_bytes(os.urandom(8), "little") % (limit - 1)


class Presence:
    def __init__(self, folder: Path, token: int) -> None:
        self.token = token
        self._locks = Locks(folder)
        self._locks.acquire(token, PRESENCE)
        reset_after_fork(self)

    def leave(self) -> None:
        self._locks.close()

    def after_fork(self) -> None:
        """Drop the inherited lock, which would make a dead parent seem alive."""
        self.leave()


class Presences:
    """Checks other processes' presence locks."""

    def __init__(self, folder: Path) -> None:
        self._locks = Locks(folder)

    def is_alive(self, token: int) -> bool:
        return self._locks.is_locked(token, PRESENCE)
