"""Which files of a bucket are worth rewriting."""

import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from itertools import accumulate

from headrace.delta.actions import DataFile
from headrace.delta.data.decoded_size import null_row_bytes
from headrace.delta.data.parquet import decoded_bytes
from headrace.options import MIB, MINUTE, Options
from headrace.table.buckets.packing import deserves_a_file
from headrace.table.core.layout import FOREIGN, SHARED, BucketId
from headrace.table.core.view import TableView

# One step of compaction decodes about this much, which bounds its time and memory.
STEP_BYTES = 256 * MIB
# Files of up to so many steps are merged together, each step taking the next range of keys.
SORTED_STEPS_MAX = 4
# However narrow a row is, it takes time to move. So a step is a third of a default bucket.
_ROW_BYTES_MIN = 384
# Below both of these, a file costs readers more by being there than it costs to rewrite.
_TINY_ROWS = 10_000
_TINY_BYTES = 16 * MIB
_MASKED_ROWS_MIN = 1_000
# A shared file stands for one in each of its buckets, so this many times as many may pile up. Their
# rows then often fill files of the buckets' own, and are spared one rewrite.
_SHARED_FACTOR = 4
# A large file that wears, or is joined by others, within this time shows that writes are heavy. A
# large table gets longer, so that tidying never has to rewrite rows faster than this.
_BUSY_SECONDS_MIN = 5 * MINUTE
_TIDIED_ROWS_A_SECOND = 100_000
_BUSY_FILE_ROWS_MIN = 65_536  # A smaller file is cheap to keep tidy.
_BUSY_MASKED_PERCENT = 50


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
    """Return the files to rewrite together, the most pressing first, or none."""
    if effort is Effort.ROUTINE and _is_left_to_a_reshard(view, bucket):
        return []
    files, options = view.layout.files_of(bucket), view.options
    is_shared = bucket.number == SHARED
    takes_all = (effort is Effort.FULL and bucket.shard_partition.shard == FOREIGN) or (
        effort is not Effort.ROUTINE and is_shared
    )
    worn = [file for file in files if takes_all or _is_worn(file, options, effort)]
    count: float = len(files)
    if effort is Effort.ROUTINE and (worn or count >= options.compact_min_files):
        # While writes are heavy, a file may be more masked, and there may be twice as many.
        # Keeping files under a masked share t costs (1 - t) / t rewrites of each row written.
        busy = {file.path for file in files if _is_young_and_large(view, file)}
        percent = _busy_masked_percent(view)
        worn = [
            file
            for file in worn
            if file.path not in busy or 100 * file.masked_rows >= percent * (file.rows or 0)
        ]
        count -= 0 if is_shared or not percent else len(busy) / 2
    if not worn and count < _files_min(options, effort):
        return []
    sizes = {file.path: size for file, size in zip(files, live_bytes(view, files), strict=True)}
    has_room = sum(sizes.values()) < STEP_BYTES // 2
    if (
        is_shared
        and not worn
        and has_room
        and len(files) < _SHARED_FACTOR * options.compact_min_files
    ):
        return []
    ascending = sorted(files, key=lambda file: (sizes[file.path], file.path))
    small = _small_files(ascending, [sizes[file.path] for file in ascending], options, effort)
    is_many_steps = is_shared and sum(sizes.values()) > full_bytes()
    if is_many_steps and (worn or not small) and buckets_to_deal(view, files, effort):
        return files
    if not worn:
        return small
    # The smaller files come along at little cost, and leave the bucket sorted.
    first = max(worn, key=lambda file: (sizes[file.path], file.path))
    bytes_max = max(sizes[file.path] for file in (first, *small))
    chosen, total, worn_paths = [first], sizes[first.path], {file.path for file in worn}
    for file in ascending:
        size = sizes[file.path]
        # What an earlier step of the same merge has written is usually over half a step.
        steps = SORTED_STEPS_MAX if file.path in worn_paths or size < STEP_BYTES // 2 else 1
        if file is not first and size <= bytes_max and total + size <= steps * STEP_BYTES:
            chosen.append(file)
            total += size
    return chosen


def buckets_to_deal(view: TableView, files: Sequence[DataFile], effort: Effort) -> set[int]:
    """Return a step's worth of the buckets that these shared files hold enough rows of."""
    counts = Counter[int]()
    for part in (part for file in files for part in view.layout.parts_of(file)):
        counts[part.number] += part.live_rows
    row_bytes = sum(live_bytes(view, files)) / max(counts.total(), 1)
    numbers, size = set[int](), 0.0
    for number, rows in (+counts).most_common():
        is_enough = effort is not Effort.ROUTINE or deserves_a_file(view, rows // 2, row_bytes)
        if not is_enough or (numbers and size + rows * row_bytes > STEP_BYTES):
            break
        numbers.add(number)
        size += rows * row_bytes
    return numbers


def due_buckets(view: TableView) -> list[BucketId]:
    """Return the buckets that routine compaction owes, those with the most files first."""
    layout, due = view.layout, []
    # Only a bucket that has changed can have become due, or one that waits for writes to ease.
    for bucket in layout.unsettled():
        if choose_files(view, bucket, Effort.ROUTINE):
            due.append(bucket)
        elif not (
            _is_left_to_a_reshard(view, bucket) or _may_be_waiting(view, layout.files_of(bucket))
        ):
            layout.settle([bucket])
    return sorted(due, key=lambda bucket: -len(layout.files_of(bucket)))


def _may_be_waiting(view: TableView, files: Sequence[DataFile]) -> bool:
    is_untidy = len(files) >= view.options.compact_min_files or any(
        _is_worn(file, view.options, Effort.ROUTINE) for file in files
    )
    return is_untidy and any(_is_young_and_large(view, file) for file in files)


def _is_worn(file: DataFile, options: Options, effort: Effort) -> bool:
    masked, rows = file.masked_rows, file.rows or 0
    if effort is Effort.FULL or (effort is Effort.REQUESTED and rows <= _TINY_ROWS):
        return masked > 0
    return masked >= max(_MASKED_ROWS_MIN, rows * options.compact_masked_percent / 100)


def _is_young_and_large(view: TableView, file: DataFile) -> bool:
    return (file.rows or 0) >= _BUSY_FILE_ROWS_MIN and _is_recent(view, file.modified_ms)


def _is_left_to_a_reshard(view: TableView, bucket: BucketId) -> bool:
    """It is moving these rows, and a writer that did so too would only hold up its own writes."""
    latest = view.definition.reshards[-1:] if bucket.shard_partition.shard == FOREIGN else ()
    return any(_is_recent(view, reshard.at_ms) for reshard in latest)


def _is_recent(view: TableView, time_ms: int) -> bool:
    seconds = max(_BUSY_SECONDS_MIN, view.snapshot.stored_rows / _TIDIED_ROWS_A_SECOND)
    return abs(view.now_ms() - time_ms) <= 1000 * seconds


def _busy_masked_percent(view: TableView) -> int:
    """A user who has chosen only `compact_masked_percent` gets that at all times."""
    if (percent := view.options.compact_busy_masked_percent) is not None:
        return percent
    return 0 if "compact_masked_percent" in view.definition.options else _BUSY_MASKED_PERCENT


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
