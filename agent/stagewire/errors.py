"""What can go wrong. Each message names the edge, the key and what to change."""

from typing import Any


class StagewireError(Exception):
    """The base of every error that Stagewire raises."""

    address: Any = None  # of the payload that a receiver could not have, if that is known


class Timeout(StagewireError, TimeoutError):
    """No payload arrived in time. Nothing was consumed, so the call can be repeated."""

    stage = ""  # that had the request, or that the call waited for

    def at(self, stage: str) -> "Timeout":
        self.stage = stage
        return self


class Overloaded(Timeout):
    """A Caller has as many requests in progress as it may, and did not admit this one."""


class PoolFull(StagewireError):
    """The edge's budget had no room in time, or is too small for the payload."""


class PayloadLost(StagewireError):
    """The sender that held the only copy no longer has it, or has said that it will not come."""


class StreamAborted(StagewireError):
    """A stream ended before its last chunk."""


class RequestFailed(StreamAborted):
    """A stage could not handle the request.

    A handler raises it to give its caller `details`, which may be any small value. At the caller,
    `type` is the name of the class that the handler raised, whichever that was.
    """

    def __init__(
        self, message: str, stage: str = "", *, details: Any = None, type: str = ""
    ) -> None:
        super().__init__(message)
        self.stage, self.details = stage, {} if details is None else details
        self.type = type or self.__class__.__name__


class RankLost(StagewireError):
    """Another process on a rank queue has died or left, so the queue is of no more use."""


class QueueClosed(StagewireError, EOFError):
    """A rank queue's producer has closed it, and this rank has had every batch."""


class UnknownEdge(StagewireError):
    """The pipeline declares no such edge for this stage."""


class UnsupportedValue(StagewireError):
    """The key or value cannot be sent, or cannot be rebuilt in this program."""


class AgentUnavailable(StagewireError):
    """The pod's agent cannot be reached, or the wire is closed."""


class EngineUnavailable(StagewireError):
    """The edge's engine, or the device for its pool, does not work in this program."""


class ReadFailed(Timeout):
    """An engine could not read from a peer. It is tried again for as long as the call has time."""


class ProtocolError(StagewireError):
    """The other end of a connection broke the protocol. The connection is dropped."""
