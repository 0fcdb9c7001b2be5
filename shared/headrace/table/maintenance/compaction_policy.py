"""Which files of a bucket are worth rewriting."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from itertools import accumulate

from headrace.delta.actions import DataFile
from headrace.delta.decoded_size import null_row_bytes
from headrace.delta.parquet import decoded_bytes
from headrace.options import MIB, Options
from headrace.table.core.layout import FOREIGN, BucketId
from headrace.table.core.view import TableView

# One step of compaction decodes about this much, which bounds its time and memory.
STEP_BYTES = 256 * MIB
# However narrow a row is, sorting, mapping and indexing it take memory too.
_ROW_BYTES_MIN = 128
# Below both of these, a file costs readers more by being there than it costs to rewrite.
_TINY_ROWS = 10_000
_TINY_BYTES = 16 * MIB
_MASKED_ROWS_MIN = 1_000


class Effort(Enum):
    """How much a compaction rewrites."""

    ROUTINE = auto()  # What pays for itself.
    REQUESTED = auto()  # Also what is merely cheap.
    FULL = auto()  # Everything.


def counted_bytes(decoded: int, rows: int) -> int:
    """Return how much of a step these rows use up."""
    return max(decoded, rows * _ROW_BYTES_MIN)


def full_bytes() -> int:
    """Return where a rewrite stops reading, if the estimates were too low.

    It is more than a step, so such an output is never merged again, and compaction ends.
    """
    return STEP_BYTES + STEP_BYTES // 16


def live_bytes(view: TableView, files: Sequence[DataFile]) -> list[int]:
    """Estimate from the log alone what each file's unmasked rows take, with today's columns."""
    width = null_row_bytes(view.snapshot.schema) if files else 0
    sizes = []
    for file in files:
        share = (decoded_bytes(file) or file.size) * file.live_rows // max(file.rows or 0, 1)
        sizes.append(counted_bytes(max(share, width * file.live_rows), file.live_rows))
    return sizes


def live_bytes_max(view: TableView, files: Sequence[DataFile]) -> float:
    """Return the most that they can take: the masked rows may be the short ones."""
    rows = sum(file.live_rows for file in files)
    added = counted_bytes(rows * null_row_bytes(view.snapshot.schema), rows)
    return added + sum(decoded_bytes(file) or math.inf for file in files)


def choose_files(view: TableView, bucket: BucketId, effort: Effort) -> list[DataFile]:
    """Return the files to rewrite as one, or none."""
    files, options = view.layout.files_of(bucket), view.options
    takes_all = effort is Effort.FULL and bucket.shard_partition.shard == FOREIGN
    worn = [file for file in files if takes_all or _is_worn(file, options, effort)]
    if not worn and len(files) < _files_min(options, effort):
        return []
    sizes = {file.path: size for file, size in zip(files, live_bytes(view, files), strict=True)}
    ascending = sorted(files, key=lambda file: (sizes[file.path], file.path))
    small = _small_files(ascending, [sizes[file.path] for file in ascending], options, effort)
    if not worn:
        return small
    # The smaller files come along at little cost, and leave the bucket sorted.
    first = max(worn, key=lambda file: (sizes[file.path], file.path))
    bytes_max = max(sizes[file.path] for file in (first, *small))
    chosen, size = [first], sizes[first.path]
    for file in ascending:
        if file is not first and sizes[file.path] <= bytes_max:
            size += sizes[file.path]
            chosen += [file] if size <= STEP_BYTES else []
    return chosen


def due_buckets(view: TableView) -> list[BucketId]:
    """Return the buckets that routine compaction owes, those with the most files first."""
    layout = view.layout
    # Only a bucket that has changed can have become due.
    layout.settle([b for b in layout.unsettled() if not choose_files(view, b, Effort.ROUTINE)])
    return sorted(layout.unsettled(), key=lambda bucket: -len(layout.files_of(bucket)))


def _is_worn(file: DataFile, options: Options, effort: Effort) -> bool:
    masked, rows = file.masked_rows, file.rows or 0
    if effort is Effort.FULL or (effort is Effort.REQUESTED and rows <= _TINY_ROWS):
        return masked > 0
    return masked >= max(_MASKED_ROWS_MIN, rows * options.compact_masked_percent / 100)


def _files_min(options: Options, effort: Effort) -> int:
    return options.compact_min_files if effort is Effort.ROUTINE else 2


def _small_files(
    ascending: list[DataFile], sizes: list[int], options: Options, effort: Effort
) -> list[DataFile]:
    """Take the smallest files, as long as the largest of them is a small share of the result.

    A row's file then grows several times with each rewrite, so a row is rewritten only a few times.
    """
    least = _files_min(options, effort)
    share = {Effort.ROUTINE: 1 / min(4, least - 0.5), Effort.REQUESTED: 0.75, Effort.FULL: 1}[
        effort
    ]
    totals = [total for total in accumulate(sizes) if total <= STEP_BYTES]
    if len(sizes) >= least and sizes[least - 1] <= STEP_BYTES * share:
        least = max(2, min(least, len(totals)))  # There are enough, even if a step holds fewer.
    taken = 0
    for count, (file, size, total) in enumerate(zip(ascending, sizes, totals, strict=False), 1):
        is_tiny = file.live_rows <= _TINY_ROWS and size <= _TINY_BYTES
        if count >= least and (is_tiny or size <= total * share):
            taken = count
    return ascending[:taken]
