"""Partition values as the log spells them, and the folders named after them."""

import datetime as dt
import hashlib
import json
import re
from collections.abc import Mapping
from decimal import Decimal

import pyarrow as pa

NULL_LABEL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]+")


def can_partition_by(kind: pa.DataType) -> bool:
    """Floats and bytes are out, because readers disagree on how to spell them."""
    return not (pa.types.is_nested(kind) or pa.types.is_floating(kind) or kind == pa.binary())


def value_to_text(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dt.datetime):
        if value.tzinfo is None:
            return value.isoformat(" ", "microseconds")
        return value.replace(tzinfo=None).isoformat("T", "microseconds") + "Z"
    if isinstance(value, float):  # Only in a table that another program made.
        return json.dumps(value)
    return format(value, "f") if isinstance(value, Decimal) else str(value)


def value_from_text(text: str | None, kind: pa.DataType) -> pa.Scalar:
    if not text:
        return pa.scalar(None, kind)
    if pa.types.is_timestamp(kind):
        return pa.scalar(dt.datetime.fromisoformat(text), kind)
    return pa.scalar(text).cast(kind)


def folder_of(values: Mapping[str, str | None]) -> str:
    """Return a path prefix such as `origin=EWR/`.

    Readers take partition values from the log, so the folder is only a label. It is kept to plain
    characters, which need no escaping and cannot lead out of the table, and it is never hidden.
    """
    folders = (
        (_label(name).lstrip("_.") or "column", NULL_LABEL if text is None else _label(text))
        for name, text in values.items()
    )
    return "".join(f"{name}={value}/" for name, value in folders)


def _label(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{_NOT_PLAIN.sub('_', text[:40])}-{digest}"
