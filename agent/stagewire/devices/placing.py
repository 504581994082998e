"""Moving received tensors to a device."""

from collections.abc import Callable
from typing import Any

from stagewire.codec import Placing


def place_on(device: Any, arrived: Callable[[Any], None]) -> Placing:
    """A function that moves each tensor to `device`, and passes the result to `arrived`."""

    def place(tensor: Any) -> Any:
        try:
            placed = tensor.to(device)
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"its tensors cannot be put on the device {device!r} ({error})"
            ) from None
        arrived(placed)
        return placed

    return place


def place_in_pool(kind: str, rank: int) -> Placing:
    """A function that moves each tensor to the device of this rank's pool."""

    def place(tensor: Any) -> Any:
        from stagewire.devices.accelerator import find_device

        return tensor.to(find_device(kind, rank)[0])

    return place
