"""Move tensors between the stages of a pipeline.

with stagewire.connect() as wire:
    wire.put("decode", "req-1", {"kv": kv})
    reply = wire.get("decode", "req-1")
"""

from stagewire.aio import AsyncWire, connect_async
from stagewire.errors import (
    AgentUnavailable,
    PayloadLost,
    PoolFull,
    QueueClosed,
    RankLost,
    RequestFailed,
    StagewireError,
    StreamAborted,
    Timeout,
    UnknownEdge,
    UnsupportedValue,
)
from stagewire.ranks.queue import RankQueue
from stagewire.ranks.signals import Signal
from stagewire.stage.caller import AsyncCaller, Caller
from stagewire.stage.calls import AsyncCall, Call, Result
from stagewire.stage.notes import Timing
from stagewire.stage.outputs import To
from stagewire.stage.request import Request
from stagewire.stage.worker import Stage
from stagewire.streams.merging import Merger
from stagewire.streams.reader import StreamReader
from stagewire.streams.tickets import Ticket
from stagewire.streams.writer import StreamWriter
from stagewire.version import __version__
from stagewire.wire import Wire, connect

__all__ = [
    "AgentUnavailable",
    "AsyncCall",
    "AsyncCaller",
    "AsyncWire",
    "Call",
    "Caller",
    "Merger",
    "PayloadLost",
    "PoolFull",
    "QueueClosed",
    "RankLost",
    "RankQueue",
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
    "UnknownEdge",
    "UnsupportedValue",
    "Wire",
    "__version__",
    "connect",
    "connect_async",
]
