"""Which stage each result of a handler is for."""

from __future__ import annotations

from typing import Any

from stagewire.errors import UnknownEdge
from stagewire.stage.branches import Fork


class To:
    """Return or yield this, or a list of these, to send `value` to a named stage."""

    # No tuple and no dataclass, so that one inside a value is refused, and not sent as data.
    __slots__ = ("stage", "value")

    def __init__(self, stage: str, value: Any) -> None:
        self.stage, self.value = stage, value

    def __repr__(self) -> str:
        return f"To({self.stage!r}, {self.value!r})"


class Addresser:
    """For the results of one request."""

    def __init__(self, fork: Fork, to: str | None) -> None:
        self._fork, self._to = fork, to
        self._default: str | None = None  # chosen at the first result that needs it
        self._checked = ""  # where the last result went, if it named no stage
        self._named: set[str] = set()

    def address(self, result: Any) -> list[To]:
        """Raises UnknownEdge if a stage would not get its output, or it is unclear which should."""
        if self._checked and not isinstance(result, (To, list, tuple, dict)):
            return [To(self._checked, result)]
        if (named := _named_outputs(result)) is not None:
            outputs = named
            self._named.update(output.stage for output in outputs)
        elif self._to:
            outputs = [To(self._to, result)]
        else:
            self._default = self._default or self._fork.default()
            outputs = [To(self._default, result)]
        for output in outputs:
            self._fork.check_is_open(output.stage)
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


def _named_outputs(result: Any) -> list[To] | None:
    """The outputs that `result` names. None if it is a plain value."""
    if isinstance(result, To):
        return [result]
    if isinstance(result, (list, tuple, dict)):
        items = list(result.values() if isinstance(result, dict) else result)
        if count := sum(isinstance(item, To) for item in items):
            if count < len(items) or isinstance(result, dict):
                raise TypeError("To cannot be part of a value; give one To, or a list of only To")
            return items
    return None
