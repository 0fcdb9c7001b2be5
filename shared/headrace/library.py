"""`Table`: the library's way into a table. It needs neither Redis nor Celery."""

import os
import reprlib
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice
from typing import Any, Self

import pyarrow as pa

from headrace.declaration import (
    FORMATS,
    MODES,
    Declaration,
    DeclaredMerging,
    DeclaredShaping,
    Format,
    Mode,
    Rows,
    remembered_options,
)
from headrace.errors import InvalidUsage
from headrace.inputs.batch import Operation
from headrace.inputs.rows import OnBadRows, batch_from_rows, is_strict
from headrace.inputs.streams import is_stream, read_stream
from headrace.inputs.values.json_values import to_python
from headrace.mirroring import source_differences
from headrace.options import parse_options, parse_retention
from headrace.sources.landing.reports import LandedFile, landed_files, queue_again
from headrace.sources.loading import load, sync
from headrace.storage.storage import Location, Storage
from headrace.table.admin.adoption import adopt
from headrace.table.admin.altering import alter, parse_types
from headrace.table.admin.columns.checking import parse_column_change
from headrace.table.admin.columns.renaming import AlterResult
from headrace.table.admin.compacting import compact_now
from headrace.table.admin.declare import create_table, with_rules
from headrace.table.admin.deleting import Deletion
from headrace.table.admin.erasure.erasing import EraseResult, Erasure
from headrace.table.admin.erasure.marking import readmit
from headrace.table.admin.past.commits import HistoryEntry, commits
from headrace.table.admin.past.restoring import chosen_version, restore
from headrace.table.admin.past.row_history import row_history
from headrace.table.admin.rejects import StoredReject, replay_and_report, stored_rejects
from headrace.table.admin.repair import RepairResult, repair
from headrace.table.admin.resharding.reshard import ReshardResult, reshard
from headrace.table.admin.status import Bucket, TableStatus, list_buckets, table_status
from headrace.table.admin.truncating import truncate
from headrace.table.core.definition import Definition, column_names
from headrace.table.core.result import WriteResult
from headrace.table.core.view import TableView
from headrace.table.journals import idempotency
from headrace.table.maintenance.compaction import CompactionResult
from headrace.table.maintenance.vacuum import VacuumResult, vacuum
from headrace.table.maintenance.verify import VerifyResult, verify
from headrace.table.reading import (
    batch_of_keys,
    chosen_columns,
    find_row,
    find_rows,
    read_table,
    snapshot_to_read,
    stored_keys,
)
from headrace.table.standalone import StandaloneWriter
from headrace.table.sync.verdict import Terms
from headrace.table.write.streams.spooled_rows import spooled
from headrace.table.write.write import Write


