"""Values of the standard library that travel by name. Imported only when one is met."""

from __future__ import annotations

import array
import ipaddress
import zoneinfo
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from stagewire.codec.extensions import Extension

_Moment = datetime | time


def _listed(parts: Any) -> list[Any]:
    """A peer could send a range or a network in its place, which may be all but endless."""
    return list.copy(parts)


def _from_moment(value: Any) -> list[Any]:
    """Its fields, with its offset from UTC and the name of its zone."""
    if getattr(value, "nanosecond", 0) or value != value:  # as pandas' subclasses can be
        raise TypeError("is no exact datetime; send it as a numpy datetime64")
    fields = [value.hour, value.minute, value.second, value.microsecond]
    if isinstance(value, datetime):
        fields = [value.year, value.month, value.day, *fields]
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return [fields, value.fold, value.utcoffset(), zone]


def _to_moment(kind: Callable[..., _Moment]) -> Callable[[Any], _Moment]:
    def decode(parts: Any) -> _Moment:
        """It keeps its instant: where this machine's rules differ, its zone is a fixed offset."""
        fields, fold, offset, zone = _listed(parts)
        moment = kind(*_listed(fields), fold=fold)
        if zone is not None and (offset is None or zone in _zones()):
            local = moment.replace(tzinfo=_to_zone(zone))
            if local.utcoffset() == offset:
                return local
        return moment if offset is None else moment.replace(tzinfo=timezone(offset))

    return decode


@cache
def _zones() -> set[str]:
    """ZoneInfo would import a package by any other name."""
    return zoneinfo.available_timezones()


def _to_zone(key: str) -> zoneinfo.ZoneInfo:
    if key not in _zones():
        raise ValueError(f"this machine has no time zone {key!r:.80}; install tzdata")
    return zoneinfo.ZoneInfo(key)


def _from_timedelta(value: timedelta) -> list[int]:
    if getattr(value, "nanoseconds", 0):
        raise TypeError("is no exact timedelta; send it as a numpy timedelta64")
    return [value.days, value.seconds, value.microseconds]


def _as_text(kind: type, decode: Callable[[str], Any] | None = None) -> Extension:
    return Extension(kind.__name__, kind, str, lambda text: (decode or kind)(str.__str__(text)))


def _by_bounds(kind: Any) -> Extension:
    return Extension(
        kind.__name__, kind, lambda v: [v.start, v.stop, v.step], lambda v: kind(*_listed(v))
    )


EXTENSIONS = (
    Extension("datetime", datetime, _from_moment, _to_moment(datetime)),
    Extension("time", time, _from_moment, _to_moment(time)),
    Extension("date", date, date.toordinal, date.fromordinal),
    Extension("timedelta", timedelta, _from_timedelta, lambda parts: timedelta(*_listed(parts))),
    Extension("timezone", timezone, lambda zone: zone.utcoffset(None), timezone),
    Extension("ZoneInfo", zoneinfo.ZoneInfo, lambda zone: zone.key, _to_zone),
    Extension("UUID", UUID, lambda value: value.bytes, lambda data: UUID(bytes=data)),
    Extension("deque", deque, lambda v: [*v, v.maxlen], lambda v: deque(_listed(v)[:-1], v[-1])),
    Extension(
        "array",
        array.array,
        lambda value: [value.typecode, value.tobytes()],
        lambda parts: array.array(parts[0], bytes.__getitem__(parts[1], slice(None))),
    ),
    Extension("SimpleNamespace", SimpleNamespace, vars, lambda fields: SimpleNamespace(**fields)),
    _by_bounds(range),
    _by_bounds(slice),
    _as_text(Path),
    _as_text(PurePosixPath),
    _as_text(PureWindowsPath),
    _as_text(ipaddress.IPv4Address),
    _as_text(ipaddress.IPv6Address),
    _as_text(ipaddress.IPv4Interface),
    _as_text(ipaddress.IPv6Interface),
    _as_text(ipaddress.IPv4Network),
    _as_text(ipaddress.IPv6Network),
)
