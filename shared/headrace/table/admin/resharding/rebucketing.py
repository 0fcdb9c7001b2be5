"""After a switch, moving the rows of the earlier shards' files into the new shards' buckets.

It is a compaction, so writes go on, and whatever a crash leaves is a sound table.
"""

from collections.abc import Callable
from pathlib import Path

from headrace.delta.actions import DataFile
from headrace.table.core.layout import FOREIGN, BucketId
from headrace.table.core.view import TableView
from headrace.table.index.index_folder import has_index
from headrace.table.index.key_index import KeyIndex
from headrace.table.maintenance.compaction import compact_step
from headrace.table.maintenance.compaction_policy import Effort


def unbucketed_files(view: TableView) -> list[DataFile]:
    return [file for bucket in _outside_buckets(view) for file in view.layout.files_of(bucket)]


def rebucket(view: TableView, cache_dir: Path, show: Callable[[str], None]) -> int:
    """Return the number of rows that it rewrote. Files added meanwhile cannot prolong it."""
    original = view.at_latest(lambda: {file.path for file in unbucketed_files(view)})

    def owed() -> dict[BucketId, list[DataFile]]:
        return {
            bucket: files
            for bucket in _outside_buckets(view)
            if (files := [f for f in view.layout.files_of(bucket) if f.path in original])
        }

    moved = 0
    while left := view.at_latest(owed):
        total = moved + sum(file.live_rows for files in left.values() for file in files)
        show(f"Moving rows into the new shards' buckets, {moved:,} of {total:,} done.")
        moved += compact_step(view, list(left), Effort.FULL, []).rows_rewritten
    if original and has_index(cache_dir, view):  # Or a writer that was idle would wait for it.
        index = KeyIndex(view, cache_dir)
        view.at_latest(
            lambda: [index.warm(n, lambda: False) for n in range(view.definition.shards)]
        )
    return moved


def _outside_buckets(view: TableView) -> list[BucketId]:
    return [bucket for bucket in view.layout.buckets() if bucket.shard_partition.shard == FOREIGN]
