"""The options of one `submit`, and what each becomes."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple
from uuid import UUID

from stagewire import core
from stagewire.protocol.address import MAX_PRIORITY
from stagewire.stage.metadata import encode_metadata
from stagewire.stage.notes import NO_CONTEXT, Context


class Options(NamedTuple):
    id: str | None
    timeout: float | None
    wait: float | None
    merge: bool
    to: str | Sequence[str] | None
    priority: Any
    affinity: Any
    metadata: Mapping[str, Any] | None
    resume: bool
    on_progress: Callable[[Any], object] | None

    def request_id(self) -> str:
        return core.user_key(self.id) if self.id else os.urandom(8).hex()

    def checked_priority(self) -> int:
        if not hasattr(self.priority, "__index__"):
            raise TypeError(f"priority is a whole number, not {self.priority!r:.80}")
        if abs(priority := int(operator.index(self.priority))) > MAX_PRIORITY:
            raise ValueError(f"priority can be -{MAX_PRIORITY} to {MAX_PRIORITY}, not {priority}")
        return priority

    def affinity_hash(self) -> int:
        """The same in every process. 0 stands for none, which an empty name means too."""
        name = self.affinity
        if name is None or (isinstance(name, (str, bytes)) and not name):
            return 0
        if hasattr(name, "__index__") or isinstance(name, UUID):
            name = str(name if isinstance(name, UUID) else operator.index(name))
        if not isinstance(name, (str, bytes)):
            raise TypeError(f"affinity names a session, as a str, bytes or int; got {name!r:.80}")
        data = name.encode(errors="surrogatepass") if isinstance(name, str) else name
        return 1 + int.from_bytes(blake2b(data, digest_size=7).digest(), "big")

    def context(self, wire: int) -> Context:
        if self.metadata is None and not self.resume and self.on_progress is None:
            return NO_CONTEXT
        metadata = b"" if self.metadata is None else encode_metadata(self.metadata)
        progress_to = 0 if self.on_progress is None else wire
        return Context(metadata, is_resumable=bool(self.resume), progress_to=progress_to)
