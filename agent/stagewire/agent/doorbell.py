"""Answering the doorbell.

Waking for each ring of a program that puts or takes in a tight loop would cost more than the work.
So while rings come quickly and nobody is waiting for one, they are collected each millisecond.
"""

import asyncio
import time

from stagewire.ledger.pod import Ledger
from stagewire.shared.doorbell import Doorbell

QUICK_SECONDS = 0.0002  # between two rings
_POLL_SECONDS = 0.001


class DoorbellReader:
    def __init__(self, doorbell: Doorbell, ledger: Ledger) -> None:
        self._doorbell = doorbell
        self._ledger = ledger
        self._loop = asyncio.get_running_loop()
        self._rang_at = 0.0
        self._next_poll: asyncio.TimerHandle | None = None
        self._loop.add_reader(doorbell.descriptor, self._rang)

    def catch_up(self) -> None:
        """Before anything that must see all that programs have done, or may wait for more."""
        if self._next_poll:
            self._next_poll.cancel()
            self._next_poll = None
            self._loop.add_reader(self._doorbell.descriptor, self._rang)
        self._answer()

    def _answer(self) -> bool:
        tokens = self._doorbell.rings()
        for token in tokens:
            self._ledger.leases.check(token)
        return bool(tokens)

    def _rang(self) -> None:
        quick = time.monotonic() - self._rang_at < QUICK_SECONDS
        if self._answer() and quick and not self._ledger.awaits_programs:
            self._loop.remove_reader(self._doorbell.descriptor)
            self._next_poll = self._loop.call_later(_POLL_SECONDS, self._poll)
        self._rang_at = time.monotonic()

    def _poll(self) -> None:
        if self._answer() and not self._ledger.awaits_programs:
            self._next_poll = self._loop.call_later(_POLL_SECONDS, self._poll)
        else:
            self.catch_up()
