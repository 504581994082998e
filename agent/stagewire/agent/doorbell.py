"""Answering the doorbell."""

import asyncio

from stagewire.ledger.pod import Ledger
from stagewire.shared.doorbell import Doorbell


class DoorbellReader:
    def __init__(self, doorbell: Doorbell, ledger: Ledger) -> None:
        self._doorbell = doorbell
        self._ledger = ledger
        asyncio.get_running_loop().add_reader(doorbell.descriptor, self.catch_up)

    def catch_up(self) -> None:
        """At each ring, and before anything that must see all that programs have done."""
        for token in self._doorbell.rings():
            self._ledger.leases.check(token)
