"""An event that is set once, for threads and event loops alike.

Unlike a Future or a threading.Event, it has no lock that KeyboardInterrupt could leave held.
"""

from collections.abc import Callable


class Latch:
    __slots__ = ("_wakers", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._wakers: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        for wake in self._wakers:
            wake()

    def when_set(self, wake: Callable[[], object]) -> None:
        """It may be called more than once."""
        self._wakers.append(wake)
        if self.is_set:
            wake()
