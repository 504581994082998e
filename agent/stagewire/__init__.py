"""Move tensors between the stages of a pipeline.

with stagewire.connect() as wire:
    wire.put("decode", "req-1", {"kv": kv})
    reply = wire.get("decode", "req-1")
"""

from stagewire.client.wire import Wire, connect
from stagewire.errors import (
    AgentUnavailable,
    PayloadLost,
    PoolFull,
    StagewireError,
    StreamAborted,
    Timeout,
    UnknownEdge,
    UnsupportedValue,
)
from stagewire.version import __version__

__all__ = [
    "AgentUnavailable",
    "PayloadLost",
    "PoolFull",
    "StagewireError",
    "StreamAborted",
    "Timeout",
    "UnknownEdge",
    "UnsupportedValue",
    "Wire",
    "__version__",
    "connect",
]
