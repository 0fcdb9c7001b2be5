"""Which files of a bucket are worth rewriting."""

from enum import Enum, auto

from headrace.delta.actions import DataFile
from headrace.options import MIB, Options
from headrace.table.layout import FOREIGN, BucketId
from headrace.table.store import TableStore

# One step of compaction reads about this much Parquet, which bounds its time and memory.
STEP_BYTES = 128 * MIB
# Below this, a file costs readers more by being there than it costs to rewrite.
_TINY_ROWS = 10_000
_MASKED_ROWS_MIN = 1_000


class Effort(Enum):
    ROUTINE = auto()  # What pays for itself.
    REQUESTED = auto()  # Also what is merely cheap.
    FULL = auto()  # Everything.


def live_bytes(file: DataFile) -> int:
    return file.size * file.live_rows // max(file.rows or 0, 1)


def choose_files(store: TableStore, bucket: BucketId, effort: Effort) -> list[DataFile]:
    """Return the files to rewrite as one, or none."""
    files, options = store.layout.files_of(bucket), store.options
    takes_all = effort is Effort.FULL and bucket.place.shard == FOREIGN
    ascending = sorted(files, key=lambda file: (file.live_rows, file.path))
    small = _small_files(ascending, options, effort)
    worn = [file for file in ascending if takes_all or _is_worn(file, options, effort)]
    if not worn:
        return small
    # The smaller files come along at little cost, and leave the bucket sorted.
    rows_max = max(file.live_rows for file in (worn[-1], *small))
    chosen, size = [worn[-1]], live_bytes(worn[-1])
    for file in ascending:
        if file is not worn[-1] and file.live_rows <= rows_max:
            size += live_bytes(file)
            chosen += [file] if size <= STEP_BYTES else []
    return chosen


def due_buckets(store: TableStore) -> list[BucketId]:
    """Return the buckets that routine compaction owes, those with the most files first."""
    layout = store.layout
    # Only a bucket that has changed can have become due.
    unsettled = layout.unsettled()
    unsettled -= {b for b in unsettled if not choose_files(store, b, Effort.ROUTINE)}
    return sorted(unsettled, key=lambda bucket: -len(layout.files_of(bucket)))


def _is_worn(file: DataFile, options: Options, effort: Effort) -> bool:
    masked, rows = file.masked_rows, file.rows or 0
    if effort is Effort.FULL or (effort is Effort.REQUESTED and rows <= _TINY_ROWS):
        return masked > 0
    return masked >= max(_MASKED_ROWS_MIN, rows * options.compact_masked_percent / 100)


def _small_files(ascending: list[DataFile], options: Options, effort: Effort) -> list[DataFile]:
    """Take the smallest files, as long as the largest of them is a small share of the result.

    A row's file then grows several times with each rewrite, so a row is rewritten only a few times.
    """
    least = options.compact_min_files if effort is Effort.ROUTINE else 2
    share = {Effort.ROUTINE: 1 / min(4, least - 0.5), Effort.REQUESTED: 0.75, Effort.FULL: 1}[
        effort
    ]
    taken = rows = size = 0
    for count, file in enumerate(ascending, 1):
        rows, size = rows + file.live_rows, size + live_bytes(file)
        if size > STEP_BYTES:
            break
        if count >= least and file.live_rows <= max(_TINY_ROWS, rows * share):
            taken = count
    return ascending[:taken]
