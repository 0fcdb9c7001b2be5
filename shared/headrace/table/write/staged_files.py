"""The files of one write. They outlive a lost commit, so a retry rewrites only what changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import Action, DataFile
from headrace.delta.parquet import count_rows, read_data_file
from headrace.delta.vectors import unmasked
from headrace.parallel import CORES, THREADS_MAX, map_in_threads
from headrace.table.core.layout import BucketId
from headrace.table.core.transaction import Transaction

_THREADED_ROWS_MIN = 2000


@dataclass
class Written:
    """What an attempt has staged, and the actions that commit it."""

    files: list[DataFile]  # One for each bucket that was given rows.
    actions: list[Action]
    masks: list[tuple[DataFile, BitMap]] = field(default_factory=list)


class StagedFiles:
    """The data files and deletion vectors of one write, in its transaction."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction, self._view = transaction, transaction.view
        self._reusable: dict[BucketId, tuple[pa.Table, DataFile]] = {}

    def stage(
        self,
        new_rows: Sequence[tuple[BucketId, pa.Table]],
        replaced: Sequence[tuple[DataFile, BitMap]],
    ) -> Written:
        """Store new rows and take the replaced ones out of their files."""
        view = self._view
        now_ms = view.now_ms()
        written = Written([], [file.remove(now_ms) for file, _ in replaced])
        pack = self._transaction.new_vectors()
        jobs: list[Callable[[], DataFile]] = [
            partial(self._write_bucket, bucket, rows) for bucket, rows in new_rows
        ]
        for file, rows in replaced:
            mask, total = view.mask(file) | rows, count_rows(view.storage, file)
            if len(mask) == total:
                continue
            if view.may_mask:
                masked = file.masked_by(pack.add(mask, file.vector), total)
                written.actions.append(masked.add())
                written.masks.append((masked, mask))
            else:
                jobs.append(partial(self._rewrite, file, view.layout.bucket_of(file.path), mask))
        self._transaction.stage_vectors(pack)
        # Rewrites also wait for storage. Other threads beyond the cores only fight for the GIL.
        is_small = sum(len(rows) for _, rows in new_rows) < _THREADED_ROWS_MIN
        threads = THREADS_MAX if not view.may_mask else 1 if is_small else CORES
        files = map_in_threads(lambda job: job(), jobs, threads)
        written.files = files[: len(new_rows)]
        written.actions += [file.add() for file in files]
        return written

    def _write_bucket(self, bucket: BucketId, rows: pa.Table) -> DataFile:
        earlier = self._reusable.get(bucket)
        if earlier and self._transaction.holds(earlier[1].path) and earlier[0].equals(rows):
            return earlier[1]
        file = self._transaction.stage_rows(bucket, rows, dict(bucket.shard_partition.partition))
        self._reusable[bucket] = rows, file
        return file

    def _rewrite(self, file: DataFile, bucket: BucketId | None, mask: BitMap) -> DataFile:
        rows = read_data_file(self._view.storage, file, self._view.snapshot.schema)
        return self._transaction.stage_rows(
            bucket, rows.filter(unmasked(mask, len(rows))), dict(file.partition_values)
        )
