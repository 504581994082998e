"""The sending side's network: admitting receivers, and serving them from the outboxes."""

import asyncio
import logging
import socket
from collections.abc import Callable
from pathlib import Path

from stagewire.agent import trust
from stagewire.agent.channel import Link
from stagewire.agent.settings import Settings
from stagewire.agent.standalone import StandaloneController
from stagewire.codec.checksum import new_hasher
from stagewire.engines.shared_memory import serve_shares
from stagewire.engines.stream.pushing import Pusher
from stagewire.engines.stream.server import StreamServer
from stagewire.engines.stream.stripes import FEW_CONNECTIONS, MOST_CONNECTIONS
from stagewire.errors import ProtocolError
from stagewire.ledger.pod import Ledger
from stagewire.protocol import Message, peer

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 256  # beyond this the oldest is dropped, so silent strangers keep nobody out
MAX_BULK = 64  # connections from one receiver for each interface, of which it needs fifty


class Receivers:
    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        data_hosts: dict[str, str],
        catch_up: Callable[[], None],
        changed: Callable[[], None],
        standalone: StandaloneController | None,
    ) -> None:
        new_hasher()  # a bare host that lacks xxhash is told now, and not at the first payload
        self.refused = 0
        self._standalone = standalone
        self._ledger = ledger
        self._settings = settings
        self._data_hosts = data_hosts
        self._catch_up = catch_up
        self._changed = changed
        self._links: dict[tuple[str, str], _ReceiverLink] = {}  # by stage and UID
        self._handshakes: dict[asyncio.Task[None], None] = {}

    async def serve(self, listener: socket.socket, moved: bool) -> None:
        """With `moved`, only send receivers on to the interfaces for data."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:  # out of descriptors, say
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(trust.HANDSHAKE_SECONDS)
                continue
            if len(self._handshakes) >= MAX_HANDSHAKES:
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.cancel()
            task = asyncio.create_task(self._admit(connection, moved))
            self._handshakes[task] = None
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))
            await asyncio.sleep(0)  # accepting does not yield while connections are queued

    def drop_unlisted(self) -> None:
        for link in list(self._links.values()):
            if link.uid not in link.outbox.receivers:
                link.close("its pod is gone")

    def close(self) -> None:
        for link in list(self._links.values()):
            link.close("this agent is stopping")

    async def _admit(self, connection: socket.socket, moved: bool) -> None:
        try:
            trust.prepare(connection)
            async with asyncio.timeout(trust.HANDSHAKE_SECONDS):
                opened = await trust.identify(connection, self._settings)
                if self._standalone:
                    self._standalone.admit(opened.greeting.uid)
                refusal = self._refusal(opened)
                await trust.tell(
                    connection, peer.Verdict(refusal, {} if refusal else self._data_hosts, moved)
                )
                if moved:
                    connection.close()
                    return
                if not refusal and opened.greeting.purpose != "link":
                    connection = await opened.secured()
                if refusal or self._refusal(opened):
                    raise ProtocolError(refusal)
                await self._attach(connection, opened)
        except (OSError, ProtocolError) as error:
            self.refused += 1
            log.debug("refused a connection: %r", error)
            connection.close()
            return
        except asyncio.CancelledError:
            connection.close()
            raise

    async def _attach(self, connection: socket.socket, opened: trust.Opened) -> None:
        uid, stage, purpose = opened.greeting.uid, opened.greeting.stage, opened.greeting.purpose
        if purpose == "bulk":
            self._links[stage, uid].add_stream(connection, opened.greeting.number)
        elif purpose == "share":
            self._links[stage, uid].add_sharer(connection, self._settings.folder)
        else:
            checksum = self._settings.config.transport.checksum is not False
            link = _ReceiverLink(
                stage, uid, self._ledger, self._links, self._catch_up, self._changed, checksum
            )
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: link, connection, ssl=opened.tls.context if opened.tls else None
            )

    def _refusal(self, opened: trust.Opened) -> str:
        greeting = opened.greeting
        outbox = self._ledger.outboxes.get(greeting.stage)
        if outbox is None:
            return f"the sender has no edge to {greeting.stage}"
        if greeting.uid not in outbox.receivers:
            return "the sender has not been told of this receiver"
        if greeting.purpose != "link" and (greeting.stage, greeting.uid) not in self._links:
            return "the sender has no link to this receiver"
        if greeting.purpose != "link":
            own = self._links[greeting.stage, greeting.uid].connections
            if own >= (most := MAX_BULK * max(len(self._data_hosts), 1)):
                return f"the sender has {most} connections from this receiver"
            is_extra = greeting.purpose == "bulk" and own >= FEW_CONNECTIONS
            if is_extra and sum(x.connections for x in self._links.values()) >= MOST_CONNECTIONS:
                return f"the sender has {MOST_CONNECTIONS} connections"
        on_node = opened.connection.family == socket.AF_UNIX
        if on_node != (greeting.purpose == "share") or (on_node and greeting.tls):
            return "the host folder is for sharing memory, and nothing else is"
        if self._settings.config.transport.tls and not on_node and not greeting.tls:
            return "the sender requires TLS"
        return ""


class _ReceiverLink(Link[peer.FromReceiver]):
    def __init__(
        self,
        stage: str,
        uid: str,
        ledger: Ledger,
        links: dict[tuple[str, str], "_ReceiverLink"],
        catch_up: Callable[[], None],
        changed: Callable[[], None],
        checksum: bool,
    ) -> None:
        super().__init__(peer.FromReceiver, checksum=checksum)
        self._checksum = checksum
        self.uid = uid
        self.outbox = ledger.outboxes[stage]
        self._stage = stage
        self._links = links
        self._changed = changed
        self._catch_up = catch_up
        self._streams: set[StreamServer] = set()
        self._pusher = Pusher(self._streams)
        self._previewed: set[int] = set()  # the receiver may have begun to fetch these
        self._sharers: set[asyncio.Task[None]] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if previous := self._links.get((self._stage, self.uid)):
            previous.close("it has dialled again")
        self._links[self._stage, self.uid] = self
        if self.uid in self.outbox.receivers:
            self.outbox.link_up(self.uid, self)
            self._changed()
        else:
            self.close("its pod is gone")

    def send(self, message: Message) -> None:
        if type(message) is peer.Written:
            self._previewed.add(message.id)
        elif type(message) is peer.Gone:
            self._previewed.discard(message.id)
        for claim in peer.claims_in(message):
            if claim.id in self._previewed:
                self._previewed.remove(claim.id)
            elif not claim.data:
                self._pusher.push(claim)
        self.write(self._frame(message))

    def received(self, message: peer.FromReceiver) -> None:
        if type(message) is peer.Standby:
            self._pusher.stand_by(message)
        elif type(message) is peer.HangUp:
            for stream in self._streams:
                if stream.number == message.number:
                    stream.close()
        else:
            self._catch_up()
            self.outbox.receive(self.uid, message)

    def ended(self, reason: str) -> None:
        del self._links[self._stage, self.uid]
        for stream in self._streams:
            stream.close()
        for sharer in self._sharers:
            sharer.cancel()
        if self.uid in self.outbox.receivers:
            self.outbox.link_down(self.uid)
        self._changed()

    @property
    def connections(self) -> int:
        return len(self._streams) + len(self._sharers)

    def add_stream(self, connection: socket.socket, number: int) -> None:
        StreamServer(
            connection, number, self.outbox, self.uid, self._streams, checksum=self._checksum
        )

    def add_sharer(self, connection: socket.socket, pool_folder: Path) -> None:
        sharer = asyncio.create_task(serve_shares(connection, self.outbox, self.uid, pool_folder))
        self._sharers.add(sharer)
        sharer.add_done_callback(self._sharers.remove)
