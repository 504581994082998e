"""The operator's part, for an agent that a program has started on a bare host.

It admits any receiver that proves the secret, dials the senders that its programs name, and drains
and ends when the last of those programs has left, whether it closed, exited or was killed.
"""

import asyncio
import contextlib
import logging
import math
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from typing import NoReturn

from stagewire.agent.settings import Settings
from stagewire.errors import ProtocolError
from stagewire.ledger.pod import Ledger
from stagewire.pool.layout import PEERS_EDGE
from stagewire.protocol.control import (
    Assignment,
    Heartbeat,
    Outbound,
    Report,
    Routes,
    Sender,
    Standalone,
)
from stagewire.standalone.folder import LOG, MEMBERS, folder_lock, is_locked

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_MOST_NAMED = 20  # keys in a report
_ANY_SIZE = 1 << 40  # nobody tells us of a sender's budget


class StandaloneController:
    """Has the calls of a ControlServer."""

    def __init__(
        self,
        settings: Settings,
        config: Standalone,
        ledger: Ledger,
        assign: Callable[[Assignment], None],
        report: Callable[[], Report],
    ) -> None:
        self._settings = settings
        self._config = config
        self._ledger = ledger
        self._inbox, self._outbox = ledger.inboxes[PEERS_EDGE], ledger.outboxes[PEERS_EDGE]
        self._drain_until = math.inf
        self._assign = assign
        self._report = report
        saved = settings.load_assignment() or Assignment(settings.uid, 0, Routes())
        self._number, now = saved.number, time.monotonic()
        # With when each was last heard of.
        self._senders = dict.fromkeys(saved.routes.inbound.get(PEERS_EDGE, ()), now)
        outbound = saved.routes.outbound.get(PEERS_EDGE, Outbound(0, ()))
        self._receivers = dict.fromkeys(outbound.receivers, now)

    def add_sender(self, host: str, port: int) -> None:
        self._drain_until = math.inf  # a program has joined, perhaps too briefly to be seen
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
        folder = self._settings.folder
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            with contextlib.suppress(BlockingIOError), folder_lock(folder, wait=False):
                if is_locked(folder / MEMBERS):
                    self._drain_until = math.inf
                else:
                    self._drain()

    async def heartbeat(self, heartbeat: Heartbeat) -> None:
        """Forget peers that have been away for longer than any payload lives."""
        report, now = self._report(), time.monotonic()
        linked = {*report.senders[PEERS_EDGE], *report.receivers[PEERS_EDGE]}
        cutoff, before = now - self._config.ttl, len(self._senders) + len(self._receivers)
        self._senders |= {sender: now for sender in self._senders if sender.uid in linked}
        self._receivers |= {uid: now for uid in self._receivers if uid in linked}
        self._senders = {sender: at for sender, at in self._senders.items() if at > cutoff}
        self._receivers = {uid: at for uid, at in self._receivers.items() if at > cutoff}
        if len(self._senders) + len(self._receivers) < before:
            self._publish()

    def report_soon(self) -> None:
        """There is nobody to tell."""

    async def close(self, last_report: Report) -> None:
        """After a signal. If a program is left, the folder stays for a successor."""
        with folder_lock(self._settings.folder):
            if not is_locked(self._settings.folder / MEMBERS):
                self._end()

    def _drain(self) -> None:
        """One step of it. A program may still join, so nothing is switched off."""
        is_drained = self._outbox.is_drained and not any(
            each.link for each in self._inbox.unsettled
        )
        if is_drained or time.monotonic() >= self._drain_until:
            self._end()
        if self._drain_until == math.inf:
            timeout = self._settings.config.drain_timeout
            self._drain_until = time.monotonic() + timeout
            log.info("waiting up to %gs for %d payloads", timeout, len(self._outbox.payloads))
        self._ledger.recall_unused()
        self._inbox.matching.close_idle()

    def _end(self) -> NoReturn:
        folder, timeout = self._settings.folder, self._settings.config.drain_timeout
        if keys := [payload.address.key for payload in self._outbox.payloads]:
            named = ", ".join(map(repr, keys[:_MOST_NAMED])) + ", ..." * (len(keys) > _MOST_NAMED)
            log.error(
                "%d payload%s not delivered, and lost: %s; close the sender later, or raise"
                " drain_timeout from %gs",
                len(keys),
                " was" if len(keys) == 1 else "s were",
                named,
                timeout,
            )
            if timeout and not is_locked(folder / LOG):  # no program is left to pass that on
                with contextlib.suppress(OSError):
                    _, kept = tempfile.mkstemp(prefix="stagewire-undelivered-", suffix=".log")
                    shutil.copyfile(folder / LOG, kept)
        # Moved first, and during our turn, so that no newcomer meets what is left.
        shutil.rmtree(folder.rename(f"{folder}-{os.getpid()}"), ignore_errors=True)
        os._exit(0)

    def _publish(self) -> None:
        self._number += 1
        outbound = Outbound(self._config.ttl, tuple(self._receivers))
        routes = Routes({PEERS_EDGE: tuple(self._senders)}, {PEERS_EDGE: outbound})
        self._assign(Assignment(self._settings.uid, self._number, routes))
