"""The interface between a serving framework and the parser, the planner and both executors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from stagewire_operator.api.spec import PipelineSpec, Stage
from stagewire_operator.api.template import Container

API_PORT = "http"


@dataclass(frozen=True)
class Site:
    """What was assigned to one pod."""

    ports: Mapping[str, int]  # the stage's own
    folder: str  # that has Stagewire's client, and whatever `Program.setup` writes
    listen: str = ""  # in a local run, the address for the pipeline's API
    # In a pipeline with a head:
    head_address: str = ""
    head_port: int = 0
    layout: Any = None


@dataclass(frozen=True)
class Headless:
    """Commands that stand in for the port which a worker lacks."""

    is_ready: list[str]
    drain: list[str]  # its preStop hook, if not empty
    api_probes: list[str]  # those of the template that only the head could answer


@dataclass(frozen=True)
class Program:
    """How the first container of a stage's pod is run. Its words are for the kubelet to expand."""

    command: list[str]
    args: list[str]
    env: list[dict[str, Any]] = field(default_factory=list)  # unless the template has its own
    env_from: list[dict[str, Any]] = field(default_factory=list)
    is_ours: bool = False  # it runs in Stagewire's image; any other is given the client
    extra: tuple[str, str] | None = None  # a module that it needs, and our extra that has it
    setup: str = ""  # a module whose `main(folder)` runs first, in the stage's image
    setup_env: dict[str, str] = field(default_factory=dict)
    serves: bool = False  # it answers at /health on its port `http`
    uses_tls: bool = False  # on that port
    liveness_path: str = ""  # for its liveness probe to ask instead, if /health would not do
    headless: Headless | None = None
    devices: int = 0  # how many accelerators it takes for itself alone

    def setup_source(self, folder: str) -> str:
        """For `python -c`, so that the image's own PYTHONPATH holds."""
        path = f"import sys; sys.path.insert(0, {folder!r})"
        return f"{path}; from {self.setup} import main; main({folder!r})"


class Integration:
    """As it stands, a pipeline of the user's own programs. Subclasses override what differs."""

    field = ""  # in the spec
    title = ""
    # The stage whose port `http` is the pipeline's OpenAI-compatible API.
    api: str | None = None
    # A stage of one replica, with which each other pod registers once.
    head: str | None = None
    # A stage that sends requests to the ports `http` of the `servers`, and not over edges.
    router: str | None = None
    servers: tuple[str, ...] = ()

    def __init__(self, spec: PipelineSpec) -> None:
        self.spec = spec

    @property
    def api_scheme(self) -> str:
        return "http"

    def with_defaults(self) -> PipelineSpec:
        """A CRD's own defaults cannot depend on another field."""
        return self.spec

    def template_faults(self, stage: Stage, container: Container, path: str) -> Iterator[str]:
        """What cannot work in the stage's first container, which is at `path`."""
        yield from ()

    def hashed(self, stage: Stage) -> object:
        """What else the user wrote that the stage's pods depend on."""
        return None

    def layout(self, is_local: bool) -> Any:
        """With a head: what every pod is told of the whole pipeline, as plain data."""
        return None

    def runs(self, stage: str) -> bool:
        """Whether it has a `program` for the stage. Any other runs as its template says."""
        return self.head is not None or stage in (self.router, *self.servers)

    def program(self, stage: Stage, container: Container, site: Site) -> Program:
        raise NotImplementedError


def literal(text: str) -> str:
    """Escape `$`, so that the kubelet expands no variable in the text."""
    return text.replace("$", "$$")
