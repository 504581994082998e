"""Which stage each result of a handler is for."""

from __future__ import annotations

from typing import Any

from stagewire.errors import UnknownEdge
from stagewire.stage.forks import Fork
from stagewire.stage.to import To, named_outputs


class Addresser:
    """For the results of one request."""

    def __init__(self, fork: Fork, to: str | None) -> None:
        self._fork, self._to = fork, to
        self._default: str | None = None  # chosen at the first result that needs it
        self._checked = ""  # where the last result went, if it named no stage
        self._named: set[str] = set()
        self._on_all: dict[str, bool] = {}

    def address(self, result: Any) -> list[To]:
        """Raises UnknownEdge if a stage would not get its output, or it is unclear which should."""
        if self._checked and not isinstance(result, (To, list, tuple, dict)):
            return [To(self._checked, result)]
        if (named := named_outputs(result)) is not None:
            outputs = named
            self._named.update(output.stage for output in outputs)
        elif self._to:
            outputs = [To(self._to, result)]
        else:
            self._default = self._default or self._fork.default()
            outputs = [To(self._default, result)]
        for output in outputs:
            self._fork.check_is_open(output.stage)
            if output.all_replicas:
                self._fork.check_can_ask_all(output.stage)
            if self._on_all.setdefault(output.stage, output.all_replicas) != output.all_replicas:
                raise UnknownEdge(
                    f"the handler gave results for all replicas of {output.stage}, and for one;"
                    " set all_replicas alike in each To for a stage"
                )
        if self._default in self._named:
            self._check_default_was_meant()
        self._checked = outputs[0].stage if named is None else ""
        return outputs

    def _check_default_was_meant(self) -> None:
        if (other := self._fork.dead_end) and other not in self._named:
            raise UnknownEdge(
                f"the handler names {self._default} for some results, so the others could be for"
                f" {other}; name a stage for each with To, or Stage(to=)"
            )
