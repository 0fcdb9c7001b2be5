"""Column statistics, which readers use to skip files. A bound may be loose but never wrong."""

import datetime as dt
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

COLUMNS_MAX = 32  # Delta's own default.
_TEXT_LENGTH_MAX = 32
_DOUBLE_DIGITS = 15
_OUR_PREFIX = re.compile(r'\{"numRecords":(\d+),"tightBounds":false[,}]')


def collect(rows: pa.Table, footer: pq.FileMetaData | None = None) -> str:
    """Return the `stats` of a file that holds these rows. Its footer saves comparing texts."""
    least, greatest, nulls = {}, {}, {}
    is_flat = not any(map(pa.types.is_nested, rows.schema.types))
    for number, name in enumerate(rows.column_names[:COLUMNS_MAX]):
        column = rows.column(number)
        if pa.types.is_nested(column.type):
            continue
        nulls[name] = column.null_count
        if footer and is_flat and column.type in (pa.string(), pa.large_string()):
            column = _bounds_of_groups(footer, number) or column
        if bounds := _bounds(column):
            least[name], greatest[name] = bounds
    # Bounds are declared wide from the start, so that masking rows never has to rewrite them.
    header = {"numRecords": len(rows), "tightBounds": False}
    return to_json(header | {"minValues": least, "maxValues": greatest, "nullCount": nulls})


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


def _bounds_of_groups(footer: pq.FileMetaData, column: int) -> pa.ChunkedArray | None:
    groups = [footer.row_group(n).column(column).statistics for n in range(footer.num_row_groups)]
    if not all(group and group.has_min_max for group in groups):
        return None
    return pa.chunked_array([[text for group in groups for text in (group.min, group.max)]])


def _bounds(column: pa.ChunkedArray) -> tuple[Any, Any] | None:
    kind = column.type
    if column.null_count == len(column) or kind in (pa.binary(), pa.large_binary()):
        return None
    # Readers order NaN above every number, and JSON cannot say so.
    if pa.types.is_floating(kind) and pc.any(pc.is_nan(column)).as_py():
        return None
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.timestamp("us"))
    try:
        least, greatest = pc.min_max(column).as_py().values()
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
        return None if above is None else (least[:_TEXT_LENGTH_MAX], above)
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
    if len(text) <= _TEXT_LENGTH_MAX:
        return text
    for position in reversed(range(_TEXT_LENGTH_MAX)):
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
