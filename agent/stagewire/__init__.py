"""Move tensors between the stages of a pipeline.

with stagewire.connect() as wire:
    wire.put("decode", "req-1", {"kv": kv})
    reply = wire.get("decode", "req-1")
"""

import importlib
from typing import TYPE_CHECKING, Any

from stagewire.codec import Pages, convert, register_type
from stagewire.core import CompletionQueue, Transfer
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
from stagewire.ranks.queue import RankQueue
from stagewire.ranks.signals import Signal
from stagewire.stage.notes import Timing
from stagewire.stage.serving.request import Request
from stagewire.stage.to import To
from stagewire.streams.merging import Merger
from stagewire.streams.reader import StreamReader
from stagewire.streams.tickets import Ticket
from stagewire.streams.writer import StreamWriter
from stagewire.version import __version__
from stagewire.wire import Wire, connect

if TYPE_CHECKING:
    from stagewire.aio import AsyncWire, connect_async
    from stagewire.stage.calling.caller import AsyncCaller, Caller
    from stagewire.stage.calling.calls import AsyncCall, Call, Result
    from stagewire.stage.serving.stage import Stage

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


def __getattr__(name: str) -> Any:
    """The names that need asyncio, which a program that has no use for them does not load."""
    modules = "aio", "stage.serving.stage", "stage.calling.calls", "stage.calling.caller"
    for module in modules if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
