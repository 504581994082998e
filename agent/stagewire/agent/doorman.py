"""Answering the bell.

Waking for each ring of a program that puts or takes in a tight loop would cost more than the work.
So while rings come quickly and nobody is waiting for one, they are collected each millisecond.
"""

import asyncio
import time

from stagewire.ledger.pod import Ledger
from stagewire.shared.bell import Bell

_QUICK_SECONDS = 0.0002
_DOZE_SECONDS = 0.001


class Doorman:
    def __init__(self, bell: Bell, ledger: Ledger) -> None:
        self._bell = bell
        self._ledger = ledger
        self._loop = asyncio.get_running_loop()
        self._rang_at = 0.0
        self._doze: asyncio.TimerHandle | None = None
        self._loop.add_reader(bell.descriptor, self._rang)

    def catch_up(self) -> None:
        """Before anything that must see all that clients have done, or may wait for more."""
        if self._doze:
            self._doze.cancel()
            self._doze = None
            self._loop.add_reader(self._bell.descriptor, self._rang)
        self._answer()

    def _answer(self) -> bool:
        tokens, recall = self._bell.rings(), self._ledger.loans.recall
        for token in tokens:
            recall(token)
        return bool(tokens)

    def _rang(self) -> None:
        quick = time.monotonic() - self._rang_at < _QUICK_SECONDS
        if self._answer() and quick and not self._ledger.awaits_clients:
            self._loop.remove_reader(self._bell.descriptor)
            self._doze = self._loop.call_later(_DOZE_SECONDS, self._dozed)
        self._rang_at = time.monotonic()

    def _dozed(self) -> None:
        if self._answer() and not self._ledger.awaits_clients:
            self._doze = self._loop.call_later(_DOZE_SECONDS, self._dozed)
        else:
            self.catch_up()
