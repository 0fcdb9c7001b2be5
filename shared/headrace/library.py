"""`Table`: the library's way into a table. It needs neither Redis nor Celery."""

import os
import reprlib
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import pyarrow as pa

from headrace.declaration import FORMATS, Declaration, remembered_options
from headrace.delta.partitions import value_from_text
from headrace.delta.schema import type_to_json
from headrace.errors import InvalidUsage
from headrace.inputs.batch import Operation
from headrace.inputs.fit.inference import storable_type
from headrace.inputs.roles import check_columns, check_role_types
from headrace.inputs.rows import OnBadRows, batch_from_rows, is_strict
from headrace.inputs.values.json_values import to_python
from headrace.inputs.values.names import check_new_names
from headrace.options import parse_options, parse_retention
from headrace.sources.files import load_files
from headrace.storage.storage import Location, Storage
from headrace.table.admin.adoption import adopt
from headrace.table.admin.repair import RepairResult, repair
from headrace.table.core.definition import Definition, column_names
from headrace.table.core.result import WriteResult
from headrace.table.core.view import TableView
from headrace.table.journals import idempotency
from headrace.table.maintenance.compaction import CompactionResult, compact_all
from headrace.table.maintenance.compaction_policy import Effort
from headrace.table.maintenance.log_compaction import compact_log
from headrace.table.maintenance.vacuum import VacuumResult, vacuum
from headrace.table.maintenance.vector_rewriting import rewrite_vectors
from headrace.table.maintenance.verify import VerifyResult, verify
from headrace.table.reading import find_row, scan, snapshot_to_read
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.write import Write


@dataclass(frozen=True, kw_only=True)
class Bucket:
    """Some of the keys of one shard in one partition."""

    shard: int
    partition: dict[str, Any]
    bucket: int
    rows: int
    files: int


