"""Running an integration's programs as local processes, and waiting for their API."""

import asyncio
import contextlib
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stagewire_operator.api.spec import Stage
from stagewire_operator.api.template import Container, Variable
from stagewire_operator.integrations import Integration, Program
from stagewire_operator.local import HOST
from stagewire_operator.local.command import resolve
from stagewire_operator.local.pod import LocalPod
from stagewire_operator.plan.environment import site_of

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
_POLL_SECONDS = 0.5


class Programs:
    def __init__(self, integration: Integration, listen: str) -> None:
        self._integration, self._listen = integration, listen
        visible = next(filter(None, map(os.environ.get, _VISIBLE_DEVICES)), "")
        self._devices = iter(visible.split(",")) if visible else map(str, itertools.count())

    def prepare(self, stage: Stage, container: Container, pod: LocalPod) -> Container:
        """Do what the pod's init containers would, and return the container to run."""
        folder = pod.folder / "plugin"
        site = site_of(pod.plan, str(folder), HOST, self._listen)
        program = self._integration.program(stage, container, site)
        names = {variable.name for variable in container.env}
        added = msgspec.convert(program.env, list[Variable])
        env = [*container.env, *(variable for variable in added if variable.name not in names)]
        if program.extra and importlib.util.find_spec(program.extra[0]) is None:
            pod.fault = f"stage {stage.name} needs the extra [{program.extra[1]}]; install that"
        if program.devices:  # or every replica would take the same ones
            own = ",".join(itertools.islice(self._devices, program.devices))
            env[:0] = [Variable(name=name, value=own) for name in _VISIBLE_DEVICES]
        if not program.is_ours:  # the framework may be in another environment than ours
            _set_up(program, container, pod, str(folder))
            path = resolve(container, {})[1].get("PYTHONPATH", os.environ.get("PYTHONPATH"))
            paths = os.pathsep.join(filter(None, [str(folder), path]))
            env.append(Variable(name="PYTHONPATH", value=paths))
        return replace(container, command=program.command, args=program.args, env=env)


def _set_up(program: Program, container: Container, pod: LocalPod, folder: str) -> None:
    added = [Variable(name=name, value=value) for name, value in program.setup_env.items()]
    env = os.environ | resolve(replace(container, env=[*container.env, *added]), {})[1]
    env["STAGEWIRE_STAGE_ID"] = str(pod.plan.agent.ids[pod.plan.stage])
    steps = [[sys.executable, "-P", "-m", "stagewire.omni.inject", folder]]
    if program.setup:  # with the framework's Python, as in a pod
        server = shutil.which("vllm", path=env.get("PATH"))
        beside = server and shutil.which("python3", path=Path(server).resolve().parent)
        steps.append([beside or sys.executable, "-c", program.setup_source(folder)])
    for argv in steps:
        if (done := subprocess.run(argv, env=env, capture_output=True, text=True)).returncode:
            pod.fault = done.stderr.strip().rpartition("\n")[2]


async def wait_for_api(listen: str, port: int) -> str:
    """Returns its URL."""
    host = {"0.0.0.0": HOST, "::": "::1"}.get(listen, listen)
    while not await asyncio.to_thread(_answers, host, port):
        await asyncio.sleep(_POLL_SECONDS)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def _answers(host: str, port: int) -> bool:
    """It may want a key."""
    for path in ("/health", "/v1/models"):
        with contextlib.closing(HTTPConnection(host, port, timeout=2)) as connection:
            try:
                connection.request("GET", path)
                status = connection.getresponse().status
            except (OSError, HTTPException):
                return False
        if status not in (HTTPStatus.OK, HTTPStatus.UNAUTHORIZED):
            return False
    return True
