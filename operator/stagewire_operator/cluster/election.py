"""Leader election on a Lease.

No clock is compared with another's: a Lease has run out when its holder has left it unchanged for
its duration, as timed here. A leader that cannot renew gives up well before that.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime

from stagewire_operator.cluster.kinds import LEASE, Object
from stagewire_operator.cluster.kube import ApiError, Namespace, NamespaceEnding
from stagewire_operator.cluster.metrics import LEADER
from stagewire_operator.control.hub import Term

log = logging.getLogger(__name__)

LEASE_SECONDS = 12
GIVE_UP_SECONDS = 9.0
RENEW_SECONDS = 2.0
POLL_SECONDS = 0.5

Lead = Callable[[Term], Coroutine[None, None, None]]
_FAILURES = ApiError, NamespaceEnding, TimeoutError


class Election:
    def __init__(self, api: Namespace, name: str, pod: str) -> None:
        self._api = api
        self._name = name
        self._identity = f"{pod}_{secrets.token_hex(4)}"
        self._lease: Object | None = None  # as last read or written
        self._changed_at = 0.0
        # The highest term that an agent holds. It is above the Lease's if that was made anew.
        self._highest = -1

    async def run(self, lead: Lead) -> None:
        """Lead whenever this replica may, until cancelled."""
        try:
            while True:
                term = await self._acquire()
                log.info("leading, in term %d", term)
                with LEADER.track_inprogress():
                    async with asyncio.TaskGroup() as group:
                        work = group.create_task(lead(Term(term, self._superseded)))
                        await self._hold(term)
                        work.cancel()
                log.warning("no longer leading")
        finally:
            await self._release()

    def _superseded(self, term: int) -> None:
        self._highest = max(self._highest, term)

    async def _acquire(self) -> int:
        while True:
            try:
                async with asyncio.timeout(RENEW_SECONDS * 2):
                    await self._read()
                    spec = self._lease["spec"] if self._lease else {}
                    duration = spec.get("leaseDurationSeconds", LEASE_SECONDS)
                    expired = time.monotonic() - self._changed_at > duration
                    if expired or spec.get("holderIdentity", "") in ("", self._identity):
                        term: int = 1 + max(spec.get("leaseTransitions", 0), self._highest)
                        await self._write(leaseTransitions=term, acquireTime=_now())
                        return term
            except _FAILURES as error:
                log.info("cannot take the Lease %s: %r", self._name, error)
            await asyncio.sleep(POLL_SECONDS)

    async def _hold(self, term: int) -> None:
        """Renew until the Lease or the term is lost."""
        pause, renewed = RENEW_SECONDS, self._changed_at
        while self._highest <= term:
            try:
                async with asyncio.timeout(renewed + GIVE_UP_SECONDS - time.monotonic()):
                    await asyncio.sleep(pause)
                    pause = POLL_SECONDS
                    await self._read()
                    if not self._is_ours():
                        return
                    await self._write()
                    pause, renewed = RENEW_SECONDS, self._changed_at
            except _FAILURES as error:
                log.warning("cannot renew the Lease: %r", error)
                if isinstance(error, TimeoutError):
                    return

    async def _release(self) -> None:
        with contextlib.suppress(*_FAILURES):
            async with asyncio.timeout(RENEW_SECONDS):
                await self._read()
                if self._is_ours():
                    await self._write(holderIdentity="")

    def _is_ours(self) -> bool:
        return bool(self._lease and self._lease["spec"].get("holderIdentity") == self._identity)

    async def _read(self) -> None:
        lease = await self._api.get(LEASE, self._name)
        if lease != self._lease:
            self._lease, self._changed_at = lease, time.monotonic()

    async def _write(self, **fields: object) -> None:
        began = time.monotonic()
        ours = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS}
        spec = {**ours, "renewTime": _now(), **fields}
        if lease := self._lease:
            self._lease = await self._api.replace(LEASE, lease | {"spec": lease["spec"] | spec})
        else:
            body = {"metadata": {"name": self._name}, "spec": spec}
            self._lease = await self._api.create(LEASE, body)
        self._changed_at = began


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
