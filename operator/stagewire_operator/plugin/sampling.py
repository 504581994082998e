"""Fetching every agent's figures through the API server.

One `kubectl proxy` serves all the requests, on a Unix socket that only this user can reach. Python
on Windows has no such sockets, and a proxy on a TCP port would lend the user's rights to everyone
on the machine. So there each request is a `kubectl get --raw`.
"""

import contextlib
import http.client
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus

import msgspec

from stagewire.protocol.figures import Figures
from stagewire_operator.api.status import PodStatus
from stagewire_operator.plugin.kubectl import AT_ONCE, Kubectl, KubectlFailed
from stagewire_operator.plugin.overview import Resource, Sample

_ANSWER_SECONDS = 5
_FORBIDDEN = "(Forbidden)"  # in kubectl's message

Get = Callable[[str], bytes]  # from a path of the API to its body


@contextlib.contextmanager
def sampler(kubectl: Kubectl) -> Iterator[Callable[[Resource], dict[str, Sample | str]]]:
    """Yields a function that returns, by pod, its agent's figures or why there are none."""
    with ThreadPoolExecutor(AT_ONCE) as threads, _getter(kubectl) as get:

        def sample(pipeline: Resource) -> dict[str, Sample | str]:
            pods = [pod for stage in pipeline.status.stages for pod in stage.pods if pod.host]
            found = threads.map(partial(_sample, get, pipeline.metadata.namespace), pods)
            return dict(zip((pod.name for pod in pods), found, strict=True))

        yield sample


def _sample(get: Get, namespace: str, pod: PodStatus) -> Sample | str:
    port = dict(each.split() for each in reversed(pod.ports.split(", ")))["metrics"]
    try:
        body = get(f"/api/v1/namespaces/{namespace}/pods/{pod.name}:{port}/proxy/figures")
        return Sample(time.monotonic(), msgspec.json.decode(body, type=Figures))
    except (KubectlFailed, OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        why = " ".join(str(error).split())
        return "you may not get pods/proxy" if _FORBIDDEN in why else f"no figures ({why})"


if sys.platform == "win32":

    @contextlib.contextmanager
    def _getter(kubectl: Kubectl) -> Iterator[Get]:
        yield partial(kubectl, "get", f"--request-timeout={_ANSWER_SECONDS}s", "--raw")

else:

    @contextlib.contextmanager
    def _getter(kubectl: Kubectl) -> Iterator[Get]:
        with tempfile.TemporaryDirectory() as folder:
            argv = [*kubectl.argv, "proxy", f"--unix-socket={folder}/api"]
            with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as proxy:
                try:
                    if not (proxy.stdout and proxy.stdout.readline()):
                        raise KubectlFailed("`kubectl proxy` did not start")
                    yield partial(_get_through, f"{folder}/api")
                finally:
                    proxy.kill()

    def _get_through(proxy: str, path: str) -> bytes:
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(_ANSWER_SECONDS)
            connection.sock.connect(proxy)
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                is_forbidden = response.status == HTTPStatus.FORBIDDEN
                raise KubectlFailed(_FORBIDDEN if is_forbidden else response.reason)
            return response.read()
