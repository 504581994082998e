"""Between pods of one node: a read-only descriptor of the sender's pool, in place of the bytes.

The descriptor travels on a unix socket in the host folder, after the same handshake as on any other
connection. It carries a lock that keeps the payload in place for as long as anyone has it mapped.
"""

import asyncio
import logging
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from stagewire.engines.sockets import read_message, until_ready
from stagewire.errors import ProtocolError
from stagewire.ledger.interfaces import Fetch, SharedPool
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.ledger.sending.outbox import Outbox
from stagewire.protocol import peer
from stagewire.protocol.framing import frame
from stagewire.protocol.local import Extent
from stagewire.shared.locks import open_viewing

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 5.0
_RETRY_SECONDS = 30.0  # after a failure, payloads are fetched for this long


async def serve_shares(
    connection: socket.socket, outbox: Outbox, uid: str, pool_folder: Path
) -> None:
    loop = asyncio.get_running_loop()
    try:
        while True:
            found = outbox.sharing.share(uid, (await read_message(connection, peer.Share)).id)
            if found is None:
                await loop.sock_sendall(connection, frame(peer.Shared([])))
                continue
            token, extents = found
            answer, descriptor = frame(peer.Shared(extents)), open_viewing(pool_folder, token)
            try:
                sent = socket.send_fds(connection, [answer], [descriptor], socket.MSG_NOSIGNAL)
            finally:
                os.close(descriptor)
            await loop.sock_sendall(connection, answer[sent:])
    except (OSError, ProtocolError) as error:
        log.debug("stopped sharing: %r", error)
    finally:
        connection.close()


@dataclass
class _SharedPool:
    descriptor: int
    extents: list[Extent]

    def fileno(self) -> int:
        return self.descriptor

    def close(self) -> None:
        os.close(self.descriptor)


class ShareClient:
    """A receiver's connection to one sender on its node. Any failure means: fetch it instead."""

    def __init__(self, inbox: Inbox, dial: Callable[[], Awaitable[socket.socket]]) -> None:
        self._inbox = inbox
        self._dial = dial
        self._connection: socket.socket | None = None
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._retry_at = 0.0

    def share(self, fetch: Fetch) -> None:
        loop = asyncio.get_running_loop()

        async def run() -> None:
            async with self._turn:
                loop.call_soon(self._inbox.share_ended, fetch, await self._try(fetch.id))

        task = loop.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    def close(self) -> None:
        self._retry_at = math.inf
        if not self._turn.locked():
            self._hang_up()

    async def _try(self, id_: int) -> SharedPool | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                self._connection = self._connection or await self._dial()
                return await _request(self._connection, id_)
        except (OSError, ProtocolError) as error:
            log.warning("cannot share a sender's memory, so using the network: %r", error)
            self._retry_at = max(self._retry_at, time.monotonic() + _RETRY_SECONDS)
            return None
        finally:
            if time.monotonic() < self._retry_at:
                self._hang_up()

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


async def _request(connection: socket.socket, id_: int) -> SharedPool | None:
    await asyncio.get_running_loop().sock_sendall(connection, frame(peer.Share(id_)))
    await until_ready(connection)
    data, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 1)
    try:
        extents = (await read_message(connection, peer.Shared, data)).extents
        return _SharedPool(descriptors.pop(), extents) if extents and descriptors else None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