class Table:
    """A Delta table with one row per key. Get one from `create`, `open` or `adopt`.

    Any number of threads and processes may write to a table at once. Rows may be a list of dicts,
    a pandas DataFrame or any Arrow stream, such as a pyarrow, Polars or DuckDB table.
    """

    def __init__(self, _view: TableView) -> None:
        self._view = _view
        self._standalone = StandaloneWriter(_view)
        self._lock = threading.RLock()
        _open_tables.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the path and the `storage_options`, and opens the table again."""
        return _reopened, (self._view.storage,)

    @classmethod
    def create(
        cls,
        path: Location,
        key: str | Sequence[str],
        *,
        sequence: str | Sequence[str] | None = None,
        partition_by: str | Sequence[str] | None = None,
        shards: int = 1,
        schema: Any = None,
        deletion_vectors: bool = True,
        options: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Create a table. Without an Arrow `schema`, the first rows set the columns."""
        columns = _storable_schema(schema)
        definition = Definition(
            key=column_names("key", key),
            sequence=column_names("sequence", sequence),
            partition_by=column_names("partition_by", partition_by),
            shards=shards,
            deletion_vectors=bool(deletion_vectors),
            types={c.name: type_to_json(c.type) for c in columns if not pa.types.is_null(c.type)},
            options=parse_options(options or {}),
        )
        if schema is not None:
            check_columns(columns.names, definition.roles, "The schema", first=True)
            check_role_types(columns, definition.roles)
            check_new_names(columns, partition_by=definition.partition_by)
        view = TableView(Storage(path, storage_options), definition)
        definition.create(view.storage)
        if schema is not None:
            view.until_committed(
                lambda: (
                    view.version is not None or view.commit("CREATE TABLE", schema=columns) or None
                )
            )
        return cls(view)

    @classmethod
    def open(cls, path: Location, *, storage_options: Mapping[str, Any] | None = None) -> Self:
        return cls(TableView.open(Storage(path, storage_options)))

    @classmethod
    def adopt(
        cls,
        path: Location,
        key: str | Sequence[str],
        *,
        sequence: str | Sequence[str] | None = None,
        shards: int = 1,
        deletion_vectors: bool | None = None,
        repair: bool = False,
        options: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Take over an existing Delta table in place, rewriting no data.

        Its protocol is kept, unless `deletion_vectors` is True. Duplicate or null keys raise
        `DuplicateKeys`, unless `repair` is True.
        """
        view, _ = adopt(
            Storage(path, storage_options),
            key=column_names("key", key),
            sequence=column_names("sequence", sequence),
            shards=shards,
            deletion_vectors=deletion_vectors,
            options=parse_options(options or {}),
            may_repair=repair,
        )
        return cls(view)

    def __repr__(self) -> str:
        return f"<Table {self._view.storage.location!r} key={self._view.definition.key}>"

    @property
    def version(self) -> int | None:
        """The latest Delta version; None while the table has no columns."""
        with self._lock:
            return self._view.at_latest(lambda: self._view.version)

    @property
    def schema(self) -> pa.Schema:
        with self._lock:
            return snapshot_to_read(self._view, None).schema

    def upsert(
        self, rows: Any, *, idempotency_key: str | None = None, on_bad_rows: OnBadRows = "raise"
    ) -> WriteResult:
        """Insert rows, or replace whole the rows that have their keys."""
        return self._write(rows, Operation.UPSERT, idempotency_key, on_bad_rows)

    def patch(
        self, rows: Any, *, idempotency_key: str | None = None, on_bad_rows: OnBadRows = "raise"
    ) -> WriteResult:
        """Change only the fields given. An explicit null clears, and an unknown key is inserted."""
        return self._write(rows, Operation.PATCH, idempotency_key, on_bad_rows)

    def delete(
        self, rows: Any, *, idempotency_key: str | None = None, on_bad_rows: OnBadRows = "raise"
    ) -> WriteResult:
        """Delete by key. The rows need the key and sequence columns; others are ignored."""
        return self._write(rows, Operation.DELETE, idempotency_key, on_bad_rows)

    def load(
        self, paths: Location | Sequence[Location], *, mode: str = "upsert", format: str = "auto"
    ) -> WriteResult:
        """Write one file or several into the table, in the order given, as `headrace upsert` does.

        Bad rows are kept as rejects, and the result has the first 100 of them. A large load takes
        several commits.
        """
        if mode != "upsert":
            raise InvalidUsage(f"mode must be 'upsert', not {mode!r}.")
        if format not in FORMATS:
            raise InvalidUsage(f"format must be one of {', '.join(FORMATS)}, not {format!r}.")
        names = _file_names(paths)
        version = self.version  # This raises if another table has taken this one's place.
        if not names:
            return WriteResult(version=version)
        declared = Declaration(format=format, options=remembered_options(format, None))
        return load_files(self._view.storage, names, declared)[1]

    def get(self, key: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the row of a key, given as `{"id": 7}`, or None."""
        with self._lock:
            found = self._view.at_latest(
                lambda: find_row(self._view, self._standalone.writer.index, key)
            )
        columns = zip(found.column_names, found.columns, strict=True)
        return {name: to_python(column)[0] for name, column in columns} if len(found) else None

    def to_arrow(self, version: int | None = None) -> pa.Table:
        """Return all rows, in no particular order, at the latest version or an earlier one."""
        with self._lock:
            snapshot = snapshot_to_read(self._view, version)
            parts = list(scan(self._view.storage, snapshot))
            return pa.concat_tables(parts or [snapshot.schema.empty_table()])

    def buckets(self) -> list[Bucket]:
        """Return each bucket that has files, with its exact count of live rows."""
        with self._lock:
            schema, layout = self.schema, self._view.layout
            return [
                Bucket(
                    shard=bucket.shard_partition.shard,
                    partition={
                        name: value_from_text(text, schema.field(name).type).as_py()
                        for name, text in bucket.shard_partition.partition
                    },
                    bucket=bucket.number,
                    rows=sum(file.live_rows for file in layout.files_of(bucket)),
                    files=len(layout.files_of(bucket)),
                )
                for bucket in layout.buckets()
            ]

    def compact(self, *, full: bool = False) -> CompactionResult:
        """Fold small files, rewrite those that are much masked, and checkpoint the log.

        Writes do this by themselves when it pays. With `full`, large files are rewritten too, until
        no row is masked. Deletion vectors that Trino cannot read are stored anew.
        """
        view = self._view.reopen()  # Writes in other threads go on meanwhile.
        done = compact_all(
            view, Effort.FULL if full else Effort.REQUESTED, [self._standalone.cache_dir]
        )
        rewrite_vectors(view)
        compact_log(view)
        return done

    def refresh_buckets(self) -> None:
        """Recount the buckets now, so that new keys reuse the room that deletes have freed."""
        self._standalone.refresher.run_all_now()

    def vacuum(
        self,
        retention: str | float | timedelta | None = None,
        *,
        dry_run: bool = False,
        force: bool = False,
    ) -> VacuumResult:
        """Delete the files and log entries that no retained version needs.

        `retention`, such as "2d" or a number of seconds, stands in for the table's
        `history_retention`. One of under an hour needs `force`.
        """
        return vacuum(self._view.reopen(), parse_retention(retention), dry_run=dry_run, force=force)

    def verify(self, *, repair: bool = False) -> VerifyResult:
        """Check files, vectors, keys, index and fill counts. `repair` rebuilds the last two."""
        return verify(
            self._view.reopen(), [self._standalone.cache_dir], self._standalone.fills, repair=repair
        )

    def repair(self) -> RepairResult:
        """Take out the duplicate and null keys that another program has written.

        Each key keeps its row with the highest sequence, or else the one in the newest file.
        """
        return repair(self._view.reopen())

    def _write(
        self, rows: Any, operation: Operation, idempotency_key: str | None, on_bad_rows: str
    ) -> WriteResult:
        if idempotency_key is not None:
            idempotency.check_key(idempotency_key)
        batch = batch_from_rows(rows, operation, lambda: self.schema)
        batch = replace(batch, is_strict=is_strict(on_bad_rows))
        write = Write(batches=[batch], idempotency_key=idempotency_key)
        with self._lock:
            return self._standalone.write(write)


def _reopened(storage: Storage) -> Table:
    return Table(TableView.open(storage))


def _start_afresh_after_fork() -> None:
    """Another thread of the parent may have held a table's lock, halfway through a change."""
    for table in list(_open_tables):
        Table.__init__(table, table._view.reopen())


_open_tables: weakref.WeakSet[Table] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_after_fork)


def _file_names(paths: Any) -> list[str]:
    listed = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    names = [os.fspath(path) if isinstance(path, os.PathLike) else path for path in listed]
    if not all(isinstance(name, str) for name in names):
        raise InvalidUsage(f"paths must be a path or a list of paths, not {reprlib.repr(paths)}.")
    return names


def _storable_schema(schema: Any) -> pa.Schema:
    try:
        fields = pa.schema([] if schema is None else schema)
    except (TypeError, ValueError) as error:
        raise InvalidUsage(f"schema must be an Arrow schema: {error}.") from error
    return pa.schema([(field.name, storable_type(field.name, field.type)) for field in fields])
