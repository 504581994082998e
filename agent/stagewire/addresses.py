"""Where to listen: this host's addresses, and whether ports are free. Nothing is dialled."""

import errno
import ipaddress
import socket
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from pathlib import Path

from stagewire.errors import StagewireError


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
    """Returns `wanted` if it is free, or any free port if it is 0. Raises OSError."""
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
    """The address on the default route's interface, or else any other, or else loopback.

    IPv4 is preferred.
    """
    rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    routed = [row[0] for row in sorted(rows, key=lambda row: (row[1] != "0" * 8, int(row[6])))]
    interfaces = _interfaces()
    found = (address for name in [*routed, *interfaces] for address in interfaces.get(name, ()))
    return min(filterfalse(is_loopback, found), key=family_of, default="127.0.0.1")


def addresses_on(names: Sequence[str], pod_host: str, need_all: bool = True) -> dict[str, str]:
    """Each interface's address: of the same family as `pod_host`, if it has both."""
    interfaces = _interfaces() if names else {}
    found = {
        name: min(interfaces[name], key=lambda each: family_of(each) != family_of(pod_host))
        for name in names
        if interfaces.get(name)
    }
    missing = next((name for name in names if name not in found), None)
    if missing is None or (found and not need_all):
        return found
    if missing in interfaces:
        raise StagewireError(f"transport.interface names {missing}, which has no address")
    raise StagewireError(
        f"transport.interface names {missing}, and this pod has only {', '.join(interfaces)};"
        " a node's own interfaces need hostNetwork"
    )


def _interfaces() -> dict[str, list[str]]:
    """Each interface's IP addresses, but for those that need a zone to be dialled."""
    import psutil  # here, as a connector in a pod needs only msgspec, and an idle agent is smaller

    def is_usable(family: int, address: str) -> bool:
        return family in (socket.AF_INET, socket.AF_INET6) and "%" not in address

    return {
        name: [each.address for each in found if is_usable(each.family, each.address)]
        for name, found in psutil.net_if_addrs().items()
    }
