"""Cell values as JSON, without losing digits."""

import base64
import datetime as dt
import json
import math
from collections.abc import Iterator
from decimal import Decimal

import pyarrow as pa


def to_json(value: object) -> str:
    """Decimals keep every digit, bytes become base64, and dates and times ISO 8601."""
    if isinstance(value, dict):
        members = (f"{to_json(to_text(name))}: {to_json(item)}" for name, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(to_json, value)) + "]"
    if isinstance(value, Decimal):
        return format(value, "f")
    if (
        value is None
        or isinstance(value, int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return json.dumps(value)
    return json.dumps(to_text(value), ensure_ascii=False)


def to_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, float):
        return json.dumps(value)
    if isinstance(value, dict | list | tuple | Decimal | bool):
        return to_json(value)
    return str(value)


def to_python(column: pa.Array | pa.ChunkedArray) -> list[object]:
    """Convert a column, with text for the times that Python cannot hold."""
    if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
        column = column.cast(pa.string())
    try:
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    except (OverflowError, ValueError):
        return [_scalar_to_python(value) for value in column]


def to_records(rows: pa.Table) -> Iterator[dict[str, object]]:
    names = rows.column_names
    for batch in rows.to_batches(10_000):
        for cells in zip(*map(to_python, batch.columns), strict=True):
            yield dict(zip(names, cells, strict=True))


def _scalar_to_python(value: pa.Scalar) -> object:
    try:
        return value.as_py()
    except (OverflowError, ValueError):
        return f"<{value.type} out of range>"
