"""Query-read-cleanup, the way of vLLM-Omni's transfer-engine connectors.

A ZMQ REQ asks a ROUTER thread, backed by four workers, where the key is. Mooncake reads it, and a
second REQ frees it.
"""

from queue import SimpleQueue
from threading import Thread
from typing import Any

import msgspec
import zmq

from bench import methods
from bench.methods import mooncake
from bench.payloads import Value

_WORKERS = 4
_REPLIES = "inproc://replies"


class Sender(mooncake.Sender):
    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._places: dict[str, methods.Place] = {}
        self._context = zmq.Context()
        self._requests: SimpleQueue[list[bytes]] = SimpleQueue()
        router, replies = self._context.socket(zmq.ROUTER), self._context.socket(zmq.PULL)
        port = router.bind_to_random_port(f"tcp://{host}")
        replies.bind(_REPLIES)
        self.address = self.address, f"tcp://{host}:{port}"
        Thread(target=self._route, args=(router, replies), daemon=True).start()
        for _ in range(_WORKERS):
            Thread(target=self._work, daemon=True).start()

    def put(self, key: str, value: Value) -> None:
        self._places[key] = super().put(key, value)

    def _route(self, router: zmq.Socket[bytes], replies: zmq.Socket[bytes]) -> None:
        poller = zmq.Poller()
        poller.register(router, zmq.POLLIN)
        poller.register(replies, zmq.POLLIN)
        while True:
            for ready, _ in poller.poll():
                if ready is router:
                    self._requests.put(router.recv_multipart())
                else:
                    router.send_multipart(replies.recv_multipart())

    def _work(self) -> None:
        replies = self._context.socket(zmq.PUSH)
        replies.connect(_REPLIES)
        while True:
            *route, body = self._requests.get()
            verb, key = msgspec.msgpack.decode(body)
            place = self._places.get(key) if verb == "query" else self._places.pop(key)
            replies.send_multipart([*route, msgspec.msgpack.encode(place)])


class Receiver(mooncake.Receiver):
    def __init__(self, host: str, address: tuple[tuple[str, int], str]) -> None:
        super().__init__(host, address[0])
        self._socket = zmq.Context().socket(zmq.REQ)
        self._socket.connect(address[1])

    def get(self, key: str, ticket: Any) -> Value:
        value = super().get(key, self._request("query", key))
        self._request("cleanup", key)
        return value

    def misses(self, key: str) -> bool:
        return self._request("query", key) is None

    def _request(self, verb: str, key: str) -> Any:
        self._socket.send(msgspec.msgpack.encode((verb, key)))
        return msgspec.msgpack.decode(self._socket.recv())
