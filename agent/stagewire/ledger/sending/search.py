"""Finding out that the only process that could read a stream is dead, in whichever pod it was."""

from collections.abc import Mapping

from stagewire.ledger.sending.payloads import Receiver
from stagewire.protocol.peer import Probe

PROBE_SECONDS = 1.0  # a batch waits this long before anyone is asked, and between askings


class Search:
    def __init__(self, receivers: Mapping[str, Receiver]) -> None:
        self._receivers = receivers
        self._absent: dict[int, set[str]] = {}  # by reader, the pods that do not have it
        self._next_probe = 0.0

    def absent(self, reader: int, uid: str) -> None:
        if reader in self._absent:
            self._absent[reader].add(uid)

    def dead(self, readers: set[int], now: float) -> set[int]:
        """Those of these that every listed pod has denied. One that is silent may yet have them."""
        self._absent = {reader: self._absent.get(reader, set()) for reader in readers}
        if readers and now >= self._next_probe:
            self._next_probe = now + PROBE_SECONDS
            for reader, denied in self._absent.items():
                for uid in self._receivers.keys() - denied:
                    self._receivers[uid].tell(Probe(reader))
        return {
            reader for reader, denied in self._absent.items() if denied >= self._receivers.keys()
        }
