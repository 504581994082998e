"""Whether an end of an edge has an engine, and that engine's parts once they are needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stagewire.pool.layout import EdgeEnd

if TYPE_CHECKING:
    from stagewire.core.driver import Driver
    from stagewire.core.onesided.context import EngineContext
    from stagewire.core.onesided.exports import Exports
    from stagewire.core.onesided.imports import Imports
    from stagewire.core.session import Session


class EngineEnd:
    """Its parts load late, as most programs never need them."""

    def __init__(self, session: Session, end: EdgeEnd) -> None:
        self.kind, self.device = end.engine, session.welcome.engines.device
        self._session, self._end = session, end
        self._exports: Exports | None = None
        self._imports: Imports | None = None

    @classmethod
    def find(cls, session: Session, role: str, stage: str) -> EngineEnd | None:
        ends = (end for end in session.welcome.edges if (end.role, end.stage) == (role, stage))
        return next((cls(session, end) for end in ends if end.engine), None)

    def context(self) -> EngineContext:
        """It blocks at first, to load the engine and allocate its pool."""
        from stagewire.core.onesided.context import EngineContext

        session = self._session
        return EngineContext.of(session.socket.parent, session.welcome, self.kind, session.rank)

    def self_test(self) -> None:
        """Raises if it cannot read from this process's own pool."""
        from stagewire.core.onesided.selftest import read_own

        read_own(self.context())

    async def exports(self, io: Driver) -> Exports:
        self._exports = self._exports or await io.offload_engine(self._open_exports)
        return self._exports

    async def imports(self, io: Driver) -> Imports:
        self._imports = self._imports or await io.offload_engine(self._open_imports)
        return self._imports

    def _open_exports(self) -> Exports:
        from stagewire.core.onesided.exports import Exports

        return Exports.of(self.context(), self._end, self._session.socket)

    def _open_imports(self) -> Imports:
        from stagewire.core.onesided.imports import Imports

        return Imports(self.context(), self._end)
