"""What stands in for the operator, for an agent that a program has started on a bare host.

It admits any receiver that proves the secret, dials the senders that its programs name, and ends
with the last of those programs.
"""

import asyncio
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Callable

from stagewire.agent.settings import Settings
from stagewire.errors import ProtocolError
from stagewire.pool.layout import PEERS_EDGE
from stagewire.protocol.control import (
    MEMBERS_FILE,
    Assignment,
    Outbound,
    Pulse,
    Report,
    Routes,
    Sender,
    Standalone,
)

_LOOK_SECONDS = 0.1
_ANY_SIZE = 1 << 40  # nobody tells us of a sender's budget


class StandIn:
    """Has the calls of a ControlServer."""

    def __init__(
        self,
        settings: Settings,
        terms: Standalone,
        assign: Callable[[Assignment], None],
        report: Callable[[], Report],
    ) -> None:
        self._settings = settings
        self._terms = terms
        self._assign = assign
        self._report = report
        saved = settings.load_assignment() or Assignment(settings.uid, 0, Routes())
        self._number, now = saved.number, time.monotonic()
        # With when each was last heard of.
        self._senders = dict.fromkeys(saved.routes.inbound.get(PEERS_EDGE, ()), now)
        outbound = saved.routes.outbound.get(PEERS_EDGE, Outbound(0, ()))
        self._receivers = dict.fromkeys(outbound.receivers, now)

    def meet(self, host: str, port: int) -> None:
        name = f"{host}:{port}"
        sender = Sender(str(uuid.uuid5(uuid.NAMESPACE_URL, name)), name, host, port, _ANY_SIZE)
        known, self._senders[sender] = sender in self._senders, time.monotonic()
        if not known:
            self._publish()

    def admit(self, uid: str) -> None:
        try:
            uuid.UUID(uid)
        except ValueError:
            raise ProtocolError("the receiver's UID is malformed") from None
        known, self._receivers[uid] = uid in self._receivers, time.monotonic()
        if not known:
            self._publish()

    async def serve(self) -> None:
        self._publish()
        with (self._settings.folder / MEMBERS_FILE).open() as members:
            while True:
                await asyncio.sleep(_LOOK_SECONDS)
                try:
                    fcntl.flock(members, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                # Moved first, and with the lock held, so that no newcomer meets what is left.
                folder = self._settings.folder
                shutil.rmtree(folder.rename(f"{folder}-{os.getpid()}"), ignore_errors=True)
                os._exit(0)

    async def pulse(self, pulse: Pulse) -> None:
        """Forget peers that have been away for longer than any payload lives."""
        report, now = self._report(), time.monotonic()
        linked = {*report.senders[PEERS_EDGE], *report.receivers[PEERS_EDGE]}
        cutoff, before = now - self._terms.ttl, len(self._senders) + len(self._receivers)
        self._senders |= {sender: now for sender in self._senders if sender.uid in linked}
        self._receivers |= {uid: now for uid in self._receivers if uid in linked}
        self._senders = {sender: at for sender, at in self._senders.items() if at > cutoff}
        self._receivers = {uid: at for uid, at in self._receivers.items() if at > cutoff}
        if len(self._senders) + len(self._receivers) < before:
            self._publish()

    def report_soon(self) -> None:
        """There is nobody to tell."""

    async def close(self, last_report: Report) -> None:
        """The folder stays, for a successor."""

    def _publish(self) -> None:
        self._number += 1
        terms = self._terms
        outbound = Outbound(terms.ttl, tuple(self._receivers), evict_after=terms.evict_after)
        routes = Routes({PEERS_EDGE: tuple(self._senders)}, {PEERS_EDGE: outbound})
        self._assign(Assignment(self._settings.uid, self._number, routes))
