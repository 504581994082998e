"""Where to listen: this host's addresses, and whether ports are free. Nothing is dialled."""

import errno
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Iterable
from pathlib import Path

from stagewire.errors import StagewireError

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")  # the interface's name, and its address
_GLOBAL_SCOPES = ("00", "10")  # and the host's, for loopback; a link's needs a zone to be dialled


class PortInUse(StagewireError):
    """The operator answers this by making another pod, with other ports."""


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def require_free(host: str, ports: Iterable[int]) -> None:
    for port in ports:
        try:
            free_port(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise PortInUse(f"another process on this host holds port {port}") from None


def free_port(host: str, wanted: int = 0) -> int:
    """`wanted`, or with 0 any. Raises OSError."""
    with socket.create_server((host, wanted), family=family_of(host)) as probe:
        return int(probe.getsockname()[1])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_local(host: str) -> bool:
    try:
        return bool(free_port(host))
    except OSError:
        return False


def main_address() -> str:
    """On the interface of the default route, or else on any other; loopback if there is none."""
    rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    routed = [row[0] for row in sorted(rows, key=lambda row: (row[1] != "0" * 8, int(row[6])))]
    names = [*routed, *(name for _, name in socket.if_nameindex())]
    found = (address for lookup in (_ipv4, _ipv6) for name in names for address in lookup(name))
    return next((address for address in found if not is_loopback(address)), "127.0.0.1")


def address_on(interface: str, pod_host: str) -> str:
    """Of the same family as the pod's own address, if the interface has both."""
    names = [name for _, name in socket.if_nameindex()]
    if interface not in names:
        raise StagewireError(
            f"transport.interface is {interface}, and this pod has only {', '.join(names)};"
            " a node's own interfaces need hostNetwork"
        )
    found = [*_ipv4(interface), *_ipv6(interface)]
    if not found:
        raise StagewireError(f"transport.interface is {interface}, which has no address")
    return min(found, key=lambda address: family_of(address) != family_of(pod_host))


def _ipv4(interface: str) -> list[str]:
    with socket.socket() as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, _IFREQ.pack(interface.encode(), b""))
        except OSError:
            return []
    return [socket.inet_ntoa(_IFREQ.unpack(answer)[1])]


def _ipv6(interface: str) -> list[str]:
    table = Path("/proc/net/if_inet6")
    rows = map(str.split, table.read_text().splitlines()) if table.exists() else ()
    return [
        str(ipaddress.IPv6Address(bytes.fromhex(address)))
        for address, _, _, scope, _, name in rows
        if name == interface and scope in _GLOBAL_SCOPES
    ]
