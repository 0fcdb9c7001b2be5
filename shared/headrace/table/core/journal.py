"""Journals: records that expire, such as tombstones, kept in a short list of Parquet segments.

A commit adds one segment. Segments of like size are merged as they pile up, so neither the list
nor the cost of a commit grows with the history. No segment is written with more than
`SEGMENT_ROWS_MAX` records, so merging and expiry take bounded memory.
"""

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from headrace.storage.storage import Storage, Uploads
from headrace.table.core.documents import (
    STATE_ROOT,
    encode_records,
    read_records,
    read_records_in_slices,
)

Loaded = TypeVar("Loaded")

TOMBSTONES = "tombstones"
IDEMPOTENCY = "idempotency"
RECEIPTS = "receipts"
REJECTS = "rejects"
REPLAYABLE = "misfits"
REPLAY_STATUSES = "misfit_fates"
# The option that says how long each journal's records last.
RETENTION_OPTIONS = {
    TOMBSTONES: "tombstone_retention",
    IDEMPOTENCY: "idempotency_retention",
    RECEIPTS: "receipt_retention",
    REJECTS: "reject_retention",
    REPLAYABLE: "reject_retention",
    REPLAY_STATUSES: "reject_retention",
}

# A journal's first column is the stamp by which its records expire. Most use this one.
TIME = "at_ms"
FOLDED = "folded-"  # Begins the name of a segment that is to outlive a lost race.
SEGMENT_ROWS_MAX = 1 << 19
_MERGE_WIDTH = 8
_SMALLEST_TIER_BYTES = 16 << 10
# Larger segments are left alone, so that no commit waits long. They go whole when they expire.
_MERGED_TIER_MAX = 3
_REMEMBERED_BYTES_MAX = 256 << 10

# A writer soon reads, and then merges, the small segments that it writes. Their names are unique.
_just_written: deque[tuple[str, pa.Table]] = deque(maxlen=4 * _MERGE_WIDTH)


class Segment(NamedTuple):
    """One Parquet file of a journal."""

    path: str
    rows: int
    size: int
    oldest: int  # Stamps.
    newest: int

    @property
    def tier(self) -> int:
        by_size = ((self.size // _SMALLEST_TIER_BYTES).bit_length() + 2) // 3
        # Merging full segments would only give as many again.
        return max(by_size, _MERGED_TIER_MAX + 1) if self.rows >= SEGMENT_ROWS_MAX else by_size


def append(
    storage: Storage,
    name: str,
    segments: Sequence[Segment],
    records: pa.Table,
    expired: int,
    uploads: Uploads,
) -> list[Segment]:
    """Return the journal with these records. Segments that are merged lose their expired ones."""
    kept = list(segments)
    alike = _trailing_alike(kept)
    if len(alike) >= _MERGE_WIDTH:
        kept[-len(alike) :] = merge(storage, name, alike, expired, uploads=uploads)
    return kept + write_segment(storage, name, records, uploads=uploads)


def read(storage: Storage, segments: Sequence[Segment], expired: int) -> pa.Table:
    """Return the records of one or more segments that have not expired, oldest first."""
    records = pa.concat_tables([_read_segment(storage, segment.path) for segment in segments])
    return records.filter(pc.greater(records[0], expired))


def read_in_slices(storage: Storage, segment: Segment) -> Iterator[pa.Table]:
    """Yield all of a segment's records, oldest first. Earlier releases wrote any number in one."""
    if segment.rows <= SEGMENT_ROWS_MAX:
        yield _read_segment(storage, segment.path)
    else:
        yield from read_records_in_slices(storage, segment.path, SEGMENT_ROWS_MAX)


def read_all_in_slices(storage: Storage, segments: Iterable[Segment]) -> Iterator[pa.Table]:
    for segment in segments:
        yield from read_in_slices(storage, segment)


def merge(
    storage: Storage,
    name: str,
    segments: Sequence[Segment],
    expired: int,
    prefix: str = "",
    uploads: Uploads | None = None,
) -> list[Segment]:
    """Write the records of neighbouring segments that have not expired, in as few as hold them."""
    merged: list[Segment] = []
    waiting: list[pa.Table] = []
    for records in read_all_in_slices(storage, segments):
        if waiting and waiting[0].schema != records.schema:  # They hold a table's own cells.
            merged += write_segment(storage, name, pa.concat_tables(waiting), prefix, uploads)
            waiting = []
        waiting.append(records.filter(pc.greater(records[0], expired)))
        if sum(map(len, waiting)) >= SEGMENT_ROWS_MAX:
            joined = pa.concat_tables(waiting)
            merged.append(_write(storage, name, joined[:SEGMENT_ROWS_MAX], prefix, uploads))
            waiting = [joined[SEGMENT_ROWS_MAX:]]
    if waiting:
        merged += write_segment(storage, name, pa.concat_tables(waiting), prefix, uploads)
    return merged


def write_segment(
    storage: Storage, name: str, records: pa.Table, prefix: str = "", uploads: Uploads | None = None
) -> list[Segment]:
    """Store records as one segment: as none if there are none, and as several if too many."""
    return [
        _write(storage, name, records.slice(start, SEGMENT_ROWS_MAX), prefix, uploads)
        for start in range(0, len(records), SEGMENT_ROWS_MAX)
    ]


def _write(
    storage: Storage, name: str, records: pa.Table, prefix: str, uploads: Uploads | None
) -> Segment:
    path, content = (
        f"{STATE_ROOT}/{name}/{prefix}{uuid.uuid4().hex}.parquet",
        encode_records(records),
    )
    storage.write(path, content, uploads)
    if (
        len(content) <= _SMALLEST_TIER_BYTES
        and records.get_total_buffer_size() <= _REMEMBERED_BYTES_MAX
    ):
        _just_written.append((path, records))
    oldest, newest = pc.min_max(records[0]).as_py().values()
    return Segment(path, len(records), len(content), oldest, newest)


def _read_segment(storage: Storage, path: str) -> pa.Table:
    remembered = dict(_just_written.copy())
    return remembered[path] if path in remembered else read_records(storage, path)


def _trailing_alike(segments: Sequence[Segment]) -> Sequence[Segment]:
    """Find the newest segments that are enough to merge, trying the smallest sizes first."""
    for tier in range(_MERGED_TIER_MAX + 1):
        start = len(segments)
        while start and segments[start - 1].tier <= tier:
            start -= 1
        if sum(segment.tier == tier for segment in segments[start:]) >= _MERGE_WIDTH:
            return segments[start:]
    return []


class SegmentCache(Generic[Loaded]):
    """Reads each segment once, and forgets those that have left the journal."""

    def __init__(self, storage: Storage, prepare: Callable[[pa.Table], Loaded]) -> None:
        self._storage, self._prepare = storage, prepare
        self._loaded: dict[str, Loaded] = {}

    def newest_first(self, segments: Sequence[Segment], expired_ms: int) -> list[Loaded]:
        paths = [segment.path for segment in reversed(segments) if segment.newest > expired_ms]
        self._loaded = {
            path: self._loaded[path]
            if path in self._loaded
            else self._prepare(_read_segment(self._storage, path))
            for path in paths
        }
        return list(self._loaded.values())
