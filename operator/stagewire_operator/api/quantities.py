"""Sizes, durations and times as manifests spell them. The patterns are shared with the CRD."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal

_NOT_ZERO = r"([1-9][0-9]{0,14}(\.[0-9]{1,6})?|0\.[0-9]{0,5}[1-9][0-9]{0,5})"

# No `m`: Kubernetes reads 64m as 0.064 bytes.
SIZE_PATTERN = rf"^({_NOT_ZERO}(Ki|Mi|Gi|Ti|k|M|G|T)|[1-9][0-9]{{0,14}})$"
DURATION_PATTERN = r"^([0-9]{1,6}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$"
QUANTITY_PATTERN = r"^[0-9]{1,15}(\.[0-9]{1,6})?(m|Ki|Mi|Gi|Ti|k|M|G|T)?$"

_BYTES: dict[str, Decimal | int] = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BYTES |= {"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40}
_SECONDS: dict[str, Decimal | int] = {"ms": Decimal("0.001"), "s": 1, "m": 60, "h": 3600}
_FACTORS = _BYTES | {"P": 10**15, "E": 10**18, "Pi": 1 << 50, "Ei": 1 << 60}
_FACTORS |= {"m": Decimal("1e-3"), "u": Decimal("1e-6"), "n": Decimal("1e-9")}
_QUANTITY = re.compile(
    rf"\+?((?:[0-9]{{1,24}}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,2}})?)({'|'.join(_FACTORS)})"
)
_TERM = re.compile(r"([0-9.]+)([A-Za-z]*)")


def parse_size(size: int | str) -> int:
    """The bytes in a size that matches SIZE_PATTERN."""
    ((number, unit),) = _TERM.findall(str(size))
    return math.ceil(Decimal(number) * _BYTES[unit])


def parse_quantity(quantity: object) -> Decimal:
    """Any of Kubernetes' quantities, in its base unit. One that is malformed counts as 0."""
    found = _QUANTITY.fullmatch(str(quantity).strip())
    return Decimal(found[1]) * _FACTORS[found[2]] if found else Decimal(0)


def format_quantity(amount: Decimal) -> str:
    if amount % 1:
        return f"{math.ceil(amount * 1000)}m"
    return f"{int(amount) >> 20}Mi" if amount and not amount % (1 << 20) else str(int(amount))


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
