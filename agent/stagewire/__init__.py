"""Move tensors between the stages of a pipeline.

with stagewire.connect() as wire:
    wire.put("decode", "req-1", {"kv": kv})
    reply = wire.get("decode", "req-1")
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from stagewire.errors import (
    AgentUnavailable,
    EngineUnavailable,
    Overloaded,
    PayloadLost,
    PoolFull,
    QueueClosed,
    RankLost,
    ReadFailed,
    RequestFailed,
    StagewireError,
    StreamAborted,
    Timeout,
    UnknownEdge,
    UnsupportedValue,
)
from stagewire.version import __version__

if TYPE_CHECKING:
    from stagewire.aio import AsyncWire, connect_async
    from stagewire.codec import Pages, convert, register_type
    from stagewire.core import CompletionQueue, Transfer
    from stagewire.ranks.queue import RankQueue
    from stagewire.ranks.signals import Signal
    from stagewire.stage.calling.caller import AsyncCaller, Caller
    from stagewire.stage.calling.calls import AsyncCall, Call, Result
    from stagewire.stage.notes import Timing
    from stagewire.stage.serving.request import Request
    from stagewire.stage.serving.stage import Stage
    from stagewire.stage.to import To
    from stagewire.streams.merging import Merger
    from stagewire.streams.reader import StreamReader
    from stagewire.streams.tickets import Ticket
    from stagewire.streams.writer import StreamWriter
    from stagewire.wire import Wire, connect

__all__ = [
    "AgentUnavailable",
    "AsyncCall",
    "AsyncCaller",
    "AsyncWire",
    "Call",
    "Caller",
    "CompletionQueue",
    "EngineUnavailable",
    "Merger",
    "Overloaded",
    "Pages",
    "PayloadLost",
    "PoolFull",
    "QueueClosed",
    "RankLost",
    "RankQueue",
    "ReadFailed",
    "Request",
    "RequestFailed",
    "Result",
    "Signal",
    "Stage",
    "StagewireError",
    "StreamAborted",
    "StreamReader",
    "StreamWriter",
    "Ticket",
    "Timeout",
    "Timing",
    "To",
    "Transfer",
    "UnknownEdge",
    "UnsupportedValue",
    "Wire",
    "__version__",
    "connect",
    "connect_async",
    "convert",
    "register_type",
]

# Imported on first use. They need Linux, which the command line does not, and some load asyncio.
_MODULES = {
    "aio": ("AsyncWire", "connect_async"),
    "codec": ("Pages", "convert", "register_type"),
    "core": ("CompletionQueue", "Transfer"),
    "ranks.queue": ("RankQueue",),
    "ranks.signals": ("Signal",),
    "stage.calling.caller": ("AsyncCaller", "Caller"),
    "stage.calling.calls": ("AsyncCall", "Call", "Result"),
    "stage.notes": ("Timing",),
    "stage.serving.request": ("Request",),
    "stage.serving.stage": ("Stage",),
    "stage.to": ("To",),
    "streams.merging": ("Merger",),
    "streams.reader": ("StreamReader",),
    "streams.tickets": ("Ticket",),
    "streams.writer": ("StreamWriter",),
    "wire": ("Wire", "connect"),
}


def __getattr__(name: str) -> Any:
    if sys.platform != "linux" and name in (*__all__, "testing"):
        raise ImportError(f"stagewire.{name} needs Linux; run this program in a container or WSL")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
