"""What a write did."""

from dataclasses import dataclass, field

from headrace.inputs.batch import Reject

COUNTS = ("inserted", "updated", "deleted", "stale", "absent", "rejected")
NULLED = "nulled:"  # In a source's totals, before a column's name: the commits that lacked it.


@dataclass(frozen=True, kw_only=True)
class WriteResult:
    """Each record is counted once, as if the records had been applied one at a time."""

    version: int | None
    """The table's version after the write; None while the table has no columns."""
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    stale: int = 0
    """Records whose sequence was older than their key's."""
    absent: int = 0
    """Deletes of keys that had no row."""
    rejected: int = 0
    nulled_columns: tuple[str, ...] = ()
    """The table's columns that an upsert lacked, and so set to null."""
    rejects: tuple[Reject, ...] = field(default=(), compare=False, repr=False)
    repeated: bool = field(default=False, compare=False)
    """The idempotency key had been used: nothing was written, and this is the first result."""


def counts_of(result: WriteResult) -> dict[str, int]:
    return {name: getattr(result, name) for name in COUNTS}