class Table:
    """A Delta table with one row per key. Get one from `create`, `open` or `adopt`.

    Any number of threads and processes may write to a table at once, and each call sees the latest
    version. Rows may be a list of dicts, a pandas DataFrame or any Arrow stream, such as a pyarrow,
    Polars or DuckDB table.
    """

    def __init__(self, _view: TableView) -> None:
        if not isinstance(_view, TableView):
            raise InvalidUsage("Get a table with Table.open(path) or Table.create(path, key).")
        self._view = _view
        self._standalone = StandaloneWriter(_view)
        self._lock = threading.RLock()
        _open_tables.add(self)

    def __reduce__(self) -> tuple[Callable[[Storage], "Table"], tuple[Storage]]:
        """A pickle holds the path and the `storage_options`, and opens the table again."""
        return _reopened, (self._view.storage,)

    def __repr__(self) -> str:
        return f"<Table {self._view.storage.location!r} key={self._view.definition.key}>"

    @classmethod
    def create(
        cls,
        path: Location,
        key: str | Sequence[str],
        *,
        sequence: str | Sequence[str] | None = None,
        partition_by: str | Sequence[str] | None = None,
        shards: int = 1,
        schema: pa.Schema | Mapping[str, pa.DataType] | None = None,
        deletion_vectors: bool = True,
        options: Mapping[str, object] | None = None,
        storage_options: Mapping[str, object] | None = None,
        exist_ok: bool = False,
        rename: Mapping[str, str] | None = None,
        derive: Mapping[str, str] | None = None,
        where: str | None = None,
        hash: str | Sequence[str] | None = None,
        drop: str | Sequence[str] | None = None,
        scd2: bool = False,
        scd2_ignore: str | Sequence[str] | None = None,
        aggregate: Mapping[str, str] | None = None,
        sequence_groups: Mapping[str, str | Sequence[str]] | None = None,
    ) -> Self:
        """Create a table in an empty folder.

        Args:
            path: A local path, or a URL such as `s3://bucket/orders`.
            key: The columns that identify a row.
            sequence: The columns that say which of two rows is newer. Without them, the later
                arrival wins.
            partition_by: The columns to partition the table by.
            shards: The number of slices of the keys, which a cluster spreads over its groups.
            schema: The columns and their Arrow types. Without it, the first rows set them.
            deletion_vectors: If False, a write rewrites the files that hold its keys, and readers
                need no support for deletion vectors.
            options: Table options, such as `{"history_retention": "2d"}`.
            storage_options: The object store's settings and credentials.
            exist_ok: Open the table if it exists and agrees with this call. It is not changed.
            rename: New names for the input's columns, such as `{"Cust No": "id"}`.
            derive: Columns to compute, each by a Polars SQL expression over the row.
            where: A SQL condition. Other rows are left out, and their keys are deleted.
            hash: Columns to store as HMAC-SHA256, keyed by `HEADRACE_HASH_KEY`.
            drop: Columns to leave out.
            scd2: Keep every version of a row, between `__START_AT` and `__END_AT`.
            scd2_ignore: Columns whose changes start no new version.
            aggregate: For some columns, "sum", "min", "max", "first" or "last_non_null".
            sequence_groups: Columns that follow their own sequence, such as `{"crm_at": ["name"]}`.

        Raises:
            TableExists: There is a table at the path, and either `exist_ok` is False or the table
                differs. The message says how.
        """
        if not isinstance(exist_ok, bool):
            raise InvalidUsage(f"exist_ok must be True or False, not {exist_ok!r}.")
        _check_is_no_text("deletion_vectors", deletion_vectors)
        definition = Definition(
            key=column_names("key", key),
            sequence=column_names("sequence", sequence),
            partition_by=column_names("partition_by", partition_by),
            shards=shards,
            deletion_vectors=bool(deletion_vectors),
            options=parse_options(options or {}),
        )
        definition = with_rules(
            definition,
            DeclaredShaping(rename=rename, derive=derive, where=where, hash=hash, drop=drop),
            DeclaredMerging(
                scd2=scd2,
                scd2_ignore=scd2_ignore,
                aggregate=aggregate,
                sequence_groups=sequence_groups,
            ),
        )
        storage = Storage(path, storage_options)
        return cls(create_table(storage, definition, schema, exist_ok=exist_ok))

    @classmethod
    def open(cls, path: Location, *, storage_options: Mapping[str, object] | None = None) -> Self:
        """Open a table that Headrace has created or adopted, or raise `TableNotFound`."""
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
        options: Mapping[str, object] | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> Self:
        """Take over an existing Delta table in place, rewriting no data.

        Its protocol is kept, unless `deletion_vectors` is True. Duplicate or null keys raise
        `DuplicateKeys`, unless `repair` is True. The other arguments are those of `create`.
        """
        _check_is_no_text("deletion_vectors", deletion_vectors)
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

    @property
    def version(self) -> int | None:
        """The latest Delta version; None while the table has no columns."""
        with self._lock:
            return self._view.at_latest(lambda: self._view.version)

    @property
    def schema(self) -> pa.Schema:
        """The columns of the latest version, as an Arrow schema."""
        with self._lock:
            return snapshot_to_read(self._view, None).schema

    def upsert(
        self, rows: Rows, *, idempotency_key: str | None = None, on_bad_rows: OnBadRows = "raise"
    ) -> WriteResult:
        """Insert rows, or replace whole the rows that have their keys, in one commit.

        Args:
            rows: A list of dicts, a pandas or Polars frame, or any Arrow table or stream. A long
                stream, such as a LazyFrame or a DuckDB relation, is written in bounded memory.
            idempotency_key: A name for this write. Repeating the write under the same name changes
                nothing, and returns the first result.
            on_bad_rows: With "raise", one bad row raises `BadRows`, and nothing is written. With
                "reject", the good rows are written, and the table keeps the others as rejects.
        """
        return self._write(rows, Operation.UPSERT, idempotency_key, on_bad_rows)

    def patch(
        self, rows: Rows, *, idempotency_key: str | None = None, on_bad_rows: OnBadRows = "raise"
    ) -> WriteResult:
        """Change only the fields given. An explicit null clears, and an unknown key is inserted.

        The arguments are those of `upsert`.
        """
        return self._write(rows, Operation.PATCH, idempotency_key, on_bad_rows)

    def delete(
        self, rows: Rows, *, idempotency_key: str | None = None, on_bad_rows: OnBadRows = "raise"
    ) -> WriteResult:
        """Delete by key. The rows need the key and sequence columns; others are ignored.

        The arguments are those of `upsert`.
        """
        return self._write(rows, Operation.DELETE, idempotency_key, on_bad_rows)

    def delete_where(
        self, condition: str, *, sequence: object = None, dry_run: bool = False
    ) -> WriteResult:
        """Delete the rows that meet a SQL condition. Over 500,000 of them take several commits.

        Args:
            condition: As for `where`, such as "status = 'test'".
            sequence: That of the deletes: a value, or a dict by column. By default, each row's own.
            dry_run: Only count the rows.
        """
        with self._lock:
            return Deletion(self._standalone, sequence, _flag("dry_run", dry_run)).where(condition)

    def sync(
        self, rows: Rows, *, force: bool = False, on_bad_rows: OnBadRows = "raise"
    ) -> WriteResult:
        """Make the table equal these rows: write those that differ, and delete the other keys.

        Rows that are already so are counted as `unchanged`. All the rows are compared before any
        is written. Many differences take several commits, and a repeat finishes what a crash left.

        Args:
            rows: The whole table, in any form that `upsert` takes, and of any size.
            force: Go ahead even if that deletes over half of a table of over 100 rows.
            on_bad_rows: As for `upsert`. A rejected row's key is not deleted.

        Raises:
            InvalidInput: There are no rows, most are bad, or too many keys are missing.
        """
        terms = Terms(is_forced=_flag("force", force), is_strict=is_strict(on_bad_rows))
        return sync(self._view.reopen(), rows, terms)

    def truncate(
        self, *, sequence: object = None, idempotency_key: str | None = None
    ) -> WriteResult:
        """Delete every row, and count them as `deleted`. Under `scd2`, end every current row.

        Args:
            sequence: A value, or a dict by column. Newer rows then stay, and older records are
                stale. Without it, earlier deletes are forgotten, so any sequence loads again.
            idempotency_key: As for `upsert`.
        """
        with self._lock:
            return truncate(self._standalone, sequence, idempotency_key)

    def load(
        self,
        paths: Location | Sequence[Location],
        *,
        mode: Mode = "upsert",
        format: Format = "auto",
        force: bool = False,
    ) -> WriteResult:
        """Write one file or several into the table, in the order given, as `headrace upsert` does.

        Bad rows are kept as rejects, and the result has the first 100 of them. A large load takes
        several commits, so it is not atomic.

        Args:
            paths: The paths or URLs of the files. Or a topic, as `kafka://HOST:9092/TOPIC`, which
                is read from the table's position to its present end.
            mode: With "upsert", each row replaces whole the one that has its key. With "patch", it
                changes only the columns that it has. With "sync", the files together, or a folder
                with `_SUCCESS`, are the whole table.
            format: With "auto", a file's name says its format, or else its content does. The table
                remembers "debezium" and "dms" for later loads.
            force: As for `sync`.
        """
        if mode not in MODES:
            raise InvalidUsage(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
        if format not in FORMATS:
            raise InvalidUsage(f"format must be one of {', '.join(FORMATS)}, not {format!r}.")
        names = _path_texts(paths)
        version = self.version  # This raises if another table has taken this one's place.
        if not names and mode != "sync":
            return WriteResult(version=version)
        declared = Declaration(format=format, options=remembered_options(format, None), mode=mode)
        return load(self._view.storage, names, declared, force=_flag("force", force)).result

    def seek(self, topic: str, to: str | datetime, *, force: bool = False) -> None:
        """Move the table's position in a Kafka topic. A running service goes on from there.

        Args:
            topic: As in `kafka://HOST:9092/TOPIC`.
            to: "earliest", "latest" or a time. "next" passes over only what the topic no longer
                has, and begins a topic that was made anew.
            force: Go back even if messages then count twice in a sum.
        """
        from headrace.sources.kafka.opening import seek_topic

        with self._lock:
            seek_topic(
                self._view, topic, to, force=_flag("force", force), how_to_force="pass force=True"
            )

    def get(self, key: Mapping[str, object]) -> dict[str, Any] | None:
        """Return the row of a key, given as `{"id": 7}`, or None if it has no row."""
        with self._lock:
            found = self._view.at_latest(
                lambda: find_row(self._view, self._standalone.writer.index, key)
            )
        columns = zip(found.column_names, found.columns, strict=True)
        return {name: to_python(column)[0] for name, column in columns} if len(found) else None

    def get_many(self, keys: Rows, *, columns: str | Sequence[str] | None = None) -> pa.Table:
        """Return the rows of many keys as an Arrow table, all from one version.

        The rows come in the order of the keys. A key that has no row is left out, and one that is
        repeated gives its row once, at its first place.

        Args:
            keys: Rows that have the key columns, such as `[{"id": 7}, {"id": 9}]` or a frame. Their
                other columns are ignored.
            columns: The columns to return, in this order. By default, all of them.
        """
        view, index = self._view, self._standalone.writer.index
        with self._lock:
            view.catch_up()
            batch = batch_of_keys(view, keys)
            return view.at_latest(
                lambda: find_rows(view, index, batch, chosen_columns(view.snapshot.schema, columns))
            )

    def to_arrow(
        self, version: int | None = None, *, columns: str | Sequence[str] | None = None
    ) -> pa.Table:
        """Return all rows as an Arrow table, in no particular order.

        Args:
            version: An earlier version to read. By default, the latest.
            columns: The columns to return, in this order. The others are not read.
        """
        with self._lock:
            return read_table(self._view, version, columns)

    def alter(
        self,
        *,
        types: Mapping[str, str | pa.DataType] | None = None,
        options: Mapping[str, object] | None = None,
        rename: Mapping[str, str] | None = None,
        derive: Mapping[str, str] | None = None,
        where: str | None = None,
        hash: str | Sequence[str] | None = None,
        drop: str | Sequence[str] | None = None,
        rename_columns: Mapping[str, str] | None = None,
        drop_columns: str | Sequence[str] | None = None,
        dry_run: bool = False,
    ) -> AlterResult:
        """Change columns, options or shaping, as `headrace alter` does.

        A new type rewrites the table, and raises `InvalidInput` if a stored value would not fit it.
        Each type is committed in turn, then the options together, and last the renames and drops
        together. So the other arguments call the columns by their old names.

        Args:
            types: A type for each column, as a name such as "decimal(10,2)" or as an Arrow type. A
                column that the table lacks is added.
            options: Table options, such as `{"history_retention": "2d"}`.
            rename, derive, where, hash, drop: As in `create`. Each that is given replaces that step
                for later input, and an empty one ends it. Stored rows stay as they are.
            rename_columns: A new name for each of some columns. Input may still have the old one.
            drop_columns: Columns to take out of the table, and to leave out of later input. Both of
                these rewrite the table, unless it has the option `column_mapping`.
            dry_run: Change nothing, and return what the renames and drops would do.
        """
        kinds = parse_types({} if types is None else types)
        parsed = parse_options({} if options is None else options)
        shaping = DeclaredShaping(rename=rename, derive=derive, where=where, hash=hash, drop=drop)
        columns = parse_column_change(rename_columns, drop_columns)
        if not (kinds or parsed or columns) and shaping == DeclaredShaping():
            raise InvalidUsage("Say what to change, with types={...} or options={...}.")
        # Writes in other threads go on meanwhile.
        return alter(
            self._view.reopen(), kinds, parsed, shaping, columns, dry_run=_flag("dry_run", dry_run)
        )

    def history(
        self, key: Mapping[str, object] | None = None, *, limit: int | None = None
    ) -> list[HistoryEntry]:
        """Return the commits with their sources and counts, newest first.

        With a key, such as `{"id": 7}`, return only those that changed its row, each with the row.
        That reads the key columns of every version that is kept.
        """
        _check_limit(limit)
        view = self._view.reopen()
        if key is None:
            return list(islice(commits(view), limit))
        keys = stored_keys(view, [key])
        return view.at_latest(lambda: row_history(view, keys))[:limit]

    def restore(
        self,
        version: int | None = None,
        *,
        timestamp: str | datetime | None = None,
        dry_run: bool = False,
    ) -> WriteResult:
        """Return the rows to an earlier version, in one new commit, and count those that differ.

        Later deletes and truncates are forgotten. The columns, the sources' positions and the
        idempotency keys stay as they are, so nothing loads again by itself.

        Args:
            version: The version to go back to.
            timestamp: Or a time, for the version that was the latest then. Without a zone, UTC.
            dry_run: Only count.
        """
        view = self._view.reopen()  # Writes in other threads go on meanwhile.
        version = chosen_version(view, version, timestamp)
        return restore(view, version, dry_run=_flag("dry_run", dry_run))

    def erase(self, keys: Rows, *, dry_run: bool = False) -> EraseResult:
        """Remove some keys' values from every file that the table keeps. It cannot be undone.

        The versions that had the rows are lost, for all keys. From then on a record of an erased
        key is stale, unless its sequence is newer than the row's was. After a crash, call it again.
        A service clears its own caches and Redis within minutes; `headrace.erase` does so at once.

        Args:
            keys: Rows that have the key columns, such as `[{"id": 7}]` or a frame.
            dry_run: Only say what it would cost.
        """
        view = self._view.reopen()
        erasure = Erasure(view, stored_keys(view, keys), [self._standalone.cache_dir])
        return erasure.preview() if _flag("dry_run", dry_run) else erasure.run()

    def readmit(self, keys: Rows) -> int:
        """Let erased keys have rows again, from any record. Return how many of them were erased."""
        view = self._view.reopen()
        return readmit(view, stored_keys(view, keys))

    def rejects(self, *, limit: int | None = None) -> list[StoredReject]:
        """Return the records and files that the table did not take, oldest first.

        Those that have been replayed are left out. With `limit`, only the first so many are read.
        """
        _check_limit(limit)
        with self._lock:
            return self._view.at_latest(lambda: list(islice(stored_rejects(self._view), limit)))

    def replay_rejects(self) -> WriteResult:
        """Write the rejected rows that fit the table now, such as after `alter`.

        A replay never replaces a newer row. In the result, `rejected` counts the rejects that are
        left, and `rejects` has the first 100 of them, each with the reason that holds now.
        """
        return replay_and_report(self._view.reopen()).result

    def files(self, path: Location | None = None) -> list[LandedFile]:
        """Say what happened to each file of the table's landing folders, oldest first.

        With a `path`, only that file or subfolder is reported. It may be absolute, or relative to
        the landing folder or the working directory. Files given to `load` are not listed.
        """
        return landed_files(self._view.reopen(), None if path is None else _path_text(path))

    def reload_files(self, path: Location, *, force: bool = False) -> list[str]:
        """Queue a landed file, or a subfolder's files, for the running service or its next run.

        Return the paths that were queued, within their landing folder. Without a sequence, the rows
        that are loaded again replace newer ones. With `force`, an export may delete over half of
        the rows, and a table that has a sum takes the rows, which then count again.
        """
        if not (text := _path_text(path)):
            raise InvalidUsage("Give the path of the file, or subfolder, to load again.")
        return queue_again(self._view.reopen(), text, force=_flag("force", force))

    def status(self) -> TableStatus:
        """Return the table's size and its subscriptions' lag, without reading any rows."""
        with self._lock:
            return self._view.at_latest(lambda: table_status(self._view))

    def buckets(self) -> list[Bucket]:
        """Return each bucket that has files, with its exact count of live rows."""
        with self._lock:
            return self._view.at_latest(lambda: list_buckets(self._view))

    def compact(self, *, full: bool = False) -> CompactionResult:
        """Fold small files, rewrite those that are much masked, and checkpoint the log.

        Writes do this by themselves when it pays. With `full`, large files are rewritten too, until
        no row is masked. Deletion vectors that Trino cannot read are stored anew.
        """
        view = self._view.reopen()  # Writes in other threads go on meanwhile.
        return compact_now(view, self._standalone.cache_dir, full=full).files

    def refresh_buckets(self) -> None:
        """Recount the buckets now, so that new keys reuse the room that deletes have freed."""
        self._standalone.refresher.run_all_now()

    def reshard(self, shards: int, *, rewrite: bool = True) -> ReshardResult:
        """Change the number of shards, while writes go on. If it is cut off, call it again.

        A running cluster spreads the new shards over its groups.

        Args:
            shards: The new number, from 1 to 1,024.
            rewrite: Afterwards move the rows into the new shards' buckets. If False, they move as
                they are updated or compacted.
        """
        view = self._view.reopen()  # Writes in other threads go on meanwhile.
        return reshard(view, shards, self._standalone.cache_dir, rewrite=_flag("rewrite", rewrite))

    def vacuum(
        self,
        retention: str | float | timedelta | None = None,
        *,
        dry_run: bool = False,
        force: bool = False,
    ) -> VacuumResult:
        """Delete the files and log entries that no retained version needs.

        `retention`, such as "2d" or a number of seconds, stands in for the table's
        `history_retention`. One of under an hour needs `force`. A `dry_run` only lists the files.
        """
        return vacuum(self._view.reopen(), parse_retention(retention), dry_run=dry_run, force=force)

    def verify(self, *, repair: bool = False, source: bool = False) -> VerifyResult:
        """Check files, vectors, keys, index and fill counts. `repair` rebuilds the last two.

        With `source`, also compare a mirrored table with its source, row by row.
        """
        differences = source_differences(self._view.reopen()) if source else ()
        found = verify(
            self._view.reopen(), [self._standalone.cache_dir], self._standalone.fills, repair=repair
        )
        return replace(found, problems=(*found.problems, *differences))

    def repair(self) -> RepairResult:
        """Take out the duplicate and null keys that another program has written.

        Each key keeps its row with the highest sequence, or else the one in the newest file.
        """
        return repair(self._view.reopen())

    def _write(
        self, rows: Rows, operation: Operation, idempotency_key: str | None, on_bad_rows: str
    ) -> WriteResult:
        if idempotency_key is not None:
            idempotency.check_key(idempotency_key)
        strict, write = is_strict(on_bad_rows), Write(batches=[], idempotency_key=idempotency_key)
        if is_stream(rows) and not isinstance(rows := read_stream(rows), pa.Table):
            folder = self._standalone.cache_dir
            # The lock is taken last, so that other threads write on while the source is read.
            with spooled(rows, operation, folder, is_strict=strict) as stream, self._lock:
                return self._standalone.write(replace(write, stream=stream))
        named = self._view.definition.shaping.with_old_names
        batch = batch_from_rows(rows, operation, lambda: named(self.schema))
        batch = replace(batch, is_strict=strict)
        with self._lock:
            return self._standalone.write(replace(write, batches=[batch]))


def _reopened(storage: Storage) -> Table:
    return Table(TableView.open(storage))


def _start_afresh_after_fork() -> None:
    """Another thread of the parent may have held a table's lock, halfway through a change."""
    for table in list(_open_tables):
        Table.__init__(table, table._view.reopen())


_open_tables: weakref.WeakSet[Table] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_after_fork)


def _check_is_no_text(name: str, flag: object) -> None:
    """A text such as "false", as an environment variable gives it, would count as True."""
    if isinstance(flag, str):
        raise InvalidUsage(f"{name} must be True or False, not {flag!r}.")


def _check_limit(limit: object) -> None:
    if limit is not None and (type(limit) is not int or not 0 <= limit < 2**63):
        raise InvalidUsage(f"limit must be a whole number from 0, or None, not {limit!r}.")


def _flag(name: str, flag: object) -> bool:
    _check_is_no_text(name, flag)
    return bool(flag)


def _path_text(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise InvalidUsage(f"A file's path must be a str or a Path, not {reprlib.repr(path)}.")
    return text


def _path_texts(paths: object) -> list[str]:
    if hasattr(paths, "columns"):
        raise InvalidUsage("load takes the paths of files; write rows with upsert.")
    if isinstance(paths, Iterable) and not isinstance(paths, str | bytes):
        return list(map(_path_text, paths))
    return [_path_text(paths)]
