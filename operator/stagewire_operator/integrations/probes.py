"""Reading which ports and paths a container's probes call, as far as the template shows."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from stagewire_operator.api.template import Container

_HEALTH = "/health", "/ping"
_API = *_HEALTH, "/version", "/v1/models"
_VARIABLE = re.compile(r"\$[({]?(\w+)(?::?[-=]([^}]*)\}|[)}]?)")
_LONGEST_TEXT, _LONGEST_VALUE = 1 << 14, 256  # that are read, as variables can multiply a text
_OWN_HOST = r"localhost|127\.0\.0\.1|0\.0\.0\.0|::1\]?|(?:POD_IP|HOSTNAME|\(hostname(?: -\w)?)[)}]?"
_OTHER_HOST = re.compile(r"https?://(?!(ip6-)?localhost)[a-z]")
_ASSIGNMENT = re.compile(r"""\b(\w+)=["']?([^\s;&"']+)""")
# In a URL; or as `nc`, bash's /dev/tcp and Python's sockets are given it.
_PORT = re.compile(rf"""(?:(?:{_OWN_HOST})["']?[:/, ] ?|:(?=\d+/))(\d{{2,5}})\b""", re.ASCII)
# After a host, a port, a variable or a method; or alone in quotes.
_PATH = re.compile(
    rf"""(?:{_OWN_HOST}|:\d+|(?P<unseen>\$[({{]?\w+[)}}]?|%[sd])|GET |["')\]}}])"""
    r"(?P<path>/[a-z][\w./-]*)"
)
_HTTP_CLIENT = re.compile("curl|wget|http", re.IGNORECASE)
_FILE_CHECK = re.compile(r"\b(test|cat|ls|stat|find|grep) |\[ ")


class Call(NamedTuple):
    port: int | str  # a name, if the container has no such port; 0 if it is not shown
    path: str = ""  # none if it only connects
    uses_tls: bool = False
    is_local: bool = True  # or else it names a host, which may be another pod

    @property
    def asks_health(self) -> bool:
        return self.path.rstrip("/") in _HEALTH

    @property
    def asks_api(self) -> bool:
        """Whether its path is one of vLLM's that a probe may use."""
        return self.path.rstrip("/") in _API


class Probe(NamedTuple):
    kind: str  # its field in the container
    calls: list[Call]
    command: str = ""  # with the container's variables expanded

    def names_any(self, ports: Collection[int | str]) -> bool:
        """A command may use a port in more ways than can be read, so its number is enough."""
        numbers = map(int, re.findall(r"\b[0-9]{2,5}\b", self.command))
        return any(port in ports for port in (*numbers, *(call.port for call in self.calls)))


def probes_of(container: Container) -> list[Probe]:
    probes = {
        "readinessProbe": container.readiness_probe,
        "startupProbe": container.startup_probe,
        "livenessProbe": container.liveness_probe,
    }
    return [_read(kind, probe, container) for kind, probe in probes.items() if probe]


def _read(kind: str, probe: Mapping[str, Any], container: Container) -> Probe:
    numbers: dict[int | str, int] = {p.name: p.container_port for p in container.ports if p.name}
    match probe:
        case {"httpGet": {"port": int() | str() as port} as request}:
            path = "/" + str(request.get("path", "")).partition("?")[0].lstrip("/")
            uses_tls = request.get("scheme") == "HTTPS"
            return Probe(kind, [Call(numbers.get(port, port), path, uses_tls)])
        case {"tcpSocket": {"port": int() | str() as port}}:
            return Probe(kind, [Call(numbers.get(port, port))])
        case {"exec": {"command": list(words)}}:
            text = _expanded(" ".join(map(str, words)), container)
            parts = re.split(r"&&|\|\|", text)
            return Probe(kind, [call for part in parts for call in _calls_in(part)], text)
    return Probe(kind, [])


def _calls_in(command: str) -> Iterator[Call]:
    """A path goes with the last port before it, or else with the first."""
    ports = {found.start(1): int(found[1]) for found in _PORT.finditer(command)}
    if not ports and _FILE_CHECK.search(command) and not _HTTP_CLIENT.search(command):
        return
    paired = set()
    for found in _PATH.finditer(command):
        at = max((at for at in ports if at < found.end()), default=min(ports, default=-1))
        paired.add(at := -1 if found["unseen"] else at)
        url = command[: found.end()].rpartition(" ")[2]
        yield Call(ports.get(at, 0), found["path"], "https://" in url, not _OTHER_HOST.search(url))
    called = {ports.get(at) for at in paired}
    yield from (Call(port) for port in ports.values() if port not in called)


def _expanded(text: str, container: Container) -> str:
    values: dict[str, str] = {}

    def expand(text: str) -> str:
        return _VARIABLE.sub(lambda v: values.get(v[1]) or v[2] or v[0], text[:_LONGEST_TEXT])

    given = ((each.name, "" if each.value_from else each.value) for each in container.env)
    for name, value in *given, *_ASSIGNMENT.findall(text[:_LONGEST_TEXT]):
        values[name] = expand(value)[:_LONGEST_VALUE]  # it may use those before it
    return expand(text)[:_LONGEST_TEXT]
