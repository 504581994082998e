"""The receiving side's network: a link to each listed sender, dialled again whenever it drops."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping

from stagewire.agent import trust
from stagewire.agent.channel import Link
from stagewire.agent.dialing import Dialer
from stagewire.agent.settings import Settings
from stagewire.engines.shared_memory import ShareClient
from stagewire.engines.stream.client import StreamClient
from stagewire.engines.stream.stripes import Stripes
from stagewire.errors import ProtocolError
from stagewire.ledger.interfaces import Fetch
from stagewire.ledger.pod import Ledger
from stagewire.ledger.receiving.inbox import Inbox
from stagewire.protocol import peer
from stagewire.protocol.address import REPLICA_EDGE
from stagewire.protocol.control import Routes, Sender

log = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 0.02, 1.0


class Senders:
    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        data_hosts: Mapping[str, str],
        changed: Callable[[], None],
    ) -> None:
        self.errors: dict[str, str] = {}
        self._ledger = ledger
        self._settings = settings
        self._data_hosts = data_hosts
        self._changed = changed
        self._keepers: dict[tuple[str, Sender], asyncio.Task[None]] = {}
        self._stripes: set[Stripes] = set()
        self._links: dict[tuple[str, Sender], _SenderLink] = {}

    def assign(self, routes: Routes) -> None:
        inbound = routes.inbound.items()
        listed = {
            (stage, s) for stage, each in inbound if stage in self._ledger.inboxes for s in each
        }
        for route in self._keepers.keys() - listed:
            self._keepers.pop(route).cancel()
            self.errors.pop(route[1].uid, None)
            if link := self._links.pop(route, None):
                link.cancel()
        for route in listed - self._keepers.keys():
            self._keepers[route] = asyncio.create_task(self._keep_link(*route))

    async def _keep_link(self, stage: str, sender: Sender) -> None:
        loop = asyncio.get_running_loop()
        ours = REPLICA_EDGE if stage == REPLICA_EDGE else self._settings.config.stage
        dialer, delay = Dialer(sender, self._settings, ours, self._data_hosts), _FIRST_RETRY
        while True:
            started, level = loop.time(), logging.INFO
            try:
                reason = await self._hold_link(stage, sender, dialer)
            except TimeoutError:
                reason = "no answer"
            except ConnectionRefusedError:
                reason = "connection refused"
            except (OSError, ProtocolError) as error:
                reason = str(error)
                if isinstance(error, ProtocolError) and self._settings.config.standalone:
                    level = logging.WARNING  # no operator's status will show it
            if self.errors.get(sender.uid) != reason:
                log.log(level, "no link to %s: %s", sender.pod, reason)
                self.errors[sender.uid] = reason
                self._changed()
            if loop.time() - started > _LONGEST_RETRY:
                delay = _FIRST_RETRY
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY)

    async def _hold_link(self, stage: str, sender: Sender, dialer: Dialer) -> str:
        """Connect, and return why the link ended."""
        connection, _, tls, _ = await dialer.link()
        link = _SenderLink(self._ledger.inboxes[stage], sender, dialer, self._stripes)
        self._links[stage, sender] = link
        await asyncio.get_running_loop().create_connection(
            lambda: link,
            sock=connection,
            ssl=tls.context if tls else None,
            server_hostname=tls.server_name if tls else None,
            ssl_handshake_timeout=trust.HANDSHAKE_SECONDS if tls else None,
        )
        log.info("linked to %s", sender.pod)
        self.errors.pop(sender.uid, None)
        self._changed()
        return await link.end


class _SenderLink(Link[peer.FromSender]):
    def __init__(self, inbox: Inbox, sender: Sender, dialer: Dialer, stripes: set[Stripes]) -> None:
        super().__init__(peer.FromSender)
        self.end: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._uid = sender.uid
        self._inbox = inbox
        self._stream = StreamClient(
            self._inbox,
            dialer,
            self.send,
            lambda error: self.close(f"a fetch failed: {error}"),
            stripes,
            takes_pushes=not sender.near,  # whose payloads are mostly mapped
        )
        self._sharing = ShareClient(self._inbox, dialer.share)

    def cancel(self) -> None:
        """End the link, even one that is still being set up."""
        self.end.cancel()
        self.close("its pod is gone")

    def fetch(self, fetch: Fetch) -> None:
        self._stream.fetch(fetch)

    def abort(self, fetch: Fetch) -> None:
        self._stream.abort(fetch)

    def share(self, fetch: Fetch) -> None:
        self._sharing.share(fetch)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self.end.cancelled():
            self.cancel()
        else:
            self._inbox.link_up(self._uid, self)

    def received(self, message: peer.FromSender) -> None:
        if (claims := peer.claims_in(message)) and (large := self._unfetched(claims)):
            with self._stream.hearing_of(large):
                self._inbox.receive(self._uid, message)
        else:
            self._inbox.receive(self._uid, message)

    def _unfetched(self, claims: Iterable[peer.Claim]) -> list[peer.Claim]:
        """Those that neither carry their bytes nor follow a preview."""
        previewed = self._inbox.senders[self._uid].claimed
        return [each for each in claims if not each.data and each.id not in previewed]

    def ended(self, reason: str) -> None:
        self._inbox.link_down(self._uid)
        self._stream.close()
        self._sharing.close()
        if not self.end.done():
            self.end.set_result(reason)
