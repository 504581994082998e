"""A thread in vLLM-Omni's head that tells its agents which requests are live and which have ended.

In a pod that is the pod's agent. On a bare host the head has no connector, so it tells each agent
that this user's connectors run there.
"""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from stagewire.core import Client, run
from stagewire.errors import StagewireError
from stagewire.omni.keys import token_of
from stagewire.protocol.local import MAX_ENDED, MAX_LIVE, ReportRequests
from stagewire.standalone import running_agents

_INTERVAL = 0.5

log = logging.getLogger(__name__)

_Agent = tuple[Path, int]  # its socket, and what tells it from an earlier one at that path


class Reporter:
    def __init__(self, collect: Callable[[], tuple[list[str], list[str]]]) -> None:
        """`collect` returns the ids of all live requests, and of those that have just ended."""
        self._collect = collect
        self._ended: deque[int] = deque(maxlen=MAX_ENDED)
        # An agent takes the end of a client for the end of its requests, so each is kept.
        self._clients: dict[_Agent, Client] = {}
        self._told: dict[_Agent, list[int]] = {}  # those that are up to date, and what is live
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="stagewire-reporter", daemon=True).start()

    def stop(self) -> None:
        """After a last report. The requests that are still live then end."""
        self._stopped.set()

    def _run(self) -> None:
        try:
            while not self._stopped.wait(_INTERVAL):
                self._report()
            self._report()
        except Exception:
            log.exception("from now on, aborted requests hold room for their ttl")
            self._stopped.wait()
        for client in self._clients.values():
            run(client.close(client.blocking))

    def _report(self) -> None:
        live_ids, ended_ids = self._collect()
        live, ended = list(map(token_of, live_ids[:MAX_LIVE])), list(map(token_of, ended_ids))
        self._ended += ended
        socket = os.environ.get("STAGEWIRE_SOCKET")
        agents = [(Path(socket), 0)] if socket else running_agents()
        self._clients = {each: self._clients.get(each) or Client(each[0]) for each in agents}
        told, self._told = self._told, {}
        for agent, client in self._clients.items():
            news = ended[-MAX_ENDED:] if agent in told else list(self._ended)
            try:
                if live or news or told.get(agent) != []:
                    client.call(ReportRequests(live, news), 0.0)
                self._told[agent] = live
            except StagewireError as error:
                if agent in told:
                    log.warning("cannot tell the agent which requests have ended: %s", error)
