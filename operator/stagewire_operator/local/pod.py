"""What the kubelet does for a pod, for local processes: start in order, restart, stop in order."""

import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from stagewire.protocol.local import SOCKET_NAME
from stagewire_operator.api.template import Container
from stagewire_operator.local import HOST
from stagewire_operator.local.command import resolve
from stagewire_operator.local.supervisor import Supervisor
from stagewire_operator.plan.environment import agent_environment, stage_environment
from stagewire_operator.plan.replicas import member_name
from stagewire_operator.plan.world import Phase, Pod, PodPlan


def _as_utf8(text: str) -> str:
    """So that a program gets the bytes that it would in a pod, whatever this process's locale."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


class LocalPod:
    def __init__(
        self, plan: PodPlan, owner: str, secret_file: Path, changed: Callable[[], None]
    ) -> None:
        self.plan = plan
        self.uid = str(uuid.uuid4())
        self.label = member_name(f"{plan.stage}-{plan.replica}", plan.index)
        self.status: int | None = None  # of the stage's program, once it has ended for good
        self.fault = ""  # why the run cannot go on
        self._owner = owner
        self._created = time.time()
        self._secret_file = secret_file
        self.folder = secret_file.parent / self.uid[:8]
        self._socket = str(self.folder / SOCKET_NAME)
        self._changed = changed
        # Held until it serves: a shortage fails every agent alike, and is worth only one line.
        self._agent = Supervisor(f"{self.label} agent", hold_output=True)
        self._program = Supervisor(self.label)
        self._has_served = False

    def observe(self, has_reported: bool) -> Pod:
        if has_reported:
            self._has_served = True
            self._agent.show_output()
        phase = Phase.READY if self._has_served else Phase.STARTING
        return Pod(self.plan, self.uid, self._owner, phase, self._created, self._created, host=HOST)

    def start_agent(self) -> None:
        self.folder.mkdir()
        env = {
            "STAGEWIRE_LOG_LEVEL": "WARNING",
            **os.environ,
            **agent_environment(
                self.plan, self._socket, str(self._secret_file), str(self._secret_file.parent)
            ),
            "STAGEWIRE_HOST": HOST,
            "STAGEWIRE_POD_UID": self.uid,
        }

        def on_exit(status: int) -> None:
            why = self._agent.shortage or f"exit status {status}"
            self.fault = f"the agent of {self.label} could not start: {why}"
            self._changed()

        argv = [sys.executable, "-P", "-m", "stagewire.agent"]
        self._agent.start(argv, env, lambda _: self._has_served, on_exit)

    def start_program(
        self, container: Container, restart: bool, siblings: "list[LocalPod]"
    ) -> None:
        """With `restart`, a program that fails runs again, and so do the others of its replica."""
        self._program, self.status = Supervisor(self.label), None
        ours = stage_environment(self.plan, self._socket, HOST) | {"STAGEWIRE_HOST": HOST}
        argv, variables = resolve(container, ours)
        argv, variables = [*map(_as_utf8, argv)], {k: _as_utf8(v) for k, v in variables.items()}
        # So that `python` is the one that has Stagewire, whether or not its venv is active.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        env = {"PYTHONUNBUFFERED": "1", **os.environ, "PATH": path, **variables}
        if not self.fault and shutil.which(argv[0], path=env["PATH"]) is None:
            self.fault = f"stage {self.plan.stage}: cannot run {argv[0]!r}: no such program here"
        if self.fault:
            self._changed()
            return

        def on_exit(status: int) -> None:
            self.status = status
            self._changed()

        def should_restart(status: int) -> bool:
            for sibling in siblings if status else ():
                sibling.kill()
            return restart and status != 0

        self._program.start(argv, env, should_restart, on_exit)

    async def stop_program(self, grace: float) -> None:
        await self._program.stop(grace)

    async def stop_agent(self) -> None:
        """Stop it at once. The whole pipeline is stopping, so there is no receiver to drain to."""
        await self._agent.stop(grace=0)
        if not self._agent.shortage:
            self._agent.show_output()

    def kill(self) -> None:
        self._program.signal(signal.SIGKILL)
