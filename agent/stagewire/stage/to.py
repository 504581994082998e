"""Naming the stage that a value is for."""

from __future__ import annotations

from typing import Any


class To:
    """Return, yield or submit this, or a list of these, to send `value` to a named stage.

    With `all_replicas`, each of its replicas gets the value, and a join then has a list of their
    results.
    """

    # No tuple and no dataclass, so that one inside a value is refused, and not sent as data.
    __slots__ = ("all_replicas", "stage", "value")

    def __init__(self, stage: str, value: Any, *, all_replicas: bool = False) -> None:
        self.stage, self.value, self.all_replicas = stage, value, all_replicas

    def __repr__(self) -> str:
        option = ", all_replicas=True" if self.all_replicas else ""
        return f"To({self.stage!r}, {self.value!r}{option})"


def named_outputs(result: Any) -> list[To] | None:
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
