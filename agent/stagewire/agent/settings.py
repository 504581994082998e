"""What an agent is told at its start, and what it saves for its successor."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from uuid import UUID

import msgspec

from stagewire.errors import StagewireError
from stagewire.protocol.control import IDENTITY_FILE, AgentConfig, Assignment

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    config: AgentConfig
    uid: str
    host: str
    socket: Path
    secret: bytes = field(repr=False)
    identity: Path  # the pipeline's certificate and its key
    node_folder: Path | None  # shared by the pods of this node, with sameNode: SharedMemory

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Settings":
        try:
            secret_file = Path(environ["STAGEWIRE_SECRET_FILE"])
            node_folder = environ.get("STAGEWIRE_NODE_FOLDER")
            return cls(
                config=msgspec.json.decode(environ["STAGEWIRE_AGENT_CONFIG"], type=AgentConfig),
                uid=str(UUID(environ["STAGEWIRE_POD_UID"])),
                host=environ["STAGEWIRE_HOST"],
                socket=Path(environ["STAGEWIRE_SOCKET"]),
                secret=secret_file.read_bytes(),
                identity=secret_file.with_name(IDENTITY_FILE),
                node_folder=Path(node_folder) if node_folder else None,
            )
        except KeyError as error:
            raise StagewireError(
                f"{error.args[0]} is not set; agents are started by the operator or `stagewire run`"
            ) from None
        except (ValueError, msgspec.DecodeError) as error:
            raise StagewireError(f"the agent's environment is not valid: {error}") from None

    @property
    def folder(self) -> Path:
        """The pod's volume, which holds the socket, the pool and the saved assignment."""
        return self.socket.parent

    def node_socket(self, uid: str) -> Path:
        """Where a sender on this node listens."""
        if self.node_folder is None:
            raise FileNotFoundError("this pod has no host folder")
        return self.node_folder / f"{uid}.sock"

    def load_assignment(self) -> Assignment | None:
        try:
            return Assignment.read(self._assignment_file.read_bytes(), msgspec.json.decode)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            log.warning("the saved assignment is unreadable (%s); waiting for the operator", error)
            return None

    def save_assignment(self, assignment: Assignment) -> None:
        draft = self._assignment_file.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(assignment))
        draft.replace(self._assignment_file)

    @property
    def _assignment_file(self) -> Path:
        return self.folder / "assignment.json"
