"""Sizes, durations and times as manifests spell them. The patterns are shared with the CRD."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal

_NOT_ZERO = r"([1-9][0-9]{0,14}(\.[0-9]{1,6})?|0\.[0-9]{0,5}[1-9][0-9]{0,5})"

# No `m`: Kubernetes reads 64m as 0.064 bytes.
SIZE_PATTERN = rf"^({_NOT_ZERO}(Ki|Mi|Gi|Ti|k|M|G|T)|[1-9][0-9]{{0,14}})$"
DURATION_PATTERN = r"^([0-9]{1,6}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$"

_BYTES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BYTES |= {"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}
_SECONDS: dict[str, Decimal | int] = {"ms": Decimal("0.001"), "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(r"([0-9.]+)([A-Za-z]*)")


def parse_size(size: int | str) -> int:
    """The bytes in a size that matches SIZE_PATTERN."""
    ((number, unit),) = _TERM.findall(str(size))
    return math.ceil(Decimal(number) * _BYTES[unit])


def parse_duration(duration: str) -> float:
    """The seconds in a duration that matches DURATION_PATTERN."""
    return float(sum(Decimal(number) * _SECONDS[unit] for number, unit in _TERM.findall(duration)))


def parse_amount(amount: int | str, whole: int) -> float:
    """A count, or a percentage of `whole`."""
    return amount if isinstance(amount, int) else int(amount.removesuffix("%")) * whole / 100


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_timestamp(text: str | None) -> float:
    """0 for a time that is not set."""
    return datetime.fromisoformat(text).timestamp() if text else 0.0
