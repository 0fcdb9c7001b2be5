"""Which buckets' rows get a file of their own, and which share one."""

from collections.abc import Mapping

from headrace.options import MIB
from headrace.table.core.layout import BucketRanges, ShardPartition
from headrace.table.core.view import TableView

# Below both of these, a file costs every later commit more than rewriting it would cost once.
_OWN_FILE_ROWS_MIN = 32_768
OWN_FILE_BYTES_MIN = 8 * MIB


def deserves_a_file(view: TableView, rows: int, row_bytes: float) -> bool:
    rows_min = min(_OWN_FILE_ROWS_MIN, view.options.target_row_num / 2)
    return rows >= rows_min or rows * row_bytes >= OWN_FILE_BYTES_MIN


def pack_buckets(
    view: TableView,
    shard_partition: ShardPartition,
    counts: Mapping[int, int],
    row_bytes: float,
    *,
    may_share: bool = True,
) -> list[BucketRanges]:
    """Return the files for so many rows of each bucket.

    Without deletion vectors no file is shared, because a write copies all of a file that it hits.
    """
    may_share &= view.may_mask
    files, shared = [], {}
    for number, rows in sorted(counts.items()):
        if may_share and not deserves_a_file(view, rows, row_bytes):
            shared[number] = rows
        else:
            files.append(BucketRanges(shard_partition, (number,), (rows,)))
    if shared:
        files.append(BucketRanges(shard_partition, tuple(shared), tuple(shared.values())))
    return files
