"""Reading which port and path each of a container's probes calls, as far as the template shows."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from stagewire_operator.api.template import Container

_HEALTH = "/health", "/ping"
_API = *_HEALTH, "/version", "/v1/models"
_VARIABLE = re.compile(r"\$[({]?(\w+)(?::?-([^}]*)\}|[)}]?)")
_LOOPBACK = r"localhost|127\.0\.0\.1|0\.0\.0\.0"
# In a URL; or as `nc`, bash's /dev/tcp and Python's sockets are given it.
_PORT = re.compile(rf"""(?:(?:{_LOOPBACK})["']?[:/, ] ?|:(?=\d+/))(\d{{2,5}})\b""", re.ASCII)
# After a host, a port or a variable; or alone in quotes.
_PATH = re.compile(rf"""(?:{_LOOPBACK}|:\d+|\$\w+|["')\]}}])(/[a-z][\w./-]*)""")


class Probe(NamedTuple):
    kind: str  # its field in the container
    port: int | str  # a name, if the container has no such port; 0 if it is not shown
    paths: tuple[str, ...]  # a command may have several, and a TCP probe has none
    is_command: bool

    @property
    def asks_health(self) -> bool:
        return any(path in _HEALTH for path in self.paths)

    @property
    def asks_api(self) -> bool:
        """Whether it names any path of vLLM's that a probe may use."""
        return any(path in _API for path in self.paths)

    @property
    def only_connects(self) -> bool:
        return bool(self.port) and not self.paths


def probes_of(container: Container) -> list[Probe]:
    probes = {
        "readinessProbe": container.readiness_probe,
        "startupProbe": container.startup_probe,
        "livenessProbe": container.liveness_probe,
    }
    return [_read(kind, probe, container) for kind, probe in probes.items() if probe]


def _read(kind: str, probe: Mapping[str, Any], container: Container) -> Probe:
    match probe:
        case {"httpGet": {"port": int() | str() as port} as request}:
            paths = ["/" + str(request.get("path", "")).partition("?")[0].lstrip("/")]
        case {"tcpSocket": {"port": int() | str() as port}}:
            paths = []
        case {"exec": {"command": list(words)}}:
            text = _expanded(" ".join(map(str, words)), container)
            port = int(found[1]) if (found := _PORT.search(text)) else 0
            paths = _PATH.findall(text)
        case _:
            port, paths = 0, []
    port = next((each.container_port for each in container.ports if each.name == port), port)
    return Probe(kind, port, tuple(path.rstrip("/") for path in paths), "exec" in probe)


def _expanded(text: str, container: Container) -> str:
    values = {each.name: each.value for each in container.env if not each.value_from}
    return _VARIABLE.sub(lambda found: values.get(found[1]) or found[2] or found[0], text)
