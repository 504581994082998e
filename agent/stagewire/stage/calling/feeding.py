"""Passing a program's chunks to its request: from a thread, or a task if they are async."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterable, Iterable
from typing import Any

from stagewire.core import Client, Driver, brief, run
from stagewire.errors import PayloadLost, UnknownEdge
from stagewire.stage.calling.attempts import InFlightRequest
from stagewire.stage.calling.in_flight import InFlight

_POLL_SECONDS = 0.05


def start_feeding(
    client: Client, in_flight: InFlight, request: InFlightRequest, chunks: Any
) -> None:
    if isinstance(chunks, Iterable):
        feeding = _feed(client.blocking, in_flight, request, _as_async(chunks))
        threading.Thread(target=run, args=(feeding,), daemon=True).start()
    else:
        io = client.on_loop()
        run(io.spawn(_feed(io, in_flight, request, chunks)))


async def _feed(
    io: Driver, in_flight: InFlight, request: InFlightRequest, chunks: AsyncIterable[Any]
) -> None:
    results = request.results
    try:
        async for chunk in chunks:
            if not results.ended:
                attempt = await request.input.send_chunk(io, lambda: request.attempt, chunk)
                while attempt.wants_no_chunks and attempt is request.attempt and not results.ended:
                    await io.sleep(_POLL_SECONDS)  # a replay may want more
            if results.ended:
                request.attempt.outputs.abort("the request has ended")
                return
        if not results.ended:
            await request.input.send_end(io, lambda: request.attempt)
    except (UnknownEdge, PayloadLost) as error:
        in_flight.end(request, error)
    except Exception as error:  # noqa: BLE001  (the call raises it)
        in_flight.cancel(request, f"its input failed with {brief(error)}")
    except BaseException as error:
        in_flight.cancel(request, f"its input was interrupted by {brief(error)}")
        raise


async def _as_async(chunks: Iterable[Any]) -> AsyncIterable[Any]:
    for chunk in chunks:
        yield chunk
