"""What the containers that we add to a pod have in common."""

import copy
import re
from itertools import takewhile

from stagewire.protocol.local import SOCKET_NAME
from stagewire_operator.api import POOL_VOLUME
from stagewire_operator.cluster.kinds import Object
from stagewire_operator.cluster.settings import AgentImage

_POOL_FOLDER = "/run/stagewire"
SOCKET = f"{_POOL_FOLDER}/{SOCKET_NAME}"
POOL_MOUNT = {"name": POOL_VOLUME, "mountPath": _POOL_FOLDER}
HOST = {"name": "STAGEWIRE_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
_ADDRESSES = "VLLM_HOST_IP", "HCCL_IF_IP"
_PROGRAM = re.compile(r"(?:^|/)(python[\d.]*|vllm)$")
_INHERITED_FIELDS = (
    *("image", "imagePullPolicy", "workingDir", "env", "envFrom"),
    *("volumeMounts", "volumeDevices", "resources", "securityContext"),
)


def our_container(name: str, image: AgentImage, command: list[str]) -> Object:
    return {
        "name": name,
        "image": image.name,
        "imagePullPolicy": image.pull_policy,
        "command": command,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def init_step_like(container: Object, name: str, arguments: list[str]) -> Object:
    """An init container that runs Python with `container`'s image, environment and resources.

    It gets no devices. Some plug-ins, such as Ascend's under Volcano, allocate once for a pod.
    """
    same = {
        field: copy.deepcopy(container[field]) for field in _INHERITED_FIELDS if field in container
    }
    for kind in "requests", "limits":
        amounts = (same.get("resources") or {}).get(kind, {})
        for device in list(filter(is_device, amounts)):
            del amounts[device]
    ending = {"terminationMessagePolicy": "FallbackToLogsOnError"}
    command = [*python_of(container.get("command", [])), *arguments]
    return {"name": name, "command": command, **same, **ending}


def is_device(resource: str) -> bool:
    """Whether a plug-in provides it. Kubernetes's own, such as hugepages-2Mi, have no domain."""
    return "/" in resource


def python_of(command: list[str]) -> list[str]:
    """The command that starts Python, with any wrapper that precedes `python` or `vllm`."""
    for at, word in enumerate(takewhile(lambda word: not word.startswith("-"), command)):
        if found := _PROGRAM.search(word):
            return [*command[:at], word if found[1] != "vllm" else "python3"]
    return ["python3"]


def unset_in(container: Object, defaults: list[Object]) -> list[Object]:
    """The variables that would override none of the user's.

    We cannot see into `envFrom`. Beside one, an address is left for the program to find.
    """
    own = {variable["name"] for variable in container.get("env", ())}
    prefixes = tuple(source.get("prefix", "") for source in container.get("envFrom", ()))
    own |= {name for name in _ADDRESSES if name.startswith(prefixes)}
    return [variable for variable in defaults if variable["name"] not in own]


def variables(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]
