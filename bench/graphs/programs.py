"""The stages and callers of this part."""

import dataclasses
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import pydantic

import stagewire

SERVICE_SECONDS = 0.01
TEXT = "x" * 4096


@dataclasses.dataclass
class Record:
    text: str
    max_tokens: int
    temperature: float
    stop: list[str]


class Model(pydantic.BaseModel):
    text: str
    max_tokens: int
    temperature: float
    stop: list[str]


FIELDS: dict[str, Any] = {"text": TEXT, "max_tokens": 64, "temperature": 0.7, "stop": ["\n"]}
TYPES = {"dict": None, "dataclass": Record, "pydantic": Model}  # by the stage that names each


def _in_background(handler: Callable[[Any], Any], **options: Any) -> None:
    threading.Thread(target=stagewire.Stage(handler, **options).run, daemon=True).start()


def serve_shard() -> None:
    def search(request: stagewire.Request) -> int:
        time.sleep(SERVICE_SECONDS)
        return int(os.environ["STAGEWIRE_REPLICA"])

    _in_background(search)


def serve_merge(options: dict[str, Any]) -> None:
    _in_background(lambda request: request.payload, join=True, **options)


def serve_types(sockets: dict[str, str]) -> None:
    """In one process, so that where it runs favours no type."""

    def record(request: stagewire.Request[Record]) -> Record:
        return request.payload

    def model(request: stagewire.Request[Model]) -> Model:
        return request.payload

    handlers = {"dict": lambda request: request.payload, "dataclass": record, "pydantic": model}
    for stage, handler in handlers.items():
        _in_background(handler, wire=stagewire.connect(socket=sockets[stage]))


class Front:
    def __init__(self) -> None:
        self._caller = stagewire.Caller()

    def ask_one(self, count: int) -> list[float]:
        def ask() -> bool:
            return self._caller.submit(TEXT).result().value is not None

        return _timed(ask, count)

    def ask_all(self, replicas: int, count: int) -> list[float]:
        def ask() -> bool:
            call = self._caller.submit(stagewire.To("shard", TEXT, all_replicas=True))
            return bool(call.result().value == {"shard": [*range(replicas)]})

        return _timed(ask, count)

    def echo(self, stage: str, count: int) -> list[float]:
        kind = TYPES[stage]
        value = kind(**FIELDS) if kind else FIELDS

        def ask() -> bool:
            return bool(self._caller.submit(value, to=stage).result(type=kind).value == value)

        return _timed(ask, count)


def _timed(ask: Callable[[], bool], count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        began = time.monotonic()
        if not ask():
            raise AssertionError("a request had a wrong answer")
        seconds.append(time.monotonic() - began)
    return seconds
