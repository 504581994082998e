"""How a receiver reaches one sender: at its pod's address, or on the interfaces that it names."""

import socket
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from stagewire.addresses import family_of
from stagewire.agent import trust
from stagewire.agent.settings import Settings
from stagewire.protocol.control import Sender
from stagewire.protocol.peer import Purpose


class Dialer:
    """Only the sender knows its addresses on transport.interface, so it tells whoever dials it."""

    def __init__(
        self, sender: Sender, settings: Settings, stage: str, own_hosts: Mapping[str, str]
    ) -> None:
        self.interfaces = [""]  # the link's is first
        self._sender, self._own_hosts = sender, own_hosts
        self._dial = partial(trust.dial, settings=settings, stage=stage)
        self._hosts: dict[str, str] = {}  # by interface

    async def link(self) -> trust.Opened:
        """Once several interfaces are known, it no longer depends on the pod's own."""
        if len(self._hosts) > 1:
            return await self._link_on_any()
        try:
            opened = await self._dial(self._sender, purpose="link")
        except trust.Moved as moved:
            self._hosts = moved.hosts
            return await self._link_on_any()
        self._note_link(opened, self._sender.host)
        return opened

    async def bulk(self, interface: str, number: int) -> socket.socket:
        return await (await self._dial_on(interface, "bulk", number)).secured()

    async def share(self) -> socket.socket:
        return (await self._dial(self._sender, purpose="share")).connection

    async def _link_on_any(self) -> trust.Opened:
        """The last link's interface is tried last, as that link may have ended with it."""
        failures = []
        for interface in sorted(self._hosts, key=self.interfaces[0].__eq__):
            host = self._hosts[interface]
            try:
                opened = await self._dial_on(interface, "link")
            except OSError as error:
                failures.append(f"{error.strerror or 'no answer'} at {host}")
            except trust.Moved:
                failures.append(f"it no longer uses {host}")
            else:
                self._note_link(opened, host)
                return opened
        self._hosts = {}
        raise ConnectionError(f"{' and '.join(failures)}, on its transport.interface")

    def _note_link(self, opened: trust.Opened, host: str) -> None:
        self._hosts = opened.hosts or {"": host}
        self.interfaces = sorted(self._hosts, key=lambda each: self._hosts[each] != host)

    async def _dial_on(self, interface: str, purpose: Purpose, number: int = 0) -> trust.Opened:
        """Cards that share a subnet are told apart by the source address, so that is set."""
        host, source = self._hosts[interface], self._own_hosts.get(interface, "")
        if len(self._hosts) == 1 or family_of(source) != family_of(host):
            source = ""
        sender = replace(self._sender, host=host)
        return await self._dial(sender, purpose=purpose, number=number, source=source)
