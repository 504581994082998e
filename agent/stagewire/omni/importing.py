"""Acting on one of vLLM-Omni's modules without importing it, which some of its processes cannot."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with that module, now or once it has been imported."""
    if module := sys.modules.get(name):
        action(module)
    elif not any(isinstance(f, _Finder) and f.action is action for f in sys.meta_path):
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name = name
        self.action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)  # by the other finders
        finally:
            self._is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                self.action(module)

            spec.loader.exec_module = execute_and_act
        return spec
