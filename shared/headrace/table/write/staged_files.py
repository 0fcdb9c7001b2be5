"""The files of one write. They outlive a lost commit, so a retry rewrites only what changed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
from pyroaring import BitMap

from headrace.delta.actions import Action, DataFile
from headrace.delta.parquet import count_rows, read_data_file
from headrace.delta.vectors import unmasked
from headrace.parallel import CORES, THREADS_MAX, map_in_threads
from headrace.storage.storage import Uploads
from headrace.table.core.layout import BucketId
from headrace.table.core.view import UNCOMMITTED_SECONDS_MAX, TableView

_THREADED_ROWS_MIN = 2000


@dataclass
class Written:
    files: list[DataFile]  # One for each bucket that was given rows.
    actions: list[Action]
    masks: list[tuple[DataFile, BitMap]] = field(default_factory=list)


class StagedFiles:
    def __init__(self, view: TableView) -> None:
        self._view = view
        self._reusable: dict[BucketId, tuple[pa.Table, DataFile]] = {}
        self._started = view.clock()
        self._paths: set[str] = set()
        self.uploads = Uploads(view.storage)

    def write(
        self,
        new_rows: Sequence[tuple[BucketId, pa.Table]],
        replaced: Sequence[tuple[DataFile, BitMap]],
    ) -> Written:
        """Store new rows and take the replaced ones out of their files."""
        view = self._view
        now_ms = view.now_ms()
        written = Written([], [file.remove(now_ms) for file, _ in replaced])
        pack = view.new_vectors()
        if view.clock() - self._started >= UNCOMMITTED_SECONDS_MAX:
            self._reusable, self._started = {}, view.clock()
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
        if pack.path is not None:
            self._paths.add(pack.path)
            pack.write(view.storage, self.uploads)
        # Rewrites also wait for storage. Other threads beyond the cores only fight for the GIL.
        is_small = sum(len(rows) for _, rows in new_rows) < _THREADED_ROWS_MIN
        threads = THREADS_MAX if not view.may_mask else 1 if is_small else CORES
        files = map_in_threads(lambda job: job(), jobs, threads)
        written.files = files[: len(new_rows)]
        written.actions += [file.add() for file in files]
        return written

    def discard(self, committed: Written | None) -> None:
        """Delete what no commit uses. Call it only when the outcome is known."""
        if committed is None:
            self.uploads.discard()
            return
        self._paths -= {action["add"]["path"] for action in committed.actions if "add" in action}
        vectors = (file.vector for file, _ in committed.masks)
        self._paths -= {vector.path for vector in vectors if vector and not vector.is_inline}
        self._view.storage.delete(list(self._paths))

    def _write_bucket(self, bucket: BucketId, rows: pa.Table) -> DataFile:
        if bucket not in self._reusable or not self._reusable[bucket][0].equals(rows):
            self._reusable[bucket] = (
                rows,
                self.write_file(bucket, rows, dict(bucket.shard_partition.partition)),
            )
        return self._reusable[bucket][1]

    def _rewrite(self, file: DataFile, bucket: BucketId | None, mask: BitMap) -> DataFile:
        rows = read_data_file(self._view.storage, file, self._view.snapshot.schema)
        return self.write_file(
            bucket, rows.filter(unmasked(mask, len(rows))), dict(file.partition_values)
        )

    def write_file(
        self, bucket: BucketId | None, rows: pa.Table, partition: Mapping[str, str | None]
    ) -> DataFile:
        file = self._view.write_file(bucket, rows, partition, self.uploads)
        self._paths.add(file.path)
        return file
