"""Sending a handler's progress to its request's caller, from the progress thread."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from stagewire import core
from stagewire.core import Client, Driver, Latch
from stagewire.errors import StagewireError
from stagewire.protocol.local import Relay
from stagewire.protocol.notices import MAX_EARLIER, MAX_PROGRESS, ProgressUpdate, RequestProgress
from stagewire.stage.metadata import encode_small
from stagewire.stage.notes import Origin
from stagewire.units import KiB, MiB

_SHORTEST_PAUSE = 0.01  # between two updates, of which the later ones replace each other meanwhile
_BYTES_A_SECOND = 8 * MiB
_REPEAT_SECONDS = 1.0  # for the latest, as a notice can be lost
_MOST_CARRIED = 4 * KiB

_numbers = itertools.count(1)


def carried(updates: Iterable[ProgressUpdate]) -> tuple[ProgressUpdate, ...]:
    """What travels with a request: each handler's latest, in order, with its data if that fits."""
    latest: dict[int, ProgressUpdate] = {}
    for update in updates:
        if update.number >= latest.get(update.run, update).number:
            latest[update.run] = update
    found, room = [], _MOST_CARRIED
    for update in itertools.islice(reversed(latest.values()), MAX_EARLIER):
        found.append(kept := update if update.size <= room else replace(update, data=None))
        room -= kept.size
    return tuple(reversed(found))


class ProgressSender:
    """For one run of a handler. Any thread may call it, and none waits."""

    def __init__(
        self,
        client: Client,
        origin: Origin,
        wire: int,
        earlier: Callable[[], tuple[ProgressUpdate, ...]],
    ) -> None:
        """`wire` is the caller's, or 0 if that does not listen."""
        self.latest: ProgressUpdate | None = None
        self.reported_at = 0.0
        self._client, self._origin, self._wire, self._earlier = client, origin, wire, earlier
        self._run = core.new_token()
        self._lock = threading.RLock()
        self._changed: Latch | None = None  # once it is sending
        self._has_ended, self._pause = False, Latch()

    def report(self, value: object) -> None:
        data = encode_small(value, "the request's progress", MAX_PROGRESS)
        with self._lock:
            self.reported_at = time.monotonic()
            if self._has_ended or not self._wire:
                return
            self.latest = ProgressUpdate(self._run, next(_numbers), data)
            if self._changed is None:
                self._changed = Latch()
                self._client.spawn(self._keep_sending)
            self._changed.set()

    def end(self) -> None:
        """The latest is still sent, and at once."""
        with self._lock:
            self._has_ended = True
            self._pause.set()
            if self._changed:
                self._changed.set()

    async def _keep_sending(self, io: Driver) -> None:
        origin, sent = self._origin, None
        while origin.reply_to and not self._client.is_closed:
            with self._lock:
                update, self._changed = self.latest, (changed := Latch())
                if update is None or (self._has_ended and update is sent):
                    return
                self._pause = paused = Latch()
                if self._has_ended:
                    self.end()
            notice = RequestProgress(
                origin.caller,
                origin.reply_to.pod,
                self._wire,
                origin.token,
                update,
                self._earlier(),
            )
            with contextlib.suppress(StagewireError):
                await io.ask(Relay(notice), math.inf)
            sent = update
            pause = max(_SHORTEST_PAUSE, update.size / _BYTES_A_SECOND)
            await io.wait_until_set(paused, pause)
            await io.wait_until_set(changed, _REPEAT_SECONDS)
