"""The journal of records and files that were not applied."""

from collections.abc import Iterator, Sequence
from dataclasses import fields

import pyarrow as pa

from headrace.delta.storage import Storage
from headrace.inputs.batch import Reject
from headrace.table import journal
from headrace.table.journal import TIME, Segment

JOURNAL = "rejects"
_TEXT_FIELDS = [field.name for field in fields(Reject) if field.name != "line"]


def reject_records(rejects: Sequence[Reject], now_ms: int) -> pa.Table:
    return pa.table(
        {
            TIME: pa.repeat(now_ms, len(rejects)),
            "line": pa.array([reject.line for reject in rejects], pa.int64()),
            **{name: [_storable(getattr(r, name)) for r in rejects] for name in _TEXT_FIELDS},
        }
    )


def read_rejects(
    storage: Storage, segments: Sequence[Segment], after_ms: int
) -> Iterator[tuple[int, Reject]]:
    """Yield each reject with the time of its commit, oldest first."""
    for segment in segments:
        if segment.newest > after_ms:
            for records in journal.read(storage, [segment], after_ms).to_batches(10_000):
                for record in records.to_pylist():
                    yield record.pop(TIME), Reject(**record)


def latest_rejects(
    storage: Storage, segments: Sequence[Segment], count: int, limit: int
) -> list[Reject]:
    """Return the first `limit` of the last `count` rejects."""
    start, held = len(segments), 0
    while start and held < count:
        start, held = start - 1, held + segments[start - 1].rows
    if not held:
        return []
    records = journal.read(storage, segments[start:], 0).slice(max(0, held - count), limit)
    return [Reject(**record) for record in records.drop_columns(TIME).to_pylist()]


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
