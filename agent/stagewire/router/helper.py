"""A server on loopback that answers two questions of vllm-router's.

- Which models are there? It asks only a worker that it knows from Kubernetes' list of pods. So this
  gives it a list with one pod, which is this server, and passes the question on to a real worker.
- Is this API key valid? It sends its own key to the workers, and would otherwise let anyone in.
"""

import hmac
import json
import threading
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stagewire.protocol.local import Server

HOST = "127.0.0.1"
SELECTOR = "serves", "models"
_POD = {
    "metadata": {"name": "models", "namespace": "stagewire", "labels": dict([SELECTOR])},
    "status": {
        "phase": "Running",
        "podIP": HOST,
        "conditions": [{"type": "Ready", "status": "True"}],
    },
}
_PODS = {
    "apiVersion": "v1",
    "kind": "PodList",
    "metadata": {"resourceVersion": "1"},
    "items": [_POD],
}
_WATCH_SECONDS = 240.0  # after which it watches again


def fetch(host: str, port: int, path: str, timeout: float, key: str = "") -> tuple[int, bytes]:
    """Raises OSError or HTTPException."""
    connection = HTTPConnection(host, port, timeout=timeout)
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


class Helper(ThreadingHTTPServer):
    def __init__(self, api_key: str) -> None:
        super().__init__((HOST, 0), _Handler)
        self.api_key = api_key
        self.workers: Sequence[Server] = ()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.server_port}"

    @property
    def kubeconfig(self) -> str:
        return json.dumps(
            {
                "clusters": [{"name": "here", "cluster": {"server": self.url}}],
                "users": [{"name": "here", "user": {}}],
                "contexts": [{"name": "here", "context": {"cluster": "here", "user": "here"}}],
                "current-context": "here",
            }
        )


class _Handler(BaseHTTPRequestHandler):
    server: Helper

    def do_GET(self) -> None:
        status, body = self._answer()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """The router logs what it asks."""

    def _answer(self) -> tuple[int, bytes]:
        path, _, query = self.path.partition("?")
        if path == "/api/v1/pods" and "watch=true" in query:
            threading.Event().wait(_WATCH_SECONDS)
            return HTTPStatus.OK, b""
        if path == "/api/v1/pods":
            return HTTPStatus.OK, json.dumps(_PODS).encode()
        if path in ("/health", "/metrics"):
            return HTTPStatus.OK, b""
        if not self._is_authorized():
            return HTTPStatus.UNAUTHORIZED, b""
        if path == "/authorize":
            return HTTPStatus.OK, b""
        return self._models() if path == "/v1/models" else (HTTPStatus.NOT_FOUND, b"")

    def _is_authorized(self) -> bool:
        key, given = self.server.api_key, self.headers.get("Authorization", "")
        return not key or hmac.compare_digest(given.encode(), f"Bearer {key}".encode())

    def _models(self) -> tuple[int, bytes]:
        for worker in self.server.workers:
            try:
                return fetch(worker.host, worker.port, "/v1/models", 5.0, self.server.api_key)
            except (OSError, HTTPException):
                continue
        return HTTPStatus.SERVICE_UNAVAILABLE, b'{"error": "no worker answers"}'
