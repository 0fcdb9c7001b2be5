"""Statistics as a checkpoint's `stats_parsed` holds them, for the tables that ask for that."""

import datetime as dt
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from headrace.delta.statistics import COLUMNS_MAX, to_json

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
