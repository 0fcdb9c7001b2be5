"""The files of one write. They outlive a lost commit, so a retry rewrites only what changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import Action, DataFile
from headrace.delta.data.parquet import count_rows, read_data_file
from headrace.delta.row_tracking import schema_for_copies
from headrace.delta.vectors import unmasked
from headrace.parallel import CORES, THREADS_MAX, meanwhile
from headrace.table.core.layout import BucketRanges
from headrace.table.core.transaction import Transaction

_THREADED_ROWS_MIN = 2000

Masks = Sequence[tuple[DataFile, BitMap]]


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
        self._reusable: dict[BucketRanges, tuple[pa.Table, DataFile]] = {}

    def stage(
        self,
        new_rows: Sequence[tuple[BucketRanges, pa.Table]],
        replaced: Masks,
        while_encoding: Callable[[], None] | None = None,
    ) -> Written:
        """Store new rows and take the replaced ones out of their files."""
        view = self._view
        view.layout.unsettled()  # It follows the snapshot now, and not in the threads.
        jobs = [partial(self._write_bucket, bucket, rows) for bucket, rows in new_rows]
        left = [(file, view.mask(file) | rows) for file, rows in replaced]
        left = [(file, mask) for file, mask in left if len(mask) < count_rows(view.storage, file)]
        if not view.may_mask:
            jobs += [partial(self._rewrite, file, mask) for file, mask in left]
        # Rewrites also wait for storage. Other threads beyond the cores only fight for the GIL.
        is_small = sum(len(rows) for _, rows in new_rows) < _THREADED_ROWS_MIN
        threads = THREADS_MAX if not view.may_mask else 0 if is_small else CORES
        with meanwhile(lambda job: job(), jobs, threads) as files:
            masks = self._stage_vectors(replaced, left) if view.may_mask else []
            actions = [file.remove(view.now_ms()) for file, _ in replaced]
            actions += [file.add() for file, _ in masks]
            if while_encoding is not None:
                while_encoding()
        return Written(files[: len(new_rows)], actions + [file.add() for file in files], masks)

    def _stage_vectors(self, replaced: Masks, left: Masks) -> list[tuple[DataFile, BitMap]]:
        """If only some vectors may be on disk, those are the largest, so the log stays small."""
        pack, masks = self._transaction.new_vectors(), []
        for file, _ in replaced:
            pack.release(file.vector)
        for file, mask in sorted(left, key=lambda pair: -len(pair[1])):
            total = count_rows(self._view.storage, file)
            masks.append((file.masked_by(pack.add(mask, None), total), mask))
        self._transaction.stage_vectors(pack)
        return masks

    def _write_bucket(self, bucket: BucketRanges, rows: pa.Table) -> DataFile:
        if bucket in self._reusable:
            earlier, file = self._reusable[bucket]
            if self._transaction.holds(file.path) and (earlier is rows or earlier.equals(rows)):
                return file
        file = self._transaction.stage_rows(bucket, rows, dict(bucket.shard_partition.partition))
        self._reusable[bucket] = rows, file
        return file

    def _rewrite(self, file: DataFile, mask: BitMap) -> DataFile:
        bucket = self._view.layout.ranges_for_copy(file)
        if bucket and len(bucket.numbers) > 1:
            spans = pairwise(bucket.starts)
            bucket = bucket.with_counts([b - a - mask.range_cardinality(a, b) for a, b in spans])
        rows = read_data_file(self._view.storage, file, schema_for_copies(self._view.snapshot))
        return self._transaction.stage_rows(
            bucket, rows.filter(unmasked(mask, len(rows))), dict(file.partition_values)
        )
