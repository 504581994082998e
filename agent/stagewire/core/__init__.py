"""The transfer core: all that a program can do with its edges. It needs only msgspec.

    send(io, stage, address, value, timeout, header)     put a payload in the pool
    receive(io, stage, address, timeout, into=, hold=)   ─► a Delivery, to `ack` or `nack` if held
    BatchReceiver(io, stage, address, hold).receive(capacity)    ─► several, for Stages and Callers
    client.events.subscribe(listener)                    hear of progress, aborts and the edges

What moves no payload, such as a report of load, is one request: `client.call`, or `io.call`.

Each operation is a coroutine that is written once, and does no I/O of its own: it asks `io`, its
`Driver`. There are two drivers, and three ways to run an operation:

    run(send(client.blocking, ...))          on this thread. The coroutine never suspends
    await send(client.on_loop(), ...)        on the running event loop, which it never blocks
    client.transfers.start(operation, ...)   on the process's progress thread, which has a loop

Streams, ranks, stages and integrations use only the names below.
"""

from stagewire.core.arguments import (
    DEFAULT_TIMEOUT,
    brief,
    context_of,
    named,
    seconds,
    stage_name,
    user_key,
)
from stagewire.core.blocking import is_on_event_loop, run
from stagewire.core.client import Client
from stagewire.core.driver import Driver
from stagewire.core.events import Listener
from stagewire.core.forks import reset_after_fork
from stagewire.core.grace import is_own_handler, keep_grace_period
from stagewire.core.latch import Latch
from stagewire.core.opening import AS_ARRIVED, Delivery
from stagewire.core.ordering import Ticket
from stagewire.core.presence import Presence, Presences, new_token
from stagewire.core.receiving import BatchReceiver, default_placing, known_miss, receive
from stagewire.core.semaphore import Semaphore
from stagewire.core.sending import allocate, send
from stagewire.core.transfer import Cancelled, CompletionQueue, Transfer

__all__ = [
    "AS_ARRIVED",
    "DEFAULT_TIMEOUT",
    "BatchReceiver",
    "Cancelled",
    "Client",
    "CompletionQueue",
    "Delivery",
    "Driver",
    "Latch",
    "Listener",
    "Presence",
    "Presences",
    "Semaphore",
    "Ticket",
    "Transfer",
    "allocate",
    "brief",
    "context_of",
    "default_placing",
    "is_on_event_loop",
    "is_own_handler",
    "keep_grace_period",
    "known_miss",
    "named",
    "new_token",
    "receive",
    "reset_after_fork",
    "run",
    "seconds",
    "send",
    "stage_name",
    "user_key",
]
