"""Agents that share an event loop, and are linked in memory."""

import asyncio
import itertools
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stagewire.agent.clients import ProgramChannel, ServerContext
from stagewire.agent.doorbell import DoorbellReader
from stagewire.agent.programs import Programs
from stagewire.ledger.interfaces import Fetch, Outcome, Time
from stagewire.ledger.pod import Ledger
from stagewire.pool.layout import FUTEX_AT, EdgeEnd
from stagewire.pool.tokens import tokens
from stagewire.protocol import peer
from stagewire.protocol.framing import FrameReader, frame
from stagewire.protocol.local import SOCKET_NAME, Welcome
from stagewire.shared.doorbell import Doorbell
from stagewire.shared.futex import Futex
from stagewire.shared.locks import Locks
from stagewire.shared.poolfile import open_pool, pool_id, touch_pool

_GRACE_SECONDS = 30.0


class Pod:
    """Make it, and use it, on the loop."""

    def __init__(
        self, stage: str, edges: tuple[EdgeEnd, ...], folder: Path, changed: Callable[[], Any]
    ) -> None:
        self.stage, self.uid, self.socket = stage, str(uuid.uuid4()), folder / SOCKET_NAME
        folder.mkdir()
        touch_pool(folder)
        pool, self._loop = open_pool(folder, edges), asyncio.get_running_loop()
        self._locks, self._doorbell = Locks(folder), Doorbell.install(folder)
        clock = Time(time.monotonic, self._loop.call_later, time.time() - time.monotonic())
        self.ledger = ledger = Ledger(
            memoryview(pool),
            edges,
            self._locks.is_locked,
            tokens(os.urandom(8)),
            clock,
            stage,
            self.uid,
            Futex(memoryview(pool)[FUTEX_AT:]).wake,
        )
        self.programs = Programs(ledger.leases, changed)
        self._context = ServerContext(
            ledger,
            DoorbellReader(self._doorbell, ledger),
            Welcome(stage, _GRACE_SECONDS, pool_id(pool), uid=self.uid, edges=edges),
            ledger.drain,
            ledger.figures,
            None,
            self.programs,
        )

    async def listen(self) -> None:
        self._server = await self._loop.create_unix_server(
            lambda: ProgramChannel(self._context), str(self.socket)
        )

    def tick(self) -> None:
        self._context.doorbell.catch_up()
        self.ledger.tick()

    def close(self) -> None:
        self._server.close()
        for connection in list(self.programs.connections):
            if isinstance(connection, ProgramChannel):
                connection.close("the pipeline was closed")
        self._loop.remove_reader(self._doorbell.descriptor)


class Link:
    """The receiver's end of a link. It is up from the start."""

    def __init__(self, sender: Pod, receiver: Pod) -> None:
        self._outbox = outbox = sender.ledger.outboxes[receiver.stage]
        self._inbox = inbox = receiver.ledger.inboxes[sender.stage]
        self._receiver = receiver.uid
        self.send = _Direction(outbox.receive, receiver.uid, peer.FromReceiver).send
        outbox.link_up(receiver.uid, _Direction(inbox.receive, sender.uid, peer.FromSender))
        inbox.link_up(sender.uid, self)

    def fetch(self, fetch: Fetch) -> None:
        asyncio.get_running_loop().call_soon(self._copy, fetch)

    def abort(self, fetch: Fetch) -> None:
        """Each ends at once anyway."""

    def share(self, fetch: Fetch) -> None:
        asyncio.get_running_loop().call_soon(self._inbox.share_ended, fetch, None)

    def _copy(self, fetch: Fetch) -> None:
        if read := self._outbox.begin_read(self._receiver, fetch.id, fetch.start, len(fetch.into)):
            starts = itertools.accumulate(map(len, read.parts), initial=0)
            for start, part in zip(starts, read.parts, strict=False):
                fetch.into[start : start + len(part)] = part
            self._outbox.end_read(read)
        self._inbox.fetch_ended(fetch, Outcome.DONE if read else Outcome.GONE)


class _Direction:
    def __init__(self, receive: Callable[[str, Any], None], uid: str, kind: Any) -> None:
        self._receive, self._uid, self._reader = receive, uid, FrameReader[Any](kind)

    def send(self, message: Any) -> None:
        for copy in self._reader.feed(frame(message)):
            asyncio.get_running_loop().call_soon(self._receive, self._uid, copy)
