"""Reads through one `kubectl proxy`. A kubectl for each poll would take a quarter of a core."""

import contextlib
import http.client
import json
import socket
import subprocess
from urllib.parse import urlencode


class Refused(Exception):
    pass


@contextlib.contextmanager
def proxy(cluster):
    (path := _socket_of(cluster)).unlink(missing_ok=True)
    argv = ["kubectl", f"--kubeconfig={cluster.kubeconfig}", "proxy", f"--unix-socket={path}"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"Starting to serve")
            yield
        finally:
            process.kill()


def read(cluster, path, **query):
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(_socket_of(cluster)))
        connection.request("GET", f"{path}?{urlencode(query)}")
        reply = connection.getresponse()
        if reply.status != http.client.OK:
            raise Refused(reply.read().decode())
        return json.load(reply)


def _socket_of(cluster):
    return cluster.folder / "api"
