"""What a write did."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.inputs.batch import Reject
from headrace.stored import Members

_STORED_REJECTS_MAX = 20
COUNTS = ("inserted", "updated", "deleted", "stale", "absent", "rejected")
RARE_COUNTS = ("filtered", "unchanged")  # Stored and printed only where they are not zero.
NULLED = "nulled:"  # In a source's totals, before a column's name: the commits that lacked it.
NOTICE = "notice:"  # Likewise, before a notice: the commits that had it.
REJECT = Members("origin", "line", "reason", "record", "operation")
_RESULT = Members("version", *COUNTS, "nulled_columns", "rejects", "repeated")


@dataclass(frozen=True, kw_only=True)
class WriteResult:
    """What a write did. Each record is counted once, as if they had been applied one at a time."""

    version: int | None
    """The table's version after the write; None while the table has no columns."""
    inserted: int = 0
    """Records whose key had no row."""
    updated: int = 0
    """Records that replaced or patched their key's row."""
    deleted: int = 0
    """Deletes that took a row away."""
    stale: int = 0
    """Records whose sequence was older than their key's."""
    absent: int = 0
    """Deletes of keys that had no row."""
    rejected: int = 0
    """Records that were bad, and that the table keeps as rejects."""
    nulled_columns: tuple[str, ...] = ()
    """The table's columns that an upsert lacked, and so set to null."""
    rejects: tuple[Reject, ...] = field(default=(), compare=False, repr=False)
    """Those records, with their reasons. A load or a replay returns only the first 100."""
    repeated: bool = field(default=False, compare=False)
    """The idempotency key had been used: nothing was written, and this is the first result."""
    filtered: int = 0
    """Records that were left out as asked, such as other source tables' events."""
    unchanged: int = 0
    """Records of a `sync` that equal their key's row, and so were not written."""
    notices: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """What was assumed or rounded, such as times that were cut to microseconds."""


def counts_of(result: WriteResult) -> dict[str, int]:
    counts = {name: getattr(result, name) for name in COUNTS}
    return counts | _rare_counts(result)


def _rare_counts(result: WriteResult) -> dict[str, int]:
    return {name: count for name in RARE_COUNTS if (count := getattr(result, name))}


def combined(parts: Sequence[WriteResult]) -> WriteResult:
    """Add up what a write did to different shards."""
    rejects = (reject for part in parts for reject in part.rejects)
    return WriteResult(
        version=max((part.version for part in parts if part.version is not None), default=None),
        nulled_columns=tuple(dict.fromkeys(name for p in parts for name in p.nulled_columns)),
        rejects=tuple(sorted(rejects, key=lambda reject: reject.line or 0)),
        notices=tuple(dict.fromkeys(notice for part in parts for notice in part.notices)),
        repeated=all(part.repeated for part in parts),
        **{name: sum(getattr(part, name) for part in parts) for name in (*COUNTS, *RARE_COUNTS)},
    )


def result_to_json(result: WriteResult) -> dict[str, Any]:
    rejects = [[*REJECT.dump(reject).values()] for reject in result.rejects[:_STORED_REJECTS_MAX]]
    return _RESULT.dump(result) | {"rejects": rejects} | _rare_counts(result)


def result_from_json(fields: dict[str, Any]) -> WriteResult:
    named = (dict(zip(REJECT.names, reject, strict=True)) for reject in fields["rejects"])
    rejects = tuple(map(reject_from_json, named))
    fields = fields | {"rejects": rejects, "nulled_columns": tuple(fields["nulled_columns"])}
    rare = {name: fields.pop(name) for name in RARE_COUNTS if name in fields}
    return WriteResult(**rare, **_RESULT.load(fields, "A write's stored result"))


def reject_from_json(fields: dict[str, Any]) -> Reject:
    return Reject(**REJECT.load(fields, "A stored reject"))
