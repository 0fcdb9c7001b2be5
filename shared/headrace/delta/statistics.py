"""Column statistics, which readers use to skip files. A bound may be loose but never wrong."""

import datetime as dt
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

COLUMNS_MAX = 32  # Delta's own default.
TEXT_LENGTH_MAX = 32
_DOUBLE_DIGITS = 15
_OUR_PREFIX = re.compile(r'\{"numRecords":(\d+),"tightBounds":false[,}]')


class Collector:
    """The statistics of a file, gathered a row group at a time."""

    def __init__(self, unbounded: Collection[str] = ()) -> None:
        """The columns that are named get no bounds."""
        self._unbounded = set(unbounded)
        self._nulls: dict[str, int] = {}
        self._extremes: dict[str, list[pa.StructScalar]] = {}

    def add(self, rows: pa.Table) -> None:
        """A dictionary must have no value that no row has."""
        for name, column in zip(rows.column_names[:COLUMNS_MAX], rows.columns, strict=False):
            if pa.types.is_nested(kind := column.type):
                continue
            self._nulls[name] = self._nulls.get(name, 0) + column.null_count
            # Readers order NaN above every number, and JSON cannot say so.
            if kind in (pa.binary(), pa.large_binary()) or (
                pa.types.is_floating(kind) and pc.any(pc.is_nan(column)).as_py()
            ):
                self._unbounded.add(name)
            if name not in self._unbounded and column.null_count < len(column):
                if pa.types.is_dictionary(kind):
                    column = pa.chunked_array([chunk.dictionary for chunk in column.chunks])
                self._extremes.setdefault(name, []).append(pc.min_max(column))

    def to_json(self, rows: int) -> str:
        """Return the `stats` of the file's `add` action."""
        least, greatest = {}, {}
        for name, extremes in self._extremes.items():
            if len(extremes) > 1:
                extremes = [pc.min_max(pa.concat_arrays(_as_arrays(extremes)))]
            if name not in self._unbounded and (bounds := _bounds(extremes[0])):
                least[name], greatest[name] = bounds
        # Bounds are declared wide from the start, so that masking rows never has to rewrite them.
        header = {"numRecords": rows, "tightBounds": False}
        return to_json(
            header | {"minValues": least, "maxValues": greatest, "nullCount": self._nulls}
        )


def _as_arrays(extremes: Sequence[pa.StructScalar]) -> list[pa.Array]:
    return [pa.repeat(each[end], 1) for each in extremes for end in ("min", "max")]


def row_count(stats: str | None) -> int | None:
    if not stats:
        return None
    if ours := _OUR_PREFIX.match(stats):
        return int(ours[1])
    count: int | None = json.loads(stats).get("numRecords")
    return count


def widen(stats: str | None, rows: int) -> str:
    """Return statistics that hold for a file with a deletion vector."""
    if stats and _OUR_PREFIX.match(stats):
        return stats
    header = {"numRecords": rows, "tightBounds": False}
    return to_json(header | json.loads(stats or "{}", parse_float=Decimal) | header)


def _bounds(extremes: pa.StructScalar) -> tuple[Any, Any] | None:
    least, greatest = extremes["min"], extremes["max"]
    if pa.types.is_timestamp(kind := least.type):
        least, greatest = least.cast(pa.timestamp("us")), greatest.cast(pa.timestamp("us"))
    try:
        least, greatest = least.as_py(), greatest.as_py()
        if pa.types.is_timestamp(kind):
            # Statistics hold milliseconds, so round outwards.
            greatest += dt.timedelta(microseconds=999)
            zone = "Z" if kind.tz else ""
            return (
                least.isoformat(timespec="milliseconds") + zone,
                greatest.isoformat(timespec="milliseconds") + zone,
            )
    except OverflowError:
        return None
    if isinstance(least, dt.date):
        return least.isoformat(), greatest.isoformat()
    if isinstance(least, str):
        above = _short_upper_bound(greatest)
        return None if above is None else (least[:TEXT_LENGTH_MAX], above)
    if isinstance(least, Decimal):
        # Trino reads a bound as a double, so round outwards to the digits that a double keeps.
        least = Context(_DOUBLE_DIGITS, ROUND_FLOOR).plus(least)
        greatest = Context(_DOUBLE_DIGITS, ROUND_CEILING).plus(greatest)
        limit = 10 ** (kind.precision - kind.scale)
        return (least, greatest) if -limit < least and greatest < limit else None
    if isinstance(least, float) and not (math.isfinite(least) and math.isfinite(greatest)):
        return None
    return least, greatest


def _short_upper_bound(text: str) -> str | None:
    if len(text) <= TEXT_LENGTH_MAX:
        return text
    for position in reversed(range(TEXT_LENGTH_MAX)):
        # Below the surrogates, UTF-8 and UTF-16 agree on which character comes next.
        if ord(text[position]) < 0xD7FF:
            return text[:position] + chr(ord(text[position]) + 1)
    return None


def to_json(value: Any) -> str:
    """Like `json.dumps`, but decimals keep all their digits."""
    if isinstance(value, dict):
        members = (f"{json.dumps(name)}:{to_json(item)}" for name, item in value.items())
        return "{" + ",".join(members) + "}"
    return format(value, "f") if isinstance(value, Decimal) else json.dumps(value)


_BOUNDS = ("minValues", "maxValues")


def stats_type(columns: Sequence[pa.Field]) -> pa.StructType:
    flat = [column for column in columns[:COLUMNS_MAX] if not pa.types.is_nested(column.type)]
    fields = {"numRecords": pa.int64(), "tightBounds": pa.bool_()}
    if ordered := {c.name: c.type for c in flat if c.type not in (pa.binary(), pa.bool_())}:
        fields |= dict.fromkeys(_BOUNDS, pa.struct(ordered))
    if flat:
        fields["nullCount"] = pa.struct({column.name: pa.int64() for column in flat})
    return pa.struct(fields)


def stats_from_json(stats: str | None, kind: pa.StructType) -> dict[str, Any] | None:
    if not stats:
        return None
    found: dict[str, Any] = json.loads(stats, parse_float=str)
    for side in (field for field in kind if field.name in _BOUNDS):
        given = found.get(side.name) or {}
        found[side.name] = {c.name: _typed(given.get(c.name), c.type) for c in side.type}
    return found


def stats_to_json(parsed: Mapping[str, Any] | None) -> str | None:
    return to_json(_plain(parsed)) if parsed else None


def _typed(value: object, kind: pa.DataType) -> object:
    with suppress(pa.ArrowException, OverflowError, ValueError):  # A bound may be left out.
        return None if value is None else pa.scalar(str(value)).cast(kind).as_py()
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        members = ((name, _plain(member)) for name, member in value.items())
        return {name: member for name, member in members if member is not None}
    if isinstance(value, dt.datetime):  # Readers know that a greatest value may be cut short.
        return value.replace(tzinfo=None).isoformat(timespec="milliseconds") + "Z" * bool(
            value.tzinfo
        )
    if isinstance(value, dt.date):
        return value.isoformat()
    is_unsayable = isinstance(value, bytes) or (
        isinstance(value, float) and not math.isfinite(value)
    )
    return None if is_unsayable else value
