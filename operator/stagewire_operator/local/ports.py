"""Choosing ports on a machine where other runs may be choosing too.

A program may bind its port minutes after it was chosen, once its model has loaded. Until then the
port looks free. So a run also reserves each port, by binding an abstract Unix socket that is named
after it. Those belong to the network namespace, as ports do, and vanish with their process.
"""

import errno
import socket

from stagewire.addresses import free_port
from stagewire_operator.local import HOST

_TAKEN = errno.EADDRINUSE, errno.EACCES  # the second is for a port below 1024


class PortsInUse:
    """Contains the ports that cannot be bound just now, on loopback or on `host`."""

    def __init__(self, host: str = HOST) -> None:
        self._hosts = {HOST, host}

    def __contains__(self, port: object) -> bool:
        assert isinstance(port, int)
        try:
            for host in self._hosts:
                free_port(host, port)
        except OSError as error:
            if error.errno not in _TAKEN:
                raise
            return True
        return False


class PortsOfOthers:
    """Also contains those that another run has reserved. A port that it lacks is now reserved."""

    def __init__(self, host: str) -> None:
        self._in_use = PortsInUse(host)
        self._reserved: dict[object, socket.socket] = {}

    def __contains__(self, port: object) -> bool:
        if port in self._reserved:
            return False
        # Reserved first, as the probe binds the port, and must not get in its owner's way.
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0stagewire-port-{port}")
        except OSError as error:
            reservation.close()
            if error.errno != errno.EADDRINUSE:
                raise
            return True
        if is_in_use := port in self._in_use:
            reservation.close()
        else:
            self._reserved[port] = reservation
        return is_in_use

    def release(self) -> None:
        while self._reserved:
            self._reserved.popitem()[1].close()
